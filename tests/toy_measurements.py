"""A small corpus for the leaderboard's tests. Its times follow a formula, and are never reported."""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import torch
from torch import nn

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import operator_recipe
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.training.corpus import build_corpus
from gpucast.workload import Workload

BATCH = 512
# Eleven distinct graphs. The last model is the first one again, under another name and in another family.
WIDTHS = (*range(512, 6144, 512), 512)
GPUS = ("T4", "RTX-A6000", "A100-SXM4-40GB", "V100S-PCIe-32GB")


def perceptron(width):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)), torch.empty(BATCH, width)


def forward_flops(width):
    return 2 * 2 * BATCH * width**2


def toy_row(number, gpu, gpus=1):
    width, device = WIDTHS[number], find_device(gpu)
    return Measurement(
        source="lab",
        system=gpu,
        recipe=Recipe(model="toy_measurements:perceptron", config=json.dumps({"width": width})),
        workload=Workload(batch=BATCH, mode="train", optimizer="sgd", gpus=gpus),
        device=device,
        architecture=f"perceptron{number}",
        family=f"kin{number}",
        latency_ms=(0.5 + 4 * forward_flops(width) / device.fp32_tflops / 1e9) * (1 + (gpus - 1) / 20),
    )


def toy_kernel(gpu, size=4096, precision="bf16", **config):
    recipe = operator_recipe("linear", m=size, n=size, k=size, bias=False, **config)
    return replace(
        toy_row(0, gpu), recipe=recipe, workload=Workload(batch=1, precision=precision), latency_ms=size / 2000
    )


@cache
def toy_corpus():
    single = build_corpus([toy_row(number, GPUS[0]) for number in range(len(WIDTHS))])
    assert not single.left_out
    cases = [*product(range(len(WIDTHS)), GPUS, [1]), *product([2, 7], GPUS[:3], [2, 16])]
    return replace(single, rows=[toy_row(*case) for case in cases], graphs=[single.graphs[case[0]] for case in cases])
