"""Megatron-Bridge's summaries: the same hundred or so settings through nine releases, as tokens per second and GPU."""

import re
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows
from gpucast.dataset.sources.nvidia.runs import UNKNOWN_ADAPTERS, UNKNOWN_MODEL, recipe_of, step_ms_of, tuned_run
from gpucast.io.document_tables import markdown_rows

_RATE = "Tokens / sec / GPU"
_MODELS = {
    "LLAMA3_8B": "llama-3.1-8b",
    "LLAMA3_70B": "llama-3.1-70b",
    "LLAMA3.1_405B": "llama-3.1-405b",
    "DeepSeekV3": "deepseek-v3",
    "GPT OSS 120B": "gpt-oss-120b",
    "Qwen3_30B_a3B": "qwen3-30b-a3b",
    "Qwen3_235B_a22B": "qwen3-235b-a22b",
}


def read(file: PinnedFile) -> Rows:
    for release, task, row in _rows(file.path.read_text("utf-8")):
        for variant in _variants(row):
            yield UNKNOWN_ADAPTERS if task == "LoRA" else _result(release, variant)


def _rows(text: str) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Each row with its release and its task. A table's heading is one more of its columns, Model or System."""
    for release, page in re.findall(r"^## ([\d.]+) NeMo Container(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL):
        for task, section in re.findall(r"^### (\S+)(.*?)(?=^### |\Z)", page, re.MULTILINE | re.DOTALL):
            for heading, row in markdown_rows(section):
                column, _, cell = heading.partition(": ")
                yield release, task, {column: cell, "Precision": "FP8"} | row  # the first release has only FP8


def _variants(row: dict[str, str]) -> Iterator[dict[str, str]]:
    """A second rate in brackets is that of a second recipe, whose other cells are in brackets where they differ."""
    parts = {column: cell.removesuffix(")").split(" (") for column, cell in row.items()}
    for which in (0, -1)[: len(parts[_RATE])]:
        yield {column: both[0 if column == "Model" else which] for column, both in parts.items()}


def _result(release: str, row: dict[str, str]) -> Measurement | LeftOut:
    if row["Precision"] == "NVFP4":
        return LeftOut("trained in 4-bit floats")
    if row["Model"] == "Kimi_K2":
        return LeftOut("the optimizer is Muon")
    if row["Model"] not in _MODELS:
        return UNKNOWN_MODEL
    if any("gpt-oss-note" in cell for cell in row.values()):
        return LeftOut("its authors mark it as a known regression")
    gpu, gpus, seq_len = row["System"].removeprefix("DGX-"), int(row["#-GPUs"]), int(row["Sequence Length"])
    if row["EP"].isdigit() and int(row["EP"]) * int(row["PP"]) > gpus:
        return LeftOut("its degrees need more GPUs than it had")
    return tuned_run(
        f"bridge-{release}",
        recipe_of(_MODELS[row["Model"]], seq_len),
        "H100-SXM" if gpu == "H100" else gpu,
        gpus,
        row,
        step_ms_of(float(row[_RATE]), int(row["GBS"]), seq_len, gpus),
        precision="mixed-bf16" if row["Precision"] == "BF16" else "mixed-fp8",
        strategy="zero1" if row.get("FSDP", "0") == "0" else "fsdp",
    )
