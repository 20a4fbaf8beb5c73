"""Finished runs in the cache, under a hash of the code, data and settings that made them."""

import ast
import contextlib
import hashlib
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from gpucast.files import cache_dir, write_atomically
from gpucast.gnn.corpus import Corpus
from gpucast.hardware.device import Device

PACKAGE = Path(__file__).parent.parent


class Answer(NamedTuple):
    """A method's predictions for the test rows of a run, NaN where it has none."""

    step_ms: np.ndarray
    single_ms: np.ndarray  # the same batch per replica on one GPU
    low_ms: np.ndarray
    high_ms: np.ndarray

    @classmethod
    def of(cls, step_ms: np.ndarray, single_ms: np.ndarray | None = None) -> "Answer":
        """An answer without intervals."""
        unknown = np.full(len(step_ms), np.nan)
        return cls(step_ms, unknown if single_ms is None else single_ms, unknown, unknown)


def entry_path(key: str) -> Path:
    return cache_dir() / "leaderboard" / key


def load_answer(key: str) -> Answer | None:
    with contextlib.suppress(OSError, SafetensorError, TypeError):
        return Answer(**safetensors.numpy.load(entry_path(key).read_bytes()))
    return None


def save_answer(key: str, answer: Answer) -> None:
    arrays = {name: np.ascontiguousarray(values, float) for name, values in answer._asdict().items()}
    write_atomically(entry_path(key), safetensors.numpy.save(arrays))


def digest(*parts: object) -> str:
    hashes = (hashlib.sha256(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()) for part in parts)
    return hashlib.sha256(b"".join(each.digest() for each in hashes)).hexdigest()[:32]


def code_digest(*patterns: str, without: tuple[str, ...] = (), libraries: tuple[str, ...] = ()) -> str:
    """Changes with what these files of the package do, not with their comments, docstrings or layout."""
    paths = sorted({path for pattern in patterns for path in PACKAGE.glob(pattern) if path.stem not in without})
    texts = (_meaning(path.read_text("utf-8")) if path.suffix == ".py" else path.read_bytes() for path in paths)
    return digest(*texts, [metadata.version(name) for name in libraries])


def row_digests(corpus: Corpus) -> np.ndarray:
    """[rows, 16] bytes, from each row's values and its graph."""
    describe = cache(lambda part: digest(_figures(part) if isinstance(part, Device) else part))
    texts = (
        f"{row.source}|{row.system}|{row.table}|{row.latency_ms}|{graph.identity}|{graph.totals.tolist()}|"
        f"{describe(row.recipe)}{describe(row.workload)}{describe(row.device)}{describe(row.protocol)}"
        for row, graph in zip(corpus.rows, corpus.graphs, strict=True)
    )
    hashes = b"".join(hashlib.sha256(text.encode()).digest()[:16] for text in texts)
    return np.frombuffer(hashes, np.uint8).reshape(-1, 16)


def _figures(device: Device) -> Device:
    return replace(device, aliases=(), source="", checked=False)


@cache
def _meaning(source: str) -> list[str]:
    """The syntax tree without docstrings and annotations, and the imports in a fixed order."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports += [f"{getattr(node, 'module', '')} {name.name} {name.asname}" for name in node.names]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_inert(statement)]
    return [ast.dump(tree), *sorted(set(imports))]


def _is_inert(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Import | ast.ImportFrom)
