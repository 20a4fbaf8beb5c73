"""Read the tables that people save from spreadsheets, and write CSV that is safe to open in one."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError
from gpucast.io.numbers import decimal_marks, readings, split_numbers
from gpucast.io.text import FLAGS, column_name, read_text
from gpucast.io.workbook import is_workbook, sheets_as_csv

_MAX_ROWS_ABOVE_HEADER = 50
_EMPTY_CELLS = frozenset(("", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null"))


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Columns are named in lower case with underscores: `Latency (ms)` is `latency_ms`."""

    where: str  # the file and line, to start a message with
    cells: dict[str, str]
    _decimal_marks: Mapping[str, str]  # by column, where the file shows it
    _split_numbers: Mapping[str, str]  # by column, where this cell and the next may be one number

    def text(self, column: str) -> str:
        """The cell without surrounding space; empty if it is blank, says N/A, or there is no such column."""
        cell = self.cells.get(column, "")
        return "" if cell.lower() in _EMPTY_CELLS else cell

    def number(self, column: str) -> float | None:
        self._check_unsplit(column, "")
        return self._number(column)

    def count(self, column: str) -> int | None:
        self._check_unsplit(column, r",\d{3}$")
        # Of the two readings of 1,024 only one is whole.
        whole = {value for value in readings(self.text(column)).values() if value.is_integer()}
        value = whole.pop() if len(whole) == 1 else self._number(column)
        if value is not None and not value.is_integer():
            raise GpucastError(f"{self.where}: {column} must be a whole number, not {self.text(column)!r}.")
        return None if value is None else int(value)

    def flag(self, column: str) -> bool | None:
        cell = self.text(column)
        if cell and cell.lower() not in FLAGS:
            raise GpucastError(f"{self.where}: {column} must be true or false, not {cell!r}.")
        return FLAGS.get(cell.lower())

    def _check_unsplit(self, column: str, form: str) -> None:
        """Refuse a cell that may be only the start of a number, if the whole number would match `form`."""
        if (number := self._split_numbers.get(column)) and re.search(form, number):
            raise GpucastError(
                f"{self.where}: {number} may be one number or two cells. "
                f'Write "{number}" in quotes if it is the {column}, or put a space after the comma if not.'
            )

    def _number(self, column: str) -> float | None:
        cell = self.text(column)
        if not cell:
            return None
        found = readings(cell)
        if not found:
            raise GpucastError(f"{self.where}: {column} must be a number, not {cell!r}.")
        if len(set(found.values())) == 1:
            return found.popitem()[1]
        if column not in self._decimal_marks:
            low, high = sorted(found.values())
            raise GpucastError(
                f"{self.where}: {column} {cell!r} may be {low:g} or {high:g}. Write {cell}0 or {high:g}."
            )
        return found[self._decimal_marks[column]]


def read_table(
    path: Path | str,
    *required: str | Sequence[str],
    name_of: Callable[[str], str] = column_name,
    is_stray: Callable[[str, str], bool] = lambda column, number: False,
) -> list[Row]:
    """The rows of a CSV file, or of the first sheet of an Excel workbook that has the required columns.

    Args:
        path: The file.
        required: Columns, or alternatives of which one is needed. The header is the first row that has them all.
        name_of: The name of the column that has a heading.
        is_stray: Whether a column is no place for a number. One there shows that a comma has split another.
    """
    sheets = sheets_as_csv(path) if is_workbook(path) else [read_text(path)]
    wanted = [(names,) if isinstance(names, str) else tuple(names) for names in required]
    try:
        text, delimiter, header_line, header = _find_header(sheets, wanted, name_of, path)
        lines = [(line, cells) for line, cells in _split(text, delimiter) if line > header_line]
    except csv.Error as error:
        raise GpucastError(f"{path} is not valid CSV: {error}.") from error
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise GpucastError(f"{path}, line {header_line}: the column {name} is given {count} times.")

    last_column = max(index for index, name in enumerate(header) if name)
    marks: dict[str, str] = {}
    rows, written = [], text.split("\n")
    usual_length = max(len(header), min((len(cells) for _, cells in lines), default=0))
    for line, cells in lines:
        if any("\n" in cell and cell.count(delimiter) >= last_column > 0 for cell in cells):
            raise GpucastError(f"{path}, line {line}: a quotation mark is left open, and swallows the rows below.")
        if any(cells[last_column + 1 :]):
            raise GpucastError(f"{path}, line {line}: more cells than headings. Quote a cell that holds {delimiter!r}.")
        if list(map(name_of, cells[:2])) != header[:2]:  # joined files repeat their header
            named = {name: cells[index] if index < len(cells) else "" for index, name in enumerate(header) if name}
            split = split_numbers(written[line - 1], cells, header, is_stray, len(cells) > usual_length)
            rows.append(Row(f"{path}, line {line}", named, marks, split))
    marks.update(decimal_marks([row.cells for row in rows], delimiter))
    return rows


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is neither blank nor a comment, with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        cells = [cell.replace("\u200b", "").replace("\ufeff", "").strip() for cell in row]
        if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
            yield line, cells
        line = reader.line_num + 1


def _find_header(
    sheets: list[str], wanted: list[tuple[str, ...]], name_of: Callable[[str], str], path: Path | str
) -> tuple[str, str, int, list[str]]:
    """Return the sheet that has the header, its delimiter, and the header's line and names."""
    candidates = [
        (sheet, delimiter, line, list(map(name_of, cells)))
        for sheet, text in enumerate(sheets)
        for delimiter in ",;\t|"
        for line, cells in islice(_split(text, delimiter), _MAX_ROWS_ABOVE_HEADER)
    ]
    candidates = [candidate for candidate in candidates if any(candidate[3])]
    if not candidates:
        raise GpucastError(f"{path} is empty.")

    def missing(header: list[str]) -> list[tuple[str, ...]]:
        return [names for names in wanted if not set(names) & set(header)]

    sheet, delimiter, line, header = min(
        candidates, key=lambda found: (len(missing(found[3])), found[0], found[2], -len(found[3]))
    )
    if lacking := missing(header):
        found = ", ".join(filter(None, header))[:200]
        raise GpucastError(f"{path} needs a column named {' or '.join(lacking[0][:3])}. Line {line} has {found}.")
    return sheets[sheet], delimiter, line, header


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
