"""Where a measurement runs: the CPU with some number of threads, or a GPU."""

import re
from dataclasses import dataclass, replace
from typing import Any

from gpucast.errors import GpucastError, check_count

MAX_THREADS = 4096
_DEVICE = re.compile(r"auto|cpu|(?:cuda|rocm)(?::(\d{1,3}))?")


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    kind: str = "auto"  # "cpu", "cuda" (PyTorch's name for ROCm too), or "auto" until the machine has been asked
    index: int = 0  # of the first GPU
    threads: int | None = None  # of each process on the CPU


@dataclass(frozen=True, kw_only=True, slots=True)
class Inventory:
    """What a worker found at a target."""

    target: Target  # with nothing left open
    name: str
    figures: dict[str, Any]  # those of a spec file that can be read without measuring
    environment: dict[str, str]


def parse_target(device: object, threads: int | None = None) -> Target:
    found = _DEVICE.fullmatch(str(device).strip().lower())
    if not found:
        raise GpucastError(f"Unknown device {device!r}. Choose from auto, cpu, cuda, cuda:N, rocm, rocm:N.")
    if threads is not None:
        check_count("threads", threads, MAX_THREADS)
    target = Target(kind="cuda", index=int(found[1] or 0), threads=threads)
    return replace(target, kind=found[0]) if found[0] in ("auto", "cpu") else target
