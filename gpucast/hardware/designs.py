"""Chip designs: what each descends from, its number formats, and what it draws where power does not hold it back."""

from functools import lru_cache
from typing import NamedTuple

from gpucast.hardware.device import Device


class Design(NamedTuple):
    parent: str
    # Of the design's large desktop or SXM board in the catalogue. 0 where there is none to go by.
    watts: float = 0.0
    fp32_tflops: float = 0.0
    fp16_tflops: float = 0.0  # at the full rate
    watts_per_sm: float = 0.0
    plain_power_share: float = 1.0  # of those watts, for float32 arithmetic without tensor cores


DESIGNS = {
    "3.7": Design("6.1"),
    "6.0": Design("", 300, 10.6, 0, 5.36),
    "6.1": Design("6.0", 250, 11.3, 0, 8.9),
    "7.0": Design("", 300, 15.7, 125, 3.75),
    "7.5": Design("7.0", 280, 16.3, 130, 3.9),
    "8.0": Design("7.0", 400, 19.5, 312, 3.7, 0.65),
    "8.6": Design("8.0", 350, 35.6, 142, 4.27),
    "8.9": Design("8.6", 450, 82.6, 330, 3.5),
    "9.0": Design("8.0", 700, 66.9, 989, 5.3, 0.65),
    "10.0": Design("9.0", 1000, 74.4, 2250, 6.76, 0.65),
    "12.0": Design("8.9", 575, 104.8, 419, 3.38),
    "gfx908": Design("", 300, 46.1, 185),
    "gfx90a": Design("gfx908", 300, 45.3, 181),
    "gfx942": Design("gfx90a", 750, 163.4, 1307),
    "gfx950": Design("gfx942", 1400, 157.3, 2517),
    "CPU": Design(""),
}
_FP16_OPERATIONS = {"tf32": 2.0, "fp16": 1.0, "bf16": 1.0, "fp8": 0.5, "fp4": 0.25}  # that cost as much as one of each
_AMPLE_POWER = 4.0
# The peaks in fp8, int8 and fp4, as multiples of that in fp16, on a board that accumulates at its full rate.
_LOW_BIT_MULTIPLES = {
    **dict.fromkeys(("7.5", "8.0", "8.6"), (0, 2, 0)),
    **dict.fromkeys(("8.9", "9.0", "gfx942"), (2, 2, 0)),
    **dict.fromkeys(("10.0", "12.0", "gfx950"), (2, 2, 4)),
    **dict.fromkeys(("gfx908", "gfx90a"), (0, 1, 0)),
}


def nearest_design(vendor: str, capability: str) -> str:
    """For a compute capability that is not listed, the latest one before it."""
    if vendor != "NVIDIA":
        return "CPU" if vendor == "CPU" else capability if capability in DESIGNS else "gfx90a"
    numbered = [name for name in DESIGNS if name[0].isdigit()]
    return max((name for name in numbered if float(name) <= float(capability or 8.6)), key=float, default="3.7")


def low_bit_rates(vendor: str, capability: str, fp16_tflops: float) -> dict[str, float]:
    """The 8-bit and 4-bit peaks that go with this fp16 peak in the design, for a spec that gives none."""
    fp8, int8, fp4 = _LOW_BIT_MULTIPLES.get(nearest_design(vendor, capability), (0, 0, 0))
    return {"fp8_tflops": fp8 * fp16_tflops, "int8_tops": int8 * fp16_tflops, "fp4_tflops": fp4 * fp16_tflops}


@lru_cache(maxsize=1024)
def lineage(device: Device) -> tuple[str, ...]:
    """The device's design and then its ancestors."""
    names = [nearest_design(device.vendor, device.compute_capability)]
    while parent := DESIGNS[names[-1]].parent:
        names.append(parent)
    return tuple(names)


def power_share_of_design(device: Device, path: str) -> float:
    """The watts per operation at the peak of `path` ("fp32", "fp16" ...), over those of the design's large board."""
    design, peak_tflops = DESIGNS[lineage(device)[0]], getattr(device, f"{path}_tflops")
    if path == "fp32":
        watts, tflops = design.watts * design.plain_power_share, design.fp32_tflops
    else:
        watts, tflops = design.watts, design.fp16_tflops / _FP16_OPERATIONS[path]
    return device.tdp_w / peak_tflops / (watts / tflops) if tflops and peak_tflops else _AMPLE_POWER


def die_watts(device: Device) -> float:
    """The limit that the device would have if it were powered as amply as its design's large board."""
    design = DESIGNS[lineage(device)[0]]
    return max(device.tdp_w, design.watts * device.fp32_tflops / design.fp32_tflops if design.watts else 0)
