"""A run's settings, gathered from the classes that live beside the code they steer."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from grpo.data.settings import DataSettings
from grpo.errors import UserError
from grpo.learning.settings import LearnerSettings
from grpo.objective import ObjectiveSettings
from grpo.recipes import apply_overrides, read_recipe, to_yaml
from grpo.rewards.registry import resolve_options
from grpo.sampling.settings import RolloutSettings
from grpo.settings import Settings, explain
from grpo.tracking import WandbSettings


class TrainSettings(ObjectiveSettings, LearnerSettings):
    steps: PositiveInt | None = None
    """Batches to train on; null is one pass over the problems."""
    updates_per_batch: PositiveInt = 1
    """Split a batch's groups into this many optimiser steps."""
    epochs_per_batch: PositiveInt = 1
    """Go through each batch this many times."""
    checkpoint_every: PositiveInt = 10
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: PositiveInt = 1
    """How many of the newest checkpoints stay on disk."""


class Config(Settings):
    model: str = Field(min_length=1)
    """A hub id or a folder."""
    output_dir: str = Field("runs/run", min_length=1)
    """The run folder."""
    seed: NonNegativeInt = Field(0, lt=2**63)
    """For the order of the problems, for sampling and for new adapters."""
    data: DataSettings = DataSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    rewards: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each reward's name, built in or `module:function`, with its `weight` and options."""
    wandb: WandbSettings | None = None
    """Log to Weights & Biases too."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(explain(error)) from None

    @classmethod
    def load(cls, recipe: str | Path, overrides: Sequence[str] = ()) -> Self:
        """Read a YAML file or a shipped recipe, then apply `key=value` overrides in order."""
        return cls(**apply_overrides(read_recipe(recipe), overrides, cls))

    def to_yaml(self) -> str:
        return to_yaml(self.model_dump(mode="json"))

    @field_validator("model")
    @classmethod
    def _expand_home(cls, model: str) -> str:
        return os.path.expanduser(model)

    @field_validator("rewards")
    @classmethod
    def _resolve_rewards(cls, rewards: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        resolved = {}
        for name, options in rewards.items():
            try:
                resolved[name] = resolve_options(name, options)
            except ValidationError as error:
                raise ValueError(explain(error, name)) from None
        return resolved

    @model_validator(mode="after")
    def _each_update_has_a_group(self) -> Self:
        if self.train.updates_per_batch > self.rollout.prompts_per_step:
            raise ValueError("train.updates_per_batch is more than rollout.prompts_per_step")
        return self
