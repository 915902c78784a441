"""Reading a training run's folder, which may still be growing."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from grpo.data.files import read_json_lines, read_lines
from grpo.errors import UserError
from grpo.stored import read_versioned

Row = dict[str, Any]


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def logged_figures(sets: Mapping[str, Row]) -> Row:
    """An evaluation's figures, as a step's metrics name them."""
    keys = ("accuracy", "mean_tokens", "truncated")
    return {f"eval/{name}/{key}": each[key] for name, each in sets.items() for key in keys}


@dataclass(frozen=True)
class RunLog:
    path: Path

    @property
    def exists(self) -> bool:
        """A distillation has a run folder too, but no rollouts."""
        return (self.path / "run.json").is_file() and "rollout" in self.config

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def config(self) -> Row:
        return self._manifest["config"]

    @property
    def exported_step(self) -> int | None:
        return self._manifest["exported_step"]

    @property
    def start_weights(self) -> str | None:
        return self._manifest["inputs"].get("model_weights")

    @property
    def steps(self) -> list[int]:
        return sorted(map(step_of, self.path.glob("rollouts/step-*.jsonl")))

    @property
    def evaluation_before(self) -> Path:
        return self.path / "eval" / "before"

    @property
    def evaluation_after(self) -> Path:
        """By its step, since a finished run can be extended."""
        return self.path / "eval" / f"after-{step_name(self.exported_step or 0)}"

    def evaluation_at(self, step: int) -> Path:
        return self.path / "eval" / step_name(step)

    @property
    def evaluated_steps(self) -> list[int]:
        return sorted(step_of(f.parent) for f in self.path.glob("eval/step-*[0-9]/eval.json"))

    def metrics(self) -> list[Row]:
        if not (file := self.path / "metrics.jsonl").exists():
            return []
        try:  # a last line with no end is still being written
            return [json.loads(line) for line in read_lines(file) if line.endswith("\n")]
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}") from None

    def metrics_before_training(self) -> Row:
        """`metrics.jsonl` has no line for the evaluation at step 0."""
        file = self.evaluation_at(0) / "eval.json"
        return {"step": 0} | logged_figures(read_versioned(file)["sets"] if file.exists() else {})

    def rollouts(self, step: int) -> Iterator[Row]:
        return self._rows("rollouts", step)

    def entropies(self, step: int) -> Iterator[Row]:
        return self._rows("entropy", step)

    def _rows(self, kind: str, step: int) -> Iterator[Row]:
        file = self.path / kind / f"{step_name(step)}.jsonl"
        return (row for _, row in (read_json_lines(file) if file.exists() else ()))

    @cached_property
    def _manifest(self) -> Row:
        return read_versioned(self.path / "run.json")
