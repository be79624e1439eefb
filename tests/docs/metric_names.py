"""Which keys of a run's metrics.json the reference describes."""

import re
from functools import cache

import yaml

from tests.docs.reference_tables import listed, sections

PLACEHOLDER = "[A-Z]+"  # as in KIND_gb
_MAY_ADD_METRICS = ("task", "assessor", "attack", "dataset")


@cache
def _pattern(task):
    """Match a metric of this task, or of any if it is None, with any suffixes."""
    page = sections("metrics.md")
    own = [
        text
        for title, text in page.items()
        if task is None or title == f"task={task}" or not title.startswith("task=")
    ]
    names = [re.sub(PLACEHOLDER, ".+", name) for text in own for name in listed(text, "Metric")]
    return re.compile(f"({'|'.join(names)})({'|'.join(listed(page['Suffixes'], 'Suffix'))})*")


def undescribed(metrics, task):
    """Return the keys that the reference does not describe for a task."""
    return sorted(name for name in metrics if not _pattern(task).fullmatch(name))


def _has_own_part(node):
    if not isinstance(node, dict):
        return False
    is_own = not node.get("_target_", "bodhi_exp.").startswith("bodhi_exp.")
    return is_own or any(map(_has_own_part, node.values()))


def assert_described(metrics, folder):
    """Fail if a run wrote a metric that the reference lacks, unless a user's component may have added it."""
    file, loader = folder / "config.yaml", getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    config = yaml.load(file.read_bytes(), loader) if file.is_file() else {}
    if any(_has_own_part(config.get(group)) for group in _MAY_ADD_METRICS):
        return
    task = config["task"]["_target_"].rpartition(".")[2] if "task" in config else None
    missing = undescribed(metrics, task)
    assert not missing, f"docs/reference/metrics.md lacks these metrics of task={task}: {', '.join(missing)}."
