"""The values that come from outside, declared once as the fields of a dataclass.

A field's annotation gives its kind and its choices, and `bounded` or `keyword` its range. From that follows a `Rule`,
which checks arguments, flags, settings files and measurements alike. A keyword is also a flag, an axis and a cache key.
"""

import numbers
import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, lru_cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from gpucast.errors import GpucastError, check_choice, check_count, check_number
from gpucast.io.numbers import split_list
from gpucast.io.settings import check_keys
from gpucast.io.text import FLAGS

Affects = Literal[
    "model",  # which module is built, and its inputs
    "graph",  # which operators run, so that each value needs a trace of its own
    "rewrite",  # which kernels stand for those operators, by a transform of the traced graph
    "batch",  # the sizes within a graph
    "kernels",  # how quickly the same operators run
    "host",  # how quickly the CPU issues them
    "passes",  # how often the graph runs in one step
    "state",  # what is kept beside the passes, and where
    "mesh",  # how the step is divided among GPUs
    "links",  # what joins those GPUs
    "feed",  # where the samples come from
    "service",  # how requests reach a serving engine, and how many it takes on
    "choice",  # which rows of a table are kept, and their order
]

_KINDS = {bool: "true or false", str: "text", tuple: "a list of names"}


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The values that one name takes."""

    name: str
    kind: type  # bool, int, float, str, or a tuple of text
    default: Any = ...  # None means that the value may be left out
    choices: tuple[str, ...] = ()
    least: Any = 1
    most: Any = 2**63
    unit: str = ""  # for messages, since a figure out of range is usually in another unit
    or_zero: bool = False  # 0 is taken too, and stands for none at all
    read: Callable[[Any], object] | None = None  # checks a value that has several forms, and gives the one to keep

    @classmethod
    def of(cls, name: str, annotation: Any, **others: Any) -> Self:
        """Return the rule for a value of type `annotation`. `others` are any of its further fields."""
        kind = get_args(annotation)[0] if get_origin(annotation) in (Union, UnionType) else annotation
        if get_origin(kind) is Literal:
            return cls(name=name, kind=str, choices=get_args(kind), **others)
        # No product or ratio of a few floats in this range overflows, so every time stays finite.
        limits: dict[str, Any] = {"least": 1e-9, "most": 1e30} if kind is float else {}
        return cls(name=name, kind=get_origin(kind) or kind, **limits | others)

    def check(self, value: Any) -> None:
        """Raise a `GpucastError` that gives the name, unless `value` is one that it takes."""
        if value is self.default or (self.or_zero and type(value) in (int, self.kind) and value == 0):
            return
        if self.read:
            self.read(value)
        elif self.choices:
            check_choice(self.name, value, self.choices)
        elif self.kind is int:
            check_count(self.name, value, self.most, self.least)
        elif self.kind is float:
            check_number(self.name, value, self.least, self.most, self.unit)
        elif not isinstance(value, self.kind) or (type(value) is tuple and not all(isinstance(x, str) for x in value)):
            raise GpucastError(f"{self.name} must be {_KINDS[self.kind]}, not {reprlib.repr(value)}.")

    def parse(self, value: Any) -> Any:
        """Return the checked value that a file or a command line means, where `"8"` and `8.0` are both 8."""
        kind = self.kind
        if type(value) is str:
            value = value.strip()
            with suppress(KeyError, ValueError):
                value = FLAGS[value.lower()] if kind is bool else kind(value) if kind in (int, float) else value
        elif type(value) is list and kind is tuple:
            value = tuple(str(item) if type(item) in (int, float) else item for item in value)
        elif type(value) in (int, float):
            with suppress(ValueError, OverflowError):
                value = kind(value) if kind is str or (kind is not tuple and kind(value) == value) else value
        self.check(value)
        return value


@dataclass(frozen=True, kw_only=True)
class Keyword(Rule):
    """A keyword of `predict` is also a flag, an axis of `sweep` and, if it can be run, an option of `crawl`."""

    help: str
    affects: Affects
    effect: Callable[[Any], object] | None = None  # of the dataclass: equal where two values have the same effect

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def typed_values(self, texts: Any) -> Any:
        """Return the values in what a user typed, with commas between them.

        What is no number stays text, which is either a word such as "max" or refused later, by `check`.
        """
        if self.kind in (bool, tuple):
            return texts

        def read(text: str) -> Any:
            if self.default is None and (self.choices or self.kind is int) and text.lower() == "none":
                return None
            try:
                return self.kind(text)
            except ValueError:
                return text.lower()

        for text in texts:
            self._check_not_one_number(text.strip())
        return list(dict.fromkeys(read(part) for text in texts for part in split_list(text, self.flag)))

    def _check_not_one_number(self, text: str) -> None:
        """`split_list` knows the round sizes of batches. A dataset's size or a rate can be any number."""
        if self.affects == "feed" and re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text):
            one = text.replace(",", "")
        elif self.affects in ("feed", "host") and self.kind is not int and re.fullmatch(r"\d+,\d\d?", text):
            one = text.replace(",", ".")
        else:
            return
        raise GpucastError(
            f"{self.flag} {text} may be one number or several. Write {one} for one, "
            f'or "{text.replace(",", ", ")}" with a space for several.'
        )


def bounded(least: float, most: float, unit: str = "", *, default: Any = MISSING, or_zero: bool = False) -> Any:
    """Return a dataclass field for a number from `least` to `most`. The arguments are fields of its `Rule`."""
    return field(default=default, metadata={"rule": {"least": least, "most": most, "unit": unit, "or_zero": or_zero}})


def keyword(default: Any, help: str, *, affects: Affects, **limits: Any) -> Any:
    """Return a dataclass field that is a `Keyword`. `limits` are further fields of its `Rule`."""
    return field(default=default, metadata={"rule": {"help": help, "affects": affects, **limits}})


@cache
def rules_of(schema: type) -> dict[str, Rule]:
    """Return the rule for each field of the dataclass `schema`, by its name."""
    rules = {}
    for item in fields(schema):
        declared = item.metadata.get("rule", {})
        kind = Keyword if "help" in declared else Rule
        rules[item.name] = kind.of(item.name, item.type, default=item.default, **declared)
    return rules


@cache
def keywords_of(schema: type, *affects: Affects) -> tuple[Keyword, ...]:
    """Return the keywords of the dataclass `schema` in their order, or only those that affect one of `affects`."""
    keywords = (each for each in rules_of(schema).values() if isinstance(each, Keyword))
    return tuple(each for each in keywords if not affects or each.affects in affects)


def validated(schema: type, values: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Return `values` parsed and checked as fields of the dataclass `schema`. A value of None counts as not given.

    Args:
        schema: The dataclass.
        values: Some of its fields, as a file or a command line gives them.
        where: The file, to start a message with.
    """
    rules = rules_of(schema)
    check_keys(values, rules, where)
    try:
        return {key: rules[key].parse(value) for key, value in values.items() if value is not None}
    except GpucastError as error:
        raise GpucastError(f"{where}: {error}") from None


def check_keywords(values: Any) -> None:
    """Check each keyword of the dataclass instance `values`, and put those with a `read` in their one form."""
    schema: type = type(values)
    for each in keywords_of(schema):
        value = getattr(values, each.name)
        each.check(value)
        if each.read and value is not each.default:
            object.__setattr__(values, each.name, each.read(value))


@lru_cache(maxsize=4096)  # a sweep asks about the same workloads on each GPU
def cache_key(values: Any, *affects: Affects) -> tuple[object, ...]:
    """Return a key that is equal for two instances whose keywords have the same effect on `affects`."""
    schema: type = type(values)
    return tuple(
        each.effect(values) if each.effect else getattr(values, each.name) for each in keywords_of(schema, *affects)
    )


def plain(value: Any) -> Any:
    """Return a NumPy or pandas scalar as Python's own type, and a path as text."""
    if value is None or type(value) in (int, str, bool):
        return value
    if type(value).__module__ == "numpy" and not getattr(value, "shape", True):
        return value.item()
    return int(value) if isinstance(value, numbers.Integral) else str(value) if isinstance(value, Path) else value
