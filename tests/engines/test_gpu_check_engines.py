"""The parts of `make gpu-check` that need vLLM or DeepSpeed, with a tiny model."""

import subprocess
import sys

import pytest
from launching import ROOT

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("name", ["vllm", "vllm-lora", "zero-offload", "zero-ranks"])
def test_it_passes(name):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small", name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"pass: {name}\n" in result.stdout, result.stdout + result.stderr
