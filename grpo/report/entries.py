"""What a report compares: methods, each with the runs and evaluations of its seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from grpo.errors import UserError
from grpo.evaluation.folder import EvalFolder
from grpo.run_log import RunLog
from grpo.tables import Cell

START = "starting model"


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    folders: Sequence[Path]
    """Runs and evaluations."""
    published: Mapping[str, Cell] = field(default_factory=dict)

    @cached_property
    def runs(self) -> list[RunLog]:
        found = (run for folder in self.folders if (run := _run_of(folder)))
        return list({run.path.resolve(): run for run in found}.values())

    @cached_property
    def evaluations(self) -> list[EvalFolder]:
        found = (each for folder in self.folders if (each := _evaluation_of(folder)))
        return list({each.path.resolve(): each for each in found if each.sets}.values())

    def check(self) -> None:
        for folder in self.folders:
            if not (RunLog(folder).exists or EvalFolder(folder).exists):
                raise UserError(f"{folder} is neither a training run's folder nor an evaluation's")
        if not self.runs and not self.evaluations:
            raise UserError(f"{self.folders[0]} has finished no set: run its `grpo eval` again")

    def starting_model(self) -> "Entry | None":
        """Where it was evaluated in the way that the trained one was."""
        starts = []
        for evaluation in self.evaluations:
            if not (run := _run_of(evaluation.path)):
                return None
            periodic = evaluation.path.name.startswith("step-")
            starts.append(run.evaluation_at(0) if periodic else run.evaluation_before)
        start = Entry(START, starts)
        own = {evaluation.path.resolve() for evaluation in self.evaluations}
        return start if start.evaluations and not own & set(map(Path.resolve, starts)) else None


def named_entries(words: Sequence[str]) -> list[Entry]:
    """From `FOLDER` or `NAME=FOLDER`. Those given one name are the seeds of one method."""
    folders: dict[str, list[Path]] = {}
    for word in words:
        name, _, path = ("", "", word) if Path(word).exists() else word.rpartition("=")
        folder = Path(path).expanduser()
        folders.setdefault(name or str(folder), []).append(folder)
    return [Entry(name, own) for name, own in folders.items()]


def _run_of(folder: Path) -> RunLog | None:
    """The folder itself, or the run whose trained model it evaluates."""
    folder = folder.resolve()
    trained = folder.name.startswith(("after-", "step-")) and folder.name != "step-000000"
    inside = [folder.parent.parent] if trained and folder.parent.name == "eval" else []
    return next((run for path in (folder, *inside) if (run := RunLog(path)).exists), None)


def _evaluation_of(folder: Path) -> EvalFolder | None:
    paths = [folder]
    if (run := RunLog(folder)).exists:
        paths = [run.evaluation_after, *map(run.evaluation_at, reversed(run.evaluated_steps))]
    return next((each for path in paths if (each := EvalFolder(path)).exists and each.sets), None)
