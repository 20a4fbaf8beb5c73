"""The leaderboard's subsets of a split's test rows."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable

from gpucast.dataset.folds import chip_of
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.splits import GPU_SPLITS, Run

DEVICE_BOUND_MS = 10.0
# The `table` of a run at this share of its measured capacity or more, where the wait hangs on the last few percent.
NEAR_CAPACITY, NEAR_CAPACITY_SHARE = "near-capacity", 0.8
# These chips have the most rows, and are also scored by their rows, whatever the source.
GPU_GROUPS = ("rtx5090", "hopper", "a6000", "t4")
_EXPERTS = re.compile(r'"num_experts_per_tok": [1-9]')
_CHIP_IN_SOURCE = re.compile(r"(chip-.+?-device-bound)/")
# A shorter kernel's time is largely that of its launch, or of the timer.
_LONG_KERNEL_MS = 0.05
_DTYPES = {
    **{"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"},
    **{"fp8-block": "fp8", "mxfp8": "fp8", "nvfp4": "fp4", "mxfp4": "fp4"},
}
# The arguments that give the format of a linear layer, a layer of experts, and attention.
_FORMAT_ARGUMENTS = ("quantise", "weights", "arithmetic")


def subsets(split: str, run: Run, row: Measurement, roofline_ms: float = 0.0) -> list[str]:
    """The subsets that a test row counts in. Those ending in `-speedup` score its ratio to the one-GPU row."""
    if split == "neusight" and row.workload.gpus > 1:
        return ["four-gpu"]
    names, chip, is_bound = ["all-rows", row.source], chip_of(row.device), roofline_ms >= DEVICE_BOUND_MS
    groups = [chip] if chip in GPU_GROUPS else []
    if row.source == "timm" and row.workload.mode == "infer" and not row.device.is_cpu:
        names.append("timm-gpu-infer")
    if split == "neusight" and row.family != "switch_transformers":
        names.append("no-switch")
    elif split == "family" and run.name == "fold1":
        names += [f"{name}-fold1" for name in names]
    elif split == "kernel":
        names += [*groups, *_kernel_subsets(row)]
    elif split in GPU_SPLITS:
        bound = [*(f"{group}-device-bound" for group in groups), f"chip-{chip}-device-bound/{row.source}"]
        names += groups + bound if is_bound else groups
    elif split == "source" and is_bound:
        names += [f"{name}-device-bound" for name in names]
    elif split in ("cluster", "scale"):
        names += ["all-rows-speedup", f"{row.source}-speedup"]
    return names


def generation_subsets(row: Measurement) -> list[str]:
    """The subsets that a row of generated tokens counts in, across its sources."""
    if not row.generation:
        return []
    is_rate = row.generation.request_rate is not None and row.table != NEAR_CAPACITY
    return ["experts"] * bool(_EXPERTS.search(row.recipe.config)) + ["rate"] * is_rate


def averaged_subsets(split: str, sources: Iterable[str], subsets: Iterable[str]) -> dict[str, list[str]]:
    """The subsets whose scores are the plain mean of other subsets' scores, each with those others and after them.

    Args:
        split: The name of the split.
        sources: Those of its test rows.
        subsets: All that `subsets` gave for its test rows.
    """
    sources = sorted(set(sources))
    suffix = {"family": "-fold1", "source": "-device-bound", "cluster": "-speedup", "scale": "-speedup"}.get(split, "")
    means = {f"all{suffix}": [source + suffix for source in sources] for suffix in ("", suffix)}
    if split in GPU_SPLITS:
        means |= {f"groups{suffix}": [group + suffix for group in GPU_GROUPS] for suffix in ("", "-device-bound")}
        chips = defaultdict(list)
        for name in subsets:
            if match := _CHIP_IN_SOURCE.match(name):
                chips[match[1]].append(name)
        means |= chips | {"chips-device-bound": list(chips)}
    return means


def is_reported(subset: str) -> bool:
    """A chip's rows in one source serve only that chip's mean. Many are too few to stand alone."""
    return not _CHIP_IN_SOURCE.match(subset)


def _kernel_subsets(row: Measurement) -> list[str]:
    kind, arguments = _kind(row.recipe.model.removeprefix("op:")), json.loads(row.recipe.config)
    narrow = [arguments[name] for name in _FORMAT_ARGUMENTS if arguments.get(name, "plain") != "plain"]
    dtype = narrow[0] if narrow else row.workload.numerics.arithmetic
    dtype = _DTYPES.get(dtype, dtype)
    names = [f"{kind}-{dtype}"]
    if kind == "matmul" and dtype in ("fp16", "bf16") and (row.latency_ms or 0) > _LONG_KERNEL_MS:
        names.append("matmul-16-bit-over-50us")
    return names


def _kind(operator: str) -> str:
    if operator in ("matmul", "bmm", "linear"):
        return "matmul"
    if operator in ("conv", "attention", "experts"):
        return operator
    return "norm" if operator.endswith("_norm") or operator in ("ln", "softmax") else "elementwise"
