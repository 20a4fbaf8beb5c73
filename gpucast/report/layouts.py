"""The layouts that fit, as a table for people."""

import shlex
from collections.abc import Mapping
from typing import Any

from gpucast.forecast.choice import Row, StepChoice
from gpucast.forecast.grid import Table
from gpucast.forecast.layouts import FURTHER_DEGREES, LAYOUT_COLUMNS, SEARCHED
from gpucast.forecast.phrases import duration, figure_text, gpus_text, keywords_text, model_text, nodes_text
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.nodes import known_instance
from gpucast.io.text import printable
from gpucast.report.sweep import NUMBERS, energy_columns, note_numbers
from gpucast.report.text_table import aligned
from gpucast.schema import keywords_of

_OF_THE_CHOICE = [each.name for each in keywords_of(StepChoice)]
_HEADINGS = {"tensor_parallel": "tensor", "pipeline_parallel": "pipeline", "data_parallel": "data"}
_HEADINGS |= {"expert_parallel": "expert", "context_parallel": "context", "virtual_stages": "virtual"}
_HEADINGS |= {"sequence_parallel": "sequence", "accumulate": "passes", "epoch_s": "epoch"}
_HEADINGS |= {"peak_allocated_bytes": "allocated", "cost_per_epoch": "cost"}
# Near the limit every layout fills the device with the allocator's cache, and only what is allocated tells them apart.
_FORMATS = NUMBERS | {"epoch_s": duration, "peak_allocated_bytes": NUMBERS["peak_device_bytes"]}


def layouts_table(found: Table, top: int, question: Mapping[str, Any]) -> str:
    """The `top` best, and the command that predicts the first. `question` holds the keywords that were given."""
    rows, best, varied = shown_layouts(found, top), found.rows[0], cluster_columns(found)
    rate = "tokens_per_s" if best["tokens_per_s"] else "samples_per_s"
    cost = "cost_per_epoch" if best["epoch_s"] else "cost_per_million_samples"
    numbers = ["latency_ms", "latency_range_ms", rate, "mfu", "peak_allocated_bytes", "epoch_s", cost]
    numbers += energy_columns(found)
    formats = {name: _FORMATS.get(name, figure_text) for name in numbers if any(row[name] is not None for row in rows)}
    notes: dict[str, int] = {}
    asked = [name for name in LAYOUT_COLUMNS if name not in FURTHER_DEGREES or any(row[name] > 1 for row in rows)]
    asked = [*varied, *asked, *(name for name in ("tight", "calibrated") if any(row[name] for row in rows))]
    cells = [[*(_HEADINGS.get(name, name) for name in (*asked, *formats)), "notes"]]
    for row in rows:
        layout = [("no", "yes")[value] if isinstance(value := row[name], bool) else str(value or "-") for name in asked]
        figures = ["-" if row[name] is None else text(row[name]) for name, text in formats.items()]
        cells.append([*layout, *figures, note_numbers(row, notes)])
    right = set(cells[0]) - {"gpu", "instance", "precision", "sequence", "strategy", "recompute", "notes"}
    right -= {"tight", "calibrated"}
    count = f"{len(found.rows):,} layouts fit" if len(found.rows) > 1 else "One layout fits"
    times_ms = [row["latency_ms"] for row in found.rows]
    if varied:
        count += ". These are the best on each cluster, and the first is"
    elif found.rows[1:]:
        count += f", and the slowest takes {figure_text(max(times_ms) / min(times_ms))} times as long as the fastest"
    lines = [
        *layouts_title(found),
        *aligned(cells if notes else [line[:-1] for line in cells], right).split("\n"),
        *(f"{number}: {text}" for text, number in notes.items()),
        f"{count}:",
        f"  {_predict_command(best, question)}",
        *[f"Under the framework {best['framework']}:"] * bool(best["launch"]),
        *(f"  {line}" for line in (best["launch"] or "").splitlines()),
        *(f"Warning: {warning}" for warning in found.warnings),
    ]
    return "\n".join(map(printable, lines))


def cluster_columns(found: Table) -> list[str]:
    """Those in which the clusters of the layouts differ."""
    return [name for name in ("gpu", "instance", "gpus", "precision") if len({row[name] for row in found.rows}) > 1]


def shown_layouts(found: Table, top: int) -> list[Row]:
    """The first of them. Several clusters are each shown by their best, since one would otherwise fill the table."""
    varied, best = cluster_columns(found), dict[object, Row]()
    for index, row in enumerate(found.rows):
        best.setdefault(tuple(row[name] for name in varied) or index, row)
    return list(best.values())[:top]


def layouts_title(found: Table) -> list[str]:
    """What all the layouts share."""
    row, varied = found.rows[0], cluster_columns(found)
    step = [row["mode"], *[row["precision"]] * ("precision" not in varied), f"global batch {row['global_batch']:,}"]
    settings = {name: value for name, value in row["settings"].items() if name != "context_exchange"}
    details = [model_text(row), keywords_text(settings), not varied and nodes_text(row)]
    where = "" if varied else f" on {gpus_text(row)}"
    return [f"{row['model']}{where}: {', '.join(step)}", "; ".join(map(str, filter(None, details)))]


def _predict_command(row: Row, question: Mapping[str, Any]) -> str:
    usual = {"tensor_parallel": 1, "pipeline_parallel": 1, "strategy": "ddp", "recompute": "none"}
    usual |= dict.fromkeys(FURTHER_DEGREES, 1)
    gpu = next((name for name in question["gpu"] if name.lower() != "all" and _names(name, row)), row["gpu"])
    keywords = {name: value for name, value in question.items() if name not in _OF_THE_CHOICE} | {"gpu": gpu}
    keywords |= {name: row[name] for name in ("gpus", "mode", "precision", "global_batch", *SEARCHED)}
    if row["context_parallel"] > 1:
        keywords["context_exchange"] = row["settings"]["context_exchange"]
    words = ["gpucast", "predict", row["model"]]
    for name, value in keywords.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False and each != usual.get(name):
                words += [f"--{name.replace('_', '-')}", *[str(each)] * (each is not True)]
    return shlex.join(words)


def _names(gpu: str, row: Row) -> bool:
    instance = known_instance(gpu)
    return (instance and instance.node.instance) == row["instance"] and find_device(gpu).name == row["gpu"]
