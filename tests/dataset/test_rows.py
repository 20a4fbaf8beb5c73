import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gpucast import GpucastError
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import from_row, to_row
from gpucast.dataset.user_measurements import read_measurements
from gpucast.generation import Generation
from gpucast.hardware.catalogue import device_from_spec, find_device
from gpucast.hardware.device import Device
from gpucast.models.recipe import Recipe
from gpucast.profiling.journal import open_journal
from gpucast.workload import Timing, Workload

# Made-up figures, as in the stored sample.
FULL = Measurement(
    source="example",
    system="desk",
    recipe=Recipe(model="net.py:build", input=("8x3x32x32",), attention="explicit"),
    workload=Workload(batch=8, mode="train", precision="amp-bf16", gpus=2, link="pcie4"),
    device=find_device("L4"),
    timing=Timing(torch_version="2.9.1", upload="pinned"),
    architecture="net",
    family="nets",
    latency_ms=12.5,
    spread_ms=0.0,
    peak_allocated_bytes=2**33,
    environment=(("python", "3.11"), ("timm", "1.0")),
)
NOMINAL_L4 = {key: value for key, value in asdict(FULL.device).items() if not key.startswith("achieved_")}
OWN_DEVICE = replace(FULL, device=Device(**NOMINAL_L4 | {"name": "Mine", "tdp_w": 60.0}), status="oom", latency_ms=None)
EDITED_DEVICE = replace(FULL, device=device_from_spec(NOMINAL_L4 | {"l2_mb": 1.0}, "a spec"))
KERNEL = replace(
    FULL,
    recipe=Recipe(model="op:rms_norm", config='{"rows": 8, "width": 64}'),
    workload=Workload(precision="bf16"),
    timing=Timing(launch="graph", kernel_library="vllm", l2_flushed=True, locked_mhz=900.0),
)
SEQUENCE_FIRST = replace(FULL, recipe=replace(FULL.recipe, batch_dim=1, eval_mode=False))
COMPAT = Path(__file__).parents[1] / "compat"


@pytest.mark.parametrize("measurement", [FULL, OWN_DEVICE, EDITED_DEVICE])
def test_a_measurement_survives_json(measurement):
    row = to_row(measurement)
    assert not any(isinstance(value, dict) for value in row.values())
    assert from_row(json.loads(json.dumps(row))) == measurement


AT_A_RATE = Measurement(
    source="example",
    system="desk",
    recipe=Recipe(model="mixtral-8x7b"),
    workload=Workload(precision="bf16", gpus=2, expert_parallel=2),
    device=find_device("H100"),
    generation=Generation(request_rate=2.5, requests=300, length_spread=0.5, first_token_statistic="median"),
    first_token_ms=80.0,
    token_ms=12.5,
)


def test_a_row_that_names_a_catalogue_gpu_beside_other_figures_is_of_the_edited_device():
    assert from_row(to_row(EDITED_DEVICE) | {"gpu": "L4"}) == EDITED_DEVICE


def test_whole_numbers_may_be_written_as_floats():
    assert from_row(to_row(FULL) | {"batch": 8.0, "version": 1.0}) == FULL


@pytest.mark.parametrize(
    ("version", "rows"), [(1, [FULL, OWN_DEVICE]), (2, [FULL, KERNEL, SEQUENCE_FIRST]), (3, [FULL, AT_A_RATE])]
)
def test_every_version_still_opens(version, rows):
    assert read_measurements(COMPAT / f"measurements-v{version}.jsonl") == rows


@pytest.mark.parametrize(("flag", "degree"), [(True, 8), (False, 1), ("yes", 8), (8, 8)])
def test_the_flag_for_whole_experts_becomes_their_degree(flag, degree):
    row = {"version": 2, "model": "mixtral-8x7b", "gpu": "H100", "gpus": 8, "expert_parallel": flag, "token_ms": 9}
    row |= {"engine": "vllm", "prompt_tokens": 100, "output_tokens": 10, "cuda_graphs": True}
    assert from_row(row).workload.expert_parallel == degree


def test_a_crawl_of_the_first_version_goes_on_in_the_newest(tmp_path):
    path, stored = tmp_path / "crawl.jsonl", (COMPAT / "measurements-v1.jsonl").read_bytes()
    path.write_bytes(stored)
    with open_journal(path) as journal:
        assert journal.measurements == [FULL, OWN_DEVICE]
        journal.append(to_row(SEQUENCE_FIRST))
    assert path.read_bytes().startswith(stored + b'{"version": 3,')
    assert read_measurements(path) == [FULL, OWN_DEVICE, SEQUENCE_FIRST]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4, "new_key": 1}, "Upgrade gpucast"),
        ({"latency": 1}, "Did you mean latency_ms"),
        ({"version": 0}, "version must be"),
        ({"locked_mhz": 0}, "above 0"),
        ({"latency_ms": 0}, "above 0"),
        ({"latency_ms": float("nan")}, "above 0"),
        ({"latency_ms": "12 ms"}, "must be a number"),
        ({"torch_version": 2.10}, "must be text"),
        ({"batch": True}, "whole number"),
        ({"model": None}, "no model"),
        ({"input": [["8"]]}, "list of names"),
        ({"upload": "fast"}, "Unknown upload"),
        ({"config": "{oops"}, "JSON object"),
        ({"gpu": "L5"}, "Unknown GPU"),
        ({"gpu_memory_gb": 8}, "are missing"),
    ],
)
def test_a_bad_row_is_refused(change, message):
    with pytest.raises(GpucastError, match=message):
        from_row(to_row(FULL) | change)
