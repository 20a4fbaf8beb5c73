"""The flags and the output of the commands that answer with rows."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.options import check_picture
from gpucast.errors import GpucastError
from gpucast.io.files import write_atomically
from gpucast.io.text import printable

if TYPE_CHECKING:
    from gpucast.report.decisions import Decision

Plot = Annotated[Path | None, typer.Option(help="Draw the rows in this .png, .svg or .pdf file.")]
Out = Annotated[Path | None, typer.Option(help="Also write the rows to this .csv or .json file, or as an .html page.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def check_outputs(as_csv: bool, as_json: bool, out: Path | None, plot: Path | None, prices: Path | None) -> None:
    """Before the work, which a slip here should not waste."""
    if as_csv and as_json:
        raise GpucastError("Give --csv or --json, not both.")
    if out and out.suffix.lower() not in (".csv", ".json", ".html"):
        raise GpucastError(f"The name of --out must end in .csv, .json or .html, not {out}.")
    if out and prices and out.resolve() == prices.resolve():
        raise GpucastError(f"{out} is the price file. Write to another file.")
    if plot:
        check_picture(plot)


def json_text(value: object) -> str:
    """JSON has no infinity, so a wait without a bound is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def write_rows(decision: "Decision", as_csv: bool, as_json: bool, out: Path | None, plot: Path | None) -> None:
    from gpucast.report.sweep import sweep_csv

    def page() -> str:
        from gpucast.report.decision_page import decision_page

        return decision_page(decision)

    found = decision.table
    formats = {".json": lambda: json_text(found.rows) + "\n", ".csv": lambda: sweep_csv(found), ".html": page}
    if as_json or as_csv:
        print(formats[".json" if as_json else ".csv"](), end="")
        for warning in found.warnings:  # the table has its own place for them
            print(printable(warning), file=sys.stderr)
    else:
        print(decision.sheet(None).text())
    if out:
        write_atomically(out, formats[out.suffix.lower()]())
    if plot:
        write_atomically(plot, decision.picture(plot.suffix))
