"""Training runs side by side."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gpucast.report.text_table import aligned


def comparison_rows(errors: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    """A row for each setting, best first, with the mean over its seeds. `errors` is by run name, then by source."""
    by_setting = defaultdict(list)
    for name, by_source in errors.items():
        by_setting[re.sub(r"(^|,)seed=\d+", "", name).lstrip(",") or "default"].append(by_source)
    sources = list(dict.fromkeys(source for by_source in errors.values() for source in by_source))
    rows = []
    for setting, runs in by_setting.items():
        overall = [run["all"] for run in runs if "all" in run]
        row: dict[str, Any] = {"setting": setting, "seeds": len(runs)}
        row["seed_spread"] = round(statistics.stdev(overall), 2) if len(overall) > 1 else None
        for source in sources:
            row[source] = round(statistics.mean(run[source] for run in runs), 2) if source in runs[0] else None
        rows.append(row)
    return sorted(rows, key=lambda row: row.get("all") or 0)


def comparison_table(rows: list[dict[str, Any]]) -> str:
    cells = [list(rows[0]), *(["-" if value is None else str(value) for value in row.values()] for row in rows)]
    return aligned(cells)
