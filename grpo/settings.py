"""The base of every settings class. Each class lives beside the code that reads it."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from grpo.errors import suggestion


class Settings(BaseModel):
    """Checked when built and frozen afterwards, so a value that exists is a valid one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    hint = suggestion(str(key), cls.model_fields)
                    raise ValueError(f"unknown setting {key!r}. {hint}")
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _take_paths_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


def explain(error: ValidationError, *section: str) -> str:
    """A line for each fault, under the dotted key that an override would use."""
    lines = []
    for fault in error.errors():
        key = ".".join([*section, *map(str, fault["loc"])])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", not {fault['input']!r:.80}"
        lines.append(f"{key}: {message}" if key else message)
    return "\n".join(lines)
