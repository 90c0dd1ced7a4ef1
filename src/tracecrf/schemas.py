"""Checks options against a pydantic schema, and words what is wrong."""

from collections.abc import Mapping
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
