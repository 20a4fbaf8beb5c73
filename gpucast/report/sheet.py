"""Rows as people read them, in the terminal or on a page: each column's heading and each cell's text."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from gpucast.forecast.choice import Row
from gpucast.forecast.phrases import duration, figure_text, limit_text, money_text, share_text, value_text
from gpucast.generation import PERCENTILES
from gpucast.io.text import printable
from gpucast.report.text_table import aligned

TERMINAL_WIDTH = 120
_LEAST_FOLD = 6  # or a heading would take a line for each short word


class Column(NamedTuple):
    heading: str
    text: Callable[[Any], str] = figure_text


def _ends(ends: Sequence[float]) -> str:
    return " to ".join(map(figure_text, ends))


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f}"


FIGURES = {
    "latency_ms": Column("step ms"),
    "latency_range_ms": Column("90% interval", _ends),
    "samples_per_s": Column("samples/s"),
    "tokens_per_s": Column("tokens/s"),
    "tokens_per_s_per_gpu": Column("tokens/s per GPU"),
    "mfu": Column("MFU", share_text),
    "scaling_efficiency": Column("of linear", "{:.0%}".format),
    "exposed_communication_ms": Column("exposed ms"),
    "epoch_s": Column("run", duration),
    "peak_device_bytes": Column("device GiB", _gib),
    "peak_allocated_bytes": Column("allocated GiB", _gib),
    "cost_per_million_samples": Column("cost per 1M samples", money_text),
    "cost_per_epoch": Column("run cost", money_text),
    "first_token_ms": Column("first token ms"),
    "token_ms": Column("per token ms"),
    "token_range_ms": Column("90% interval", _ends),
    **{f"first_token_p{share}_ms": Column(f"first token p{share} ms") for share in PERCENTILES},
    **{f"token_p{share}_ms": Column(f"per token p{share} ms") for share in PERCENTILES},
    "max_request_rate": Column("most requests/s"),
    "max_batch": Column("room for requests", "{:,}".format),
    "cost_per_million_tokens": Column("cost per 1M tokens", money_text),
    "cost_per_month": Column("cost per month", money_text),
    "power_w": Column("W/GPU"),
    "energy_per_sample_j": Column("J/sample"),
    "energy_per_token_j": Column("J/token"),
    "epoch_energy_kwh": Column("run kWh"),
}
_VERDICTS = {
    "limit": Column("limit", limit_text),
    "pareto": Column("pareto", lambda is_on_front: "*" * is_on_front),
    "calibrated": Column("calibrated", lambda is_calibrated: "yes" if is_calibrated else "no"),
}
# A table that is too wide for the terminal loses these, the first ones first.
_DISPENSABLE = (
    *("exposed_communication_ms", "limit", "mfu", "tokens_per_s_per_gpu", "scaling_efficiency", "max_batch"),
    *("link", "network", "gpus_per_node", "model_class", "engine_version", "accumulate", "peak_device_bytes", "pareto"),
    *("data_parallel", "peak_allocated_bytes", "tokens_per_s", "samples_per_s", "max_request_rate"),
)
_SHORTER = {"accumulate": "passes", "virtual_stages": "virtual"}


def asked_value(row: Row, name: str) -> Any:
    return row[name] if name in row else row["settings"].get(name)


class Sheet(NamedTuple):
    above: list[str]  # what all rows share
    columns: list[str]
    rows: Sequence[Row]  # each with the numbers of its `notes`
    below: list[str]

    def heading(self, name: str) -> str:
        known = FIGURES.get(name) or _VERDICTS.get(name)
        return known.heading if known else _SHORTER.get(name, name.removesuffix("_parallel"))

    def cell(self, row: Row, name: str) -> str:
        value = asked_value(row, name)
        if name == "fits":
            return "tight" if row.get("tight") else "yes" if value else "NO"
        if value is None or (value == "" and name != "notes"):
            return "-"
        if known := FIGURES.get(name) or _VERDICTS.get(name):
            return known.text(value)
        return ("no", "yes")[value] if isinstance(value, bool) else value_text(value)

    def is_number(self, name: str) -> bool:
        return name in FIGURES or all(type(asked_value(row, name)) in (int, float, type(None)) for row in self.rows)

    def text(self) -> str:
        """A table that is too wide first folds its headings, and then leaves out the columns that matter least."""
        cells = {name: [printable(self.cell(row, name)) for row in self.rows] for name in self.columns}
        headings, left_out = {name: [self.heading(name)] for name in cells}, []

        def widths() -> dict[str, int]:
            return {name: max(map(len, (*headings[name], *own))) for name, own in cells.items()}

        def is_too_wide() -> bool:
            return sum(widths().values()) + 2 * (len(cells) - 1) > TERMINAL_WIDTH

        if self.rows and is_too_wide():
            for name, own in cells.items():
                words = self.heading(name).replace("_", " ")
                headings[name] = textwrap.wrap(words, max(_LEAST_FOLD, *map(len, (*words.split(), *own))))
        for name in _DISPENSABLE:
            if name in cells and is_too_wide():
                del cells[name], headings[name]
                left_out.append(self.heading(name))
        top = [*zip_longest(*(lines[::-1] for lines in headings.values()), fillvalue="")][::-1]
        right = [index for index, name in enumerate(cells) if self.is_number(name)]
        table = [aligned([*top, *zip(*cells.values(), strict=True)], right)] if self.rows else []
        width_note = [f"Left out for width: {', '.join(left_out)}. --out writes every column."] * bool(left_out)
        return "\n".join([*_folded(self.above), *table, *_folded([*width_note, *self.below])])


def with_notes(rows: Sequence[Row], more: Callable[[Row], list[str]] = lambda row: []) -> tuple[list[Row], list[str]]:
    """Return the rows with the numbers of their warnings as `notes`, and each distinct warning after its number."""
    numbers: dict[str, int] = {}
    noted = []
    for row in rows:
        warnings = [text.replace(f"the {row['gpu']}", "this GPU") for text in row["warnings"][not row["fits"] :]]
        own = (numbers.setdefault(text, len(numbers) + 1) for text in (*warnings, *more(row)))
        noted.append(row | {"notes": ",".join(map(str, own))})
    return noted, [f"{number}: {text}" for text, number in numbers.items()]


def _folded(lines: Sequence[str]) -> list[str]:
    """An indented line is a command or a setting, which stays whole so that it can be copied."""
    return [
        part
        for line in map(printable, lines)
        for part in (
            [line]
            if line.startswith(" ")
            else textwrap.wrap(line, TERMINAL_WIDTH, subsequent_indent="   ", break_on_hyphens=False)
        )
    ]
