"""A user's text: reading it from a file, and making it safe to show."""

import re
from pathlib import Path

from gpucast.errors import GpucastError

FLAGS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)
MAX_TEXT_BYTES = 2**28
# What editors and spreadsheets save. Among all code pages, the one euro sign of a short price list is anything.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030", "cp932")


def read_text(path: Path | str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the file's text, whatever its encoding, with its line ends made one kind. It may have `most_bytes`."""
    import chardet

    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise GpucastError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > most_bytes:
        raise GpucastError(f"{path} is larger than {most_bytes / 2**20:g} MB, the most that such a file may be.")
    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=most_bytes)["encoding"]
    if encoding is None:
        raise GpucastError(f"{path} is not a text file, or holds control characters. Save a spreadsheet as CSV.")
    return content.decode(encoding, "replace").lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def column_name(heading: str) -> str:
    """Return a heading or a key in lower case with underscores: `Latency (ms)` is `latency_ms`."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def printable(text: str) -> str:
    """Return `text` with its control characters spelt out as escapes.

    They could steer a terminal, reorder what stands beside them, or make an SVG file invalid.
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
