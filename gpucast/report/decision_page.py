"""A table of `sweep`, `layouts` or `generation` as one page, under its recommendation."""

import base64
from contextlib import suppress
from typing import Any

from gpucast.errors import GpucastError
from gpucast.forecast.choice import GenerationChoice, Rank, Row, StepChoice
from gpucast.forecast.grid import Table
from gpucast.forecast.phrases import duration, figure_text, gpus_text, keywords_text, money_text, range_text
from gpucast.report.decisions import Decision
from gpucast.report.page import render_page
from gpucast.report.sheet import FIGURES, Sheet, asked_value

MOST_ROWS = 2000  # a browser sorts no more without a wait
_MOST_SENTENCES = 6
_BEST: dict[Rank, str] = {
    "throughput": "highest throughput",
    "latency": "shortest time",
    "cost": "lowest cost",
    "energy": "least energy",
}
_SAID_OTHERWISE = ("model", "model_class", "gpu", "gpus", "instance", "replicas", "link", "network", "gpus_per_node")
_LEFT_UNSAID = (*_SAID_OTHERWISE, "engine_version", "data_parallel", "fits", "limit", "pareto", "calibrated", "notes")


def decision_page(decision: Decision, command: str = "", template: str = "decision.html") -> str:
    """Return the page. It loads nothing, and holds the `command` that gives its figures."""
    sheet, picture = decision.sheet(MOST_ROWS), ""
    with suppress(GpucastError):  # nothing fits, as the recommendation says
        picture = base64.b64encode(decision.picture(".svg")).decode()
    models = list(dict.fromkeys(row["model"] for row in decision.table.rows))
    return render_page(
        template,
        title=", ".join(models[:3]) + f" and {len(models) - 3:,} more" * (len(models) > 3) or "No answer",
        sentences=recommendations(decision.table, sheet),
        sheet=sheet,
        numbers={name: sheet.is_number(name) for name in sheet.columns},
        order=_order,
        picture=picture,
        command=command,
        left_out=sum(not row.get("error") for row in decision.table.rows) - len(sheet.rows),
    )


def recommendations(table: Table, sheet: Sheet) -> list[str]:
    """A sentence for each model, about its best row that runs. A tight one is the best only where all are."""
    choice = GenerationChoice if "token_ms" in table.columns else StepChoice
    rank, best = table.rank or "throughput", dict[str, Row]()
    rows = list(filter(choice.runs_at_once, table.rows))
    if not table.rank:
        rows.sort(key=lambda row: (bool(row.get("tight")), -row[choice.RANKED[rank]]))
    for row in rows:
        best.setdefault(row["model"], row)
    asked = [name for name in sheet.columns if name not in FIGURES and name not in _LEFT_UNSAID]
    sentences = [_sentence(row, rank, asked) for row in list(best.values())[:_MOST_SENTENCES]]
    return sentences or ["Nothing that was asked about fits in memory and meets the limits."]


def _sentence(row: Row, rank: Rank, asked: list[str]) -> str:
    settings = {name: value for name in asked if (value := asked_value(row, name)) not in (None, False, "none")}
    settings = {name: value for name, value in settings.items() if value != 1 or name in ("batch", "concurrency")}
    place = f"{row['replicas']:,} replicas of " if row.get("replicas", 1) > 1 else ""
    how = f", with {keywords_text(settings)}" * bool(settings)
    figures = _generation_figures(row) if "token_ms" in row else _step_figures(row)
    *first, last = filter(None, figures)
    tight = " Its memory is tight, so it may not fit." * bool(row.get("tight"))
    return (
        f"For the {_BEST[rank]}, run {row['model']} on {place}{gpus_text(row)}{how}. "
        f"Expect {', '.join(first)} and {last}.{tight}"
    )


def _step_figures(row: Row) -> list[Any]:
    rate = "tokens" if row["tokens_per_s"] else "samples"
    ends = row["epoch_s"] and [duration(row["epoch_s"] * ms / row["latency_ms"]) for ms in row["latency_range_ms"]]
    cost, unit = (row["cost_per_epoch"], "in all") if ends else (row["cost_per_million_samples"], "per million samples")
    return [
        f"a run of {duration(row['epoch_s'])} (90% interval {' to '.join(ends)})"
        if ends
        else f"a step of {range_text(row, 'latency_ms', 'ms')}",
        f"{figure_text(row[f'{rate}_per_s'])} {rate} a second",
        f"{row['peak_device_bytes'] / 2**30:,.1f} GiB on {'each' if row['gpus'] > 1 else 'the'} GPU",
        cost and f"a cost of {money_text(cost)} {unit}",
    ]


def _generation_figures(row: Row) -> list[Any]:
    is_service = row["request_rate"] and row["cost_per_month"]
    cost, unit = (row["cost_per_month"], "a month") if is_service else (row["cost_per_million_tokens"], "per million")
    return [
        f"the first token after {range_text(row, 'first_token_ms', 'ms')}",
        f"each later one after {range_text(row, 'token_ms', 'ms')}",
        f"{figure_text(row['tokens_per_s'])} tokens a second",
        cost and f"a cost of {money_text(cost)} {unit}",
    ]


def _order(row: Row, name: str) -> str:
    """The number by which a cell sorts, since its text may be in another unit than its neighbours'."""
    value = asked_value(row, name)
    return "" if value is None else str(value[0] if isinstance(value, tuple) else value).replace("inf", "Infinity")
