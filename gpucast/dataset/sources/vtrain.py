"""The runs that the simulator vTrain was checked against: GPT under Megatron on 2 to 512 A100 GPUs, in many layouts.

The run scripts are not published. The schedule, the network and the cluster's recomputation are those of the
simulator's configs. Those also recompute on one node, but the simulator skips that on a pipeline's last stage, and the
times show none on any stage: with it, the widest layers would run near the GPU's best matmul rate, softmax and all.
"""

import csv

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import gpt_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Timing

# Each file's system and recomputation.
_SYSTEMS = {"data/ground_truth_single.csv": ("node", "none"), "data/ground_truth_multi.csv": ("cluster", "full")}
_GPU = "A100-SXM4-80GB"  # inferred: the largest runs of both files need more than 40 GB
# Megatron's defaults. It pads the vocabulary to a multiple of 128, and by up to 2% more under tensor parallelism.
_VOCABULARY, _DROPOUT = 50304, 0.1
_TIMING = Timing(even_stages=True, overlapped_gradients=False)


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        for row in csv.DictReader(file.path.read_text("utf-8-sig").splitlines()):
            yield _measurement(row, *_SYSTEMS[file.name])


def _measurement(row: dict[str, str], system: str, recompute: str) -> Measurement:
    layers, hidden, heads, seq_len = (
        int(row[column]) for column in ("# layers", "hidden size", "attention heads", "sequence length")
    )
    return Measurement(
        source=SOURCE.name,
        system=system,
        recipe=gpt_recipe(
            layers,
            hidden,
            heads,
            seq_len,
            "explicit",
            dropout=_DROPOUT,
            vocab_size=_VOCABULARY,
            activation_function="gelu_pytorch_tanh",  # one kernel, like Megatron's
        ),
        workload=training_workload(
            micro_batch=int(row["micro batch"]),
            global_batch=int(row["global batch"]),
            gpus=int(row["# GPUs"]),
            network="infiniband-800g",
            tensor_parallel=int(row["tensor parallelism"]),
            pipeline_parallel=int(row["pipeline parallelism"]),
            framework="megatron",
            precision="mixed-fp16",
            optimizer="adamw-fused",
            recompute=recompute,
            fused_kernels=True,
        ),
        device=find_device(_GPU),
        timing=_TIMING,
        latency_ms=float(row["iteration time (ms)"]),
    )


SOURCE = Source(name="vtrain", repositories=("VIA-Research/vTrain",), read=read, holds="language-training")
