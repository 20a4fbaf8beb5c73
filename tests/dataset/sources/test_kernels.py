"""The importers of kernel timings, against row counts and values that were read from the files apart from them."""

from collections import Counter

import pytest
from operator_rows import find_operator, find_operators, imported_operators

from gpucast.dataset.load import load_measurements, load_operators
from gpucast.dataset.public import find_sources, load_source
from gpucast.dataset.splits import split_runs
from gpucast.models.build import build_graph

pytestmark = pytest.mark.usefixtures("mirror")

TABLES = ("aiconfigurator", "vidur", "llmservingsim", "cudnn-frontend", "deepbench", "kernelbench")


def linear(m, k, n, **more):
    return {"m": m, "k": k, "n": n, "bias": False, **more}


def rows_by(source, *keys):
    counts = imported_operators(source).columns.group_by(keys).aggregate([([], "count_all")])
    return Counter({tuple(row[key] for key in keys): row["count_all"] for row in counts.to_pylist()})


@pytest.mark.parametrize(
    ("source", "kept", "timings"),
    [
        ("aiconfigurator", 2_156_048, 801_864 + 4 * 35_742 + 406_746 + 494_611 + 61_432 + 455_101),
        ("vidur", 69_153, 69_687),
        ("llmservingsim", 17_987, 10_091 + 30_720),
        ("deepbench", 1_728, 4 * (160 + 3 * 94)),
        ("kernelbench", 20 * 21, 5_242 + 8),
        ("energaizer", 473, 97 + 133 + 217 + 56),
    ],
)
def test_every_timing_is_kept_or_counted(source, kept, timings):
    parts = [load_source(each) for each in find_sources([source])]
    assert sum(part.columns.num_rows for part in parts) == kept
    assert kept + sum(sum(part.left_out.values()) for part in parts) == timings


@pytest.mark.parametrize("source", TABLES)
def test_each_sampled_row_builds_a_graph_that_its_gpu_could_run_in_that_time(source):
    """A wrong unit, size or format would put a row far beyond the limits of its GPU, or leave all far below them."""
    loads = []
    for row in load_operators([source], per_table=4):
        graph, device = build_graph(row.recipe, row.workload), row.device
        kernels = [graph.kernels[node.kernel] for node in graph.nodes]
        narrow = {"float8_e4m3fn": 2, "float4_e2m1fn_x2": 6}
        flops = sum(k.flops.fixed / (1 + k.causal) / narrow.get(k.dtype, 1) for k in kernels)
        beyond_cache = sum(k.read_bytes_at(1) + k.written_bytes.fixed for k in kernels) - 4 * device.l2_mb * 2**20
        loads.append(max(flops / device.fp16_tflops / 1e9, beyond_cache / device.memory_gbps / 1e6) / row.latency_ms)
    assert 0.5 < max(loads) < 1.1


def test_aiconfigurators_matmuls():
    cube = linear(4096, 4096, 4096, quantise="plain")
    for gpu, latency_ms in {"H100-SXM": 0.178462, "A100-SXM4-80GB": 0.548896}.items():
        row = find_operator("aiconfigurator", gpu, "linear/bfloat16", **cube)
        assert row.latency_ms == pytest.approx(latency_ms, rel=1e-5)
        assert (row.workload.precision, row.timing.launch, row.timing.kernel_library) == ("bf16", "graph", "pytorch")
    systems = {
        system: rows
        for (system, table), rows in rows_by("aiconfigurator", "system", "table").items()
        if table == "linear/bfloat16"
    }
    assert list(systems.values()) == [35_742] * 9
    assert [system for system in systems if system.endswith("vllm")] == ["B300/vllm"]
    eager = [key[:2] for key in rows_by("aiconfigurator", "gpu", "table", "launch") if key[2] == "eager"]
    assert eager == [("B300", "linear/fp8_block")]


def test_aiconfigurators_attention():
    decode = {"batch": 32, "heads": 32, "kv_heads": 8, "head_dim": 128, "queries": 1, "keys": 4096, "window": 0}
    decode |= {"causal": True, "cache": "plain", "arithmetic": "plain"}
    row = find_operator("aiconfigurator", "H100-SXM", "decode/bfloat16", **decode)
    assert (row.latency_ms, row.timing.kernel_library) == (pytest.approx(0.185941, rel=1e-5), "flash-attention-3")
    for gpu, arithmetic in {"H100-SXM": "fp8", "L40S": "plain"}.items():
        assert find_operators(
            "aiconfigurator", gpu, "decode/fp8", **decode | {"cache": "fp8", "arithmetic": arithmetic}
        )
    encoder = {"batch": 8, "heads": 16, "kv_heads": 16, "head_dim": 64, "queries": 1024, "keys": 1024}
    row = find_operator("aiconfigurator", "L40S", "encoder/bfloat16", **encoder)
    assert row.latency_ms == pytest.approx(0.176469, rel=1e-5)
    counts = rows_by("aiconfigurator", "gpu", "table")
    assert [counts["A100-SXM4-80GB", f"{phase}/bfloat16"] for phase in ("prefill", "decode")] == [5_457 - 408, 5_431]


@pytest.mark.parametrize(
    ("sizes", "latency_ms"),
    [
        ({"tokens": 32, "width": 14336, "shards": 1, "experts_read": 8}, 0.966549),
        ({"tokens": 32, "width": 14336 // 4, "shards": 1, "experts_read": 8}, 0.266133),
        ({"tokens": 32, "width": 14336, "shards": 4, "experts_read": 2}, 0.273451),
        ({"tokens": 1, "width": 14336, "shards": 1, "experts_read": 2}, 0.258741),
        ({"tokens": 256, "hidden": 2688, "width": 1856, "experts": 128, "top_k": 6, "gated": False}, 0.908208),
    ],
)
def test_aiconfigurators_experts(sizes, latency_ms):
    mixtral = {"hidden": 4096, "experts": 8, "top_k": 2, "gated": True, "weights": "plain", "activations": "plain"}
    config = mixtral | {"shards": 1, "experts_read": 128} | sizes
    row = find_operator("aiconfigurator", "H100-SXM", "experts/bfloat16/balanced", **config)
    assert row.latency_ms == pytest.approx(latency_ms, rel=1e-5)


def test_vidur():
    for gpu, latency_ms in {"A40": 6.739, "A100-SXM4-80GB": 3.3655, "H100-SXM": 0.987}.items():
        row = find_operator("vidur", gpu, "linear", **linear(4096, 4096, 2 * 11008))
        assert (row.latency_ms, row.timing.launch, row.workload.precision) == (
            pytest.approx(latency_ms),
            "none",
            "fp16",
        )
    a100 = "vidur", "A100-SXM4-80GB"
    # Llama-2-70b's queries, keys and values on one of eight GPUs, and phi-2's two additions.
    assert find_operator(*a100, "linear", **linear(4096, 8192, (64 + 2 * 8) * 128 // 8)).latency_ms == pytest.approx(
        0.348
    )
    assert find_operator(*a100, "add", rows=4096, width=2560, repeats=2).latency_ms == pytest.approx(0.078)
    stock = {table for table, library in rows_by("vidur", "table", "kernel_library") if library == "pytorch"}
    assert stock == {"linear", "add", "ln", "gelu"}


def test_llmservingsim():
    for tokens, latency_ms in {2048: 2.89681, 1: 0.247292}.items():
        row = find_operator("llmservingsim", "RTX-4090", "linear", **linear(tokens, 4096, 28672))
        assert row.latency_ms == pytest.approx(latency_ms)
    q_proj, o_proj = sorted(
        row.latency_ms for row in find_operators("llmservingsim", "RTX-A6000", "linear", **linear(2048, 4096, 4096))
    )
    assert (q_proj, o_proj) == pytest.approx((0.719705, 0.720776))
    counts = rows_by("llmservingsim", "table")
    assert counts["prefill",] + counts["decode",] == 195


@pytest.mark.parametrize("backward", [False, True])
def test_cudnn_frontend(backward):
    side = "backward" if backward else "forward"
    sizes = {"batch": 1, "heads": 128, "kv_heads": 8, "head_dim": 128, "queries": 8192, "keys": 8192, "causal": True}
    for kernel, times in {"flash": (5.889, 18.395), "cudnn": (1.877, 5.833)}.items():
        rows = find_operators("cudnn-frontend", "B200", f"attention/{side}", **sizes, kernel=kernel, backward=backward)
        (row,) = (row for row in rows if row.timing.kernel_library == f"pytorch-{kernel}")
        assert (row.latency_ms, row.timing.launch, row.timing.l2_flushed) == (times[backward], "eager", False)
    rows = find_operators("cudnn-frontend", "H200", f"rms_norm/{side}", rows=16384, width=4096, backward=backward)
    (row,) = (row for row in rows if row.timing.kernel_library == "pytorch" and not row.workload.compile)
    assert (row.latency_ms, row.timing.launch, row.timing.l2_flushed) == ((0.080, 0.223)[backward], "none", True)
    # The eager rows, the profiled ones that are not deterministic, and the norms.
    counts = rows_by("cudnn-frontend", "table")
    assert sum(rows for (table,), rows in counts.items() if table.endswith(side)) == 54 + (110 + 25) + 129


def test_deepbench():
    first = {"batch": 4, "out_channels": 32, "size": 161, "width": 700, "kernel": 5, "kernel_width": 20}
    first |= {"stride": 2, "padding": 0, "gradient": "none"}
    v100 = "deepbench", "V100-SXM2-16GB"
    assert find_operator(*v100, "conv/fp16", **first, in_channels=8).latency_ms == pytest.approx(0.591)
    assert find_operator("deepbench", "T4", "conv/fp16", **first, in_channels=8).latency_ms == pytest.approx(1.428)
    assert find_operator(*v100, "conv/fp32-strict", **first, in_channels=1).latency_ms == pytest.approx(0.078)
    row = find_operator(*v100, "matmul/fp16", m=16, n=1760, k=1760, transpose="none", accumulate=True)
    assert (row.latency_ms, row.timing.launch) == (pytest.approx(0.02), "queued")


def test_kernelbench():
    rows = load_measurements(["kernelbench"])
    vgg = {(row.device.name, row.workload.compile): row.latency_ms for row in rows if row.architecture == "vgg16"}
    assert (vgg["L4", False], vgg["L4", True], vgg["B200", False]) == (24.2, 20.3, 2.45)
    assert Counter(row.timing.launch for row in rows) == {"eager": 4 * 18, "graph": 4 * 3}
    assert {row.device.tdp_w for row in rows if row.device.given_name == "L40S"} == {300, 350}
    scaled = find_operators("kernelbench", "T4", "level1/5", rows=16384, width=4096)
    assert [row.latency_ms for row in scaled if not row.workload.compile] == [2.24]
    assert {gpu for gpu, system in rows_by("kernelbench", "gpu", "system") if "A10G_modal" in system} == {"A10", "A10G"}


def test_kernelbenchs_batch_norms_take_their_statistics():
    row = next(row for row in load_measurements(["kernelbench"]) if row.architecture == "resnet18")
    first = next(kernel for kernel in build_graph(row.recipe, row.workload).kernels if kernel.kind == "batch_norm")
    assert [output.shape for output in first.outputs[1:]] == [(64,), (64,)]  # the mean and the deviation


def test_a_gpu_with_a_lower_power_limit_is_held_out_with_its_twin():
    rows = load_measurements(["kernelbench"])
    for run in split_runs("gpu", rows):
        assert not [index for index in run.train if "L40S" in rows[index].system]


def test_energaizer():
    rows = load_measurements(["energaizer"])
    assert Counter(row.table for row in rows) == {"a10": 94, "a100": 129, "dvfs": 197, "h100": 53}
    bert = {
        (row.table, round(row.timing.locked_mhz)): row.latency_ms
        for row in rows
        if (row.architecture, row.workload.batch, row.recipe.seq_len) == ("bert", 8, 512)
        and row.workload.precision == "bf16"
    }
    assert [bert["a10", 900], bert["h100", 1830], bert["dvfs", 510]] == pytest.approx(
        [98.218, 15.538, 82.041], abs=1e-3
    )
    # Asked for 1,410 MHz, the card held far less.
    assert max(clock for table, clock in bert if table == "dvfs") < 1350
