"""Download the public files, each pinned to a commit and a checksum."""

import contextlib
import fnmatch
import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.parse import quote

from gpucast.errors import GpucastError
from gpucast.io.files import cache_dir, plain_rows, write_atomically

MANIFEST = Path(__file__).with_name("manifest.sha256")
ORIGIN = "https://raw.githubusercontent.com"
MAX_FILE_BYTES = 2**26
_CONNECTIONS = 4


@dataclass(frozen=True, kw_only=True, slots=True)
class PinnedFile:
    repository: str  # "owner/repo"
    commit: str
    name: str  # the path within the repository
    sha256: str

    @property
    def address(self) -> str:
        """This is the file's path under the origin or a mirror."""
        return f"{self.repository}/{self.commit}/{self.name}"

    @property
    def path(self) -> Path:
        """`fetch` leaves the file here. The checksum is its name, since some addresses are too long for Windows."""
        return cache_dir() / "downloads" / f"{self.sha256[:32]}{Path(self.name).suffix}"

    def csv_rows(self) -> list[dict[str, str]]:
        return plain_rows(self.path)


@cache
def _read_manifest(manifest: Path) -> tuple[PinnedFile, ...]:
    files = []
    for line in manifest.read_text(encoding="utf-8").splitlines():
        sha256, address = line.split("  ", 1)
        owner, repo, commit, name = address.split("/", 3)
        files.append(PinnedFile(repository=f"{owner}/{repo}", commit=commit, name=name, sha256=sha256))
    return tuple(sorted(files, key=lambda file: file.address))


def pinned_files(repositories: Iterable[str] | None = None) -> list[PinnedFile]:
    """The files of these repositories, or all files, without fetching them. "owner/repo:GLOB" takes only some."""
    patterns = ["*"] if repositories is None else [each if ":" in each else f"{each}:*" for each in repositories]
    return [
        file
        for file in _read_manifest(MANIFEST)
        if any(fnmatch.fnmatchcase(f"{file.repository}:{file.name}", pattern) for pattern in patterns)
    ]


def fetch(repositories: Iterable[str] | None = None, on_file: Callable[[], object] = lambda: None) -> list[PinnedFile]:
    """Bring the files into the cache, unless they are there and whole. `on_file` is called as each is done."""
    files = pinned_files(repositories)
    # Unlike an executor's, this pool's threads are not waited for, so Ctrl-C ends a stalled download at once.
    with ThreadPool(_CONNECTIONS) as pool:
        for file, content in pool.imap_unordered(_content_if_missing, files):
            if content is not None:
                write_atomically(file.path, content)
            on_file()
    return files


def _is_whole(content: bytes, file: PinnedFile) -> bool:
    return hashlib.sha256(content).hexdigest() == file.sha256


def _content_if_missing(file: PinnedFile) -> tuple[PinnedFile, bytes | None]:
    with contextlib.suppress(OSError):
        if _is_whole(file.path.read_bytes(), file):
            return file, None
    mirror = os.environ.get("GPUCAST_MIRROR") or ORIGIN
    if mirror.lower().startswith(("http://", "https://")):
        from gpucast.io.download import download

        try:
            return file, download(f"{mirror.rstrip('/')}/{quote(file.address)}", file.sha256, MAX_FILE_BYTES)
        except GpucastError as error:
            advice = "Run the command again to go on, or set GPUCAST_MIRROR to a folder or URL that holds the files."
            raise GpucastError(f"{error} {advice}") from error
    return file, _copy(Path(mirror).expanduser() / file.address, file)


def _copy(path: Path, file: PinnedFile) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES)
    except OSError as error:
        raise GpucastError(f"Cannot read {path} from GPUCAST_MIRROR: {error.strerror}.") from error
    if not _is_whole(content, file):
        raise GpucastError(f"{path} in GPUCAST_MIRROR does not match its checksum.")
    return content
