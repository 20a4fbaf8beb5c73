"""KernelBench's float32 baselines, eager and compiled, for the problems that can be rebuilt without its code."""

import json
from collections.abc import Mapping
from dataclasses import replace

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source, operator_recipe
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

_IMAGES = {"batch": 16, "channels": 64, "size": 256}
_FIRST_LAYER = {"batch": 16, "in_channels": 3, "out_channels": 64, "size": 256}
# By level and number, each problem's recipe and batch.
_OPERATORS = {
    "level1/1": (operator_recipe("matmul", m=2048, k=2048, n=2048), 1),
    "level1/2": (operator_recipe("matmul", m=1024, k=4096, n=2048), 1),
    "level1/3": (operator_recipe("bmm", groups=128, m=128, k=256, n=512), 1),
    "level1/5": (operator_recipe("mulu", rows=16384, width=4096), 1),
    "level1/6": (operator_recipe("matmul", m=256, k=131072, n=256), 1),
    "level1/7": (operator_recipe("matmul", m=16384, k=32, n=16384), 1),
    "level1/8": (operator_recipe("matmul", m=8205, k=2949, n=5921), 1),
    "level1/9": (operator_recipe("matmul", m=16384, k=16, n=16384), 1),
    "level1/10": (operator_recipe("matmul", m=16384, k=2048, n=768), 1),
    "level1/11": (operator_recipe("matmul", m=2097152, k=256, n=768), 1),
    "level1/13": (operator_recipe("matmul", m=4096, k=4096, n=4096), 1),
    "level1/33": (operator_recipe("batch_norm", **_IMAGES), 1),
    "level1/34": (operator_recipe("instance_norm", **_IMAGES), 1),
    "level1/35": (operator_recipe("group_norm", **_IMAGES, groups=8), 1),
    "level1/63": (operator_recipe("conv", **_FIRST_LAYER, kernel=3), 1),
    "level1/87": (operator_recipe("conv", **_FIRST_LAYER, kernel=1), 1),
}
# The benchmark never calls `eval()`, which matters only to the batch norms. The other networks that it names are not
# the usual ones.
_NETWORKS = {
    "level3/9": (Recipe(model="torchvision:resnet18", size=224, eval_mode=False), 2),
    "level3/10": (Recipe(model="torchvision:resnet101", size=224, eval_mode=False), 10),
    "level3/11": (Recipe(model="torchvision:vgg16", size=224), 10),
    "level3/12": (Recipe(model="torchvision:vgg19", size=224), 10),
}
_POWER_LIMITS_W = {"L40S_matx3": 300.0}


def read_networks(files: list[PinnedFile]) -> Rows:
    return _read(files, ("level3",), _NETWORKS)


def read_operators(files: list[PinnedFile]) -> Rows:
    return _read(files, ("level1", "level2"), _OPERATORS)


def _read(files: list[PinnedFile], levels: tuple[str, ...], problems: Mapping[str, tuple[Recipe, int]]) -> Rows:
    for file in files:
        results = json.loads(file.path.read_bytes())
        for level in levels:
            for name, result in results[level].items():
                problem = f"{level}/{name.partition('_')[0]}"
                if result is None:
                    yield LeftOut("the run failed")
                elif problem not in problems:
                    yield LeftOut("only the benchmark's own code defines the problem")
                else:
                    yield _measurement(file, problem, *problems[problem], result)


def _measurement(file: PinnedFile, problem: str, recipe: Recipe, batch: int, result: Mapping) -> Measurement:
    system = file.name.split("/")[-2]
    device = find_device(result["hardware"])  # a cloud's folder mixes GPUs
    return Measurement(
        source="kernelbench",
        system=f"{system}/{device.name}",
        recipe=recipe,
        workload=Workload(batch=batch, compile="compile" in file.name),
        device=replace(device, tdp_w=_POWER_LIMITS_W.get(system, device.tdp_w)),
        timing=Timing(
            torch_version="" if device.architecture == "Blackwell" else "2.5.0",  # which does not run there
            cudnn_benchmark=False,
            launch="graph" if "reduce-overhead" in file.name else "eager",
        ),
        table=problem,
        latency_ms=result["mean"],
        spread_ms=result["std"],
    )


NETWORKS = Source(name="kernelbench", repositories=("ScalingIntelligence/KernelBench",), read=read_networks)
OPERATORS = replace(NETWORKS, read=read_operators, holds="operators")
