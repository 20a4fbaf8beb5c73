"""How the tables of `sweep`, `layouts` and `generation` are shown. The plots are imported late, being slow to load."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpucast.forecast.choice import GenerationChoice
from gpucast.forecast.grid import Table
from gpucast.report.layouts import layouts_sheet
from gpucast.report.sheet import Sheet
from gpucast.report.sweep import generation_sheet, sweep_sheet


class Decision(NamedTuple):
    table: Table
    sheet: Callable[[int | None], Sheet]  # of the first so many rows; with None, of those that the terminal shows
    picture: Callable[[str], bytes]  # as a file with this suffix


def of_sweep(table: Table) -> Decision:
    return Decision(table, lambda most: sweep_sheet(table, most), _plot("sweep_plot:sweep_picture", table))


def of_generation(table: Table, choice: GenerationChoice) -> Decision:
    limited = [limit.column for limit in choice.limits]
    picture = _plot("generation_plot:generation_picture", table)
    return Decision(table, lambda most: generation_sheet(table, most, limited), picture)


def of_layouts(table: Table, top: int, question: Mapping[str, Any]) -> Decision:
    """`question` holds the keywords that were given."""
    picture = _plot("layouts_plot:layouts_picture", table, top)
    return Decision(table, lambda most: layouts_sheet(table, top, question, most), picture)


def _plot(function: str, *arguments: object) -> Callable[[str], bytes]:
    return lambda suffix: pkgutil.resolve_name(f"gpucast.report.{function}")(*arguments, suffix)
