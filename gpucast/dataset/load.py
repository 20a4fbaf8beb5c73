"""The timings that `--data` names. Its entries are "public", "builtin", the names of sources, and users' files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpucast.dataset.collective import CollectiveTiming
from gpucast.dataset.families import with_split_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.public import find_sources, load_source, source_names
from gpucast.dataset.source import Holds, Source
from gpucast.dataset.user_measurements import read_measurements
from gpucast.errors import GpucastError, suggest

BUILTIN = Path(__file__).with_name("builtin.jsonl")


def load_measurements(data: Sequence[str], gpu: str | None = None) -> list[Measurement]:
    """The timed steps of each entry of `data`. An entry given twice is loaded once.

    `gpu` names the device of a user's files, whatever they say.
    """
    return [row for row in _load(data, "steps", gpu) if not row.generation]


def load_generation(data: Sequence[str], gpu: str | None = None) -> list[Measurement]:
    """Like `load_measurements`, but the rows of generated tokens."""
    return [row for row in _load(data, "generation", gpu) if row.generation]


def _load(data: Sequence[str], holds: Holds, gpu: str | None) -> list[Measurement]:
    entries: list[Source | str] = []
    for name in map(str, data):
        entries += find_sources([name]) or [name]
    measurements: list[Measurement] = []
    for entry in dict.fromkeys(entries):
        if isinstance(entry, Source):
            measurements += _records([entry], holds)
        elif entry == "builtin":
            measurements += (with_split_keys(replace(row, place="")) for row in read_measurements(BUILTIN))
        elif Path(entry).expanduser().exists():
            measurements += map(with_split_keys, read_measurements(Path(entry), gpu))
        else:
            choices = ["public", "builtin", *source_names()]
            hint = suggest(entry, choices) or f" The datasets are {', '.join(choices)}."
            raise GpucastError(f"There is no file or dataset named {entry!r}.{hint}")
    return measurements


def load_language_training(data: Sequence[str]) -> list[Measurement]:
    """The public training runs of language models in `data`. A user's own steps come from `load_measurements`."""
    return _records(find_sources(data), "language-training")


def load_operators(data: Sequence[str], per_table: int, seed: int = 0) -> list[Measurement]:
    """A seeded sample of the single operators in `data`: at most `per_table` rows of each table on each GPU."""
    return _records(find_sources(data), "operators", per_table, seed)


def load_collectives(data: Sequence[str]) -> list[CollectiveTiming]:
    """The timed exchanges between GPUs in `data`."""
    return _records(find_sources(data), "collectives")


def _records(sources: list[Source], holds: Holds, per_table: int = 0, seed: int = 0) -> list[Any]:
    chosen = [source for source in sources if source.holds == holds]
    return [record for source in chosen for record in load_source(source).records(per_table, seed)]
