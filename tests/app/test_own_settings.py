"""Mistakes in the settings of a user's own component."""

import pytest

from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.mechanisms.base import Mechanism


class Attacker(Inversion):
    count: int = 3


class Shift(Mechanism):
    count = 3

    def apply(self, values, site):
        return values + self.count


@pytest.mark.parametrize(("group", "kind"), [("attack", Attacker), ("mechanism", Shift)])
def test_a_setting_of_a_class_that_is_no_dataclass_gets_the_remedy(bodhi, tmp_path, group, kind):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(f"_target_: {__name__}.{kind.__name__}\ncount: 4")
    result = bodhi("--config-dir", tmp_path, "task=attack", f"{group}=mine")
    assert result.status == 2 and f"{group}.count is an attribute of {kind.__name__}" in result.output
    assert "@dataclass(frozen=True, kw_only=True)" in result.output


def test_an_inherited_setting_that_the_file_does_not_list_needs_a_plus(bodhi, tmp_path):
    (tmp_path / "attack").mkdir()
    (tmp_path / "attack/mine.yaml").write_text(f"_target_: {__name__}.Attacker")
    result = bodhi("--config-dir", tmp_path, "task=attack", "attack=mine", "attack.side=32", "attack.sid=1")
    assert result.status == 2 and "attack.sid is not a setting" in result.output
    assert (
        "attack.side is a setting of attack=mine, but its YAML file does not list it: write +attack.side=32."
        in (result.output)
    )
