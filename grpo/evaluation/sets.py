"""Test sets: their names, their problems, and how those are put to a model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from grpo.core import Problem
from grpo.data.known import KNOWN_SETS
from grpo.data.prompts import ChatFormat
from grpo.data.settings import DataSettings
from grpo.data.sources import USUAL_SPLITS, load_problems
from grpo.errors import UserError
from grpo.evaluation.settings import EvalSettings, SetSettings

# Asked only for "the answer", a model often boxes an option's value, which the key does not hold.
_CHOOSE = "Reason step by step, and put the letter of your answer in \\boxed{}."


@dataclass(frozen=True)
class LoadedSet:
    name: str
    """For files and logged numbers."""
    title: str
    chat: ChatFormat
    problems: list[Problem]
    prompt_tokens: int
    samples: int


def load_sets(settings: EvalSettings, chat: ChatFormat) -> list[LoadedSet]:
    sets = [_load(each, settings, chat) for each in settings.sets]
    names = [each.name.casefold() for each in sets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f"two sets are named {twice[0]}. Leave one out, or name them apart: "
            "eval.sets='[{source: a/x.csv, name: first}, {source: b/x.csv, name: second}]'"
        )
    return sets


def _load(own: SetSettings, settings: EvalSettings, chat: ChatFormat) -> LoadedSet:
    chosen = own.model_dump(exclude={"name"}, exclude_none=True)
    data = chat.settings.model_copy(update=chosen)
    data = data.model_copy(update={"limit": settings.limit or data.limit})
    problems = load_problems(data, held_out=True)
    if data.instruction == DataSettings().instruction and all(map(_has_options, problems)):
        data = data.model_copy(update={"instruction": _CHOOSE})
    chat = replace(chat, settings=data, thinks=not settings.no_think)
    known = KNOWN_SETS.get(data.source.lower())
    parts = [part for part in (data.subset, data.split) if part and part != "test"]
    name = "-".join([data.source.lower() if known else _name_of(data), *parts])
    return LoadedSet(
        re.sub(r"[^\w.-]|^\.", "_", own.name or name),
        own.name or (known.title if known and not parts else name),
        chat,
        *chat.usable(problems),
        samples=settings.samples or (known.samples if known else 1),
    )


def _has_options(problem: Problem) -> bool:
    return bool(re.fullmatch("[A-Z]", problem.answer)) and "\n\nA. " in problem.question


def _name_of(data: DataSettings) -> str:
    path = Path(data.source).expanduser()
    name = path.stem if path.is_file() else path.absolute().name
    return f"{path.absolute().parent.name}-{name}" if name in USUAL_SPLITS else name
