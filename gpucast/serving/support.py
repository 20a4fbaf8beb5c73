"""The GPUs and the formats on which each engine starts, in the release that answers name."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpucast.errors import GpucastError
from gpucast.generation import Engine, Generation
from gpucast.graph.quantisation import Scheme
from gpucast.graph.transforms.quantise import check_groups
from gpucast.hardware.device import Device
from gpucast.serving.rank import Rank
from gpucast.workload import Workload

_NEVER = math.inf
_BLACKWELL = 10.0


class Support(NamedTuple):
    least_capability: float  # of NVIDIA's GPUs
    oldest_amd: str | None  # the oldest of AMD's targets, if it runs on any
    formats: Mapping[str, float]  # the least capability of each `_kind` that needs more


_SUPPORT: dict[Engine, Support] = {
    # vLLM 0.20: the architectures of its wheel, `get_min_capability` of each quantisation, and its guide to ROCm.
    "vllm": Support(7.5, "gfx90a", {"mxfp4": 8.0, "ModelOpt's fp8": 8.9}),
    # SGLang 0.5: `load_model_utils.py`, `get_min_capability`, and the targets for which sgl-kernel builds.
    "sglang": Support(7.5, "gfx942", {"fp8": 8.0, "fp4": 8.0, "mxfp4": 8.0, "ModelOpt's fp8": 8.9}),
    # TensorRT-LLM's list of supported hardware, and the support matrix of NVIDIA's Model Optimizer.
    "tensorrt-llm": Support(8.0, None, {"fp8": 8.9, "ModelOpt's fp8": 8.9, "mxfp4": 9.0, "fp4": 10.0, "nf4": _NEVER}),
    # `validate_environment` of transformers' quantisers, which otherwise widen the weights, and bitsandbytes' README.
    "transformers": Support(0, "gfx900", {"nf4": 6.0, "mxfp4": 7.5, "fp8": 8.9, "ModelOpt's fp8": 8.9, "fp4": 10.0}),
}


def check_support(
    rank: Rank, device: Device, workload: Workload, generation: Generation, is_calibrated: bool = False
) -> None:
    """Raise a `GpucastError` if the engine would not start, and name what would.

    Whoever has calibrated the engine on this GPU has a release that runs there, so only the split is then checked.
    """
    engine = generation.engine
    if not is_calibrated and (fault := _fault(engine, rank, device, workload)):
        others = [other for other in _SUPPORT if not _fault(other, rank, device, workload)]
        raise GpucastError(f"{fault} " + (f"It runs under {' or '.join(others)}." if others else "Take other weights."))
    config = rank.config
    if (quantisation := config.quantisation) and config.gpus > 1:
        check_groups(rank.step.paged, quantisation, config.runtime, config.gpus, not config.whole_experts)


def _fault(engine: Engine, rank: Rank, device: Device, workload: Workload) -> str | None:
    support, serves = _SUPPORT[engine], engine != "transformers"
    # An engine can quantise its share as it loads it, but cannot cut weights that bitsandbytes has already packed.
    is_packed = workload.weights is None and any(each.library == "bitsandbytes" for each in rank.schemes)
    if serves and is_packed and workload.gpus > 1:
        return f"{engine} does not support dividing a checkpoint of bitsandbytes among GPUs."
    if device.vendor == "AMD":
        is_older = not support.oldest_amd or _number(device.compute_capability) < _number(support.oldest_amd)
        return f"{engine} does not run on AMD's {device.name}." if is_older else None
    if device.vendor != "NVIDIA" or not device.compute_capability:
        return None
    capability = float(device.compute_capability)
    has = f"and the {device.name} has {device.compute_capability}."
    if capability < support.least_capability:
        return f"{engine} does not run on this GPU: it needs a compute capability of {support.least_capability}, {has}"
    if serves and workload.precision == "bf16" and not device.bf16_tflops:
        return f"{engine} does not support the precision bf16 on the {device.name}, which lacks it. Give fp16."
    for scheme in rank.schemes:
        if (least := support.formats.get(kind := _kind(scheme), 0)) == _NEVER:
            return f"{engine} does not support {kind} weights."
        if capability < least:
            return f"{engine} does not support {kind} weights here: they need a compute capability of {least}, {has}"
        if serves and scheme.activations == "int8" and capability >= _BLACKWELL:  # CUTLASS's kernel refuses to launch
            return f"{engine} does not support int8 activations on Blackwell GPUs such as the {device.name}."
    return None


def _kind(scheme: Scheme) -> str:
    return {"mxfp4": "mxfp4", "modelopt": f"ModelOpt's {scheme.format}"}.get(scheme.library, scheme.format)


def _number(target: str) -> float:
    """AMD numbers its targets in hexadecimal. One that a spec file leaves out is taken to be new."""
    digits = target.removeprefix("gfx")
    return int(digits, 16) if digits and set(digits) <= set("0123456789abcdef") else math.inf
