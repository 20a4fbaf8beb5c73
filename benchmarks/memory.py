"""Predicted memory against PyTorch's FSDP tracker, milabench's device memory and JimZeyuYang's largest batches.

    python benchmarks/memory.py [fsdp] [device] [batches]

Each of milabench's models is scored by an overhead fitted without its rows. The largest batches are fitted to nowhere.
"""

import bisect
import sys

import numpy as np
import pandas as pd
import transformers
from fsdp_tracker import tracked_peak

from gpucast.dataset.load import load_measurements
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.architectures import find_architecture
from gpucast.models.build import build_graph
from gpucast.parallel.rank_memory import parallel_memory
from gpucast.training.corpus import build_corpus
from gpucast.training.overhead import fit_overhead, memory_cases
from gpucast.workload import MAX_BATCH, Workload


def fsdp(name="llama-3-8b", gpus=8, seq_len=4096):
    architecture = find_architecture(name)
    config = transformers.AutoConfig.for_model(architecture.model_type, **architecture.fields, use_cache=False)
    tracked = tracked_peak(
        lambda: transformers.AutoModelForCausalLM.from_config(config),
        lambda model: model.model.layers,
        lambda model, tokens: model(tokens, labels=tokens).loss,
        (1, seq_len),
        gpus,
    )
    workload = Workload(mode="train", precision="mixed-bf16", gpus=gpus, strategy="fsdp")
    predicted = parallel_memory(build_graph(architecture.recipe(seq_len=seq_len), workload), workload)
    print(
        f"{name} on {gpus} GPUs at {seq_len:,} tokens: {predicted.allocated_bytes / 2**30:.1f} GiB allocated, and "
        f"{tracked['Total'] / 2**30:.1f} GiB by PyTorch's tracker"
    )


def device_memory(cases):
    table = pd.DataFrame({"model": case.row.recipe.model, "gpu": case.row.device.name} for case in cases)
    for model, own in table.groupby("model"):
        overhead = fit_overhead([case for case in cases if case.row.recipe.model != model])
        table.loc[own.index, "error"] = [100 * cases[index].error(overhead) for index in own.index]
    print(table.groupby("gpu")["error"].agg(rows="size", mape=lambda error: error.abs().mean(), bias="median").round(1))
    print(f"Device memory: {table['error'].abs().mean():.1f}% mean error on {len(table)} rows")


def largest_batch(row, overhead):
    """The source ran inference with autograd on, which keeps what the forward pass of a training step does."""
    graph = build_graph(row.recipe, Workload(batch=2, mode="train", optimizer="none"))
    if graph.only_batch:
        return None
    lifetimes = Lifetimes(graph, forward_only=True)
    return bisect.bisect_right(
        range(1, MAX_BATCH),
        row.device.usable_memory_bytes,
        key=lambda batch: overhead.needed_bytes(lifetimes.peak(batch), row.device),
    )


def largest_batches(rows, overhead):
    errors = [100 * (batch / row.max_batch - 1) for row in rows if (batch := largest_batch(row, overhead)) is not None]
    print(
        f"Largest batch: {np.abs(errors).mean():.1f}% mean error, {np.median(np.abs(errors)):.1f}% median error and "
        f"{np.median(errors):+.1f}% median bias, on {len(errors):,} of {len(rows):,} rows. "
        f"{np.mean(np.array(errors) > 10):.1%} are over 10% too large."
    )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["fsdp", "device", "batches"]
    if "fsdp" in parts:
        fsdp()
    if "device" in parts or "batches" in parts:
        measured = memory_cases(build_corpus(load_measurements(["milabench"])))
    if "device" in parts:
        device_memory(measured)
    if "batches" in parts:
        largest_batches([row for row in load_measurements(["jimzeyuyang"]) if row.max_batch], fit_overhead(measured))
