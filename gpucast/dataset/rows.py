"""A measurement as one flat row, the form in which JSON Lines and Parquet files hold it."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin

from gpucast.dataset.measurement import MEASUREMENT_VERSION, Measurement
from gpucast.errors import GpucastError, check_choice, check_version
from gpucast.generation import Generation
from gpucast.graph.recipe import Recipe
from gpucast.hardware.catalogue import find_device, known_device
from gpucast.hardware.device import Device
from gpucast.hardware.spec import device_from_spec
from gpucast.io.settings import check_keys
from gpucast.schema import required
from gpucast.workload import Timing, Workload

_PARTS: dict[str, Any] = {"recipe": Recipe, "workload": Workload, "timing": Timing, "generation": Generation}
_PART_KEYS = {part: tuple(field.name for field in fields(part)) for part in _PARTS.values()}
_OWN_FIELDS = [field for field in fields(Measurement) if field.name not in (*_PARTS, "device", "environment", "place")]

# The type of every key but the gpu_* figures of a device outside the catalogue, and the env_* versions.
_KEY_TYPES: dict[str, Any] = {
    "version": int,
    **{field.name: field.type for part in _PARTS.values() for field in fields(part)},
    "gpu": str,
    **{field.name: field.type for field in _OWN_FIELDS},
}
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
    """The measurement that a row holds. A key that is absent or null takes its default; `device` replaces the row's."""
    given = {key: _plain(key, value) for key, value in row.items() if value is not None}
    # Each version has only added keys, whose defaults say what the earlier rows meant.
    check_version(given.pop("version", None), MEASUREMENT_VERSION, "The row")
    extra = [key for key in given if key not in _KEY_TYPES and key not in CRAWLER_NOTES]
    check_keys([key for key in extra if not key.startswith(("gpu_", "env_"))], _KEY_TYPES, "The row")
    for key in ("model",) if device else ("model", "gpu"):
        if key not in given:
            raise GpucastError(f"The row has no {key}.")
    for key, value in given.items():
        if key in _KEY_TYPES:
            _check_value(key, value)
    generates = _generates(given)
    if generates:
        given.setdefault("precision", "bf16")
    figures = {key.removeprefix("gpu_"): given[key] for key in extra if key.startswith("gpu_")}
    own = {
        field.name: given.get(field.name, "" if field.default is MISSING else field.default) for field in _OWN_FIELDS
    }
    parts = {
        name: _build(part, tuple((key, given[key]) for key in _PART_KEYS[part] if key in given))
        for name, part in _PARTS.items()
        if generates or part is not Generation
    }
    return Measurement(
        device=device or _device(given["gpu"], figures),
        environment=tuple(
            sorted((key.removeprefix("env_"), str(given[key])) for key in extra if key.startswith("env_"))
        ),
        **parts,
        **own,
    )


def rows_text(rows: Iterable[Measurement]) -> bytes:
    """Return the rows as the JSON Lines of a measurement file."""
    return "".join(json.dumps(to_row(row)) + "\n" for row in rows).encode()


def rows_from_text(text: bytes) -> list[Measurement]:
    return [from_row(json.loads(line)) for line in text.splitlines()]


def _generates(given: Mapping[str, Any]) -> bool:
    """Whether the row is of generated tokens. A default length or engine would be a guess at what was measured."""
    found = next((key for key in GENERATION_KEYS if key in given), None)
    if found and (missing := [key for key in _REQUEST_KEYS if key not in given]):
        raise GpucastError(f"The row has {found}, so it is of generated tokens, and needs {' and '.join(missing)} too.")
    if found and given.get("mode") == "train":
        raise GpucastError(f"The row has {found}, so it is of generated tokens, and its mode cannot be train.")
    return found is not None


def _plain(key: str, value: Any) -> Any:
    if type(value) is list:
        return tuple(value)
    if key == "host" and type(value) in (int, float):
        return str(value)
    # pandas writes a column of whole numbers as floats once one is missing.
    return int(value) if type(value) is float and PLAIN_TYPES.get(key) is int and value.is_integer() else value


def _device(name: str, figures: dict[str, Any]) -> Device:
    return device_from_spec({"name": name} | figures, f"The figures of {name}") if figures else find_device(name)


@lru_cache(maxsize=2**16)
def _build(part: Any, values: tuple[tuple[str, Any], ...]) -> Any:
    """Most rows repeat another's recipe, workload or timing, and share that object."""
    return part(**dict(values))


def _plain_type(key: str) -> type:
    """What a key holds, be it optional or one of a few choices: str, int, float, bool or tuple."""
    kind = required(_KEY_TYPES[key])
    return str if get_origin(kind) is Literal else get_origin(kind) or kind


PLAIN_TYPES = {key: _plain_type(key) for key in _KEY_TYPES}
_CHOICES = {key: get_args(required(kind)) for key, kind in _KEY_TYPES.items() if get_origin(required(kind)) is Literal}
_NEVER_ZERO = ("latency_ms", "first_token_ms", "token_ms", "locked_mhz")
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", tuple: "a list of text"}


def _check_value(key: str, value: Any) -> None:
    kind = PLAIN_TYPES[key]
    right_type = type(value) is kind or (kind is float and type(value) is int)
    if not right_type or (kind is tuple and not all(isinstance(item, str) for item in value)):
        raise GpucastError(f"{key} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    if key in _CHOICES:
        check_choice(key, value, _CHOICES[key])
    elif key == "config" and not _is_json_object(value):
        raise GpucastError(f"config must be a JSON object, not {value!r}.")
    elif kind in (int, float) and not (0 < value < math.inf or (value == 0 and key not in _NEVER_ZERO)):
        raise GpucastError(f"{key} must be a positive number, not {value!r}.")


@lru_cache(maxsize=2**10)
def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
