"""Reading a training run's folder, which may still be growing."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from grpo.data.files import read_json_lines, read_lines
from grpo.errors import UserError
from grpo.stored import read_versioned

Row = dict[str, Any]

_EVALUATION = re.compile(r"(?P<after>after-)?step-(?P<step>\d+)(?P<variant>.*)")


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def step_evaluated(folder: Path) -> int | None:
    """After which step, if the folder is one of a run's evaluations."""
    match = _EVALUATION.match((folder := folder.resolve()).name)
    return int(match["step"]) if match and folder.parent.name == "eval" else None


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
    def start(self) -> str:
        """The starting model's digest or, for one on the hub, its name."""
        return self.start_weights or self.config["model"]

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

    @property
    def evaluations(self) -> list[Path]:
        """Of the trained model, the most telling first: no trial comes before a whole one."""
        after = self.evaluation_after
        variants = sorted(
            after.parent.glob(f"{after.name}*/"),
            key=lambda path: ("-no-think" in path.name, "-limit" in path.name, path.name),
        )
        return [*variants, *(self.evaluation_at(n) for n in reversed(self.evaluated_steps) if n)]

    def start_of(self, evaluation: Path) -> Path:
        """Where the starting model is evaluated in the same way."""
        match = _EVALUATION.match(evaluation.name)
        if match and match["after"]:
            return self.evaluation_before.with_name(f"before{match['variant']}")
        return self.evaluation_at(0)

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
