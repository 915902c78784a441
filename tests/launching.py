"""Starting ranks as a user does."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def command(*arguments, launch="zero3-cpu.yaml"):
    launcher = [sys.executable, "-m", "accelerate.commands.launch"]
    return [*launcher, "--config_file", str(ROOT / "launch" / launch), *map(str, arguments)]


def environment(**more):
    """The ranks can import the tests' helpers, such as the reward `builders:untied`."""
    return os.environ | {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""} | more


def run(*arguments, check=True, **variables):
    result = subprocess.run(
        command(*arguments),
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not (check and result.returncode), result.stderr[-6000:]
    return result
