import hashlib
import itertools
import json
from dataclasses import asdict, replace

import pytest

from gpucast.dataset.folds import CHIP_FOLDS, chip_of, deal
from gpucast.dataset.rows import from_row
from gpucast.dataset.splits import GPU_SPLITS, SPLITS, as_shown, cluster_key, fold, quick_form, split_runs
from gpucast.dataset.subsets import averaged_subsets, subsets
from gpucast.hardware.catalogue import find_device, list_devices

GPUS = ["RTX-5090", "H100-SXM", "GH200", "RTX-A6000", "A40", "T4", "L4", "A100-SXM4-80GB", "RTX-3090", "L40S"]
LEFT_OUT = {
    "fold0": {"RTX-5090", "RTX-A6000", "A40", "T4"},
    "fold1": {"H100-SXM", "GH200"},
    "fold2": {"L4", "A100-SXM4-80GB", "A100-SXM4-40GB", "L40S"},
    "neusight": {"H100-SXM", "GH200", "L4", "A100-SXM4-80GB"},
}


def row(name, family, gpu, source="timm", **more):
    """A row whose time is a placeholder: splits never look at it."""
    keys = {"model": name, "architecture": name, "family": family, "gpu": gpu, "source": source, "latency_ms": 1.0}
    return from_row(keys | more)


ROWS = [
    *(row(f"net{n}", f"family{n // 2}", gpu) for n in range(80) for gpu in GPUS),
    *(row(f"net{n}", f"family{n // 2}", gpu, "lambda", gpus=g) for n in (0, 9) for gpu in GPUS for g in (2, 8, 16)),
    *(row("op:bmm", "op", gpu, "neusight", table=f"{side}/bmm") for gpu in GPUS for side in ("train", "test")),
    *(row("gpt2", "gpt2", gpu, "neusight", compile=fused) for gpu in ("L4", "T4") for fused in (False, True)),
    row("gpt2", "gpt2", "A100", "neusight", gpus=4),
    row("net0", "family0", "T4", status="oom", latency_ms=None),
    row("net0", "family0", "T4", "sia", ratios_only=True),
]
# Each of the first twenty models has the graph of a model in another family.
GRAPH_IDS = [f"net{int(name[3:]) % 60}" if (name := each.architecture).startswith("net") else name for each in ROWS]


def seen(run):
    return [*run.train, *run.validation, *run.head_train, *run.head_validation]


def values(indices, key):
    return {key(ROWS[index]) for index in indices}


def test_fold():
    assert fold("resnet", "x") == int(hashlib.sha256(b"xresnet").hexdigest(), 16) % 5
    assert [fold(family) for family in ("resnet", "byobnet", "vision_transformer")] == [0, 1, 2]


@pytest.mark.parametrize("split", [*SPLITS, "packaged"])
def test_the_parts_are_apart_and_hold_the_right_rows(split):
    runs = split_runs(split, ROWS, graph_ids=GRAPH_IDS)
    assert runs
    for run in runs:
        used = [*seen(run), *run.test]
        assert len(used) == len(set(used))
        assert values(used, lambda row: row.latency_ms is None or row.timing.ratios_only) == {False}
        assert values([*run.train, *run.validation], lambda row: row.workload.gpus) == {1}
        assert True not in values(run.validation, lambda row: row.is_operator)
        assert values(run.test, lambda row: row.is_operator) <= {split == "kernel"}
        assert "neusight" not in values([*run.head_train, *run.head_validation], lambda row: row.source)
        assert 0 < len(run.validation) < 0.3 * len(run.train)
        assert not values(run.head_train, cluster_key) & values(run.head_validation, cluster_key)


@pytest.mark.parametrize("salt", ["", "a", "b"])
@pytest.mark.parametrize(("split", "key"), [("model", "architecture"), ("family", "family")])
def test_no_test_model_or_graph_reaches_training(split, key, salt):
    for run in split_runs(split, ROWS, salt, GRAPH_IDS):
        for held, rest in ((run.test, seen(run)), (run.validation, run.train)):
            assert not values(held, lambda row: getattr(row, key)) & values(rest, lambda row: getattr(row, key))
            assert not {GRAPH_IDS[index] for index in held} & {GRAPH_IDS[index] for index in rest}
        assert values(run.test, lambda row: f"fold{fold(getattr(row, key), salt)}") == {run.name}
        assert ("test/bmm" in values(run.train, lambda row: row.table)) == (split == "model")


@pytest.mark.parametrize(("split", "rows"), [("family", 804), ("cluster", 61)])
def test_the_folds_test_every_row_once(split, rows):
    tested = list(itertools.chain(*(run.test for run in split_runs(split, ROWS, graph_ids=GRAPH_IDS))))
    assert len(tested) == len(set(tested)) == rows


def test_no_test_gpu_reaches_training():
    runs = split_runs("gpu", ROWS) + split_runs("neusight", ROWS)
    assert [run.name for run in runs] == list(LEFT_OUT)
    for run in runs:
        assert not values(seen(run), lambda row: row.device.name) & LEFT_OUT[run.name]
        assert {each.device.name for each in ROWS if run.holds_out(each.device)} == LEFT_OUT[run.name]
        assert not values(run.train, lambda row: row.device.name) & values(run.validation, lambda row: row.device.name)
    assert all(values(run.test, lambda row: row.device.name) == LEFT_OUT[run.name] & set(GPUS) for run in runs[:-1])


def test_every_listed_chip_has_parts_and_twins_share_a_chip():
    assert set(itertools.chain(*CHIP_FOLDS)) <= set(map(chip_of, list_devices()))
    twins = (
        ("V100", "Titan V", "V100S"),
        ("A100 PCIe", "A800"),
        ("H20", "GH200"),
        ("B200", "GB300"),
        ("L40", "6000 Ada"),
    )
    assert [len({chip_of(find_device(name)) for name in names}) for names in twins] == [1] * len(twins)
    assert len({chip_of(find_device(name)) for name in ("A10", "A10G", "A100", "A40", "A4000", "L4", "L40")}) == 7


def test_an_unlisted_name_goes_to_the_fold_with_the_fewest():
    assert deal("xayzbc", ["ab", "cd", "e"]) == [{"a", "b"}, {"c", "y"}, {"x", "z"}]


def test_an_unlisted_chip_keeps_its_fold_when_kernels_are_added():
    steps = [row(f"net{n}", "net", gpu) for n in range(2) for gpu in ("RTX-3090", "RTX-4090", "T4", "MI325X")]
    kernels = [row("op:bmm", "op", gpu) for gpu in ("P4", "K80", "A30")]
    for rows in (steps, steps + kernels):
        tested = {run.name: {rows[index].device.name for index in run.test} for run in split_runs("gpu", rows)}
        assert tested == {"fold0": {"T4"}, "fold1": {"MI325X"}}


def test_a_test_source_reaches_training_only_by_its_kernels_and_is_asked_under_another_name():
    rows = [
        *ROWS,
        *(row(f"net{n}", "net", gpu, "lambda") for n in range(9) for gpu in GPUS),
        row("net", "net", "T4", "x"),
    ]
    rows.append(row("net", "net", "i9-10940X", "builtin"))
    runs = split_runs("source", rows)
    assert [{rows[index].source for index in run.test} for run in runs] == [{"lambda"}, {"x"}, {"neusight"}]
    for run in runs:
        assert all(rows[index].is_operator for index in seen(run) if rows[index].source == rows[run.test[0]].source)
        assert sum(rows[index].is_operator for index in run.train) == 2 * len(GPUS)
        shown = as_shown(rows, run)
        for key in ("source", "system"):
            known = {getattr(shown[index], key) for index in run.train}
            assert not known & {getattr(shown[index], key) for index in (*run.test, *run.validation)}


def test_the_quick_form_thins_only_timm_and_drops_the_cpus():
    rows = [*ROWS, row("net", "net", "i9-10940X", "builtin")]
    kept = [rows[index] for index in quick_form(rows)]
    assert [each for each in kept if each.source != "timm"] == [each for each in ROWS if each.source != "timm"]
    assert sum(each.source == "timm" for each in kept) == pytest.approx(0.3 * 801, rel=0.15)


def test_gpu_probed_adds_the_kernel_tables_that_kernel_tests():
    for unseen, probed, kernel in zip(*(split_runs(split, ROWS) for split in GPU_SPLITS), strict=True):
        tables = [i for i, each in enumerate(ROWS) if each.is_operator and each.device.name in LEFT_OUT[unseen.name]]
        assert list(kernel.test) == tables
        assert (list(kernel.train), list(kernel.validation)) == (list(unseen.train), list(unseen.validation))
        assert list(probed.train) == sorted([*unseen.train, *tables])
        assert (list(probed.test), list(probed.head_train)) == (list(unseen.test), list(unseen.head_train))


@pytest.mark.parametrize("split", [*SPLITS, "packaged"])
def test_unseen_gpus_lose_their_achieved_rates_and_nothing_else(split):
    for run in split_runs(split, ROWS):
        validated = values(run.validation, lambda row: row.device.name)
        unseen = LEFT_OUT[run.name] | validated if split in ("gpu", "kernel", "neusight") else set()
        shown = as_shown(ROWS, run)
        for index in (*seen(run), *run.test):
            before, after = (asdict(rows[index].device) for rows in (ROWS, shown))
            blank = {key: type(value)() for key, value in before.items() if key.startswith("achieved_")}
            assert after == (before | blank if before["name"] in unseen else before)


@pytest.mark.parametrize("salt", ["", "a"])
def test_each_kind_of_network_is_dealt_to_the_folds_in_turn(salt):
    networks = {"none": [None], "ethernet": ["ethernet-10g"], "infiniband": ["infiniband-100g", "roce-200g"]}
    clusters = {
        kind: [row("net0", "family0", gpu, gpus=16 if name else 2, network=name) for gpu in GPUS[:7] for name in names]
        for kind, names in networks.items()
    }
    rows = [*ROWS[:800], *itertools.chain(*clusters.values())]
    folds = {cluster_key(rows[index]): run.name for run in split_runs("cluster", rows, salt) for index in run.test}
    for members in clusters.values():
        keys = sorted(map(cluster_key, members), key=lambda key: hashlib.sha256((salt + key).encode()).digest())
        assert [folds[key] for key in keys] == [f"fold{place % 5}" for place in range(len(keys))]


@pytest.mark.parametrize(
    ("operator", "config", "precision", "latency_ms", "expected"),
    [
        ("linear", {}, "bf16", 0.051, ["matmul-bf16", "matmul-16-bit-over-50us"]),
        ("bmm", {}, "fp16", 0.05, ["matmul-fp16"]),
        ("matmul", {}, "fp32-strict", 1, ["matmul-fp32"]),
        ("linear", {"quantise": "fp8-block"}, "bf16", 1, ["matmul-fp8"]),
        ("experts", {"weights": "nvfp4", "activations": "plain"}, "bf16", 1, ["experts-fp4"]),
        ("attention", {"arithmetic": "plain", "cache": "fp8"}, "bf16", 1, ["attention-bf16"]),
        ("add_rms_norm", {}, "fp16", 1, ["norm-fp16"]),
        ("gelu", {}, "fp16", 1, ["elementwise-fp16"]),
    ],
)
def test_kernels_are_scored_by_kind_and_dtype(operator, config, precision, latency_ms, expected):
    kernel = row(
        f"op:{operator}", "op", "T4", "vidur", config=json.dumps(config), precision=precision, latency_ms=latency_ms
    )
    assert subsets("kernel", split_runs("kernel", ROWS)[-1], kernel) == ["all-rows", "vidur", "t4", *expected]


def test_neusight_is_trained_on_as_its_authors_did():
    (run,) = split_runs("neusight", ROWS)
    assert {ROWS[index].table for index in seen(run) if ROWS[index].source == "neusight"} == {"train/bmm"}
    assert [subsets("neusight", run, ROWS[index]) for index in run.test] == [
        ["all-rows", "neusight", "no-switch"],
        ["four-gpu"],
    ]


def test_no_test_cluster_or_scale_reaches_the_head():
    scale = split_runs("scale", ROWS)
    for run in split_runs("cluster", ROWS):
        assert not values(run.test, cluster_key) & values([*run.head_train, *run.head_validation], cluster_key)
        assert list(run.train) == list(scale[0].train)
    (run,) = scale
    assert values(seen(run), lambda row: row.workload.gpus) == {1, 2, 8}
    assert values(run.test, lambda row: row.workload.gpus) == {16}


def test_cluster_keys_use_the_catalogue_names():
    one_node = row("net", "net", "h100", "Lambda", gpus=8)
    assert cluster_key(one_node) == "lambda/h100-sxm/nvlink/none"
    two_nodes = replace(one_node, workload=replace(one_node.workload, gpus=16))
    assert cluster_key(two_nodes) == "lambda/h100-sxm/nvlink/infiniband-100g"


def test_the_packaged_run_validates_on_unseen_families_and_rare_gpus():
    rows = [*ROWS, row("net0", "family0", "Titan-RTX"), row("op:bmm", "op", "Titan-RTX")]
    (run,) = split_runs("packaged", rows)
    gpus, families = {rows[i].device.name for i in run.train}, {rows[i].family for i in run.train}
    assert gpus == set(GPUS)
    kinds = {(rows[i].device.name in gpus, rows[i].family in families) for i in run.validation}
    assert kinds == {(True, False), (False, True)}


def test_a_few_rows_on_one_device():
    rows = [row(f"net{n}", f"family{n}", "T4") for n in range(4)]
    (run,) = split_runs("packaged", rows)
    assert (len(run.train), len(run.validation), len(run.test)) == (3, 1, 0)
    assert split_runs("gpu", rows) == split_runs("scale", rows) == []


def test_subsets():
    fold0, fold1 = split_runs("gpu", ROWS)[0], split_runs("family", ROWS)[1]
    assert subsets("gpu", fold0, ROWS[0], roofline_ms=9.9) == ["all-rows", "timm", "timm-gpu-infer", "rtx5090"]
    assert subsets("gpu", fold0, ROWS[0], roofline_ms=10)[-2] == "rtx5090-device-bound"
    assert subsets("source", fold0, row("net", "net", "T4", "paik"), roofline_ms=10) == [
        "all-rows",
        "paik",
        "all-rows-device-bound",
        "paik-device-bound",
    ]
    assert subsets("family", fold1, row("net", "net", "i9-10940X")) == [
        "all-rows",
        "timm",
        "all-rows-fold1",
        "timm-fold1",
    ]
    assert subsets("cluster", fold1, row("net", "net", "T4", "sia", gpus=2)) == [
        "all-rows",
        "sia",
        "all-rows-speedup",
        "sia-speedup",
    ]
    means = averaged_subsets("gpu", ["timm", "sia", "timm"], [])
    assert (means["all"], means["groups"]) == (["sia", "timm"], ["rtx5090", "hopper", "a6000", "t4"])
