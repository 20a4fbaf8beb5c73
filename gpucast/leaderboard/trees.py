"""Boosted trees on a graph's sums, which predict the log of a step's time over its roofline, and of its power."""

import re

import lightgbm
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpucast.leaderboard.features import GROUPS, TRAITS, Predict, balanced_weights

LAUNCH_MS = 0.005
_OPERATOR_WEIGHT = 0.1
_RATES = ("fp32_tflops", "tf32_tflops", "fp16_tflops", "bf16_tflops")
_MOST_TREES = 1000
_PATIENCE = 100
_ROWS_PER_LEAF = 300
TREE_SETTINGS = {
    "objective": "huber",
    "alpha": 0.1,
    "metric": "l1",
    "learning_rate": 0.12,
    "min_data_in_leaf": 5,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "min_data_per_group": 5,
    "cat_smooth": 5,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbose": -1,
}


def trees(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    # Where the validation rows come from other machines than the training rows, so will the test rows, and a
    # machine's name would only keep the trees from learning the spec sheet.
    names_help = validation.empty or validation["gpu"].isin(train["gpu"]).mean() > 0.5
    if names_help:
        train = train[~train["is_operator"]]
    names = {name: pd.Index(train[name].unique()) for name in (("source", "system") if names_help else ("source",))}
    if len(validation) and not validation["source"].isin(train["source"]).any():
        names = {}
    # Likewise, achieved rates would mislead where the rows to predict come without them.
    rates = [name for name in _RATES if validation[f"achieved_{name}"].any()]

    def features(rows: pd.DataFrame) -> np.ndarray:
        codes = [known.get_indexer(rows[name]) for name, known in names.items()]
        achieved = [rows[f"achieved_{name}"].replace(0, np.nan) / rows[name] for name in rates]
        return np.column_stack([*codes, *achieved, *_graph_features(rows), *_setting_features(rows)]).astype(np.float32)

    def dataset(rows: pd.DataFrame, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        weights = balanced_weights(rows) * np.where(rows["is_operator"], _OPERATOR_WEIGHT, 1)
        target = np.log(rows["latency_ms"].to_numpy() / _base_ms(rows))
        categories = list(range(len(names)))
        return lightgbm.Dataset(features(rows), target, reference, weights, categorical_feature=categories)

    taught = dataset(train)
    booster = lightgbm.train(
        TREE_SETTINGS | {"num_leaves": int(np.clip(len(train) // _ROWS_PER_LEAF, 8, 64))},
        taught,
        _MOST_TREES,
        valid_sets=[dataset(validation, taught)] if len(validation) else None,
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)] if len(validation) else None,
    )
    powered = train[train["energy_j"].notna()]
    share = 1000 * powered["energy_j"] / powered["latency_ms"] / powered["tdp_w"]
    power_trees = len(powered) and small_trees(features(powered), np.log(share), balanced_weights(powered), len(names))

    def predict(test: pd.DataFrame) -> pd.DataFrame:
        own = features(test)
        answer = pd.DataFrame({"latency_ms": _base_ms(test) * np.exp(booster.predict(own, num_threads=1))})
        if power_trees:
            power_w = test["tdp_w"].to_numpy() * np.exp(power_trees.predict(own, num_threads=1))
            answer["energy_j"] = power_w * answer["latency_ms"] / 1000
        return answer

    return predict


def small_trees(features: np.ndarray, target: ArrayLike, weights: ArrayLike, categories: int) -> lightgbm.Booster:
    """Fit a fixed number of trees, where the rows are too few to hold any out. The first columns are categories."""
    taught = lightgbm.Dataset(
        features, np.asarray(target), weight=np.asarray(weights), categorical_feature=[*range(categories)]
    )
    return lightgbm.train(TREE_SETTINGS | {"num_leaves": 16, "learning_rate": 0.05}, taught, 300)


def _base_ms(rows: pd.DataFrame) -> np.ndarray:
    return (rows["roofline_ms"] + LAUNCH_MS * (rows["kernels"] + 1)).to_numpy()


def _graph_features(rows: pd.DataFrame) -> list[np.ndarray]:
    """Mostly shares of the base time, which mean the same on any device and at any batch."""
    base_ms, kernels = _base_ms(rows), rows["kernels"] + 1
    return [
        *(rows[f"{name}_ms"] / base_ms for name in ("roofline", "compute", "memory", *GROUPS, *TRAITS)),
        *(rows[f"{name}_kernels"] / kernels for name in GROUPS),
        *(rows[f"{name}_flops"] / rows["fp32_tflops"] / base_ms for name in GROUPS),
        *(rows[name] for name in ("kernels", "parameters", "batch", "is_operator")),
        *(rows[name] / kernels for name in ("views", "bytes", "layers")),
        *(rows[name] / rows["batch"] for name in ("flops", "bytes", "input_bytes")),
        base_ms,
        rows["flops"] / (rows["bytes"] + 1),
        rows["bytes"] / kernels / rows["sm_count"],
        rows["input_bytes"] * (rows["upload"] != "none") / base_ms,
    ]


def _setting_features(rows: pd.DataFrame) -> list[np.ndarray]:
    sm_ghz = rows["sm_count"] * rows["boost_mhz"] / 1000 + 1e-9
    half_tflops = np.maximum(rows["fp16_tflops"], rows["fp32_tflops"])
    releases = {version: _release(version) for version in rows["torch_version"].unique()}
    return [
        *(rows[name] / sm_ghz for name in ("fp32_tflops", "tf32_tflops", "fp16_tflops", "memory_gbps", "tdp_w")),
        *(rows[name] for name in ("is_cpu", "channels_last", "compile", "cudnn_benchmark", "loader", "autograd")),
        *(rows["precision"].str.contains(part) for part in ("amp", "16", "tf32", "strict")),
        *(rows["launch"] == name for name in ("eager", "graph", "none")),
        *(rows[name] for name in ("l2_flushed", "clock_share")),
        rows["kernel_library"] == "pytorch",
        half_tflops / rows["memory_gbps"],
        rows["tdp_w"] / half_tflops,
        rows["l2_mb"] / rows["sm_count"],
        rows["sm_count"],
        rows["vendor"] == "AMD",
        rows["mode"] == "train",
        rows["upload"] == "pageable",
        rows["torch_version"].map(releases),
    ]


def _release(version: str) -> int:
    """Ordered as PyTorch's releases are. No version means a current one."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return 100 * int(found[1]) + int(found[2]) if found else 999
