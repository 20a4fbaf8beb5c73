import json
import time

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
def wait_for_text():
    def wait(path):
        deadline = time.monotonic() + 300
        while not (path.exists() and path.read_text()):
            assert time.monotonic() < deadline, f"nothing was written to {path}"
            time.sleep(0.05)
        return path.read_text()

    return wait
