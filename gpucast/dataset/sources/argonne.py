"""Argonne's LLM-Inference-Bench: one timer around a static batch, under vLLM and TensorRT-LLM of 2024."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import first_runs, model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Engine, Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import WeightFormat, Workload

# The device, and the version of vLLM on it. The parts and the version on the A100 and H100 are inferred.
_DEVICES = {
    "Nvidia A100 GPU": ("A100-SXM4-40GB", "0.5"),
    "Nvidia H100 GPU": ("H100-SXM", "0.5"),
    "Nvidia GH200 GPU": ("GH200", "0.5.3"),
    "AMD MI250 GPU": ("MI250-GCD", "0.6.1"),
    "AMD MI300X GPU": ("MI300X", "0.6.1"),
}
_ENGINES: dict[str, Engine] = {"vLLM": "vllm", "TensorRT-LLM": "tensorrt-llm"}
_WEIGHTS: dict[str, WeightFormat | None] = {"fp16": None, "fp8": "fp8", "int8": "int8"}
# By folder. The main table comes first, so that it is its run of a repeated set-up that is kept.
_TABLES = {"Plots": "main", "Fig_21": "prefill", "Fig_1_b": "lengths", "Fig_3": "formats"}
_LENGTHS_TABLE_RAN_ON = {"Hardware": "Nvidia A100 GPU", "Framework": "TensorRT-LLM"}
_USUAL_COLUMNS = {
    "model_name": "Model",
    "tp_size": "Num of Hardware",
    "max_input_length": "Input Length",
    "max_output_len": "Output Length",
    "batch_size": "Batch Size",
    "latency": "Latency",
}
_LEAST_TOKEN_MS = 3.0
# The 64 GB dies that a model's weights need. Rows on fewer must have counted cards.
_MI250_DIES = {"Mixtral-8x7B-v0.1": 2, "Llama-2-70b-hf": 3, "Meta-Llama-3-70B": 3, "Qwen2-72B": 3}


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    by_folder = {PurePosixPath(file.name).parent.name: file for file in files}
    yield from first_runs(
        _measurement(table, {_USUAL_COLUMNS.get(column, column): cell for column, cell in row.items()})
        for folder, table in _TABLES.items()
        for row in by_folder.pop(folder).csv_rows()
    )
    for file in by_folder.values():
        yield LeftOut("a table of power, whose times are mostly the main table's", len(file.csv_rows()))


def _measurement(table: str, row: dict[str, Any]) -> Measurement | LeftOut:
    row = _LENGTHS_TABLE_RAN_ON | row
    if row["Hardware"] not in _DEVICES or row["Framework"] not in _ENGINES:
        return LeftOut("another engine, or a device that is no NVIDIA or AMD GPU")
    (gpu, vllm_version), engine = _DEVICES[row["Hardware"]], _ENGINES[row["Framework"]]
    device, model, gpus = find_device(gpu), row["Model"].rpartition("/")[2], int(row["Num of Hardware"])
    prompt, output = (int(row.get(f"{side} Length") or row["Input Output Length"]) for side in ("Input", "Output"))
    weights, cache = re.findall(r"= (\w+)", row.get("kv_cache_dtype", "")) or ("fp16", "fp16")
    latency_ms = 1000 * float(row["Latency"])

    if latency_ms < _LEAST_TOKEN_MS * output:
        return LeftOut("generation stopped early")
    if model == "DeciLM-7B":
        return LeftOut("a model of no library")
    if cache == "int8":
        return LeftOut("an int8 cache, which gpucast does not model")
    if cache == "fp8" and not device.fp8_tflops:
        return LeftOut("an fp8 cache on the A100, which ran a fallback kernel")
    if (model, gpu, engine) == ("Mistral-7B-v0.1", "H100-SXM", "vllm") and output > 1:
        return LeftOut("Mistral under vLLM on the H100, which ran a fallback kernel")
    if gpu == "MI250-GCD" and gpus < _MI250_DIES.get(model, 1):
        return LeftOut("fewer MI250 dies than the weights need")

    version = vllm_version if engine == "vllm" else "0.11.0"
    return Measurement(
        # AMD's software was untuned, and the MI250's count is doubtful.
        source=SOURCE.name if device.vendor == "NVIDIA" else f"{SOURCE.name}-amd",
        system=f"{gpu}/{engine}-{version}",
        **model_keys(model),
        workload=Workload(
            batch=int(row["Batch Size"]),
            precision="fp16",
            weights=_WEIGHTS[weights],
            gpus=gpus,
            link="nvlink" if gpus > 1 else None,
        ),
        device=device,
        generation=Generation(
            prompt_tokens=prompt,
            output_tokens=output,
            engine=engine,
            engine_version=version,
            kv_cache="fp8" if cache == "fp8" else None,
        ),
        table=table,
        latency_ms=latency_ms,
        first_token_ms=latency_ms if output == 1 else None,
    )


SOURCE = Source(name="argonne", repositories=("argonne-lcf/LLM-Inference-Bench",), read=read, holds="generation")
