"""Many rows at once, as Arrow columns, so that a table of millions never becomes Python objects."""

import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

# Rows with the same text in this column are sampled together, and that text seeds their draw.
SAMPLE_GROUP = "sample_group"


def timing_columns(latency_ms: Any, **keys: Any) -> pa.Table:
    """Return a row for each of `latency_ms`. Each of `keys` is a column of that length, or one value for every row."""
    times = pa.array(latency_ms, pa.float64())
    return pa.table({"latency_ms": times} | {key: _column(value, len(times)) for key, value in keys.items()})


def operator_columns(operator: str, config: Mapping[str, Any], latency_ms: Any, **keys: Any) -> pa.Table:
    """Timings of `op:OPERATOR`, one row for each of `latency_ms`.

    Args:
        operator: One of those in `gpucast.capture.ops.one_node`.
        config: Its arguments, each a column or one value for every row.
        latency_ms: The times.
        keys: Other keys of the measurement, likewise. `source`, `system`, `gpu` and `table` are needed.
    """
    model = f"op:{operator}"
    text = _json_objects(config, len(latency_ms))
    return timing_columns(latency_ms, model=model, architecture=model, family=model, config=text, **keys)


def with_sample_group(table: pa.Table) -> pa.Table:
    """Unless an importer says otherwise, each of its tables is sampled on each GPU."""
    if SAMPLE_GROUP in table.column_names:
        return table
    return table.append_column(SAMPLE_GROUP, compute.binary_join_element_wise(table["table"], table["gpu"], "/"))


def compact(table: pa.Table) -> pa.Table:
    """The table with each distinct text stored once."""
    columns = [column.dictionary_encode() if column.type == pa.string() else column for column in table.columns]
    return pa.table(columns, table.column_names)


def sample(table: pa.Table, per_group: int, seed: int) -> pa.Table:
    """At most `per_group` rows of each sample group of a compact table. Groups and rows keep their order."""
    groups = table[SAMPLE_GROUP].combine_chunks()
    codes = groups.indices.to_numpy()
    by_group = np.argsort(codes, kind="stable")
    chosen = []
    for rows in sorted(np.split(by_group, np.flatnonzero(np.diff(codes[by_group])) + 1), key=lambda rows: rows[0]):
        draw = random.Random(f"{seed}/{groups[rows[0]].as_py()}")
        chosen.append(rows[sorted(draw.sample(range(len(rows)), min(per_group, len(rows))))])
    return table.drop_columns(SAMPLE_GROUP).take(np.concatenate(chosen))


def _column(value: Any, rows: int) -> pa.Array:
    column = pa.repeat(value, rows) if np.isscalar(value) else pa.array(value)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.cast(pa.string()) if column.type == pa.large_string() else column


def _json_objects(values: Mapping[str, Any], rows: int) -> pa.Array:
    """Return, for each row, what `json.dumps(values, sort_keys=True)` gives."""
    members = []
    for key in sorted(values):
        column = _column(values[key], rows)
        quote = '"' if column.type == pa.string() else ""
        members.append(compute.binary_join_element_wise(f"{json.dumps(key)}: ", column.cast(pa.string()), "", quote))
    return compute.binary_join_element_wise("{", compute.binary_join_element_wise(*members, ", "), "}", "")
