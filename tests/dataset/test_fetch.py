import hashlib
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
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
    monkeypatch.setattr("gpucast.io.download.TRIES", 3)
    monkeypatch.setattr("gpucast.io.download.BACKOFF_S", 0)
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
            if isinstance(fault, int) and self.server.retry_after:
                self.send_header("Retry-After", self.server.retry_after)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({"cut off": CONTENT[:50], "corrupt": CONTENT.replace(b"1.5", b"2.5")}.get(fault, CONTENT))

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.retry_after = [], [], None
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
    ("fault", "message", "tries"),
    [
        ("cut off", "checksum", 3),
        ("corrupt", "checksum", 3),
        ("hang up", "csv: Remote end closed", 3),
        (404, "404", 1),
        (429, "429 .* Wait some minutes", 3),
    ],
)
def test_a_lasting_fault_is_named_and_leaves_no_file(server, one_file, fault, message, tries):
    server.faults += [fault] * 9
    with pytest.raises(GpucastError, match=message):
        fetch()
    assert len(server.requests) == tries
    assert not one_file.path.exists()


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize(("asked", "waits_s"), [("7", [7]), ("soon", [])])
def test_a_rate_limit_is_waited_out(server, monkeypatch, status, asked, waits_s):
    waited = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=waited.append, time=time.time))
    server.faults, server.retry_after = [status], asked
    assert fetch()[0].path.read_bytes() == CONTENT
    assert waited == waits_s


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_rate_limit_says_how_long_to_wait(server, monkeypatch, as_date):
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=lambda: 10**9))
    server.faults, server.retry_after = [429], formatdate(10**9 + 1790, usegmt=True) if as_date else "1790"
    with pytest.raises(GpucastError, match=r"429 Too Many Requests\. Wait 30 min"):
        fetch()
    assert len(server.requests) == 1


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
