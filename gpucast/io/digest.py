"""The hashes that name cache entries, so that an entry is never read after the code behind it has changed."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]

# The code behind each kind of entry, as whole folders. The last two say what has no effect, so that new code counts.
GRAPH_CODE = ("models", "capture", "graph", "schema.py", "frameworks.py", "workload.py")
ENCODING_CODE = ("gnn",)
IMPORT_CODE = (*GRAPH_CODE, "dataset", "hardware", "io", "generation.py")
NO_EFFECT_ON_ANSWERS = ("cli", "ui", "report", "recorder", "profiling")
NO_EFFECT_ON_NETWORKS = (*NO_EFFECT_ON_ANSWERS, "leaderboard", "forecast", "serving", "parallel")


def digest(*parts: object) -> str:
    """Return a hash of bytes, arrays, and anything else whose `repr` tells its value."""
    contents = (part.tobytes() if hasattr(part, "tobytes") else repr(part).encode() for part in parts)
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:32]


def code_digest(
    *places: str, without: Iterable[str] = (), libraries: Iterable[str] = (), ignore_comments: bool = False
) -> str:
    """Return a hash of part of gpucast's code.

    Args:
        places: Files and folders, relative to the package. A folder stands for all below it, and "." for the package.
        without: Those to leave out.
        libraries: Distributions whose installed versions count too.
        ignore_comments: Hash what the code does, and not its comments, docstrings or layout. This parses every file,
            so it suits entries that take minutes to remake.
    """
    paths = sorted(_files(places) - _files(without), key=str)
    contents = (
        _meaning(path.read_text("utf-8")) if ignore_comments and path.suffix == ".py" else path.read_bytes()
        for path in paths
    )
    return digest(*contents, _installed(libraries))


def _files(places: Iterable[str]) -> set[Path]:
    """List the code and tables at these places. One that has moved is still listed, so that reading it fails."""
    found = set()
    for path in (PACKAGE / place for place in places):
        found |= {each for each in path.rglob("*") if each.suffix in (".py", ".csv")} if path.is_dir() else {path}
    return found


def _installed(libraries: Iterable[str]) -> list[str]:
    """Return the names of the libraries' metadata folders, which hold their versions.

    Importing `importlib.metadata` and parsing those folders would take a tenth of a cached prediction's time.
    """
    prefixes = tuple(f"{name.replace('-', '_')}-" for name in libraries)
    found = set()
    for folder in sys.path:
        with suppress(OSError):
            names = os.listdir(folder or ".")  # noqa: PTH208 (making a path of each name takes longer than the rest)
            found |= {name for name in names if name.startswith(prefixes) and name.endswith("-info")}
    return sorted(found)


@cache
def _meaning(source: str) -> list[str]:
    """Return the syntax tree without docstrings and annotations, and the imports in a fixed order."""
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
