import json
from types import SimpleNamespace

import pytest


@pytest.fixture
def spec(tmp_path):
    """A CPU spec, which spares a crawl measuring the roofs."""
    path = tmp_path / "cpu.toml"
    path.write_text('vendor = "CPU"\nsm_count = 1\nfp32_tflops = 0.1\nmemory_gb = 8\nmemory_gbps = 20\n')
    return path


@pytest.fixture
def read_rows():
    return lambda path: [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def jump_at(monkeypatch):
    """Stop the crawler's clock, and move it on by so many seconds once a file exists."""

    def install(path, seconds):
        clock = SimpleNamespace(monotonic=lambda: seconds * path.exists())
        for module in ("plan", "worker"):
            monkeypatch.setattr(f"gpucast.profiling.{module}.time", clock)

    return install
