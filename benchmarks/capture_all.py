"""Capture every timm and torchvision model and a set of transformers architectures.

    python benchmarks/capture_all.py results.jsonl [--train-every 10] [--sample 100 --seed 0]

Every model is captured for inference, and every tenth for training too (all of transformers, detection, segmentation
and video). The sample that is trained is also traced at its real batch, to check the graph that claims to serve every
batch. Run it again to go on after a stop. `--sample` takes that many of the cases at random.
"""

import argparse
import collections
import json
import random
import statistics
import time
from pathlib import Path

import torchvision

from gpucast import GpucastError
from gpucast.capture.trace.capture import capture, capture_module
from gpucast.models.load import load_example
from gpucast.models.names import list_image_models
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

TRANSFORMERS = """albert bart bert clip convnext deberta-v2 dinov2 distilbert falcon gemma2 gpt2 gpt_neox llama mistral
    mixtral modernbert opt phi3 qwen2 qwen3_moe reformer roberta swin switch_transformers t5 vit wav2vec2 whisper"""
BATCH = 2


def cases(train_every):
    classifiers = {f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)}
    names = (
        [f"transformers:{name}" for name in TRANSFORMERS.split()]
        + list_image_models("torchvision:*")
        + list_image_models("*")
    )
    for index, name in enumerate(names):
        yield name, "infer"
        if index % train_every == 0 or (":" in name and name not in classifiers and "quantized" not in name):
            yield name, "train"


def totals(graph):
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    return [sum(getattr(k, field).at(BATCH) for k in kernels) for field in ("flops", "read_bytes", "written_bytes")]


def run(name, mode):
    workload = Workload(batch=BATCH, mode=mode, precision="amp-fp16")
    start = time.process_time()
    try:
        example = load_example(Recipe(model=name), BATCH, mode == "train")
        graph = capture(example, workload, scalable=True)
    except GpucastError as error:
        return {"error": str(error)}
    row = {
        "seconds": time.process_time() - start,
        "nodes": len(graph.nodes),
        "every_batch": graph.only_batch is None,
        "unknown": sorted({kernel.op for kernel in graph.kernels if not kernel.known}),
    }
    if mode == "train" and graph.only_batch is None:
        pairs = zip(
            totals(graph), totals(capture_module(example.module, example.args, example.kwargs, workload)), strict=True
        )
        row["batch_error"] = max(abs(general / exact - 1) for general, exact in pairs)
    return row


def summarise(rows):
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["model"].rpartition(":")[0] or "timm", row["mode"]].append(row)
    for (library, mode), group in sorted(groups.items()):
        done = [row for row in group if "error" not in row]
        if not done:
            print(f"{library} {mode}: 0 of {len(group)} captured")
            continue
        print(
            f"{library} {mode}: {len(done)} of {len(group)} captured, "
            f"{sum(row['every_batch'] for row in done)} for every batch; "
            f"median {statistics.median(row['seconds'] for row in done):.2f} s; "
            f"at most {max(row['nodes'] for row in done):,} nodes"
        )
    print(f"The captures took {sum(row.get('seconds', 0) for row in rows):,.0f} s of processor time.")
    print("Unknown operators:", dict(collections.Counter(op for row in rows for op in row.get("unknown", ()))))
    errors = [(row["batch_error"], row["model"]) for row in rows if "batch_error" in row]
    print(f"Largest differences from a trace at the real batch, of {len(errors)}:", sorted(errors)[-3:])
    for row in rows:
        if "error" in row:
            print(row["mode"], row["error"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--train-every", type=int, default=10)
    parser.add_argument("--sample", type=int, help="How many cases to run. Default: all.")
    parser.add_argument("--seed", type=int, default=0, help="Which sample.")
    options = parser.parse_args()
    chosen = list(cases(options.train_every))
    if options.sample is not None:
        chosen = random.Random(options.seed).sample(chosen, min(options.sample, len(chosen)))
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = [json.loads(line) for line in lines]
    seen = {(row["model"], row["mode"]) for row in rows}
    with options.results.open("a", buffering=1) as results:
        for name, mode in chosen:
            if (name, mode) not in seen:
                rows.append({"model": name, "mode": mode, **run(name, mode)})
                results.write(json.dumps(rows[-1]) + "\n")
    summarise(rows)


if __name__ == "__main__":
    main()
