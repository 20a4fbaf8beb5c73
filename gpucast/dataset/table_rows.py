"""The rows of a hand-made table, as rows of the record."""

import re
from typing import Any

from gpucast.dataset.headings import CHOICE_COLUMNS, MS_PER_UNIT, TIME_COLUMNS, choice_values, is_off, times_of
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import CRAWLER_NOTES, GENERATION_KEYS, RULES
from gpucast.errors import GpucastError, check_count, check_number, suggest
from gpucast.io.tables import Row
from gpucast.io.text import FLAGS
from gpucast.schema import keywords_of
from gpucast.workload import MAX_BATCH, Workload

RATE_COLUMNS = ("samples_per_s", "tokens_per_s")
# Other ways to give a key of the record.
_DERIVED_COLUMNS = ("concurrency", "global_batch", *RATE_COLUMNS)
# The record's other times and its sizes in further units: the key, and what turns a value into the key's unit.
_SCALED_COLUMNS = {
    f"{key.removesuffix(own)}_{unit}": (key, factor)
    for own, units in (("_ms", MS_PER_UNIT), ("_bytes", {"mib": 2**20, "gib": 2**30}))
    for key in RULES
    for unit, factor in units.items()
    if key.endswith(own) and key not in TIME_COLUMNS and f"_{unit}" != own
}
_NOTES, _DATES = ("note", "comment", "remark"), ("date", "timestamp")
_FREE_COLUMN = re.compile(rf"({'|'.join(_NOTES + _DATES)}|unnamed|tail_).*|id|index|no|row|run")

# No model of timm or torchvision comes near these, on any GPU; one whose seconds were taken for milliseconds does.
_LEAST_STEP_MS = 0.1
_MOST_SAMPLES_PER_S = 2e6
_RANGE_MS = 1e-6, 1e9  # of any model at all


def is_stray(column: str, number: str) -> bool:
    """Whether the column is no place for this number, so that a comma has probably split it from the cell before."""
    if column.startswith(_DATES) or column.endswith("_bytes"):
        return len(number) < 4 and number != "0"
    if column in ("recompute", "weights") and number in ("0", "1"):
        return False
    return column.startswith(_NOTES) or column in (*CHOICE_COLUMNS, "source", "link", "network", "unit", "error")


def record_row(row: Row) -> dict[str, Any]:
    """The row as `from_row` takes it."""
    values: dict[str, Any] = {}
    for column in row.cells:
        if column not in TIME_COLUMNS and column not in ("unit", *_DERIVED_COLUMNS, *CRAWLER_NOTES):
            values |= {key: value for key, value in _values(row, column).items() if value is not None}
    values = times_of(row) | values
    if values.get("weights") in ("fp32", "fp16", "bf16"):  # which are not quantised
        values.setdefault("precision", values["weights"])
        del values["weights"]
    generates = row.text("concurrency") or any(key in values for key in GENERATION_KEYS)
    return _generation_row(row, values) if generates else _step_row(row, values)


def _values(row: Row, column: str) -> dict[str, Any]:
    """What one cell gives, by key."""
    kind, text = RULES[column].kind if column in RULES else str, row.text(column)
    if column in _SCALED_COLUMNS:
        key, factor = _SCALED_COLUMNS[column]
        if key in row.cells:
            raise GpucastError(f"{key} is given twice, once as {column}.")
        value = row.number(column)
        return {key: value and RULES[key].kind(min(value * factor, 2**63))}
    if column not in RULES and not column.startswith("env_"):
        if _FREE_COLUMN.fullmatch(column):
            return {}
        hint = suggest(column, [*RULES, *_SCALED_COLUMNS, *_DERIVED_COLUMNS])
        raise GpucastError(f"Unknown column {column!r}.{hint} Start its name with 'note' to have it ignored.")
    if not text or (column == "lora" and is_off(text)):
        return {}
    if column == "version" and row.text("engine") and "engine_version" not in row.cells:
        return {"engine_version": text}
    if column == "expert_parallel" and text.lower() in FLAGS and not text.isdecimal():
        return {column: row.flag(column)}  # for all of the row's GPUs
    if kind in (int, float, bool):
        return {column: {int: row.count, float: row.number, bool: row.flag}[kind](column)}
    if kind is tuple:  # perhaps as Python prints a list
        return {column: re.findall(r"[^\s,;\[\]()'\"]+", text) if column == "lora_targets" else text.split()}
    if column in CHOICE_COLUMNS:
        return choice_values(column, text)
    # timm and torchvision name their models in lower case; paths and hub ids keep theirs.
    return {column: text.lower() if column == "model" and _is_library_model(text.lower()) else text}


def _is_library_model(model: str) -> bool:
    return model.rpartition(":")[0] in ("", "timm", "torchvision")


def _step_row(row: Row, values: dict[str, Any]) -> dict[str, Any]:
    if (global_batch := row.count("global_batch")) is not None:
        workload = _divided(values)
        fills = "batch" in values and "accumulate" not in values
        whole = workload.with_passes_for(global_batch) if fills else workload.with_global_batch(global_batch)
        if values.get("batch", whole.batch) != whole.batch:
            raise GpucastError(f"global_batch is {global_batch:,}, but the other columns give {_samples(workload):,}.")
        values |= {key: getattr(whole, key) for key in ("batch", "accumulate", "micro_batches")}
    if "batch" not in values:
        raise GpucastError("The row has no batch.")
    rate, tokens_per_s = map(row.number, RATE_COLUMNS)
    if "latency_ms" not in values and not rate and tokens_per_s:
        if not values.get("seq_len"):
            raise GpucastError("tokens_per_s needs seq_len, or for generated tokens prompt_tokens and output_tokens.")
        rate = tokens_per_s / values["seq_len"]
    if "latency_ms" not in values and rate:
        values["latency_ms"] = 1000 * _samples(_divided(values)) / rate
    return values


def _divided(values: dict[str, Any]) -> Workload:
    """The part of the row's workload that says how many samples a step takes."""
    keys = (each.name for each in keywords_of(Workload, "batch", "mesh", "passes"))
    return Workload(**{key: values[key] for key in keys if values.get(key) is not None})


def _samples(workload: Workload) -> int:
    return workload.batch * workload.replicas * workload.accumulate


def _generation_row(row: Row, values: dict[str, Any]) -> dict[str, Any]:
    concurrency = row.count("concurrency")
    if "request_rate" in values and concurrency is None:
        values.setdefault("batch", 1)
    if (concurrency is None) == ("batch" not in values):
        raise GpucastError("The row needs one of a batch, which starts together, a concurrency and a request_rate.")
    if concurrency is not None:
        check_count("concurrency", concurrency, MAX_BATCH)
        # One request at a time is the same either way, and is all that transformers can do.
        values |= {"batch": concurrency, "steady": concurrency > 1 or "requests" in values}
    degree = values.pop("tensor_parallel", values.get("gpus"))
    if values.setdefault("gpus", degree) != degree:
        raise GpucastError(f"The row has {values['gpus']} GPUs but a tensor degree of {degree}. Give one replica's.")
    if values.get("precision") in ("fp8", "fp4", "int8", "int4"):  # as serving benchmarks name the weights' format
        values.setdefault("weights", values.pop("precision"))
    rate = row.number("tokens_per_s")
    if rate and "output_tokens" in values and not values.keys() & {"latency_ms", "token_ms", "request_rate"}:
        values["latency_ms"] = 1000 * values["batch"] * values["output_tokens"] / rate
    return values


def check_time(measurement: Measurement, samples_per_s: float | None = None) -> None:
    """Refuse a time that cannot be in milliseconds, as far as that shows without building the model."""
    latency_ms, workload = measurement.latency_ms, measurement.workload
    for key in ("latency_ms", "first_token_ms", "token_ms"):
        if (time_ms := getattr(measurement, key)) is not None:
            check_number(key, time_ms, *_RANGE_MS)
    if latency_ms is None or measurement.generation:
        return
    rate = 1000 * _samples(workload) / latency_ms
    advice = "The time must be for the whole batch. If it is in seconds, name the column latency_s."
    if samples_per_s is not None and not rate / 1.5 < samples_per_s < rate * 1.5:
        raise GpucastError(
            f"{latency_ms:g} ms is {rate:g} samples a second, but the row says {samples_per_s:g}. {advice}"
        )
    too_fast = latency_ms < _LEAST_STEP_MS or rate > _MOST_SAMPLES_PER_S * workload.gpus
    if too_fast and _is_library_model(measurement.recipe.model):
        raise GpucastError(
            f"{measurement.recipe.model} cannot run a batch of {workload.batch} in {latency_ms:g} ms. {advice}"
        )
