"""Measure one case. This runs in every worker of a bench, each on a device of its own."""

import gc
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.torch_private import DispatchMode
from gpucast.models.names import split_name
from gpucast.profiling.case import Case, CaseResult
from gpucast.profiling.energy import mean_power_w
from gpucast.profiling.step import GenerationStep, ModelStep
from gpucast.profiling.target import Target
from gpucast.profiling.timer import Clock, Step, clock_for, time_step

# A sharded model's gradients need not fit on one GPU. The bandwidth has levelled off long before this size.
MOST_ALL_REDUCE_BYTES = 2**32


def prepare(case: Case, target: Target, rendezvous: Path | None) -> None:
    """Clear away the last case, import what this one needs, and join any other ranks in the file `rendezvous`."""
    device = _devices(case, target)[0]
    _import_for(split_name(case.recipe.model)[0])
    if case.workload.lora:
        with suppress(ImportError):  # the case's row will name the remedy
            import_module("peft")
    torch.compiler.reset()  # compiled graphs hold on to their model, and count against a limit on recompiling
    gc.collect()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # A workspace would count as this case's memory, and so would the whole cached segment that it lies in.
        torch_private.free_cublas_workspaces()
        torch.cuda.empty_cache()
    else:
        # Untrained weights can shrink activations to denormal numbers, which are slow and which trained ones avoid.
        torch.set_flush_denormal(True)
        torch.set_num_threads(target.threads or 1)
    if rendezvous and not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(str(rendezvous), case.processes),
            rank=int(os.environ["RANK"]),
            world_size=case.processes,
            device_id=device if device.type == "cuda" else None,
        )
        dist.barrier()


def measure(case: Case, target: Target, max_seconds: float) -> CaseResult:
    """The time and peak memory of the case's step, repeated for at most `max_seconds`. `prepare` comes first."""
    devices = _devices(case, target)
    step = GenerationStep(case, case.generation, devices[0]) if case.generation else ModelStep(case, devices)
    if target.threads and target.kind == "cpu":
        torch.set_num_threads(target.threads)  # again, in case the user's code has changed it
    clock = _SlowestRank(clock_for(devices), devices[0]) if case.processes > 1 else clock_for(devices)
    timed = time_step(step, clock, max_seconds)

    peak_allocated_bytes = peak_device_bytes = power_w = None
    if target.kind == "cuda":
        power_w = mean_power_w(step, clock, devices, timed.median_ms)
        peak_allocated_bytes, peak_device_bytes = cuda_peak_bytes(devices[0])
    elif not (case.workload.compile or case.uses_fsdp) and case.workload.gpus == 1:  # the counter sees plain tensors
        with suppress(NotImplementedError, RuntimeError):  # an operator that refuses to be watched keeps its time
            peak_allocated_bytes = cpu_peak_bytes(lambda: step(lambda _: None), step.lasting_tensors())
    if isinstance(step, ModelStep):
        step.check_finite()

    all_reduce_ms = all_reduce_bytes = None
    if isinstance(step, ModelStep) and case.processes > 1 and case.workload.mode == "train":
        all_reduce_bytes = min(step.gradient_bytes, MOST_ALL_REDUCE_BYTES)
        del step
        gc.collect()
        gradients = torch.zeros(-(-all_reduce_bytes // 4), device=devices[0])
        all_reduce_ms = _rounded(time_step(lambda _: dist.all_reduce(gradients), clock, max_seconds).median_ms)
    decode_ms = timed.phases_ms.get("decode")
    requests = case.workload.batch if case.generation else 1
    return CaseResult(
        latency_ms=_rounded(timed.median_ms),
        first_token_ms=_rounded(timed.phases_ms.get("prefill")),
        token_ms=_rounded(decode_ms / (case.generation.output_tokens - 1)) if decode_ms and case.generation else None,
        power_w=_rounded(power_w),
        energy_j=_rounded(power_w and power_w * case.workload.gpus * timed.median_ms / 1000 / requests),
        spread_ms=_rounded(timed.spread_ms),
        forward_ms=_rounded(timed.phases_ms.get("forward")),
        backward_ms=_rounded(timed.phases_ms.get("backward")),
        optimizer_ms=_rounded(timed.phases_ms.get("optimizer")),
        peak_allocated_bytes=peak_allocated_bytes,
        peak_device_bytes=peak_device_bytes,
        repeats=timed.repeats,
        stable=timed.stable,
        all_reduce_ms=all_reduce_ms,
        all_reduce_bytes=all_reduce_bytes,
    )


class _SlowestRank:
    """Ranks start each step together, and all take the slowest one's time. So all stop after the same step."""

    def __init__(self, clock: Clock, device: torch.device) -> None:
        self._clock = clock
        self._device = device

    def run(self, step: Step) -> tuple[float, dict[str, float]]:
        step_ms, phases_ms = self._clock.run(step)
        slowest = torch.tensor(step_ms, device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # which is also the barrier before the next step
        return slowest.item(), phases_ms

    def forget_first_steps(self) -> None:
        self._clock.forget_first_steps()


@cache
def _import_for(library: str) -> None:
    if library != "factory":
        import_module(
            "gpucast.models.huggingface" if library in ("hf", "transformers") else "gpucast.models.timm_models"
        )
    torch_private.import_compiler()
    if not gc.get_freeze_count():
        gc.freeze()  # or collecting after each case would walk through all the libraries again


def _devices(case: Case, target: Target) -> list[torch.device]:
    if target.kind == "cpu":
        return [torch.device("cpu")]
    first = target.index + int(os.environ.get("RANK", 0))
    return [torch.device("cuda", first + offset) for offset in range(case.workload.mesh.threads)]


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


def cuda_peak_bytes(device: torch.device) -> tuple[int, int]:
    """The peaks since they were last reset: of tensors, and of the whole device as `nvidia-smi` would show it."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    beside_allocator_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
    return torch.cuda.max_memory_allocated(device), beside_allocator_bytes + torch.cuda.max_memory_reserved(device)


def cpu_peak_bytes(step: Callable[[], object], lasting: Iterable[torch.Tensor]) -> int:
    """The most bytes in tensors at any time of one more step, with the `lasting` ones that outlive it.

    PyTorch has no counter on the CPU. A kernel's private workspace is not seen here.
    """
    counter = _StorageCounter()
    counter.count(lasting)
    with counter:
        step()
    return counter.peak_bytes


class _StorageCounter(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._live_bytes = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def count(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                storage = value.untyped_storage()
                if storage not in self._seen:
                    self._seen.add(storage)
                    self._live_bytes += storage.nbytes()
                    weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _release(self, size_bytes: int) -> None:
        self._live_bytes -= size_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result if isinstance(result, list | tuple) else [result])
        return result
