"""Which cases a crawl takes as done, and by which figures it describes its device. No worker runs here."""

import pytest

from gpucast.hardware.catalogue import device_from_spec
from gpucast.profiling.case import CaseResult
from gpucast.profiling.crawl import Crawl
from gpucast.profiling.journal import open_journal
from gpucast.profiling.plan import make_plan
from gpucast.profiling.target import Inventory, Target


@pytest.fixture
def run(tmp_path):
    """Crawl with outcomes that are given, and return the batches that were still to do."""

    def crawl_once(name, batch, tflops=1.0, retry=False):
        found = Inventory(target=Target(kind="cpu", threads=1), name=name, figures={}, environment={"torch": "2.14"})
        spec = {"name": name, "vendor": "CPU", "fp32_tflops": tflops, "memory_gb": 8, "memory_gbps": 20}
        with open_journal(tmp_path / "runs.jsonl") as journal:
            crawl = Crawl(make_plan({"models": "mine:net", "batch": batch}), journal, lambda *_: None, retry)
            cases = crawl.waiting(found, lambda _: device_from_spec(spec, name))
            for case in cases:
                crawl.record(
                    found, case, CaseResult(status="oom") if case.workload.batch > 4 else CaseResult(latency_ms=1)
                )
        return [case.workload.batch for case in cases]

    return crawl_once


def test_a_failed_case_is_done_unless_a_retry_is_asked_for(run):
    assert run("A", [1, 8]) == [1, 8]
    assert run("A", [1, 2, 8]) == [2]
    assert run("A", [1, 2, 8], retry=True) == [8]


def test_each_device_has_its_own_cases_and_keeps_its_first_figures(run, tmp_path, read_rows):
    assert run("A", [1], tflops=1.0) == [1]
    assert run("B", [1], tflops=2.0) == [1]
    assert run("A", [1, 2], tflops=1.1) == [2]
    assert [row["gpu_fp32_tflops"] for row in read_rows(tmp_path / "runs.jsonl")] == [1.0, 2.0, 1.0]
