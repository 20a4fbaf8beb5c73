"""Habitat-style scaling: the same step, measured on another GPU, carried over by the two spec sheets.

Habitat scales each kernel's measured time by bandwidth or by compute, as its arithmetic intensity says. Only whole
steps are measured here, so the step is scaled by the ratio of its kernels' summed rooflines.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from gpucast.leaderboard.features import Predict, best_on

_SAME_STEP = ["graph_id", "compile", "is_cpu"]
_KEPT = [*_SAME_STEP, "gpu", "source", "batch", "precision", "torch_version", "roofline_ms", "kernels"]
_LAUNCH_MS = (0.005, 0.0, 0.02, 0.05)
_EXPONENTS = (1.0, 0.85, 0.7)
_ORIGINS = (1, 3, 9)


def habitat(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    """NaN for a step that no other GPU has run."""
    origins = train.loc[~train["is_operator"], [*_KEPT, "latency_ms"]]
    paired: list[tuple[pd.DataFrame, pd.DataFrame]] = []

    def predict(launch_ms: float, exponent: float, count: int, test: pd.DataFrame) -> np.ndarray:
        if not paired or paired[0][0] is not test:
            paired[:] = [(test, _pairs(test, origins))]
        pairs = paired[0][1].query(f"rank < {count}")
        launches_ms = launch_ms * pairs["kernels"]
        ratio = (pairs["roofline_ms"] + launches_ms) / (pairs["roofline_ms_origin"] + launches_ms)
        # The exponent damps what the hardware gives, not what a larger batch costs.
        batches = (pairs["roofline_ms"] + launches_ms) / (pairs["roofline_ms"] / pairs["batches"] + launches_ms)
        step_ms = pairs["latency_ms"] * batches * (ratio / batches) ** exponent
        return step_ms.groupby(pairs["row"]).median().reindex(range(len(test))).to_numpy(float)

    return best_on(validation, [partial(predict, *each) for each in product(_LAUNCH_MS, _EXPONENTS, _ORIGINS)])


def _pairs(test: pd.DataFrame, origins: pd.DataFrame) -> pd.DataFrame:
    """Each row with its possible origins, ranked: the same harness first, then the nearest batch, software and GPU."""
    pairs = test[_KEPT].assign(row=np.arange(len(test))).merge(origins, on=_SAME_STEP, suffixes=("", "_origin"))
    pairs = pairs[pairs["gpu"] != pairs["gpu_origin"]]
    batches = pairs["batch"] / pairs["batch_origin"]
    distance = np.abs(np.log(batches)) + np.abs(np.log(pairs["roofline_ms"] / pairs["roofline_ms_origin"] / batches))
    for name, cost in (("source", 10.0), ("precision", 1.0), ("torch_version", 0.3)):
        distance += cost * (pairs[name] != pairs[f"{name}_origin"])
    rank = distance.groupby(pairs["row"]).rank(method="first") - 1
    return pairs.assign(batches=batches, rank=rank).select_dtypes("number")
