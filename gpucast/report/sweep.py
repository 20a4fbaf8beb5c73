"""The rows of a sweep or of generation as a table for people, and as CSV."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gpucast.forecast.choice import Row
from gpucast.forecast.grid import Table
from gpucast.forecast.phrases import (
    ABOVE_LINEAR,
    figure_text,
    is_above_linear,
    keywords_text,
    limit_text,
    share_text,
    value_text,
)
from gpucast.io.tables import csv_text
from gpucast.io.text import printable
from gpucast.report.text_table import aligned

NUMBERS: dict[str, Callable[[Any], str]] = {
    "latency_ms": figure_text,
    "latency_range_ms": lambda ends: " to ".join(map(figure_text, ends)),
    "samples_per_s": figure_text,
    "tokens_per_s": figure_text,
    "mfu": share_text,
    "scaling_efficiency": "{:.0%}".format,
    "exposed_communication_ms": figure_text,
    "epoch_s": figure_text,
    "peak_device_bytes": lambda size: f"{size / 2**30:,.1f} GiB",
    "cost_per_million_samples": figure_text,
    "cost_per_epoch": figure_text,
}
_GENERATION_NUMBERS = (
    *("first_token_ms", "token_ms", "token_range_ms", "tokens_per_s", "tokens_per_s_per_gpu"),
    *("cost_per_million_tokens", "max_batch"),
)
_FORMATS = NUMBERS | {"token_range_ms": NUMBERS["latency_range_ms"], "max_batch": "{:,}".format}
_VERDICTS: dict[str, Callable[[Any], str]] = {
    "fits": lambda fits: "yes" if fits else "NO",
    "limit": limit_text,
    "pareto": lambda is_on_front: "*" * is_on_front,
    "calibrated": lambda is_calibrated: "yes" if is_calibrated else "no",
}


def setting_columns(sweep: Table) -> list[str]:
    """The columns that say what was asked."""
    return sweep.columns[: sweep.columns.index("settings")]


def energy_columns(table: Table) -> list[str]:
    """A table for people shows the energy only where it is ranked by it."""
    names = "power_w", "energy_per_sample_j", "energy_per_token_j", "epoch_energy_kwh"
    return [name for name in names if name in table.columns and table.rank == "energy"]


def sweep_csv(sweep: Table) -> str:
    """An interval takes two columns, and the parts of the memory or of a token's time are left to JSON."""

    def flat(row: Row) -> Row:
        cells: Row = {}
        for name, value in row.items():
            if "_range_" in name:
                cells[name.replace("range", "low")], cells[name.replace("range", "high")] = value or (None, None)
            elif name == "settings":
                cells[name] = keywords_text(value or {})
            elif name not in ("memory_bytes", "token_parts_ms"):
                cells[name] = " ".join(value or ()) if name == "warnings" else value
        return {name: printable(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}

    if not sweep.rows:
        return ",".join(flat(dict.fromkeys(sweep.columns))) + "\n"
    return csv_text([flat(row) for row in sweep.rows])


def sweep_table(sweep: Table, numbers: Sequence[str] = ()) -> str:
    """What all rows share stands above the table, and warnings and failures below it. `numbers` are the columns."""
    good = [row for row in sweep.rows if row["error"] is None]
    lines = (
        rows_table(good, setting_columns(sweep), [*(numbers or _numbers(good)), *energy_columns(sweep)]) if good else []
    )
    failures = Counter((row["model"], row["error"]) for row in sweep.rows if row["error"])
    lines += sweep.warnings
    lines += [f"Failed: {model} ({count} of the rows): {error}" for (model, error), count in failures.items()]
    return "\n".join(map(printable, lines))


def _numbers(rows: Sequence[Row]) -> list[str]:
    """A language model's rate is shown in tokens, and only one has its utilisation shown."""
    hidden = ["samples_per_s"] if all(row["tokens_per_s"] for row in rows) else ["mfu"]
    if all(row["gpus"] == 1 for row in rows):
        hidden += ["scaling_efficiency", "exposed_communication_ms"]
    return [name for name in NUMBERS if name not in hidden]


def rows_table(rows: Sequence[Row], settings: list[str], numbers: Sequence[str]) -> list[str]:
    """The lines of a table whose columns are those of `settings` that vary, and those of `numbers` that have values."""
    shared, varied = shared_and_varied(rows, settings)
    numbers = [name for name in numbers if any(row[name] is not None for row in rows)]
    notes: dict[str, int] = {}
    verdicts = ["fits", "limit", *["pareto"] * (not all(row.get("pareto", True) for row in rows))]
    verdicts += ["calibrated"] * any(row["calibrated"] for row in rows)
    cells = [[*varied, *numbers, *verdicts, "notes"]]
    for row in rows:
        above_linear = "scaling_efficiency" in numbers and is_above_linear(row["scaling_efficiency"])
        cells.append(
            [
                *("-" if (value := _asked(row, name)) in (None, "") else value_text(value) for name in varied),
                *("-" if row[name] is None else _FORMATS.get(name, figure_text)(row[name]) for name in numbers),
                *("tight" if name == "fits" and row.get("tight") else _VERDICTS[name](row[name]) for name in verdicts),
                note_numbers(row, notes, *[ABOVE_LINEAR] * above_linear),
            ]
        )
    if not notes:
        cells = [line[:-1] for line in cells]
    counts = [name for name in varied if all(isinstance(_asked(row, name), int | None) for row in rows)]
    table = aligned(cells, right={*numbers, *counts}).split("\n")
    return [*[shared] * bool(shared), *table, *(f"{number}: {text}" for text, number in notes.items())]


def note_numbers(row: Row, notes: dict[str, int], *more: str) -> str:
    """The numbers of the row's warnings, which are added to `notes` as they first occur."""
    warnings = [text.replace(f"the {row['gpu']}", "this GPU") for text in row["warnings"][not row["fits"] :]]
    return ",".join(str(notes.setdefault(text, len(notes) + 1)) for text in (*warnings, *more))


def shared_and_varied(rows: Sequence[Row], settings: list[str]) -> tuple[str, list[str]]:
    """What all rows have in common, as text, and the names of the keywords in which they differ."""
    if all(row["gpus"] == 1 for row in rows):
        settings = [name for name in settings if name not in ("gpus", "link", "network", "strategy")]
    shared, varied = {}, []
    for name in dict.fromkeys([*settings, *(name for row in rows for name in row["settings"])]):
        values = {value_text(value): value for row in rows if (value := _asked(row, name)) is not None}
        # A link or a network is missing only from rows that have no use for one.
        is_partial = name not in ("link", "network", "gpus_per_node") and any(_asked(row, name) is None for row in rows)
        if len(values) > 1 or (values and is_partial):
            varied.append(name)
        elif values and (value := values.popitem()[1]) is not False:
            shared[name] = value
    return keywords_text(shared), varied


def _asked(row: Row, name: str) -> Any:
    return row[name] if name in row else row["settings"].get(name)


def generation_table(table: Table, limited: Sequence[str] = ()) -> str:
    """`limited` are the columns that the limits test."""
    rows = [row for row in table.rows if row["error"] is None]
    numbers = [*_GENERATION_NUMBERS]
    if all(row["gpus"] * row["replicas"] == 1 for row in rows):
        numbers.remove("tokens_per_s_per_gpu")
    if any(row["request_rate"] for row in rows):
        numbers = [
            "first_token_ms",
            *(limited or ["first_token_p99_ms"]),
            "token_ms",
            "token_range_ms",
            "max_request_rate",
        ]
        numbers += ["cost_per_million_tokens", "cost_per_month"]
    return sweep_table(table, list(dict.fromkeys([*numbers, *limited])))
