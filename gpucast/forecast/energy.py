"""The fields that follow from an answer's power and energy. An answer without those gets none of them."""

from typing import Any

from gpucast.dataset.measurement import range_name
from gpucast.hardware.device import Device

Fields = dict[str, Any]


def within_limit(outputs: Fields, device: Device) -> Fields:
    """The interval of the power ends at the board's limit."""
    ends_w = outputs.get("power_range_w")
    return {"power_range_w": (ends_w[0], min(ends_w[1], device.tdp_w))} if ends_w else {}


def energy_as(name: str, outputs: Fields, factor: float) -> Fields:
    """The field `name` and its interval, which are the energy times `factor`."""
    return (
        _scaled(name, outputs["energy_j"], outputs["energy_range_j"], factor)
        if factor and outputs.get("energy_j")
        else {}
    )


def with_idle_time(outputs: Fields, idle_w: float, step_ms: float) -> Fields:
    """The power and energy of a step whose GPUs wait for their input until `step_ms` have passed."""
    busy_share = outputs["latency_ms"] / step_ms
    factor = busy_share + (1 - busy_share) * idle_w / outputs["power_w"]
    power = _scaled("power_w", outputs["power_w"], outputs["power_range_w"], factor)
    return power | energy_as("energy_j", outputs, factor / busy_share)


def _scaled(name: str, value: float, ends: tuple[float, float], factor: float) -> Fields:
    return {name: value * factor, range_name(name): (ends[0] * factor, ends[1] * factor)}
