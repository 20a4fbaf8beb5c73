"""MosaicML's LLM Foundry: MPT models from 125M to 70B parameters under FSDP, on 8 to 512 A100 or H100 GPUs."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import gpt_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.io.document_tables import markdown_rows
from gpucast.workload import Timing

# Layers, hidden size and heads.
_MODELS = {
    "125m": (12, 768, 12),
    "350m": (24, 1024, 16),
    "760m": (24, 1536, 12),
    "1b": (24, 2048, 16),
    "3b": (32, 2560, 20),
    "7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "30b": (48, 7168, 56),
    "70b": (80, 8192, 64),
}
# That the GPUs are SXM parts is inferred. The H100's network is not stated, and is taken to be the usual one.
_CLUSTERS = {
    "a100_40gb": ("A100-SXM4-40GB", "roce-1600g"),
    "a100_80gb": ("A100-SXM4-80GB", "roce-1600g"),
    "h100_80gb": ("H100-SXM", "infiniband-3200g"),
}
_STRATEGIES = {"FULL_SHARD": "fsdp", "SHARD_GRAD_OP": "zero2"}


def read(files: list[PinnedFile]) -> Rows:
    seen = set()
    for heading, row in _rows(files):
        run = tuple(cell for column, cell in row.items() if column != "Model TFLOP")  # which the older file lacks
        yield LeftOut("repeated in the newer file") if run in seen else _measurement(heading, row)
        seen.add(run)


def _rows(files: list[PinnedFile]) -> Iterator[tuple[str, dict[str, str]]]:
    for file in files:
        yield from markdown_rows(file.path.read_text("utf-8"))


def _measurement(heading: str, row: dict[str, str]) -> Measurement:
    gpu, network = _CLUSTERS[row["GPU"]]
    # Both of Composer's presets gather 16-bit weights. PURE also reduces in 16 bits, and marks the oldest runs.
    is_pure = row["MP Mode"] == "PURE"
    season = "2023-spring" if is_pure else "2024-winter" if "Large Scale" in heading else "2023-autumn"
    has_flash_attn_2 = season == "2024-winter" and row["Model"] not in ("13b", "30b", "70b")
    return Measurement(
        source=SOURCE.name,
        system=f"{gpu}/{season}",
        recipe=gpt_recipe(
            *_MODELS[row["Model"]], int(row["SeqLen (T)"]), dropout=0.0, vocab_size=50368, activation_function="gelu"
        ),
        workload=training_workload(
            micro_batch=int(row["MicroBatchSize"]),
            global_batch=int(row["GlobalBatchSize"]),
            gpus=int(row["# GPUs"]),
            network=network,
            precision="mixed-fp8" if "fp8" in row["Precision"] else "mixed-bf16",
            strategy=_STRATEGIES[row["Sharding Strategy"]],
            recompute="full" if row["Activation Checkpointing"] == "True" else "none",
            fused_kernels=True,  # of which this model has only the loss
        ),
        device=find_device(gpu),
        timing=Timing(
            torch_version="1.13" if is_pure else "2.1",
            loader=True,
            float32_gradients=not is_pure,
            early_attention=not has_flash_attn_2,
        ),
        # The rate in samples is cut down to a whole number.
        latency_ms=1000 * int(row["GlobalBatchSize (T)"]) / int(row["Throughput (T/s)"]),
        parameters=int(row["NumParams"]),
    )


SOURCE = Source(name="llm-foundry", repositories=("mosaicml/llm-foundry",), read=read, holds="language-training")
