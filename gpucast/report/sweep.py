"""The rows of a sweep or of generation as a table for people, and as CSV."""

from collections import Counter
from collections.abc import Sequence

from gpucast.forecast.choice import Row
from gpucast.forecast.grid import Table
from gpucast.forecast.phrases import ABOVE_LINEAR, is_above_linear, keywords_text, value_text
from gpucast.io.tables import csv_text
from gpucast.io.text import printable
from gpucast.report.sheet import Sheet, asked_value, with_notes

_STEP_NUMBERS = (
    *("latency_ms", "latency_range_ms", "samples_per_s", "tokens_per_s", "mfu", "scaling_efficiency"),
    *("exposed_communication_ms", "epoch_s", "peak_device_bytes", "cost_per_million_samples", "cost_per_epoch"),
)
_GENERATION_NUMBERS = (
    *("first_token_ms", "token_ms", "token_range_ms", "tokens_per_s", "tokens_per_s_per_gpu"),
    *("cost_per_million_tokens", "max_batch"),
)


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


def sweep_sheet(sweep: Table, most: int | None = None) -> Sheet:
    """A language model's rate is shown in tokens, and only one has its utilisation shown."""
    rows = [row for row in sweep.rows if row["error"] is None]
    hidden = ["samples_per_s"] if all(row["tokens_per_s"] for row in rows) else ["mfu"]
    hidden += ["scaling_efficiency", "exposed_communication_ms"] * all(row["gpus"] == 1 for row in rows)
    hidden += ["cost_per_million_samples"] * all(row["epoch_s"] for row in rows)
    return _sheet(sweep, rows[:most], [name for name in _STEP_NUMBERS if name not in hidden])


def generation_sheet(table: Table, most: int | None = None, limited: Sequence[str] = ()) -> Sheet:
    """`limited` are the columns that the limits test."""
    rows, numbers = [row for row in table.rows if row["error"] is None], [*_GENERATION_NUMBERS]
    if all(row["gpus"] * row["replicas"] == 1 for row in rows):
        numbers.remove("tokens_per_s_per_gpu")
    if any(row["request_rate"] for row in rows):
        numbers = ["first_token_ms", *(limited or ["first_token_p99_ms"]), "token_ms", "token_range_ms"]
        numbers += ["max_request_rate", "cost_per_million_tokens", "cost_per_month", "max_batch"]
    return _sheet(table, rows[:most], list(dict.fromkeys([*numbers, *limited])))


def _sheet(table: Table, rows: Sequence[Row], numbers: Sequence[str]) -> Sheet:
    """Its columns are the keywords that vary, and those of `numbers` that have values."""
    shared, varied = shared_and_varied(rows, setting_columns(table))
    numbers = [name for name in (*numbers, *energy_columns(table)) if any(row[name] is not None for row in rows)]
    rows, notes = with_notes(
        rows,
        lambda row: [ABOVE_LINEAR] * ("scaling_efficiency" in numbers and is_above_linear(row["scaling_efficiency"])),
    )
    verdicts = ["fits", "limit", *["pareto"] * (not all(row["pareto"] for row in rows))]
    verdicts += ["calibrated"] * any(row["calibrated"] for row in rows) + ["notes"] * bool(notes)
    failures = Counter((row["model"], row["error"]) for row in table.rows if row["error"])
    failed = [f"Failed: {model} ({count} of the rows): {error}" for (model, error), count in failures.items()]
    return Sheet([shared] * bool(shared), [*varied, *numbers, *verdicts], rows, [*notes, *table.warnings, *failed])


def shared_and_varied(rows: Sequence[Row], settings: list[str]) -> tuple[str, list[str]]:
    """What all rows have in common, as text, and the names of the keywords in which they differ."""
    if all(row["gpus"] == 1 for row in rows):
        settings = [name for name in settings if name not in ("gpus", "link", "network", "strategy")]
    shared, varied = {}, []
    for name in dict.fromkeys([*settings, *(name for row in rows for name in row["settings"])]):
        values = {value_text(value): value for row in rows if (value := asked_value(row, name)) is not None}
        # A link or a network is missing only from rows that have no use for one.
        is_partial = name not in ("link", "network", "gpus_per_node") and any(
            asked_value(row, name) is None for row in rows
        )
        if len(values) > 1 or (values and is_partial):
            varied.append(name)
        elif values and (value := values.popitem()[1]) is not False:
            shared[name] = value
    return keywords_text(shared), varied
