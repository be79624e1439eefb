"""What a setting may be, said once in its annotation and checked wherever the setting is given.

Messages name a setting as Python does. The app puts its place in the config before that name.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

import pydantic
from pydantic import Field
from pydantic.fields import FieldInfo

from bodhi_exp.core.errors import InputError, require

# A description completes the sentence "epochs=0 must ...".
Count = Annotated[int, Field(ge=1, description="be a whole number, 1 or more")]
CountOrZero = Annotated[int, Field(ge=0, description="be a whole number, 0 or more")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="be a finite number above 0")]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False, description="be a finite number, 0 or more")]
Fraction = Annotated[float, Field(gt=0, lt=1, description="lie strictly between 0 and 1")]
Share = Annotated[float, Field(ge=0, le=1, description="be a share, from 0 to 1")]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1, description="be from 0 to below 1")]
Size = Annotated[
    Count | tuple[Count, Count], Field(description="be a whole number of pixels, or a height and a width")
]
PositiveShare = Annotated[float, Field(gt=0, le=1, description="be a share above 0, up to 1")]

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
_LAX = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def at_least(minimum: int) -> Any:
    """Return the constraint for a whole number, as in `Annotated[int, at_least(16)]`."""
    return Field(ge=minimum, description=f"be a whole number, {minimum} or more")


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:  # the description that was added last comes first
        arguments = arguments[::-1]
    for argument in arguments:
        yield from _parts(argument)


def _rules(annotation: Any) -> Iterator[str]:
    """Yield what an annotation asks of a value, in words."""
    for part in _parts(annotation):
        if isinstance(part, FieldInfo) and part.description:
            yield f"must {part.description}"
        elif typing.get_origin(part) is Literal:
            yield f"is not known: choose from {', '.join(map(str, typing.get_args(part)))}"


@cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any] | None:
    try:
        return pydantic.TypeAdapter(tuple[annotation], config=_LAX)
    except Exception:  # a type that pydantic cannot check, such as a plain Protocol
        return None


def converted(name: str, value: Any, annotation: Any) -> Any:
    """Return a setting as its annotated type, or raise an `InputError` that says what it must be."""
    if isinstance(value, bool) and not any(part in (bool, Any, object) for part in _parts(annotation)):
        raise InputError(f"{name}={str(value).lower()} is not valid: it is not a switch.")
    adapter = _adapter(annotation)
    if adapter is None:
        return value
    try:
        return adapter.validate_python((value,))[0]
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0]
        rule = next(_rules(annotation), f"is not valid: it {cause}")
        raise InputError(f"{name}={'null' if value is None else value} {rule}.") from None


@cache
def _constrained(owner: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations that say more than a type, by the names of a function's parameters or a class's fields.

    A subclass that only gives a field another default keeps its constraint.
    """
    found = {}
    for definition in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
        for name, annotation in inspect.get_annotations(definition).items():
            if any(_rules(annotation)):
                found[name] = annotation
    return found


def _converted_all(owner: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that have constraints, converted. Raise all their problems at once."""
    found, problems = {}, []
    for name, annotation in _constrained(owner).items():
        if name in values:
            try:
                found[name] = converted(name, values[name], annotation)
            except InputError as error:
                problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return found


def checked(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Make a function check its arguments against the constraints in their annotations."""

    @wraps(function)
    def call(*positional: Arguments.args, **named: Arguments.kwargs) -> Value:
        bound = inspect.signature(function).bind(*positional, **named)
        bound.arguments.update(_converted_all(function, bound.arguments))
        return function(*bound.args, **bound.kwargs)

    return call


def check_fields(settings: object) -> None:
    """Check and convert a dataclass's fields. It is for those that cannot be `Checked`, as they are not frozen."""
    for name, value in _converted_all(type(settings), vars(settings)).items():
        object.__setattr__(settings, name, value)


@dataclasses.dataclass(frozen=True, eq=False)
class Checked:
    """A dataclass of settings, which checks each field against its annotation, and then its `conditions`."""

    def __post_init__(self) -> None:
        check_fields(self)
        require(*self.conditions())

    def conditions(self) -> list[tuple[object, str]]:
        """Return the checks that no annotation can state, each with the message to give if it fails."""
        return []
