"""The migration of a version 2 checkpoint's index to version 3."""

import json
import math
from typing import Any

from gpucast.factors import Factors
from gpucast.gnn.intervals import KNOWN_SOURCE, STEP, UNKNOWN_SOURCE, WEIGHTS, no_narrower_than, origins_of
from gpucast.gnn.predictor import step_calibration_origin
from gpucast.serving.head import TIMES

_STEP_REASONS = """always host_bound compiled training unknown_system unknown_host_bound unmeasured_device cpu
    communication few_families"""
# A divided step's weights were reasons of their own, named by these endings after `language` and `unknown_framework`.
_DIVIDED_ENDINGS = {"always": ""} | {name: f"_{name}" for name in ("host_bound", "communication", "split_in_cluster")}
_NO_WEIGHT = 1e-9  # a factor cannot be zero


def from_version_2(index: dict[str, Any]) -> dict[str, Any]:
    """Return the index of version 3, with the text of the user's rows in place of their files' checksums."""
    generation = index.get("generation", {"terms": {}, "measured": {}, "intervals": {}, "calibrated_half_widths": {}})
    rows = [row for own in index["calibrations"].values() for row in own.get("rows", ())]
    calibrations = {}
    for name, stored in index["calibrations"].items():
        own = {key: value for key, value in stored.items() if key not in ("rows", "half_width")}
        if not stored.get("rows"):  # version 1 made it, and kept an edited spec under the catalogue's name
            calibrations[name] = own | {"has_all_rows": False, "serves_edited_specs": True}
        elif not all("engine" in row for row in stored["rows"]):
            calibrations[name] = own
    return index | {
        "generation": {"terms": generation["terms"], "measured": generation["measured"]},
        "intervals": _intervals(index, generation).terms,
        "calibrations": calibrations,
        "rows": {"calibration": "".join(json.dumps(row) + "\n" for row in rows).encode()},
    }


def _intervals(index: dict[str, Any], generation: dict[str, Any]) -> Factors:
    stored, step = index["intervals"], origins_of(STEP)
    weights = Factors(WEIGHTS).with_values({key: stored.get(key) or _NO_WEIGHT for key in _STEP_REASONS.split()}, *step)
    if stored.get("language"):
        known = {name: stored[f"language{ending}"] for name, ending in _DIVIDED_ENDINGS.items()}
        unknown = {
            name: math.hypot(known[name], stored[f"unknown_framework{ending}"])
            for name, ending in _DIVIDED_ENDINGS.items()
        }
        weights = weights.with_values(known, *step, KNOWN_SOURCE).with_values(unknown, *step, UNKNOWN_SOURCE)
    for time, values in generation["intervals"].items():
        weights = weights.with_values(values, *origins_of(time))

    for name, calibration in index["calibrations"].items():
        weights = no_narrower_than(weights, calibration["half_width"], STEP, step_calibration_origin(name))
    for name, half_width in generation["calibrated_half_widths"].items():
        for origin in generation["terms"]:
            for time in TIMES if origin.rpartition("/")[0] == f"calibration/{name}" else ():
                weights = no_narrower_than(weights, half_width, time, origin)
    return weights
