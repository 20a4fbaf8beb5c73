import contextlib
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile

import profiling_models
import pytest
from waiting import HANG_S, wait_for_text


@pytest.fixture
def cluster(monkeypatch):
    """Two real nodes that keep to loopback."""
    # Without this, Ray swaps 127.0.0.1 for the address of the route towards a public DNS server. It reads it on import.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    # This process starts even without a dashboard, and asks cloud metadata services even without usage reports.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long a path for a socket
        monkeypatch.setenv("RAY_TMPDIR", folder)
        # Older versions of Ray have no tokens to switch off.
        tokens = {"enable_token_auth": False} if "enable_token_auth" in inspect.signature(Cluster).parameters else {}
        nodes = Cluster(**tokens)
        options = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_dashboard": False, "no_monitor": True}
        quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        try:
            monkeypatch.setenv("TEST_NODE", "head")
            nodes.add_node(**options, include_log_monitor=False, _system_config=quick_to_notice)
            monkeypatch.setenv("TEST_NODE", "second")
            nodes.add_node(**options)
            yield nodes
        finally:
            nodes.shutdown()


def test_a_crawl_holds_both_nodes_and_survives_losing_a_worker_and_a_node(cluster, tmp_path, spec, read_rows):
    plan, out = tmp_path / "plan.json", tmp_path / "runs.jsonl"
    settings = {"models": f"{profiling_models.__file__}:held", "config": {"folder": str(tmp_path)}, "max_seconds": 0.01}
    plan.write_text(json.dumps(settings | {"batch": [1, 2, 3, 4], "gpu": str(spec)}))
    (tmp_path / "hold").touch()
    command = [sys.executable, "-m", "gpucast", "crawl", "--plan", plan, "--out", out, "--ray", cluster.address]
    with subprocess.Popen(command) as crawl:
        try:
            _, head_actor = wait_for_text(tmp_path / "holding-head").split()
            _, second_actor = wait_for_text(tmp_path / "holding-second").split()
            assert (tmp_path / "builds").read_text() == ".."  # one case on each node, and no more
            assert not any(node.get("CPU") for node in cluster.global_state.available_resources_per_node().values())
            os.kill(int(head_actor), signal.SIGKILL)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            # A worker can outlive its node for long enough to finish its case.
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(second_actor), signal.SIGKILL)
            (tmp_path / "hold").unlink()
            assert crawl.wait(timeout=HANG_S) == 0
        finally:
            crawl.kill()
    assert sorted((row["batch"], row["status"]) for row in read_rows(out)) == [(batch, "ok") for batch in (1, 2, 3, 4)]
    assert len((tmp_path / "builds").read_text()) == 6  # only the two lost cases ran twice


def test_an_address_without_a_cluster_is_refused_at_once(cli, tmp_path):
    pytest.importorskip("ray")
    arguments = ("crawl", f"{profiling_models.__file__}:net", "--batch", 1, "--out", tmp_path / "runs.jsonl", "--ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, _, error = cli(*arguments, f"127.0.0.1:{closed.getsockname()[1]}")
    assert code == 2
    assert "Cannot reach a Ray cluster" in error
