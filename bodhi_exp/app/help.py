"""The text of `--help`. Hydra's own copies its whole config repository for each group that it lists."""

from collections.abc import Iterator
from string import Template

from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType

from bodhi_exp.app.config.mistakes import composing
from bodhi_exp.app.config.sources import CONF, read_config


def plain_help() -> str:
    """Return the help of a command that has no overrides, as Hydra would print it."""
    with composing():
        sources = GlobalHydra.instance().config_loader().get_sources()

    def listed(group: str, kind: ObjectType) -> list[str]:
        return sorted(
            {name for source in sources if source.is_group(group) for name in source.list(group, kind)}
        )

    def lines(parent: str) -> Iterator[str]:
        for name in listed(parent, ObjectType.GROUP):
            group = f"{parent}/{name}".lstrip("/")
            if group != "hydra":
                if options := listed(group, ObjectType.CONFIG):
                    yield f"{group}: {', '.join(options)}\n"
                yield from lines(group)

    template = read_config(CONF / "config.yaml")["hydra"]["help"]["template"]
    return Template(template).substitute(APP_CONFIG_GROUPS="".join(lines("")))
