"""Baselines for language-model training: the usual rule of thumb, and boosted trees."""

from collections.abc import Callable
from functools import cache

import lightgbm
import numpy as np
import pandas as pd

from gpucast.dataset.language_splits import BUSY_SUBSETS, subset_of
from gpucast.hardware.links import find_link, find_network
from gpucast.leaderboard.features import Predict, balanced_weights, feature_table
from gpucast.leaderboard.trees import LAUNCH_MS, TREE_SETTINGS
from gpucast.training.corpus import Corpus

_Flops = Callable[[pd.DataFrame], pd.Series]  # of one micro-batch

_USUAL_UTILISATION = 0.4
_TREES, _LEAVES = 300, 16


def training_table(corpus: Corpus) -> pd.DataFrame:
    """Return `feature_table` with each run's layout and links. Its sums cover one micro-batch of the whole model."""
    rows, workloads = corpus.rows, [row.workload for row in corpus.rows]
    keywords = ("recompute", "lora", "fused_kernels", "tensor_parallel", "pipeline_parallel", "sequence_parallel")
    return feature_table(corpus).assign(
        **{name: [getattr(workload, name) for workload in workloads] for name in (*keywords, "replicas", "nodes")},
        subset=[subset_of(row) for row in rows],
        float32_gradients=[row.timing.float32_gradients for row in rows],
        link_gigabytes_per_s=[find_link(row.workload.link, row.device).gigabytes_per_s for row in rows],
        network_gigabytes_per_s=[find_network(workload.network).gigabytes_per_s for workload in workloads],
    )


def usual_utilisation(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    return lambda test: _at_peak_ms(test, _rule_of_thumb) / _USUAL_UTILISATION


def fitted_utilisation(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    return _at_fitted_utilisation(train, _rule_of_thumb)


def counted_flops(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    """Use the graph's FLOPs, which unlike the rule of thumb count attention, recomputation, experts and LoRA."""
    return _at_fitted_utilisation(train, lambda rows: rows["flops"])


def trees(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    """The trees predict the log of a step's time over the roofline of one GPU's share of it."""
    names = {name: pd.Index(train[name].unique()) for name in ("source", "system")}

    def features(rows: pd.DataFrame, named: bool) -> np.ndarray:
        codes = [known.get_indexer(rows[name]) for name, known in names.items() if named]
        return np.column_stack([*codes, *_features(rows)]).astype(np.float32)

    @cache
    def booster(named: bool) -> lightgbm.Booster:
        target = np.log(train["latency_ms"].to_numpy() / _base_ms(train))
        categories = list(range(len(names) * named))
        taught = lightgbm.Dataset(features(train, named), target, None, balanced_weights(train))
        return lightgbm.train(
            TREE_SETTINGS | {"num_leaves": _LEAVES}, taught.set_categorical_feature(categories), _TREES
        )

    def predict(test: pd.DataFrame) -> np.ndarray:
        # For an unseen source, trees that had leaned on the names would have learned less from the rest.
        named = bool(test["source"].isin(names["source"]).mean() > 0.5)
        return _base_ms(test) * np.exp(booster(named).predict(features(test, named), num_threads=1))

    return predict


def _at_fitted_utilisation(train: pd.DataFrame, flops: _Flops) -> Predict:
    """Each GPU in each subset has its median utilisation. An unseen pair gets its GPU's median, or that of all."""
    known = (_at_peak_ms(train, flops) / train["latency_ms"]).groupby([train["gpu"], train["subset"]]).median()
    usual = known.drop(list(BUSY_SUBSETS), level="subset", errors="ignore")
    by_gpu = usual.groupby("gpu").median()

    def predict(test: pd.DataFrame) -> np.ndarray:
        keys = zip(test["gpu"], test["subset"], strict=True)
        return _at_peak_ms(test, flops) / [known.get(key) or by_gpu.get(key[0]) or usual.median() for key in keys]

    return predict


def _rule_of_thumb(rows: pd.DataFrame) -> pd.Series:
    return 6.0 * rows["parameters"] * rows["batch"] * rows["seq_len"]


def _at_peak_ms(rows: pd.DataFrame, flops: _Flops) -> np.ndarray:
    """Return the time at the nominal 16-bit rate of all the GPUs."""
    tflops = rows["gpus"] * rows["fp16_tflops"] * rows["clock_share"]
    return (flops(rows) * rows["accumulate"] * rows["replicas"] / (tflops * 1e9)).to_numpy()


def _base_ms(rows: pd.DataFrame) -> np.ndarray:
    """Return a rank's roofline with a pipeline's idle time, and without communication."""
    stages = rows["pipeline_parallel"]
    pass_ms = (rows["roofline_ms"] - rows["optimizer_ms"]) / rows["tensor_parallel"] + LAUNCH_MS * rows["kernels"]
    optimizer_ms = rows["optimizer_ms"] / rows["tensor_parallel"] / rows["replicas"].where(rows["strategy"] != "ddp", 1)
    return ((pass_ms * (rows["accumulate"] + stages - 1) + optimizer_ms) / stages).to_numpy()


def _features(rows: pd.DataFrame) -> list[np.ndarray]:
    """Most features are shares of the base time, which carry over from one size of model to another."""
    base_ms, tensor, stages = _base_ms(rows), rows["tensor_parallel"], rows["pipeline_parallel"]
    link, network = (1e6 * rows[f"{name}_gigabytes_per_s"] for name in ("link", "network"))
    gathers = rows["strategy"].isin(("fsdp", "zero3", "hsdp"))
    weights_ms = 2 * rows["parameters"] / (tensor * stages) / link.where(rows["nodes"] == 1, network)
    passes = rows["accumulate"] / stages
    activations_ms = passes * rows["layer_output_bytes"] / link.where(tensor <= rows["gpus_per_node"], network)
    return [
        weights_ms * (rows["replicas"] > 1) * rows["accumulate"].where(gathers, 1) / base_ms,
        activations_ms * (1 - 1 / tensor) / base_ms,
        passes * LAUNCH_MS * rows["kernels"] / base_ms,
        (stages - 1) / rows["accumulate"],
        *(
            rows[f"{name}_ms"] / rows["roofline_ms"]
            for name in ("compute", "memory", "matmul", "attention", "optimizer")
        ),
        *(rows[name] for name in ("gpus", "nodes", "replicas", "accumulate", "seq_len", "parameters")),
        *(rows[name] for name in ("fused_kernels", "sequence_parallel", "compile", "float32_gradients")),
        *(rows[name] for name in ("fp16_tflops", "clock_share")),
        *(rows["strategy"] == name for name in ("ddp", "hsdp")),
        *(tensor, stages, gathers, base_ms, rows["batch"] * rows["seq_len"]),
        rows["fp16_tflops"] / rows["memory_gbps"],
        rows["recompute"] != "none",
        rows["lora"].notna(),
    ]
