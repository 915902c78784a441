"""The base of every settings class. Each class lives beside the code that reads it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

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
