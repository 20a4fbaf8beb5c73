"""The three folds of chips and the three folds of sources, which the `gpu` and `source` splits hold out in turn."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from gpucast.hardware.device import Device

CHIP_FOLDS = (
    ("a6000", "t4", "rtx5090", "v100", "rtx3070", "a4500", "rtx2070maxq", "rtx2080", "mi100", "b200"),
    (
        "hopper",
        "a10",
        "a10g",
        "rtx2080ti",
        "rtx3080",
        "a5000",
        "rtx4060ti",
        "quadrortx5000",
        "p100",
        "rtx2080supermaxq",
    ),
    ("a100", "l4", "l40", "titanrtx", "a4000", "a5500", "rtx3080laptop", "gtx1080ti", "mi200", "rtx2080maxq"),
)
SOURCE_FOLDS = (
    ("lambda", "kentaroy47", "kernelbench"),
    ("gpu-benchmark", "energaizer", "developer0hye"),
    ("jimzeyuyang", "milabench", "neusight", "paik", "hkbu", "elasticflow"),
)
# These have most of the models, so a network without them would say little about the packaged one.
TRAINING_CHIPS = ("rtx3090", "rtx4090", "cpu")
TRAINING_SOURCES = ("timm",)

# The chips that are sold as several parts. One part in training would give the others away.
_PARTS = {
    "a6000": r"RTX-A6000|A40",
    "v100": r"V100S?-.*|Titan-V",
    "b200": r"G?B[23]00",
    "p100": r"P100-.*",
    "a100": r"A[18]00-.*",
    "l40": r"L40S?|RTX-6000-Ada",
    "titanrtx": r"Titan-RTX|Quadro-RTX-[68]000",
    "gtx1080ti": r"GTX-1080-Ti|Titan-Xp",
    "mi200": r"MI210|MI250X?-GCD",
    "mi300": r"MI3(00|25)X",
    "mi350": r"MI35[05]X",
    "rtx4080": r"RTX-4080(-Super)?",
    "rtx4090": r"RTX-4090(-D)?",
    "rtxpro6000": r"RTX-PRO-6000(-.*)?",
}


@lru_cache(maxsize=1024)
def chip_of(device: Device) -> str:
    """The name that all parts of the device's chip share. Most chips have one part, and take its name."""
    if device.is_cpu:
        return "cpu"
    if device.architecture == "Hopper":
        return "hopper"
    shared = (chip for chip, parts in _PARTS.items() if re.fullmatch(parts, device.given_name))
    return next(shared, re.sub(r"^RTX-(?=A\d)|-", "", device.given_name).lower())


def deal(names: Iterable[str], listed: Sequence[Collection[str]]) -> list[set[str]]:
    """Put each name in its listed fold. The others go, in their order, to the fold that then has the fewest."""
    names = list(dict.fromkeys(names))
    folds = [set(names).intersection(fold) for fold in listed]
    for name in names:
        if not any(name in fold for fold in folds):
            min(folds, key=len).add(name)
    return folds
