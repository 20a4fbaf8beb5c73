"""The devices that gpucast knows by name."""

import difflib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, suggest
from gpucast.hardware.device import Device
from gpucast.hardware.nodes import known_instance, list_instances
from gpucast.hardware.spec import described_device, read_figures
from gpucast.io.files import plain_rows
from gpucast.io.settings import names_a_file
from gpucast.io.text import FLAGS
from gpucast.schema import rules_of

_BRAND_WORDS = frozenset(("nvidia", "geforce", "tesla", "amd", "instinct", "intel"))
_SIZE = re.compile(r"(\d+)(?:g|gb|gib)")
_FORM = re.compile(r"(sxm|pcie|oam|hgx|hbm)(?:\de?)?")


@cache
def list_devices() -> tuple[Device, ...]:
    """The rows of devices.csv, each with its row of achieved_rates.csv if it has one."""
    achieved = {row["name"]: row for row in _rows("achieved_rates.csv")}
    return tuple(Device(**row | achieved.get(row["name"], {})) for row in _rows("devices.csv"))


def _rows(name: str) -> list[dict[str, Any]]:
    parsers: dict[type, Any] = {bool: FLAGS.get, tuple: lambda cell: tuple(cell.split("|"))}
    kinds = {key: parsers.get(rule.kind, rule.kind) for key, rule in rules_of(Device).items()}
    rows = plain_rows(Path(__file__).with_name(name))
    return [{key: kinds[key](cell) for key, cell in row.items()} for row in rows]


def read_spec(path: Path) -> Device:
    """Return the device that a TOML, JSON or YAML file describes."""
    return device_from_spec(read_figures(path), str(path))


def device_from_spec(spec: Mapping[str, Any], where: str) -> Device:
    """Return the device with the figures in `spec`. `where` starts each message."""
    return described_device(spec, where, known_device(str(spec["name"]).strip()))


def find_device(name: str | Path) -> Device:
    """The device with this name or alias, however it is spelt, or the one of an instance type or a spec file."""
    if names_a_file("gpu", name):
        return read_spec(Path(name))
    name = str(name)
    instance = known_instance(name)
    device = known_device(instance.gpu) if instance else known_device(name) or _with_size_or_form(name)
    if device is None:
        raise GpucastError(
            f"Unknown GPU {name!r}.{_nearest(name)} `gpucast hardware` lists them all; a spec file describes any other."
        )
    return device


@cache
def known_device(name: str) -> Device | None:
    """The catalogue's device of that name, if it has one. Whole names are compared: an A10 is no A100."""
    return next((_by_key()[key] for key in _keys(name) if key in _by_key()), None)


def _with_size_or_form(name: str) -> Device | None:
    """Find a name such as `L4 24GB` or `H200 SXM5`, whose memory size or form must be true of the device."""
    chip, details = _chip_and_details(name)
    usual = known_device(chip)
    same_chip = [device for device in list_devices() if _has_chip(device, chip)]
    # The usual device comes first, and then those of its form, so that `A100 80G` is what `A100 80GB` is.
    same_chip.sort(key=lambda device: (device is not usual, usual is not None and _form(device) != _form(usual)))
    return next((device for device in same_chip if details and all(_is_true(word, device) for word in details)), None)


def _chip_and_details(name: str) -> tuple[str, list[str]]:
    words = _words(name)
    details = [word for word in words if _SIZE.fullmatch(word) or _FORM.fullmatch(word)]
    return " ".join(word for word in words if word not in details), details


def _has_chip(device: Device, chip: str) -> bool:
    known = {key for name in (device.name, *device.aliases) for key in _keys(_chip_and_details(name)[0])}
    return bool(chip) and not known.isdisjoint(_keys(chip))


def _form(device: Device) -> str:
    return "pcie" if device.nvlink_bridge or not device.nvlink_gbps else "oam" if device.vendor == "AMD" else "sxm"


def _is_true(detail: str, device: Device) -> bool:
    if size := _SIZE.fullmatch(detail):
        return size[1] == f"{device.memory_gb:g}"
    return detail.startswith("hbm") or detail.replace("hgx", "sxm").startswith(_form(device))


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=\d)\s+(g|gb|gib)\b", r"\1", name.lower()))
    return [word for word in words if word not in _BRAND_WORDS]


def _keys(name: str) -> tuple[str, str]:
    """Return the name without brands and punctuation, both as written and with its words sorted."""
    words = _words(name)
    return "".join(words), " ".join(sorted(words))


@cache
def _by_key() -> dict[str, Device]:
    return {key: device for device in list_devices() for name in (device.name, *device.aliases) for key in _keys(name)}


def _nearest(name: str) -> str:
    if re.search(r"large|gpu-\d|standard", name.lower()):
        return suggest(name, list_instances())
    keys = difflib.get_close_matches(_keys(name)[0], _by_key(), n=12, cutoff=0.5)
    names = list(dict.fromkeys(_by_key()[key].name for key in keys))
    return f" Did you mean {', '.join(names[:3])}?" if names else ""
