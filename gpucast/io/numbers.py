"""Numbers as people write them: with either decimal mark, grouped, in a list with commas, or in a version."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from gpucast.errors import GpucastError

# A number under each decimal mark; the other mark, a space or an apostrophe may group its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# What can stand before and after the comma of one number, with its currency or its unit of time.
_BEFORE_COMMA = re.compile(r"\D*(\d+|[1-9]\d{0,2}(\.\d{3})+)")
_AFTER_COMMA = re.compile(r"(\d+(?:\.\d+)?)\s*(?:[$€£¥₹]|USD|EUR|[mu]?s)?")

# Every two or three neighbours that are also one number with its thousands marked.
_GROUPED = [re.compile(rf"(?<![^,\s])(?=([1-9]\d{{0,2}}(?:,\d{{3}}){{{commas}}})(?![^,\s]))") for commas in (2, 1)]


def readings(cell: str) -> dict[str, float]:
    """Return the cell's value under each decimal mark that can read it."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    values = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(cell)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as `2.4.0+cu121`, and nothing if it has no number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def decimal_marks(rows: Sequence[Mapping[str, str]], delimiter: str) -> dict[str, str]:
    """Return each column's decimal mark, which settles a cell such as 1,234.

    The rest of the column decides it, or else the rest of the file, or else the custom that goes with the delimiter.
    """
    seen: dict[str, set[str]] = {column: set() for column in (rows[0] if rows else ())}
    for column, marks in seen.items():
        for cell in {row[column] for row in rows}:
            if len(found := readings(cell)) == 1:
                marks.update(found)
    in_file = set().union(*seen.values())
    customary = "," if delimiter == ";" else "."
    settled = {}
    for column, marks in seen.items():
        marks = marks or in_file
        if len(marks) == 1:
            settled[column] = next(iter(marks))
        elif not marks and not any({".": ",", ",": "."}[customary] in row[column] for row in rows):
            settled[column] = customary
    return settled


def split_numbers(
    line: str, cells: Sequence[str], header: Sequence[str], is_stray: Callable[[str, str], bool], too_long: bool
) -> dict[str, str]:
    """Return, by column, each number that an unquoted comma may have cut into two cells.

    Such a comma pushes the rest of the row to the right. Where the row leaves its last cells out, it still fits the
    header, so the signs are a leading zero in the next cell, or a number that has landed where none belongs.

    Args:
        line: The row as it stands in the file.
        cells: Its cells.
        header: The names of the columns, empty for one without a heading.
        is_stray: Whether a column is no place for a number, given both as text.
        too_long: The row has more cells, if only empty ones, than both the header and another row.
    """
    found, pushed = {}, too_long
    for index in range(min(len(cells), len(header)) - 1, 0, -1):
        if after := _AFTER_COMMA.fullmatch(cells[index]):
            pushed = pushed or not header[index] or is_stray(header[index], after[1])
            whole = f"{cells[index - 1]},{cells[index]}"
            if (pushed or re.match(r"0\d", after[1])) and _BEFORE_COMMA.fullmatch(cells[index - 1]) and whole in line:
                found[header[index - 1]] = whole
    return found


def split_list(text: str, key: str) -> list[str]:
    """The values between the commas of `text`, without the space around them.

    "64,128" is two values. "1,024" and "8,192" are refused, since they may be one.

    Args:
        text: The list as it was typed.
        key: The flag or key that it was given for, to name in a message.
    """
    for number in (number for pattern in _GROUPED for number in pattern.findall(text)):
        if re.fullmatch(r"\d+,0\d\d", number) or _is_round(int(number.replace(",", ""))):
            apart = ", ".join(str(int(part)) for part in number.split(","))
            raise GpucastError(
                f"{key} {number} may be one number or several. Write {number.replace(',', '')} for one, "
                f'or "{apart}" with a space for several.'
            )
    return [value.strip() for value in text.split(",")]


def _is_round(number: int) -> bool:
    """Whether people choose such a size: a small multiple of a power of two (8192, 1536), or one like 2500."""
    largest_power_of_two = number & -number
    return number < 16 * largest_power_of_two or number % (500 if number < 100_000 else 1000) == 0
