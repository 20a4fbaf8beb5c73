"""Graphs and plain one-GPU step times for the tests of the schedule."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from gpucast.capture.trace.capture import capture_module
from gpucast.factors import TYPICAL, Factors
from gpucast.graph.times import StepTime
from gpucast.hardware.catalogue import find_device
from gpucast.parallel.rank import RankStep
from gpucast.parallel.schedule import FACTORS, Schedule
from gpucast.workload import Workload

A100 = find_device("A100")
WIDTH, TOKENS, BLOCKS = 1024, 128, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


@functools.cache
def transformer(mode="train", scalable=True, batch=16):
    """Eight equal blocks of 12.6 million weights each."""
    with torch.device("meta"):
        module, x = nn.Sequential(*(Block() for _ in range(BLOCKS))), torch.empty(batch, TOKENS, WIDTH)
    return capture_module(module, (x,), {}, Workload(batch=batch, mode=mode), scalable=scalable)


def timer(graph):
    """A roofline at 100 TFLOP/s and 1 TB/s, on a host that is never the limit."""

    @functools.cache
    def time_step(batch):
        kernel_ms = [max(k.flops.at(batch) / 1e11, k.written_bytes.at(batch) / 5e8) for k in graph.kernels]
        kernel_of = np.array([node.kernel for node in graph.nodes])
        total_ms = float(np.array(kernel_ms)[kernel_of].sum())
        merged = {"merged": kernel_of, "merged_ms": np.array(kernel_ms), "merged_limit": np.zeros(len(kernel_ms), int)}
        merged |= {
            "merged_device_ms": np.array(kernel_ms),
            "merged_host_ms": np.full(len(kernel_ms), 0.01 / len(kernel_of)),
        }
        return StepTime(latency_ms=total_ms, device_ms=total_ms, host_ms=0.01, overlap_power=5, **merged)

    return time_step


def single_gpu_step(graph, workload, device=A100, **more):
    return RankStep(graph, device, workload, timer(graph)(workload.pipeline_batches[1]), **more)


def schedule_with(values, origin=TYPICAL, schedule=None):
    schedule = schedule or Schedule()
    return replace(schedule, factors=schedule.factors.with_values(values, origin))


@functools.cache
def random_schedule(seed):
    """Return factors and weights that a fit might have left."""
    random = np.random.default_rng(seed)
    weights = {name: values + random.normal(size=values.shape) for name, values in Schedule().weights.items()}
    term = {name: factor.spread and random.normal() for name, factor in FACTORS.items()}
    return Schedule(factors=Factors(FACTORS, {TYPICAL: term}), weights=weights)


# Without any loss or overhead.
IDEAL = schedule_with(
    {name: 1 if name.endswith(("_factor", "slowdown", "_growth", "_wait")) else 1e-9 for name in FACTORS}
)
