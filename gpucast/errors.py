"""The one exception that bad input raises, and the checks of single values that `schema.Rule` is made of."""

import difflib
import numbers
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any


class GpucastError(Exception):
    """Bad input. The message names the cause and is fit to show as it is."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the choices nearest to `name`. It is empty if none is."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.5)
    return f" Did you mean {', '.join(by_lower[key] for key in nearest)}?" if nearest else ""


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise GpucastError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")


def check_count(name: str, value: object, most: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise GpucastError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_number(name: str, value: Any, least: float, most: float, unit: str = "") -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        above_zero = " above 0," if 0 < least < 1e-3 else ""
        wanted = f"a number{above_zero} from {least:,g} to {most:,g} {unit}".rstrip()
        raise GpucastError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def check_version(found: object, newest: int, where: object) -> int:
    """Return the version of a stored format as a number. Every version from 1 to `newest` is read.

    Args:
        found: The version as the file gives it. None, from a file that gives none, means 1.
        newest: The version that this gpucast writes.
        where: The file or row, to start a message with.
    """
    match = re.fullmatch(r"([1-9]\d{0,8})(\.0)?", "1" if found is None else str(found).strip())
    if match is None:
        raise GpucastError(f"{where}: version must be a whole number from 1 to {newest}, not {found!r}.")
    if int(match[1]) > newest:
        raise GpucastError(f"{where} has version {match[1]}, and this gpucast reads up to {newest}. Upgrade gpucast.")
    return int(match[1])
