"""Measure this machine's roofline, and describe the machine by it.

The scopes and the layers are after Czaja et al. (2020).
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from gpucast.errors import GpucastError
from gpucast.hardware.catalogue import device_from_spec, known_device, read_spec
from gpucast.hardware.device import Device
from gpucast.hardware.spec import spec_text
from gpucast.io.files import cache_dir, write_atomically
from gpucast.profiling import processor
from gpucast.profiling.target import Inventory, Target
from gpucast.profiling.worker import START_TIMEOUT_S, Workers

ROOFS_VERSION = 1
PROBE_SECONDS = 0.5
QUICK_PROBE_SECONDS = 0.2
CACHES_PER_BUFFER = 8
LEAST_BUFFER_BYTES = 2**27
_SCOPE_TIMEOUT_S = 1800
# glibc hands large blocks back to the system, so every output would be timed with its page faults.
_KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True, kw_only=True, slots=True)
class TimedLayer:
    """A layer in fp32, at its median time."""

    name: str
    layout: str
    flops_per_byte: float
    tflops: float
    share_of_roof: float
    noise: float  # the interquartile range of its times over their median

    @property
    def above_roof(self) -> bool:
        return self.share_of_roof > 1 + self.noise


@dataclass(frozen=True, kw_only=True, slots=True)
class Roof:
    """The best rates seen in one scope."""

    scope: str  # "one thread", "one socket", "all sockets" or "gpu"
    threads: int | None
    compute_tflops: dict[str, float]
    memory_gbps: float
    streams_gbps: dict[str, float]
    buffer_bytes: int
    kernels: tuple[TimedLayer, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class MeasuredDevice:
    """A device with the roofs that were measured on it. Its fields are the keys of `gpucast roofs --json`."""

    device: Device
    roofs: tuple[Roof, ...]  # the last is the whole device's
    environment: dict[str, str]


def measure_roofs(target: Target, on_scope: Callable[[str], None] = lambda scope: None) -> MeasuredDevice:
    with closing(Workers()) as workers:
        found = workers.call("gpucast.profiling.inventory:take_inventory", target, 1, timeout_s=START_TIMEOUT_S)
    by_cores: dict[tuple[int, ...], Roof] = {}
    roofs = []
    for scope, cores in _scopes(found.target).items():
        if cores not in by_cores:  # on one socket, two scopes are the same
            on_scope(scope)
            by_cores[cores] = _measure_scope(scope, cores, found, PROBE_SECONDS, with_kernels=True)
        roofs.append(replace(by_cores[cores], scope=scope))
    # The predictor learnt from nominal peaks, so a GPU that has them keeps them.
    known = known_device(found.name)
    device = _with_achieved_rates(known, roofs[-1]) if known else _remember(found, roofs[-1])
    return MeasuredDevice(device=device, roofs=tuple(roofs), environment=found.environment)


def describe_device(found: Inventory, deadline_s: float = math.inf) -> Device:
    """The catalogue's entry, else the roofs last measured here, else roofs measured now in a few seconds."""
    if device := known_device(found.name):
        return device
    with suppress(GpucastError):
        return read_spec(_cached_spec(found))
    scope, cores = _scopes(found.target).popitem()
    return _remember(
        found, _measure_scope(scope, cores, found, QUICK_PROBE_SECONDS, with_kernels=False, deadline_s=deadline_s)
    )


def pinned_to(cores: tuple[int, ...]) -> dict[str, str]:
    """The variables that bind one OpenMP thread to each of `cores`. OpenMP reads them once, as torch is imported."""
    threads = str(len(cores))
    places = ",".join(f"{{{core}}}" for core in cores)
    return {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OMP_PLACES": places, "OMP_PROC_BIND": "close"}


def _scopes(target: Target) -> dict[str, tuple[int, ...]]:
    if target.kind == "cuda":
        return {"gpu": ()}
    cores = processor.usable_cores()[: target.threads]
    return {"one thread": (cores[0],), "one socket": tuple(processor.sockets(cores)[0]), "all sockets": tuple(cores)}


def _measure_scope(
    scope: str,
    cores: tuple[int, ...],
    found: Inventory,
    seconds: float,
    with_kernels: bool,
    deadline_s: float = math.inf,
) -> Roof:
    if cores:
        target, environment = replace(found.target, threads=len(cores)), pinned_to(cores) | _KEEP_PAGES
        cache_bytes, memory_bytes = processor.last_level_cache_bytes(list(cores)), psutil.virtual_memory().available
    else:
        target, environment = replace(found.target, threads=None), {}
        # AMD's Infinity Cache, of up to 256 MB, lies behind the L2 that PyTorch reports.
        cache_bytes, memory_bytes = max(found.figures["l2_mb"], 256) * 2**20, found.figures["memory_gb"] * 2**30
    buffer_bytes = int(min(max(CACHES_PER_BUFFER * cache_bytes, LEAST_BUFFER_BYTES), memory_bytes / 10))
    with closing(Workers(environment=environment, deadline_s=deadline_s)) as workers:
        arguments = (scope, target, buffer_bytes, seconds, with_kernels)
        return workers.call("gpucast.profiling.probes:measure_roof", *arguments, timeout_s=_SCOPE_TIMEOUT_S)


def _remember(found: Inventory, roof: Roof) -> Device:
    """The device with these roofs. It is cached, so that later crawls describe it by the same figures."""
    fp32_tflops = roof.compute_tflops["fp32"]
    # A precision that is hardly faster than fp32 has no hardware of its own, which a spec writes as 0.
    rates = {f"{name}_tflops": 0.0 for name in ("tf32", "fp16", "bf16")}
    rates |= {f"{name}_tflops": rate for name, rate in roof.compute_tflops.items() if rate > 1.25 * fp32_tflops}
    rates |= {"fp32_tflops": fp32_tflops, "memory_gbps": roof.memory_gbps}
    spec = {"name": found.name, "source": "gpucast roofs"} | {key: float(f"{rate:.4g}") for key, rate in rates.items()}
    device = _with_achieved_rates(device_from_spec(spec | found.figures, found.name), roof)
    with suppress(GpucastError):  # a read-only cache only costs the next crawl a few seconds
        write_atomically(_cached_spec(found), spec_text(device))
    return device


def _with_achieved_rates(device: Device, roof: Roof) -> Device:
    """A precision without hardware of its own has no such rate."""
    rates: dict[str, Any] = {
        f"achieved_{name}_tflops": float(f"{rate:.4g}") if getattr(device, f"{name}_tflops") else 0.0
        for name, rate in ({"tf32": 0.0, "fp16": 0.0, "bf16": 0.0} | roof.compute_tflops).items()
    }
    return replace(device, achieved_source="gpucast roofs", **rates)


def _cached_spec(found: Inventory) -> Path:
    # Machines that share a home folder must not share a spec. The clock is left out, as it may vary.
    steady = sorted((key, value) for key, value in found.figures.items() if key != "boost_mhz")
    return cache_dir() / "devices" / f"{hashlib.sha256(repr((found.name, steady)).encode()).hexdigest()[:16]}.toml"
