"""Checks options against a pydantic schema or a signature, and words what is wrong."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from tracecrf.errors import TracecrfError

Switch = Annotated[StrictBool, Field(description="true or false")]


class Options(BaseModel):
    """A field's description ends the sentence "OPTION must be ..."."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


Schema = TypeVar("Schema", bound=Options)


def checked(schema: type[Schema], values: Mapping[str, Any], prefix: str = "") -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = schema.model_fields[name].description
        raise TracecrfError(f"{prefix}{name} must be {wanted}, not {values.get(name)!r}") from error


def check_names(option: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in sorted(set(given) - set(known)):
        nearest = [f"; the nearest is {option}.{name}" for name in get_close_matches(key, known, 1, 0)]
        raise TracecrfError(f"there is no option {option}.{key}{''.join(nearest)}")


def check_options(option: str, build: Callable[..., Any], options: Iterable[str], positional: int) -> None:
    """`build` takes some positional arguments, and then the options."""
    parameters = list(signature(build).parameters.values())[positional:]
    known = {
        parameter.name: parameter for parameter in parameters if parameter.kind != Parameter.VAR_POSITIONAL
    }
    if not any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters):
        check_names(option, options, known)
    for name, parameter in known.items():
        if (
            parameter.default is Parameter.empty
            and parameter.kind != Parameter.VAR_KEYWORD
            and name not in options
        ):
            raise TracecrfError(f"{option}.{name} is not set")
