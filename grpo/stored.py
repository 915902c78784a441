"""What every stored folder needs: a lock, a format version, and a check of its settings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grpo.errors import UserError

FORMAT_VERSION = 1


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is working in {folder}") from None
    except OSError as error:
        raise UserError(f"cannot write to output_dir={folder}: {error}") from error
    with lock:
        yield


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = stored["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by a run: {error!r}") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which needs a newer concise-grpo")
    return stored


def differences(
    before: Mapping[str, Any], now: Mapping[str, Any], may_change: Sequence[str] = ()
) -> list[str]:
    before, now = _flatten(before), _flatten(now)
    return [
        f"  {key}: {before.get(key)!r} there, {now.get(key)!r} now"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
        and not any(key == free or key.startswith(f"{free}.") for free in may_change)
    ]


def refuse_other_run(path: Path, changes: Sequence[str]) -> None:
    if changes:
        heading = f"{path} holds a different run. Choose another output_dir, or restore:"
        raise UserError("\n".join([heading, *changes]))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict)
        flat |= _flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
