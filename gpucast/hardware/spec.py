"""Spec files, which describe a device that the catalogue lacks."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, check_version
from gpucast.hardware.designs import DESIGNS, low_bit_rates, nearest_design
from gpucast.hardware.device import Device
from gpucast.io.settings import read_settings, with_plain_keys
from gpucast.schema import rules_of, validated

SPEC_VERSION = 1

_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "cpu": "CPU"}
_MOST = {name: rule.most for name, rule in rules_of(Device).items()}
_LOW_BIT_RATES = ("fp8_tflops", "int8_tops", "fp4_tflops")
_ACHIEVED = tuple(key for key in _MOST if key.startswith("achieved_"))
# What tells one device from another. Checkpoints store the mark that is made from these, so the list stays as it is.
_IDENTITY = (
    *("vendor", "compute_capability", "sm_count", "boost_mhz", "fp32_tflops", "tf32_tflops", "fp16_tflops"),
    *("bf16_tflops", "memory_gb", "memory_gbps", "l2_mb", "tdp_w", "pcie_gen", "nvlink_gbps", "nvlink_bridge"),
    "usable_memory_share",
)
_CAPABILITIES = {  # the first of each architecture
    "Kepler": "3.7",
    "Maxwell": "5.2",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0",
}
_COMMONER_CAPABILITIES = {"Pascal": "6.1", "Ampere": "8.6"}


def read_figures(path: Path) -> dict[str, Any]:
    """Return the keys of a TOML, JSON or YAML spec file. Its name is by default the file's."""
    figures = with_plain_keys(read_settings(path), path)
    check_version(figures.pop("version", None), SPEC_VERSION, path)
    return {"name": path.stem} | figures


def described_device(spec: Mapping[str, Any], where: str, listed: Device | None) -> Device:
    """Check the figures in `spec` and derive the others.

    Args:
        spec: The keys of a spec file.
        where: The file or row, to start a message with.
        listed: The catalogue's device of that name, if there is one.
    """
    given = validated(Device, spec, where)
    if not given["name"]:
        raise GpucastError(f"{where}: name is empty.")
    vendor = _VENDORS.get(given.get("vendor", "NVIDIA").lower())
    if vendor is None:
        raise GpucastError(f"{where}: vendor must be NVIDIA, AMD or CPU, not {given['vendor']!r}.")
    # No default for a GPU's half-precision rate is safe: it runs from nothing to 30 times the FP32 rate.
    required = ["fp32_tflops", "memory_gb", "memory_gbps"] + ["fp16_tflops"] * (vendor != "CPU")
    if missing := [key for key in required if key not in given]:
        hint = " Write fp16_tflops = 0 for a GPU without tensor cores." if "fp16_tflops" in missing else ""
        raise GpucastError(f"{where}: {', '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing.{hint}")
    if vendor == "NVIDIA" and (capability := given.get("compute_capability")):
        if not re.fullmatch(r"[0-9]{1,3}(\.[0-9])?", capability):
            raise GpucastError(f'{where}: compute_capability must read like "8.9", not {capability!r}.')
        given["compute_capability"] = f"{float(capability):.1f}"
    defaults = _cpu_defaults(given) if vendor == "CPU" else _gpu_defaults(given, vendor)
    figures: dict[str, Any] = {"nvlink_gbps": 0.0, "pcie_gen": 4, **defaults, **given, "vendor": vendor}
    figures = {**low_bit_rates(vendor, figures["compute_capability"], figures["fp16_tflops"]), **figures}
    device = Device(**figures)
    return _under_listed_name(device, listed, given) if listed and listed.name == device.name else device


def _under_listed_name(device: Device, listed: Device, given: Mapping[str, Any]) -> Device:
    """Learned terms and prices go by name, so a device keeps a catalogue GPU's name only with that GPU's figures."""
    achieved = {key: getattr(device, key) for key in _ACHIEVED}
    copied = all(given.get(key, getattr(listed, key)) == getattr(listed, key) for key in _ACHIEVED)
    compared = [*_IDENTITY, *(key for key in _LOW_BIT_RATES if key in given)]
    if all(getattr(device, key) == getattr(listed, key) for key in compared):
        return listed if copied else replace(listed, **achieved)
    if copied:  # with the rest of the file, so it was the other GPU that achieved them
        achieved = {key: type(value)() for key, value in achieved.items()}
    mark = zlib.crc32(repr([getattr(device, key) for key in _IDENTITY]).encode()) & 0xFFFF
    return replace(device, name=f"{device.name} (edited {mark:04x})", **achieved)


def _cores_and_clock(given: Mapping[str, Any], flops_per_cycle: int, usual_mhz: float) -> dict[str, Any]:
    cycles_mhz = given["fp32_tflops"] * 1e6 / flops_per_cycle
    cores = given.get("sm_count") or min(
        max(1, round(cycles_mhz / given.get("boost_mhz", usual_mhz))), _MOST["sm_count"]
    )
    return {"sm_count": cores, "boost_mhz": float(min(max(round(cycles_mhz / cores), 500), 5000))}


def _cpu_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    derived = _cores_and_clock(given, flops_per_cycle=32, usual_mhz=3000)
    no_tensor_path = dict.fromkeys(("tf32_tflops", "fp16_tflops", "bf16_tflops"), 0.0)
    sizes = {"l2_mb": min(2.0 * derived["sm_count"], 512), "tdp_w": min(10.0 * derived["sm_count"], 500)}
    return derived | no_tensor_path | sizes | {"architecture": "", "compute_capability": ""}


def _gpu_defaults(given: Mapping[str, Any], vendor: str) -> dict[str, Any]:
    half_tflops = given["fp16_tflops"]
    if vendor == "AMD":
        architecture, capability, generation = "", "gfx90a", 8.6
    else:
        by_rates = "Pascal" if not half_tflops else "Turing" if given.get("bf16_tflops") == 0 else "Ampere"
        named = given.get("architecture", "").title().partition(" ")[0]
        named = named if named in _CAPABILITIES else by_rates
        capability = given.get("compute_capability") or _COMMONER_CAPABILITIES.get(named, _CAPABILITIES[named])
        generation = float(capability)
        reached = [name for name, first in _CAPABILITIES.items() if float(first) <= generation]
        architecture = reached[-1] if reached else ""
    lanes = 64 if generation == 6.0 or 7.0 <= generation <= 8.0 else 128
    derived = _cores_and_clock(given, flops_per_cycle=2 * lanes, usual_mhz=1800)
    large_cache = generation == 8.0 or generation >= 8.9
    has_tf32 = vendor == "NVIDIA" and generation >= 8 and half_tflops >= 0.002  # the least rate, doubled
    watts_per_sm = DESIGNS[nearest_design(vendor, capability)].watts_per_sm or 4.0
    return derived | {
        "architecture": architecture,
        "compute_capability": capability,
        "tf32_tflops": half_tflops / 2 if has_tf32 else 0.0,
        "bf16_tflops": half_tflops if generation >= 8 else 0.0,
        "l2_mb": round(derived["sm_count"] * (0.5 if large_cache else 0.075), 2),
        "tdp_w": min(round(watts_per_sm * derived["sm_count"], 1), _MOST["tdp_w"]),
    }


def spec_text(device: Device) -> str:
    """The device as a TOML spec file, which reads back unchanged."""
    # JSON spells these values as TOML does, but leaves some control characters bare.
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in asdict(device).items()]
    escaped = ("".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in line) for line in lines)
    return "\n".join([f"version = {SPEC_VERSION}", *escaped, ""])
