"""The base of every settings class. Each class lives beside the code that reads it."""

import os
import re
from typing import Any, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from grpo.errors import suggestion

NOT_STORED = "<not stored>"
_SECRET = re.compile(
    r"(?i)(api.?key|(access|secret).?key|secret|password|authorization|credentials?"
    r"|(^|(access|api|auth|bearer|hf|hub).?)token)$"
)
_MISREAD_ESCAPE = re.compile("[\a\b\f\v]")


class Settings(BaseModel):
    """Checked when built and frozen afterwards, so a value that exists is a valid one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def key_types(cls) -> dict[str, Any]:
        """The type of every setting here and in the sections below, by its dotted key."""
        types: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            if section := _section_in(field.annotation):
                types |= {f"{name}.{key}": kind for key, kind in section.key_types().items()}
            else:
                types[name] = field.annotation
        return types

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key in cls.model_fields:
                continue
            if key in cls.key_types():
                hint = "Only overrides take dots: nest it in its section."
            elif homes := [dotted for dotted in cls.key_types() if dotted.endswith(f".{key}")]:
                hint = f"Did you mean {homes[0]!r}?"
            else:
                hint = suggestion(str(key), cls.model_fields)
            raise ValueError(f"unknown setting {key!r}. {hint}")
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _check_form(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        section = _section_in(annotation)
        if section and not isinstance(value, dict | section | None):
            keys = ", ".join(section.model_fields)
            raise ValueError(f"this is a section, not a value: set one of its keys ({keys})")
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a switch, so it takes neither true nor false")
        if isinstance(value, str) and _MISREAD_ESCAPE.search(value):
            raise ValueError(
                f"{value!r:.80} holds a control character. In double quotes \\boxed and \\frac "
                "are read as escapes: use single quotes in YAML, or r'...' in Python"
            )
        return os.fspath(value) if isinstance(value, os.PathLike) else value


def _section_in(annotation: Any) -> Any:
    kinds = () if get_origin(annotation) is tuple else (annotation, *get_args(annotation))
    return next((kind for kind in kinds if hasattr(kind, "key_types")), None)


def without_secrets(values: Any) -> Any:
    """A reward's options are the user's own, and may include a key to some service."""
    if isinstance(values, list):
        return list(map(without_secrets, values))
    if not isinstance(values, dict):
        return values
    secret = {k for k, value in values.items() if isinstance(value, str) and _SECRET.search(str(k))}
    return {k: NOT_STORED if k in secret else without_secrets(each) for k, each in values.items()}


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
