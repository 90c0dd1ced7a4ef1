"""Checks options against a pydantic schema or a signature, and words what is wrong."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictBool, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tracecrf.errors import TracecrfError

Switch = Annotated[StrictBool, Field(description="true or false")]
Count = Annotated[int, Field(strict=True, gt=0, description="a whole number above 0")]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False, description="a number above 0")]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False, description="a number, 0 or more")]
Share = Annotated[float, Field(strict=True, ge=0, lt=1, description="a number from 0 to below 1")]


def up_to(most: int) -> Any:
    """For `Annotated[int, up_to(most)]`."""
    return Field(strict=True, gt=0, le=most, description=f"a whole number from 1 to {most}")


class Options(BaseModel):
    """A field's description ends the sentence "OPTION must be ..."."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


Checked = TypeVar("Checked", bound=Options)


def checked(schema: type[Checked], values: Mapping[str, Any], prefix: str = "") -> Checked:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = schema.model_fields[name].description
        raise TracecrfError(f"{prefix}{name} must be {wanted}, not {values.get(name)!r}") from error


def check_value(option: str, value: Any, annotation: Any) -> None:
    """If the annotation has a `Field`, whose description says what is wanted."""
    for field in get_args(annotation):
        if isinstance(field, FieldInfo):
            try:
                TypeAdapter(annotation).validate_python(value)
            except ValidationError as error:
                raise TracecrfError(f"{option} must be {field.description}, not {value!r}") from error


def check_names(option: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in sorted(set(given) - set(known)):
        nearest = [f"; the nearest is {option}.{name}" for name in get_close_matches(key, known, 1, 0)]
        raise TracecrfError(f"there is no option {option}.{key}{''.join(nearest)}")


def check_options(
    option: str, build: Callable[..., Any], options: Mapping[str, Any], positional: int
) -> None:
    """`build` takes some positional arguments, and then the options."""
    parameters = list(signature(build).parameters.values())[positional:]
    known = {
        parameter.name: parameter for parameter in parameters if parameter.kind != Parameter.VAR_POSITIONAL
    }
    if not any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters):
        check_names(option, options, known)
    for name, parameter in known.items():
        if name in options:
            check_value(f"{option}.{name}", options[name], parameter.annotation)
        elif parameter.default is Parameter.empty and parameter.kind != Parameter.VAR_KEYWORD:
            raise TracecrfError(f"{option}.{name} is not set")
