"""Where gpucast keeps its cache, and how it writes files."""

import csv
import os
import uuid
from pathlib import Path

import platformdirs

from gpucast.errors import GpucastError


def cache_dir() -> Path:
    """The folder for everything that can be rebuilt. It may not exist yet."""
    return Path(os.environ.get("GPUCAST_CACHE") or platformdirs.user_cache_dir("gpucast"))


def plain_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a packaged or pinned CSV file, which needs none of the care that a user's table gets."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` so that a reader, or a kill at any moment, sees the old file or the new one."""
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GpucastError(f"Cannot write {path}: {error.strerror}.") from error
