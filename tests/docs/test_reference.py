"""The reference says what the code does. `Result.metrics` also checks every run's metrics against it."""

import ast
import dataclasses
import inspect
import re
from functools import cache
from pkgutil import resolve_name

import pytest
import yaml

import bodhi_exp
from bodhi_exp.client.bottleneck import Bottleneck
from tests.docs import settings_page
from tests.docs.config_keys import GROUPS, options
from tests.docs.metric_names import PLACEHOLDER, assert_described, undescribed
from tests.docs.pages import ROOT
from tests.docs.reference_tables import headed, listed, quoted, rows, sections

PYTHON, SETTINGS, METRICS = map(sections, ("python.md", "settings.md", "metrics.md"))
TASKS = options("task")
CLASSES = {title: text for section in PYTHON.values() for title, text in headed(section, 3).items()}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_every_public_name_has_a_section():
    assert {title for title in PYTHON if title.islower()} == set(bodhi_exp.__all__)


@pytest.mark.parametrize("name", bodhi_exp.__all__)
def test_a_function_has_its_signature_its_arguments_and_its_result(name):
    function, text = getattr(bodhi_exp, name), PYTHON[name]
    exec(re.search(r"```python\n(def .*?)```", text, re.S)[1], written := {})
    assert parameters(written[name]) == parameters(function)
    assert listed(text, "Argument") == list(inspect.signature(function).parameters)
    if dataclasses.is_dataclass(result := inspect.signature(function, eval_str=True).return_annotation):
        assert class_in(headed(text, 3)[result.__name__]) is result


def class_in(text):
    """Return the class whose import path opens a section."""
    return resolve_name(quoted(text)[0])


def members(kind):
    """Return the public attributes and methods that the package itself gives a class."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bodhi_exp.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def as_written(kind, name):
    """Return an attribute's name, or a method's with its arguments."""
    member = inspect.getattr_static(kind, name, None)
    member = member.__func__ if isinstance(member, classmethod) else member
    if not inspect.isfunction(member) or name in getattr(kind, "__dataclass_fields__", ()):
        return name
    arguments = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}({', '.join(map(str, arguments[1:]))})"


@pytest.mark.parametrize("title", CLASSES)
def test_a_class_has_its_attributes_and_methods(title):
    kind, text = class_in(CLASSES[title]), CLASSES[title]
    assert kind.__name__ == title
    if described := listed(text, "Member"):
        assert sorted(described) == sorted(as_written(kind, name) for name in members(kind))
        return
    # A subclass's author needs all that is required, and only some of the rest.
    described = listed(text, "Provide")
    names = {entry.partition("(")[0] for entry in described}
    required = members(kind) if getattr(kind, "_is_protocol", False) else set()
    assert names and names >= required | getattr(kind, "__abstractmethods__", set())
    assert not {name for name in names - members(kind) if not hasattr(kind, name)} - attributes_set_by(kind)
    assert set(described) == {as_written(kind, name) for name in names}


def attributes_set_by(kind):
    """Return the attributes that a handwritten constructor assigns."""
    return set(kind.__init__.__code__.co_names) if inspect.isfunction(kind.__init__) else set()


def test_a_defence_has_its_defaults():
    text = CLASSES["Defence"]
    defaults = {
        name: quoted(row["Default"]) for row in rows(text, "Member") for name in quoted(row["Member"])
    }
    for field in dataclasses.fields(class_in(text)):
        is_made = field.default is dataclasses.MISSING
        assert defaults[field.name] == [
            f"{field.default_factory.__name__}()" if is_made else repr(field.default)
        ]


def test_every_task_and_group_has_a_section():
    tasks = {f"task={task}" for task in TASKS}
    assert set(SETTINGS) == {"Top-level settings", *tasks, *GROUPS, "experiment"}
    assert {title for title in METRICS if title.startswith("task=")} == tasks


def test_the_settings_are_those_that_make_docs_writes():
    assert settings_page.generated() == settings_page.PAGE.read_text("utf-8"), "Run make docs."
    assert all("<!-- make docs: " in text for text in SETTINGS.values())


def test_a_setting_gets_its_default_from_the_code_and_its_meaning_from_a_comment(tmp_path):
    by_key = {(row["Key"], row["Options"]): row for row in rows(SETTINGS["codec"], "Key")}
    assert by_key["`mu`", "`bottleneck`"]["Default"] == f"`{Bottleneck().mu}`"
    assert "`4` for `int4`" in by_key["`bits`", "all but `none`"]["Default"]
    assert by_key["`+bits`", "`none`"]["Default"] == "`null`"
    file = tmp_path / "option.yaml"
    file.write_text("# An option.\n\ntask:\n  # Two\n  # lines.\n  a: 1\n  b: 2\n\n# c, +d: Both.\n")
    assert settings_page.comments(file) == {"": "An option", "task.a": "Two lines", "c": "Both", "+d": "Both"}


@cache
def strings_in_source():
    """Return the package's literal names, and its f-strings of names, with None for each field."""
    literals, templates = set(), set()
    for path in (ROOT / "bodhi_exp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                literals.add(node.value)
            elif isinstance(node, ast.JoinedStr):
                parts = tuple(part.value if isinstance(part, ast.Constant) else None for part in node.values)
                if re.fullmatch(r"[\w/]*[a-z][\w/]*", "".join(filter(None, parts))):
                    templates.add(parts)
    return literals, templates


@cache
def can_be_spelled(name):
    """Tell whether a name is a literal of the source, or one of its f-strings filled with such names."""

    def fits(parts, text):
        if not parts:
            return not text
        if parts[0] is not None:
            return text.startswith(parts[0]) and fits(parts[1:], text.removeprefix(parts[0]))
        return any(fits(parts[1:], text[n:]) and can_be_spelled(text[:n]) for n in range(len(text) + 1))

    literals, templates = strings_in_source()
    possible = (parts for parts in templates if all(part in name for part in parts if part))
    return name in literals or any(fits(parts, name) for parts in possible)


def test_the_source_can_produce_every_metric_suffix_and_curve():
    text = "".join(METRICS.values())
    names = [re.sub(f"^{PLACEHOLDER}_", "", name) for name in listed(text, "Metric")]
    names += [*listed(text, "Suffix"), *listed(text, "Curve")]
    assert not [name for name in names if not can_be_spelled(name)]
    assert not can_be_spelled("accuracy_of_nothing")


def test_a_metric_counts_as_described_only_for_its_own_task():
    names = ["psnr", "psnr_region_lead_low", "format_version", "psnr_median", "final_loss"]
    assert undescribed(names, "attack") == ["final_loss", "psnr_median"]
    assert undescribed(["mine_top1", "mine_median"], "frontier") == ["mine_median"]


def test_a_run_may_write_other_metrics_only_with_a_users_own_component(tmp_path):
    def check(assessor):
        config = {"task": {"_target_": "bodhi_exp.tasks.audit.audit"}, "assessor": {"_target_": assessor}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        assert_described({"verdict": "consistent", "mine": 1, "yours": 2}, tmp_path)

    check("my_parts.Assessor")
    with pytest.raises(AssertionError, match=r"task=audit: mine, yours\."):
        check("bodhi_exp.assessors.empa.Empa")
