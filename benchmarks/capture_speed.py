"""Capture against FlopCounterMode on the same meta module, and at ten times the usual depth.

    python benchmarks/capture_speed.py

Times are processor time, the least of three. Before each capture, what the process has memoised is forgotten.
"""

import resource
import time
import tracemalloc

import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from gpucast.graph import tracer
from gpucast.graph.capture import capture, capture_module
from gpucast.graph.models import load_example
from gpucast.graph.recipe import Recipe
from gpucast.workload import Workload

LLAMA_70B = (
    '{"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80, '
    '"num_key_value_heads": 8}'
)
IMAGES = torch.empty(8, 3, 224, 224, device="meta")


def seconds(action, *args):
    times = []
    for _ in range(3):
        tracer._known_calls.clear()
        start = time.process_time()
        action(*args)
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(action, *args):
    tracer._known_calls.clear()
    tracemalloc.start()
    action(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def build(name, **options):
    with torch.device("meta"):
        return timm.create_model(name, **options).eval()


def count_flops(model):
    with FlopCounterMode(display=False), torch.no_grad():
        model(IMAGES)


def capture_step(model, mode="infer", scalable=False):
    capture_module(model, (IMAGES,), {}, Workload(batch=len(IMAGES), mode=mode), scalable)


def main():
    for name in ("resnet50", "vit_base_patch16_224", "convnext_tiny", "mobilenetv3_large_100"):
        model = build(name)
        counter, one, every = (
            seconds(count_flops, model),
            *(seconds(capture_step, model, "infer", s) for s in (False, True)),
        )
        print(
            f"{name}: FlopCounterMode {counter * 1e3:.0f} ms; one batch {one / counter:.2f}x; every batch {every / counter:.2f}x"
        )
    usual, deep = (build("vit_base_patch16_224", depth=depth) for depth in (12, 120))
    for mode in ("infer", "train"):
        time_ratio, memory_ratio = (
            cost(capture_step, deep, mode) / cost(capture_step, usual, mode) for cost in (seconds, peak_bytes)
        )
        print(f"ViT-B with 120 layers against 12, {mode}: time {time_ratio:.1f}x, Python memory {memory_ratio:.1f}x")
    start = time.process_time()
    example = load_example(Recipe(model="transformers:llama", config=LLAMA_70B, seq_len=4096), 1, training=True)
    graph = capture(example, Workload(mode="train", precision="amp-bf16"), scalable=True)
    print(
        f"Llama with {graph.parameters / 1e9:.0f} billion parameters, train: {time.process_time() - start:.1f} s; "
        f"the process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    main()
