"""The device, its memory, and the precision in which it computes fastest."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Literal

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device() -> torch.device:
    cpu_requested = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    return torch.device("cuda" if torch.cuda.is_available() and not cpu_requested else "cpu")


def choose_dtype(precision: Literal["auto", "bf16", "fp32"], device: torch.device) -> torch.dtype:
    """`auto` is bf16 only on hardware with instructions for it: emulated, it is slower."""
    bf16 = has_native_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def total_memory(device: torch.device) -> int:
    """In bytes. Total rather than free, so that a resumed run makes the same choices."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    host = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return host if limit == "max" else min(host, int(limit))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "the CPU"


def tune_process(device: torch.device) -> None:
    """Undo two defaults that slow training on a CPU."""
    if device.type != "cpu":
        return
    # `accelerate launch` allows one thread unless told otherwise, expecting a GPU to do the work.
    if "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(psutil.cpu_count(logical=False) or 1)
    # glibc hands each large freed tensor back to the kernel, to fault it in again page by page.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
