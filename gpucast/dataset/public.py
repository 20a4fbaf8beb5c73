"""The public sources, each imported once and then kept as a Parquet file in the cache."""

import contextlib
import json
import pkgutil
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from gpucast.dataset import sources
from gpucast.dataset.collective import collective_from_row
from gpucast.dataset.columns import compact, sample, with_sample_group
from gpucast.dataset.families import with_split_keys
from gpucast.dataset.fetch import fetch, pinned_files
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import from_row, to_row
from gpucast.dataset.source import Holds, LeftOut, Source
from gpucast.errors import GpucastError
from gpucast.io.digest import IMPORT_CODE, code_digest, digest
from gpucast.io.files import cache_dir, write_atomically


@dataclass(frozen=True, slots=True)
class Imported:
    holds: Holds
    columns: pa.Table  # the rows kept
    left_out: dict[str, int]  # rows, by reason

    def records(self, per_table: int = 0, seed: int = 0) -> list[Any]:
        """The rows as objects: `CollectiveTiming`s for collectives, and otherwise `Measurement`s.

        Args:
            per_table: Operators are too many to take whole, so this many are drawn from each table on each GPU.
            seed: Of that draw.
        """
        columns = sample(self.columns, per_table, seed) if self.holds == "operators" else self.columns
        return list(map(collective_from_row if self.holds == "collectives" else from_row, columns.to_pylist()))


def list_sources() -> dict[str, Source]:
    """Every source, by its title."""
    modules = (import_module(f"{sources.__name__}.{found.name}") for found in pkgutil.iter_modules(sources.__path__))
    found = {value.title: value for module in modules for value in vars(module).values() if isinstance(value, Source)}
    return dict(sorted(found.items()))


def source_names() -> list[str]:
    return list(dict.fromkeys(source.name for source in list_sources().values()))


def find_sources(names: Collection[str]) -> list[Source]:
    """The sources that have one of these names, each once, in the order of the names. "public" stands for all."""
    known = list_sources().values()
    found = (each for name in names for each in known if name in (each.name, "public"))
    return list(dict.fromkeys(found))


def load_source(source: Source) -> Imported:
    path, key = cache_dir() / "dataset" / f"{source.title}.parquet", _cache_key(source)
    imported = _read_parquet(path, key, source.holds)
    if imported is None:
        imported = _run_importer(source)
        with contextlib.suppress(GpucastError):  # a cache that cannot be written only costs time
            write_atomically(path, _parquet_bytes(imported, key))
    return imported


def _run_importer(source: Source) -> Imported:
    tables, rows = [], []
    left_out: Counter[str] = Counter()

    def keep(table: pa.Table) -> None:
        tables.append(compact(with_sample_group(table) if source.holds == "operators" else table))

    for result in source.read(fetch(source.repositories)):
        if isinstance(result, LeftOut):
            left_out[result.reason] += result.rows
        elif isinstance(result, Measurement):
            rows.append(to_row(with_split_keys(result)))
        else:
            keep(result)
    if rows:
        keys = dict.fromkeys(key for row in rows for key in row)
        keep(pa.table({key: [row.get(key) for row in rows] for key in keys}))
    columns = pa.concat_tables(tables, promote_options="default").combine_chunks()
    return Imported(source.holds, columns, dict((+left_out).most_common()))


def _cache_key(source: Source) -> str:
    """Return a key that changes with the source's files, the importers' code and the libraries that name models."""
    code = code_digest(*IMPORT_CODE, libraries=("timm", "torchvision"))
    return digest(code, [(file.address, file.sha256) for file in pinned_files(source.repositories)])


def _parquet_bytes(imported: Imported, key: str) -> bytes:
    table = imported.columns.replace_schema_metadata({"key": key, "left_out": json.dumps(imported.left_out)})
    output = pa.BufferOutputStream()
    # Each group of rows would repeat the distinct texts, so there is only one.
    parquet.write_table(table, output, row_group_size=table.num_rows, write_page_checksum=True)
    return output.getvalue().to_pybytes()


def _read_parquet(path: Path, key: str, holds: Holds) -> Imported | None:
    """Return the cached rows, or None if the file is absent, stale or damaged."""
    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            metadata = file.schema_arrow.metadata or {}
            if metadata.get(b"key") != key.encode():
                return None
            return Imported(holds, file.read(), json.loads(metadata[b"left_out"]))
    except (OSError, ValueError, KeyError, pa.ArrowException):
        return None
