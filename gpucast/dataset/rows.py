"""A measurement as one flat row, the form in which JSON Lines and Parquet files hold it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields, replace
from functools import lru_cache
from typing import Any

from gpucast.dataset.measurement import MEASUREMENT_VERSION, Measurement
from gpucast.errors import GpucastError, check_version
from gpucast.generation import Generation
from gpucast.hardware.catalogue import device_from_spec, find_device, known_device
from gpucast.hardware.device import Device
from gpucast.io.settings import check_keys
from gpucast.io.text import FLAGS
from gpucast.models.recipe import Recipe
from gpucast.schema import Keyword, Rule, rules_of
from gpucast.workload import Timing, Workload

_PARTS: dict[str, Any] = {"recipe": Recipe, "workload": Workload, "timing": Timing, "generation": Generation}
_PART_KEYS = {part: tuple(field.name for field in fields(part)) for part in _PARTS.values()}
_OWN_FIELDS = [field for field in fields(Measurement) if field.name not in (*_PARTS, "device", "environment", "place")]
_NEVER_ZERO = ("latency_ms", "first_token_ms", "token_ms", "power_w", "energy_j", "locked_mhz")

# The rule of every key but the gpu_* figures of a device outside the catalogue, and the env_* versions.
RULES: dict[str, Rule] = {
    rule.name: rule if isinstance(rule, Keyword) or rule.name in _NEVER_ZERO else replace(rule, least=0)
    for rule in (
        Rule.of("version", int),
        *(rule for part in _PARTS.values() for rule in rules_of(part).values()),
        Rule.of("gpu", str),
        *(rules_of(Measurement)[field.name] for field in _OWN_FIELDS),
    )
}
# What rows of every version mean where they leave these out. A user's question has other defaults, which may change.
_ABSENT: dict[str, Any] = {"attention": "fused", "gpus_per_node": 8}
_ABSENT_NETWORK = "infiniband-100g"
# Only a row of generated tokens has these keys, and it must have the first three.
GENERATION_KEYS = (*_PART_KEYS[Generation], "first_token_ms", "token_ms")
_REQUEST_KEYS = ("prompt_tokens", "output_tokens", "engine")
# What a crawl writes beside the record, which is no part of a measurement.
CRAWLER_NOTES = ("error", "repeats", "stable", "all_reduce_ms", "all_reduce_bytes")


def to_row(measurement: Measurement) -> dict[str, Any]:
    row: dict[str, Any] = {"version": MEASUREMENT_VERSION}
    for name, part in _PARTS.items():
        if values := getattr(measurement, name):
            row |= {key: getattr(values, key) for key in _PART_KEYS[part]}
    row |= {key: list(value) for key, value in row.items() if type(value) is tuple}
    device = measurement.device
    row["gpu"] = device.name
    row |= {field.name: getattr(measurement, field.name) for field in _OWN_FIELDS}
    if not measurement.generation:
        del row["first_token_ms"], row["token_ms"]
    if device != known_device(device.name):
        figures = asdict(device) | {"aliases": list(device.aliases)}
        row |= {f"gpu_{key}": value for key, value in figures.items() if key != "name"}
    return row | {f"env_{key}": value for key, value in measurement.environment}


def from_row(row: Mapping[str, Any], device: Device | None = None) -> Measurement:
    """Return the measurement in a row. A key that is absent or null takes its default. `device` replaces the row's."""
    # Otherwise each version has only added keys, whose defaults say what the earlier rows meant.
    if check_version(row.get("version"), MEASUREMENT_VERSION, "The row") < 3:
        row = _with_expert_degree(row)
    extra = {key: value for key, value in row.items() if key not in RULES and value is not None}
    unknown = [key for key in extra if not key.startswith(("gpu_", "env_")) and key not in CRAWLER_NOTES]
    check_keys(unknown, RULES, "The row")
    given = _ABSENT | {
        key: RULES[key].parse(value) if type(value) in (list, dict) else _parsed(key, value)
        for key, value in row.items()
        if key in RULES and value is not None
    }
    for key in ("model",) if device else ("model", "gpu"):
        if key not in given:
            raise GpucastError(f"The row has no {key}.")
    if given.get("gpus", 1) > given["gpus_per_node"]:
        given.setdefault("network", _ABSENT_NETWORK)
    generates = _generates(given)
    if generates:
        given.setdefault("precision", "bf16")
    figures = {key.removeprefix("gpu_"): extra[key] for key in extra if key.startswith("gpu_")}
    own = {
        field.name: given.get(field.name, "" if field.default is MISSING else field.default) for field in _OWN_FIELDS
    }
    parts = {
        name: _build(part, tuple((key, given[key]) for key in _PART_KEYS[part] if key in given))
        for name, part in _PARTS.items()
        if generates or part is not Generation
    }
    measurement = Measurement(
        device=device or _device(given["gpu"], figures),
        environment=tuple(
            sorted((key.removeprefix("env_"), str(extra[key])) for key in extra if key.startswith("env_"))
        ),
        **parts,
        **own,
    )
    _check_power(measurement)
    return measurement


def _check_power(row: Measurement) -> None:
    """A figure far outside the board's range is in another unit, or is that of the whole machine."""
    if (power_w := row.mean_power_w) and not row.device.tdp_w / 100 < power_w < 2 * row.device.tdp_w:
        raise GpucastError(
            f"The row has {power_w:,.4g} W for each GPU, and the {row.device.name}'s limit is {row.device.tdp_w:g} W. "
            "power_w is one GPU's own watts, and energy_j the joules of one step on all GPUs."
        )


def rows_text(rows: Iterable[Measurement]) -> bytes:
    """Return the rows as the JSON Lines of a measurement file."""
    return "".join(json.dumps(to_row(row)) + "\n" for row in rows).encode()


def rows_from_text(text: bytes) -> list[Measurement]:
    return [from_row(json.loads(line)) for line in text.splitlines()]


def _with_expert_degree(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Until version 3, `expert_parallel` was a flag, which stood for all of the row's GPUs."""
    flag = row.get("expert_parallel")
    if type(flag) is str and not flag.strip().isdecimal():
        flag = FLAGS.get(flag.strip().lower())
    return {**row, "expert_parallel": row.get("gpus") if flag else None} if type(flag) is bool else row


def _generates(given: Mapping[str, Any]) -> bool:
    """Whether the row is of generated tokens. A default length or engine would be a guess at what was measured."""
    found = next((key for key in GENERATION_KEYS if key in given), None)
    if found and (missing := [key for key in _REQUEST_KEYS if key not in given]):
        raise GpucastError(f"The row has {found}, so it is of generated tokens, and needs {' and '.join(missing)} too.")
    if "request_rate" in given and "requests" not in given:
        raise GpucastError("The row has a request_rate, so it needs requests too: the number that were sent.")
    if found and given.get("mode") == "train":
        raise GpucastError(f"The row has {found}, so it is of generated tokens, and its mode cannot be train.")
    return found is not None


@lru_cache(maxsize=2**12, typed=True)  # most values repeat from row to row
def _parsed(key: str, value: Any) -> Any:
    rule = RULES[key]
    if rule.kind is str and key != "host":
        rule.check(value)  # as a number, a version of 2.10 would have become 2.1
    if key == "config" and not _is_json_object(value):
        raise GpucastError(f"config must be a JSON object, not {value!r}.")
    return rule.parse(value)


def _device(name: str, figures: dict[str, Any]) -> Device:
    return device_from_spec({"name": name} | figures, f"The figures of {name}") if figures else find_device(name)


@lru_cache(maxsize=2**16)
def _build(part: Any, values: tuple[tuple[str, Any], ...]) -> Any:
    """Most rows repeat another's recipe, workload or timing, and share that object."""
    return part(**dict(values))


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
