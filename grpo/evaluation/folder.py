"""An evaluation on disk: `eval.json`, and every sample in `samples/`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.atomic import replace_text
from grpo.data.files import read_json_lines
from grpo.errors import UserError
from grpo.evaluation.outcomes import Figures, Outcomes
from grpo.stored import FORMAT_VERSION, differences, read_versioned, refuse_other_run


@dataclass(frozen=True)
class EvalFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return self._manifest.exists()

    @property
    def settings(self) -> dict[str, Any]:
        """What all its sets were sampled with."""
        return read_versioned(self._manifest)["settings"]

    @property
    def sets(self) -> dict[str, Figures]:
        """Those that are finished."""
        return read_versioned(self._manifest)["sets"]

    @property
    def weights(self) -> str:
        """The model's digest or, for one on the hub, its name."""
        return self.settings.get("model_weights") or self.settings["model"]

    def repeats(self, other: "EvalFolder") -> bool:
        """Whether the other holds the very same samples."""
        same_seed, theirs = self.settings["seed"] == other.settings["seed"], other.sets
        return same_seed and all(theirs.get(name) == own for name, own in self.sets.items())

    def samples_of(self, name: str) -> Path:
        return self.path / "samples" / f"{name}.jsonl"

    def rows(self, name: str) -> Iterator[dict[str, Any]]:
        return (row for _, row in read_json_lines(self.samples_of(name)))

    def outcomes(self, name: str) -> Outcomes:
        figures = self.sets[name]
        try:
            outcomes = Outcomes.of(self.rows(name), figures["samples"])
            if len(outcomes.problems) == figures["problems"]:
                return outcomes
        except (KeyError, ValueError):
            pass
        raise UserError(f"{self.samples_of(name)} has lost samples: run its `grpo eval` again")

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Later commands may add sets, but only of the same model and settings."""
        begun = self.exists and any(f.stat().st_size for f in self.path.glob("samples/*.jsonl"))
        if begun:
            moves = ["model"] if settings.get("model_weights") else []  # a folder, with its weights
            refuse_other_run(self.path, differences(self.settings, settings, moves))
        self._write(settings, self.sets if begun else {})

    def finish(self, name: str, figures: Figures) -> None:
        self._write(self.settings, self.sets | {name: figures})

    @property
    def _manifest(self) -> Path:
        return self.path / "eval.json"

    def _write(self, settings: Mapping[str, Any], sets: Mapping[str, Figures]) -> None:
        manifest = {"format": FORMAT_VERSION, "settings": settings, "sets": sets}
        replace_text(self._manifest, json.dumps(manifest, indent=2) + "\n")
