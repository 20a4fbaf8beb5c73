"""Read the files that people type or save from spreadsheets, and write CSV that is safe to open in one."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, suggest

MAX_SETTINGS_BYTES = 2**20
MAX_TEXT_BYTES = 2**28
SETTINGS_SUFFIXES = (".toml", ".json", ".yaml", ".yml")

_MAX_ROWS_ABOVE_HEADER = 50
_EMPTY_CELLS = frozenset(("", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null"))
_FLAGS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)
# A number under each decimal mark; the other mark, a space or an apostrophe may group its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def read_text(path: Path | str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text, whatever its encoding, with `\\n` for every line end."""
    try:
        with Path(path).expanduser().open("rb") as file:
            # In blocks, since one read would set aside memory for the whole limit.
            content = b"".join(itertools.islice(iter(lambda: file.read(2**16), b""), most_bytes // 2**16 + 1))
    except OSError as error:
        raise GpucastError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > most_bytes:
        raise GpucastError(f"{path} is larger than {most_bytes / 2**20:g} MB, the most that such a file may be.")
    text = _decode(content)
    if text is None or content.startswith(b"PK\x03\x04"):
        raise GpucastError(f"{path} is not a text file. Save a spreadsheet as CSV.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes) -> str | None:
    # The detector takes some short UTF-8 files for Cyrillic. Zero bytes are valid UTF-8, but mean UTF-16.
    if b"\0" not in content:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    import charset_normalizer

    match = charset_normalizer.from_bytes(content).best()
    return None if match is None else str(match)


def read_settings(path: Path | str) -> dict[str, Any]:
    """The keys and values of a TOML, JSON or YAML file."""
    suffix = Path(path).suffix.lower()
    if suffix not in SETTINGS_SUFFIXES:
        raise GpucastError(f"The name of {path} must end in {', '.join(SETTINGS_SUFFIXES)}.")
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        if suffix == ".toml":
            settings = tomllib.loads(text)
        elif suffix == ".json":
            settings = json.loads(text, object_pairs_hook=_unique_keys)
        else:
            settings = _parse_yaml(text)
    except (ValueError, RecursionError) as error:
        raise GpucastError(f"{path} is not valid {suffix[1:].upper()}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise GpucastError(f"{path} must hold keys with their values.")
    return settings


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times.")
    return dict(pairs)


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _unique_keys([(str(key.value), None) for key, _ in node.value])
            return super().construct_mapping(node, deep)

    # YAML 1.1 takes 1e-3 for text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[+-]?\d+\.?\d*[eE][+-]?\d+$"), "+-0123456789")
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def check_keys(mapping: Iterable[Any], allowed: Iterable[str], where: object) -> None:
    """Refuse a key that is not allowed, and name the one that was probably meant."""
    known = list(allowed)
    for key in mapping:
        if key not in known:
            hint = suggest(str(key), known) or f" The keys are {', '.join(known)}."
            raise GpucastError(f"{where}: unknown key {key!r}.{hint}")


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Columns are named in lower case with underscores: `Latency (ms)` is `latency_ms`."""

    where: str  # the file and line, to start a message with
    cells: dict[str, str]
    _decimal_marks: Mapping[str, str]  # by column, where the file shows it

    def text(self, column: str) -> str:
        """The cell without surrounding space; empty if it is blank, says N/A, or there is no such column."""
        cell = self.cells.get(column, "")
        return "" if cell.lower() in _EMPTY_CELLS else cell

    def number(self, column: str) -> float | None:
        cell = self.text(column)
        if not cell:
            return None
        readings = _readings(cell)
        if not readings:
            raise GpucastError(f"{self.where}: {column} must be a number, not {cell!r}.")
        if len(set(readings.values())) == 1:
            return readings.popitem()[1]
        if column not in self._decimal_marks:
            low, high = sorted(readings.values())
            raise GpucastError(
                f"{self.where}: {column} {cell!r} may be {low:g} or {high:g}. Write {cell}0 or {high:g}."
            )
        return readings[self._decimal_marks[column]]

    def count(self, column: str) -> int | None:
        # Of the two readings of 1,024 only one is whole.
        whole = {value for value in _readings(self.text(column)).values() if value.is_integer()}
        value = whole.pop() if len(whole) == 1 else self.number(column)
        if value is not None and not value.is_integer():
            raise GpucastError(f"{self.where}: {column} must be a whole number, not {self.text(column)!r}.")
        return None if value is None else int(value)

    def flag(self, column: str) -> bool | None:
        cell = self.text(column)
        if cell and cell.lower() not in _FLAGS:
            raise GpucastError(f"{self.where}: {column} must be true or false, not {cell!r}.")
        return _FLAGS.get(cell.lower())


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that can read it."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    values = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(cell)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def column_name(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def read_table(
    path: Path | str, *required: str | Sequence[str], other_names: Mapping[str, str] | None = None
) -> list[Row]:
    """The rows of a CSV file. Its header is the first row with every required column, or one of each alternative.

    `other_names` maps what else people call a column to its name.
    """
    text = read_text(path)
    wanted = [(names,) if isinstance(names, str) else tuple(names) for names in required]

    def names_of(cells: list[str]) -> list[str]:
        return [(other_names or {}).get(name, name) for name in map(column_name, cells)]

    try:
        delimiter, header_line, header = _find_header(text, wanted, names_of, path)
        lines = [(line, cells) for line, cells in _split(text, delimiter) if line > header_line]
    except csv.Error as error:
        raise GpucastError(f"{path} is not valid CSV: {error}.") from error
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise GpucastError(f"{path}, line {header_line}: the column {name} is given {count} times.")

    last_column = max(index for index, name in enumerate(header) if name)
    marks: dict[str, str] = {}
    rows = []
    for line, cells in lines:
        if any("\n" in cell and cell.count(delimiter) >= last_column > 0 for cell in cells):
            raise GpucastError(f"{path}, line {line}: a quotation mark is left open, and swallows the rows below.")
        if any(cells[last_column + 1 :]):
            raise GpucastError(f"{path}, line {line}: more cells than headings. Quote a cell that holds {delimiter!r}.")
        if names_of(cells[:2]) != header[:2]:  # joined files repeat their header
            named = {name: cells[index] if index < len(cells) else "" for index, name in enumerate(header) if name}
            rows.append(Row(f"{path}, line {line}", named, marks))
    marks.update(_decimal_marks(rows, delimiter))
    return rows


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        cells = [cell.replace("\u200b", "").replace("\ufeff", "").strip() for cell in row]
        if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
            yield line, cells
        line = reader.line_num + 1


def _find_header(
    text: str, wanted: list[tuple[str, ...]], names_of: Callable[[list[str]], list[str]], path: Path | str
) -> tuple[str, int, list[str]]:
    candidates = [
        (delimiter, line, names_of(cells))
        for delimiter in ",;\t|"
        for line, cells in islice(_split(text, delimiter), _MAX_ROWS_ABOVE_HEADER)
    ]
    candidates = [candidate for candidate in candidates if any(candidate[2])]
    if not candidates:
        raise GpucastError(f"{path} is empty.")

    def missing(header: list[str]) -> list[tuple[str, ...]]:
        return [names for names in wanted if not set(names) & set(header)]

    delimiter, line, header = min(candidates, key=lambda found: (len(missing(found[2])), found[1], -len(found[2])))
    if lacking := missing(header):
        found = ", ".join(filter(None, header))[:200]
        raise GpucastError(f"{path} needs a column named {' or '.join(lacking[0][:3])}. Line {line} has {found}.")
    return delimiter, line, header


def _decimal_marks(rows: list[Row], delimiter: str) -> dict[str, str]:
    """What settles a cell such as 1,234: the rest of its column, else of the file, else the delimiter's custom."""
    seen: dict[str, set[str]] = {column: set() for column in (rows[0].cells if rows else ())}
    for column, marks in seen.items():
        for cell in {row.cells[column] for row in rows}:
            if len(readings := _readings(cell)) == 1:
                marks.update(readings)
    in_file = set().union(*seen.values())
    customary = "," if delimiter == ";" else "."
    settled = {}
    for column, marks in seen.items():
        marks = marks or in_file
        if len(marks) == 1:
            settled[column] = next(iter(marks))
        elif not marks and not any({".": ",", ",": "."}[customary] in row.cells[column] for row in rows):
            settled[column] = customary
    return settled


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """CSV with a header. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    if rows:
        writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # A spreadsheet set to split at semicolons or tabs starts a new cell after each of them.
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])", r"\1'", value.replace("\r\n", "\n").replace("\r", "\n"))
