import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest

from gpucast import GpucastError
from gpucast.dataset import fetch as fetching
from gpucast.dataset.fetch import fetch, pinned_files
from gpucast.dataset.public import list_sources

CONTENT = b"model,ms\n" + b"resnet,1.5\n" * 100
ADDRESS = "owner/repo/abc123/results (2)/a b.csv"


@pytest.fixture
def one_file(tmp_path, monkeypatch):
    (tmp_path / "manifest").write_text(f"{hashlib.sha256(CONTENT).hexdigest()}  {ADDRESS}\n")
    monkeypatch.setattr(fetching, "MANIFEST", tmp_path / "manifest")
    monkeypatch.setattr(fetching, "RETRY_WAITS_S", (0, 0))
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUCAST_MIRROR", str(tmp_path / "mirror"))
    return pinned_files()[0]


@pytest.fixture
def server(one_file, monkeypatch):
    """A loopback server that commits each of its `faults` once, and then behaves."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(unquote(self.path))
            fault = self.server.faults.pop(0) if self.server.faults else None
            if fault == "hang up":
                return
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({"cut off": CONTENT[:50], "corrupt": CONTENT.replace(b"1.5", b"2.5")}.get(fault, CONTENT))

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("GPUCAST_MIRROR", f"http://127.0.0.1:{server.server_port}/base/")
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server):
    done = []
    assert fetch(on_file=lambda: done.append(1))[0].path.read_bytes() == CONTENT
    fetch()
    assert (server.requests, done) == ([f"/base/{ADDRESS}"], [1])


@pytest.mark.parametrize("fault", ["cut off", "corrupt", "hang up", 503, 429])
def test_a_passing_fault_is_retried(server, fault):
    server.faults += [fault] * 2
    assert fetch()[0].path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("fault", "message", "tries"), [("cut off", "checksum", 3), ("corrupt", "checksum", 3), (404, "404", 1)]
)
def test_a_lasting_fault_is_named_and_leaves_no_file(server, one_file, fault, message, tries):
    server.faults += [fault] * 9
    with pytest.raises(GpucastError, match=message):
        fetch()
    assert len(server.requests) == tries
    assert not one_file.path.exists()


def test_a_damaged_download_is_fetched_again(server):
    fetch()[0].path.write_bytes(b"damaged")
    assert fetch()[0].path.read_bytes() == CONTENT


def test_a_folder_is_checked_too(one_file, tmp_path):
    path = tmp_path / "mirror" / ADDRESS
    path.parent.mkdir(parents=True)
    path.write_bytes(CONTENT + b"\n")
    with pytest.raises(GpucastError, match="checksum"):
        fetch()
    path.write_bytes(CONTENT)
    assert fetch()[0].csv_rows()[0] == {"model": "resnet", "ms": "1.5"}


def test_every_source_is_pinned_to_a_commit():
    assert all(pinned_files([name]) for source in list_sources().values() for name in source.repositories)
    assert {(len(file.commit), len(file.sha256)) for file in pinned_files()} == {(40, 64)}
