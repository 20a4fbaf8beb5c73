"""The cases whose measurement would tell `calibrate` the most about a device."""

import itertools
from typing import NamedTuple

import numpy as np

from gpucast.errors import GpucastError
from gpucast.gnn.encode import encode
from gpucast.gnn.setting import Setting
from gpucast.graph.backend import Backend
from gpucast.graph.lifetimes import Lifetimes
from gpucast.hardware.device import Device
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.predictor.predictor import Predictor
from gpucast.profiling.plan import PLAN_VERSION
from gpucast.workload import Mode, PrecisionName, Workload

SUGGESTED_CASES = 20
# Between them: dense, grouped and depthwise convolutions, attention, matmuls, and many small kernels.
_MODELS = (
    *("resnet50", "resnet18", "vgg16", "resnext50_32x4d", "regnety_016", "densenet121", "mobilenetv3_large_100"),
    *("efficientnet_b0", "convnext_tiny", "vit_base_patch16_224", "vit_tiny_patch16_224"),
    *("swin_tiny_patch4_window7_224", "mixer_b16_224", "poolformer_s12"),
)
_MODES: tuple[Mode, ...] = ("infer", "train")
_MAX_STEP_MS = 1000
_MAX_MEMORY_SHARE = 0.7
_NUDGE = 0.05
# The noise of a log time, against the spread of a term before any measurement.
_NOISE_TO_PRIOR = 0.3


class Suggestion(NamedTuple):
    model: str
    mode: Mode
    precision: PrecisionName
    batch: int


def plan_text(cases: list[Suggestion]) -> str:
    groups = (
        f'[[group]]\nmodels = "{c.model}"\nmode = "{c.mode}"\nprecision = "{c.precision}"\nbatch = {c.batch}\n'
        for c in cases
    )
    return "\n".join([f"version = {PLAN_VERSION}\n", *groups])


def suggest_cases(predictor: Predictor, device: Device) -> list[Suggestion]:
    """Choose cases by a greedy D-optimal design: each has the least certain time, given those before it."""
    precisions: tuple[PrecisionName, ...] = (
        ("fp32", "amp-fp16") if device.fp16_tflops and not device.is_cpu else ("fp32",)
    )
    batches = (1, 4, 16) if device.is_cpu else (1, 16, 64, 256)
    cases, graphs, settings = [], [], []
    for model, mode, precision in itertools.product(_MODELS, _MODES, precisions):
        graph = build_graph(Recipe(model=model), Workload(mode=mode, precision=precision), backend=Backend.of(device))
        encoded, lifetimes = encode(graph), Lifetimes(graph)
        for batch in batches:
            needed_bytes = predictor.overhead.needed_bytes(lifetimes.peak(batch), device)
            # Batch norm cannot train on one sample.
            if needed_bytes < _MAX_MEMORY_SHARE * device.usable_memory_bytes and (batch > 1 or mode == "infer"):
                cases.append(Suggestion(model, mode, precision, batch))
                settings.append(Setting(device, Workload(batch=batch, mode=mode, precision=precision)))
                graphs.append(encoded)
    if not cases:
        raise GpucastError(f"None of the candidate cases fits in the {device.memory_gb:g} GB of the {device.name}.")

    ensemble, rows = predictor.ensemble.with_own_terms(device.name)
    network = ensemble.members[0]
    batch_of_cases = ensemble.collate(graphs, settings)
    nodes = network.embed_nodes(batch_of_cases)
    step_ms = network.step_ms(batch_of_cases, nodes)
    slopes = []
    hardware, host = (network.weights[name][row] for name, row in rows.items())
    for terms, index in [*((hardware, index) for index in range(len(hardware))), (host, 0)]:
        terms[index] += _NUDGE
        slopes.append(np.log(network.step_ms(batch_of_cases, nodes) / step_ms) / _NUDGE)
        terms[index] -= _NUDGE
    sensitivity = np.array(slopes, float).T

    count = min(SUGGESTED_CASES, len(cases))
    open_cases = step_ms <= max(_MAX_STEP_MS, np.sort(step_ms)[count - 1])
    information, chosen = np.eye(len(slopes)) * _NOISE_TO_PRIOR**2, []
    for _ in range(count):
        variance = (sensitivity * np.linalg.solve(information, sensitivity.T).T).sum(1)
        best = int(np.where(open_cases, variance, -1).argmax())
        information += np.outer(sensitivity[best], sensitivity[best])
        open_cases[best] = False
        chosen.append(best)
    return [cases[index] for index in sorted(chosen)]
