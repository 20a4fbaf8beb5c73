"""The layouts that fit, as a table for people."""

import shlex
from collections.abc import Mapping
from typing import Any

from gpucast.forecast.choice import Row, StepChoice
from gpucast.forecast.grid import Table
from gpucast.forecast.layouts import FURTHER_DEGREES, LAYOUT_COLUMNS, SEARCHED
from gpucast.forecast.phrases import figure_text, gpus_text, keywords_text, model_text, nodes_text
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.nodes import known_instance
from gpucast.report.sheet import Sheet, with_notes
from gpucast.report.sweep import energy_columns
from gpucast.schema import keywords_of

_OF_THE_CHOICE = [each.name for each in keywords_of(StepChoice)]
_OFTEN_UNUSED = dict.fromkeys(FURTHER_DEGREES, 1) | {"sequence_parallel": False}  # with the value that says so


def layouts_sheet(found: Table, top: int, question: Mapping[str, Any], most: int | None = None) -> Sheet:
    """The `top` best or the first `most`, and the command that predicts the first. `question` holds the keywords."""
    best, varied = found.rows[0], cluster_columns(found)
    rows, notes = with_notes(found.rows[:most] if most else shown_layouts(found, top))
    rate = "tokens_per_s" if best["tokens_per_s"] else "samples_per_s"
    cost = "cost_per_epoch" if best["epoch_s"] else "cost_per_million_samples"
    # Near the limit the allocator's cache fills every layout's device, and only what is allocated tells them apart.
    numbers = ["latency_ms", "latency_range_ms", rate, "mfu", "peak_allocated_bytes", "epoch_s", cost]
    numbers = [name for name in (*numbers, *energy_columns(found)) if any(row[name] is not None for row in rows)]
    asked = [
        name
        for name in LAYOUT_COLUMNS
        if name not in _OFTEN_UNUSED or any(row[name] > _OFTEN_UNUSED[name] for row in rows)
    ]
    verdicts = ["fits"] * any(row["tight"] for row in rows) + ["calibrated"] * any(row["calibrated"] for row in rows)
    count = f"{len(found.rows):,} layouts fit" if len(found.rows) > 1 else "One layout fits"
    times_ms = [row["latency_ms"] for row in found.rows]
    if varied:
        count += ". The first is" if most else ". These are the best on each cluster, and the first is"
    elif found.rows[1:]:
        count += f", and the slowest takes {figure_text(max(times_ms) / min(times_ms))} times as long as the fastest"
    below = [
        *notes,
        f"{count}:",
        f"  {_predict_command(best, question)}",
        *[f"Under the framework {best['framework']}:"] * bool(best["launch"]),
        *(f"  {line}" for line in (best["launch"] or "").splitlines()),
        *(f"Warning: {warning}" for warning in found.warnings),
    ]
    return Sheet(layouts_title(found), [*varied, *asked, *numbers, *verdicts, *["notes"] * bool(notes)], rows, below)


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
