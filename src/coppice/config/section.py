"""What every block of the schema has in common."""

from copy import copy
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


class Section(BaseModel):
    """A block of keys that allows no others."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and {int, float} & {kind, *get_args(kind)}:
            raise ValueError("should be a number")
        return value


def key(default: Any, meaning: str, **bounds: Any) -> Any:
    """A key's default, its line in the reference, and pydantic's bounds on it."""
    return Field(default, description=meaning, **bounds)


def redefault(parent: type[Section], name: str, default: Any) -> Any:
    """The parent's key, with another default."""
    field = parent.model_fields[name]
    own = key(default, field.description or "")
    own.metadata = copy(field.metadata)
    return own
