"""The model that a user names for evaluation or analysis: plain, a run's, or an adapter."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from grpo.data.prompts import ChatFormat
from grpo.data.settings import DataSettings
from grpo.errors import UserError
from grpo.learning.lora import adapter_base, save_merged
from grpo.models import load_tokenizer, weights_digest
from grpo.ranks import Ranks
from grpo.rollouts import open_chat
from grpo.run_log import RunLog


@dataclass(frozen=True)
class Subject:
    base: str
    """The model itself or, with an adapter, the one that it adapts."""
    adapter: str | None
    run: RunLog | None
    """The run that made it."""

    @classmethod
    def find(cls, name: str) -> Self:
        path = Path(name)
        if (path / "run.json").is_file():
            if not (path := path / "model").is_dir():
                raise UserError(f"the run in {name} has not finished, so it has no model yet")
            name = str(path)
        above = path.resolve().parents[:2] if path.is_dir() else ()
        runs = [run for folder in above if (run := RunLog(folder)).exists]
        base = adapter_base(name)
        return cls(base or name, name if base else None, runs[0] if runs else None)

    @property
    def identity(self) -> dict[str, Any]:
        """The same however a folder's path is spelled."""
        name = self.adapter or self.base
        return {
            "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
            "model_weights": weights_digest(name),
            "base_weights": weights_digest(self.base) if self.adapter else None,
        }

    def prompted(self, data: DataSettings) -> DataSettings:
        """A run's model is prompted as it was trained, but for what `data` sets."""
        return data.prompted_as(self.run.config["data"] if self.run else {})

    def chat(self, data: DataSettings) -> ChatFormat:
        chat = open_chat(self.base, self.prompted(data))
        if self.adapter and Path(self.adapter, "tokenizer_config.json").exists():
            return replace(chat, tokenizer=load_tokenizer(self.adapter))
        return chat

    @contextmanager
    def weights(self, scratch: Path, ranks: Ranks) -> Iterator[str]:
        """A name that any engine opens. An adapter is merged into `scratch` for the while."""
        merged = self._merged(self.adapter, scratch) if self.adapter else nullcontext(self.base)
        with ranks.led(merged) as name:
            yield name

    @contextmanager
    def _merged(self, adapter: str, scratch: Path) -> Iterator[str]:
        try:
            save_merged(self.base, adapter, scratch)
            yield str(scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
