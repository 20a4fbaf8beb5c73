"""The multi-GPU importers, against row counts and values that were worked out from the files apart from them."""

import functools
import statistics
from collections import Counter

import pytest

from gpucast.dataset.fetch import fetch
from gpucast.dataset.load import load_collectives
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.pairing import single_gpu_ms
from gpucast.dataset.sources import csc, elasticflow, hkbu, lambda_labs, paik, sia

pytestmark = pytest.mark.usefixtures("mirror")


@functools.cache
def rows_of(module):
    return [row for row in module.SOURCE.read(fetch(module.SOURCE.repositories)) if isinstance(row, Measurement)]


def select(module, gpu, model="", **workload):
    return [
        row
        for row in rows_of(module)
        if row.device.name == gpu
        and model in row.recipe.model + row.recipe.config
        and all(getattr(row.workload, key) == value for key, value in workload.items())
    ]


@pytest.mark.parametrize(
    ("module", "rows", "pairs", "linear_error"),
    [
        (lambda_labs, 2475, 1386, 7.5),
        (csc, 113, 82, 8.0),
        (paik, 40, 18, 2.3),
        (sia, 7553, 7415, 54.8),
        (hkbu, 39, 36, 236.1),
        (elasticflow, 82, 11, 6.7),
    ],
)
def test_rows_and_the_error_of_linear_scaling(module, rows, pairs, linear_error):
    paired = zip(rows_of(module), single_gpu_ms(rows_of(module)), strict=True)
    errors = [100 * abs(row.latency_ms / alone - 1) for row, alone in paired if alone and row.workload.gpus > 1]
    assert (len(rows_of(module)), len(errors)) == (rows, pairs)
    assert statistics.mean(errors) == pytest.approx(linear_error, abs=0.05)


@pytest.mark.parametrize(
    ("module", "gpu", "model", "workload", "latency_ms"),
    [
        (lambda_labs, "RTX-A6000", "4096", {"gpus": 8, "batch": 18, "precision": "tf32"}, 808.99 * 178 / 178.5),
        (lambda_labs, "RTX-4090", "resnet50", {"gpus": 2, "batch": 224}, 328.69 * 1363 / 1363.5),
        (lambda_labs, "B200", "resnet50", {"gpus": 8, "batch": 1664}, 567.85 * 23443 / 23443.5),
        (lambda_labs, "RTX-4090", "ssd", {"gpus": 1, "batch": 140, "precision": "amp-fp16"}, 140_000 / 379.5),
        (lambda_labs, "RTX-4090", '"layers": 16', {"gpus": 1, "batch": 24, "precision": "fp16"}, 113.98),
        (lambda_labs, "B200", "waveglow", {"gpus": 1, "batch": 128, "precision": "tf32"}, 1124.15),
        (csc, "MI250X-GCD", "", {"gpus": 1, "precision": "fp32"}, 32_000 / 530.74),
        (csc, "A100-SXM4-40GB", "", {"gpus": 8, "nodes": 2, "precision": "amp-fp16"}, 256_000 / 7765.45),
        (paik, "A100-SXM4-80GB", "vit_b_16", {"gpus": 8, "batch": 64, "precision": "amp-bf16"}, 75.09),
        (sia, "T4", "resnet50", {"gpus": 64, "nodes": 16, "batch": 200}, 1086.90),
        (sia, "RTX-2080-Ti", "bert", {"gpus": 16, "nodes": 2, "batch": 12}, 999.14),
        (hkbu, "RTX-2080-Ti", "4096", {"gpus": 32, "network": "ethernet-10g"}, 2437.63),
        (elasticflow, "A100-SXM4-40GB", "vgg16", {"gpus": 64, "batch": 4}, 48.41),
    ],
)
def test_spot_values(module, gpu, model, workload, latency_ms):
    assert pytest.approx(latency_ms, abs=0.01) in [row.latency_ms for row in select(module, gpu, model, **workload)]


def test_lambda_runs_without_peer_to_peer_are_not_nvlink():
    links = {(row.table[:2], row.workload.link) for row in select(lambda_labs, "A100-SXM4-80GB", gpus=8)}
    assert links == {("v0", "nvlink"), ("v1", "pcie4-no-p2p")}


def test_lambda_keeps_no_inflated_cell_and_no_host_address():
    rows = rows_of(lambda_labs)
    assert max(alone / row.latency_ms for row, alone in zip(rows, single_gpu_ms(rows), strict=True) if alone) < 1.25
    assert not [row.system for row in rows if "192-" in row.system]
    assert len(select(lambda_labs, "H200-NVL", "resnet50")) == 6


def test_sia_teaches_ratios_and_names_a_network_only_between_nodes():
    for row in rows_of(sia):
        assert row.timing.ratios_only
        assert (row.workload.network is not None) == (row.workload.nodes > 1)


def test_all_reduce_tables():
    rows = load_collectives(["all-reduce"])
    times = {(row.system, row.gpus, row.nodes, row.size_bytes): row for row in rows}
    assert len(rows) == 483 + 16424
    assert times["a100_sxm", 8, 1, 2**29].latency_ms == pytest.approx(4.2259)
    assert times["a100_pairwise_nvlink", 2, 1, 2**26].link == "nvlink-bridge"
    assert times["l40s", 2, 1, 2**29].is_typical
    assert not times["l40s", 8, 1, 2**29].is_typical
    assert not times["a100_dgx", 16, 2, 2**26].is_typical


def test_the_other_collectives():
    rows = load_collectives(["nccl"])
    assert Counter(row.operation for row in rows) == {
        **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all"), 2898 // 3),
        "all_reduce": 483,  # of 8-bit values
        "send_recv": 3 * 1988,
    }
    times = {(row.operation, row.dtype, row.system, row.gpus, row.nodes, row.size_bytes): row for row in rows}
    assert times["all_gather", "float16", "h100_sxm", 8, 1, 2 * 268435456].latency_ms == pytest.approx(1.4015)
    assert times["reduce_scatter", "float16", "h100_sxm", 8, 1, 2 * 268435456].latency_ms == pytest.approx(1.39936)
    assert max(row.size_bytes for row in rows if row.dtype == "int8") == 536870912
    for system, rates in {"a100_dgx": (228, 7.8), "h100_dgx": (348, 35.9), "a40_pairwise_nvlink": (4.0, 2.2)}.items():
        inside, across = (times["send_recv", "float16", system, 2, nodes, 2**26] for nodes in (1, 2))
        assert [2**26 / row.latency_ms / 1e6 for row in (inside, across)] == pytest.approx(rates, rel=0.02)
        assert (inside.is_typical, "nvlink" in inside.link, across.is_typical) == (*["dgx" in system] * 2, False)
