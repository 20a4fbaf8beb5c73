import json
from collections import Counter
from dataclasses import replace

import pytest

from gpucast import GpucastError
from gpucast.dataset import public
from gpucast.dataset.columns import operator_columns
from gpucast.dataset.fetch import pinned_files
from gpucast.dataset.load import load_measurements
from gpucast.dataset.rows import from_row
from gpucast.dataset.source import LeftOut, Source

ROW = from_row({"model": "transformers:bert", "gpu": "T4", "latency_ms": 2.5, "input": ["1x8"], "env_torch": "2.9"})
ROWS = [
    ROW,
    replace(ROW, latency_ms=None, status="oom", environment=(), device=replace(ROW.device, name="Mine", tdp_w=50.0)),
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "cache"))

    def read(files):
        read.calls += 1
        return [*ROWS, LeftOut("why"), LeftOut("why", 2), LeftOut("none of these", 0)]

    read.calls = 0
    return Source(name="example", repositories=(), read=read)


def test_a_source_is_imported_once(source):
    first, second = public.load_source(source), public.load_source(source)
    assert second.records() == first.records()
    assert first.records() == [replace(row, architecture="bert", family="bert") for row in ROWS]
    assert (first.left_out, second.left_out, source.read.calls) == ({"why": 3}, {"why": 3}, 1)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data.replace(b"bert", b"bart")])
def test_a_damaged_entry_is_rebuilt(source, tmp_path, damage):
    first = public.load_source(source)
    path = tmp_path / "cache" / "dataset" / "example.parquet"
    path.write_bytes(damage(path.read_bytes()))
    assert (public.load_source(source).records(), source.read.calls) == (first.records(), 2)


def test_a_library_upgrade_rebuilds(source, monkeypatch, tmp_path):
    public.load_source(source)
    (tmp_path / "timm-99.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    public.load_source(source)
    assert source.read.calls == 2


def test_a_cache_that_cannot_be_written_only_costs_time(source, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert len(public.load_source(source).records()) == 2


def test_an_unknown_dataset_gets_a_suggestion():
    with pytest.raises(GpucastError, match="Did you mean public"):
        load_measurements(["pubilc"])


def read_operators(files):
    keys = {"source": "example", "system": "desk", "table": "add"}
    for gpu, count in (("T4", 1000), ("L4", 3)):
        rows = list(range(1, count + 1))
        yield operator_columns("add", {"width": 8, "rows": rows}, rows, gpu=gpu, **keys)
    config = {"weights": ["fp8"], "bias": [False], "k": 2}
    yield operator_columns("linear", config, [0.5], gpu="T4", launch="graph", **keys | {"table": "linear"})


def test_operators_are_sampled_from_each_table_on_each_gpu(source):
    source = replace(source, read=read_operators, holds="operators")
    *adds, linear = rows = public.load_source(source).records(per_table=5)
    assert Counter(row.device.name for row in adds) == {"T4": 5, "L4": 3}
    assert all(row.recipe.config == json.dumps({"rows": int(row.latency_ms), "width": 8}) for row in adds)
    assert linear.recipe.config == json.dumps({"bias": False, "k": 2, "weights": "fp8"})
    assert (adds[0].timing.launch, linear.timing.launch) == ("eager", "graph")
    cached = public.load_source(source)
    assert cached.records(per_table=5) == rows != cached.records(per_table=5, seed=1)
    assert cached.records(per_table=0) == []


def test_a_name_brings_all_its_sources_and_public_brings_every_one():
    def titles(*names):
        return [source.title for source in public.find_sources(names)]

    assert titles("neusight", "runs.csv", "neusight") == ["neusight", "neusight operators"]
    assert titles("public", "nccl") == list(public.list_sources())


def test_every_pinned_file_belongs_to_a_source():
    def files(sources):
        return pinned_files([repository for source in sources for repository in source.repositories])

    assert files(public.list_sources().values()) == pinned_files()
