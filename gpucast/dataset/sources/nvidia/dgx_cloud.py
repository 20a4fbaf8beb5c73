"""The DGX Cloud benchmarks. A table has a column for each number of GPUs, in BF16 or in FP8.

A run's layout is spread over the table's heading, its column's heading, further rows, and a table above it.
"""

import re
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Rows
from gpucast.dataset.sources.nvidia.runs import UNKNOWN_ADAPTERS, recipe_of, tuned_run

_RELEASES = {"5f23b67": "dgx-cloud-25.02", "c5c765f": "dgx-cloud-25.05"}
# By words in a table's heading: the model and its tokens.
_MODELS = {
    "Grok": ("grok-1", 8192),
    "NeMo Megatron": ("gpt3-175b", 2048),
    "15b": ("nemotron-15b", 4096),
    "340b": ("nemotron-340b", 4096),
    "405b": ("nemo-llama-405b", 8192),
    "8b Finetuning": ("llama-3.1-8b", 4096),
    "70b Finetuning": ("llama-3.1-70b", 4096),
    "8b": ("llama-3.1-8b", 8192),
    "70b": ("llama-3.1-70b", 8192),
}
_STEP_TIME = "Training step time (seconds per step)"
Cells = dict[str, str]


def read(file: PinnedFile) -> Rows:
    tables = list(_tables(file.path.read_text("utf-8")))
    layouts = [dict(zip(head, row, strict=True)) for head, *rows in tables if "SeqLen" in head for row in rows]
    for (title, *columns), *rows in tables:
        if not any(row[0] == _STEP_TIME for row in rows):
            continue
        for number, column in enumerate(columns, 1):
            cells = {row[0]: row[number] for row in rows} | dict(re.findall(r"(\w+)=(\w+)", column))
            yield (
                UNKNOWN_ADAPTERS if "LORA" in title else _run(_RELEASES[file.commit[:7]], title, column, cells, layouts)
            )


def _tables(text: str) -> Iterator[list[list[str]]]:
    """The rows are ragged, and some lack their first bar."""
    for table in re.findall(r"^\|.*\n\|[-:| ]+\n(?:.*\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.strip("| ").split("|")] for line in table.splitlines())
        yield [head, *rows]


def _run(system: str, title: str, column: str, cells: Cells, layouts: list[Cells]) -> Measurement:
    ((gpus, gpu),) = re.findall(r"(\d+)x? (H100|GB200)", column)
    model, seq_len = next(found for words, found in _MODELS.items() if words in title)
    # One heading has PP=41 for 1. The fine-tuning tables give no micro-batch, and only one of 1 would fit.
    heading = {"MBS": "1"} | dict(re.findall(r"(\w+)=(\w+)", title.replace("PP=41", "PP=1")))
    layout = heading | _listed_layout(layouts, title, gpu, gpus, cells) | cells
    layers = {"num_hidden_layers": int(layout["Layers"])} if model in ("grok-1", "nemo-llama-405b") else {}
    return tuned_run(
        system,
        recipe_of(model, int(layout.get("SeqLen", seq_len)), **layers),
        "H100-SXM" if gpu == "H100" else gpu,
        int(gpus),
        {"ETP": layout["TP"]} | layout,  # the earlier release could only split each expert as it split the rest
        1000 * float(cells[_STEP_TIME]),
        precision="mixed-fp8" if "FP8" in title else "mixed-bf16",
    )


def _listed_layout(layouts: list[Cells], title: str, gpu: str, gpus: str, cells: Cells) -> Cells:
    """Where both kinds of GPU have a layout for as many GPUs, the H100's has the more stages."""
    found = [
        each
        for each in layouts
        if each["GPUs"] == gpus and each.get("Size", "") in title and each["GBS"] == cells.get("GBS", each["GBS"])
    ]
    by_depth = sorted(found, key=lambda each: (int(each["PP"]), int(each["TP"])))
    return by_depth[-1 if gpu == "H100" else 0] if found else {}
