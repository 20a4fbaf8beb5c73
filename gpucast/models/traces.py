"""The traces of a named model, kept on disk. A hit imports no model library."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from gpucast.capture.ops import registry
from gpucast.errors import GpucastError
from gpucast.graph import cache
from gpucast.graph.backend import Backend
from gpucast.graph.generation.traces import Facts, Traces
from gpucast.io.digest import digest
from gpucast.io.files import cache_dir, write_atomically
from gpucast.models import build
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


def build_traces(recipe: Recipe, workload: Workload, backend: Backend) -> Traces:
    """The traces of a named model or a config, from the cache if they are there."""

    def disk_key() -> str:
        return digest("generation", build.graph_key(recipe, workload), backend.name, build.environment_key())

    key = disk_key()
    if not registry.USER_RULES and (stored := _load(key)):
        return stored
    from gpucast.capture.prefill_and_decode import trace_model
    from gpucast.models.load import load_transformer

    traces = trace_model(load_transformer(recipe), recipe.model, recipe.attention, workload, backend)
    # During a capture, a config can be edited, and another thread can register a rule.
    if not registry.USER_RULES and disk_key() == key:
        _store(key, traces)
    return traces


def _load(key: str) -> Traces | None:
    try:
        index = json.loads(_index_path(key).read_bytes())
        prefills, decodes = ([cache.load(name) for name in index[part]] for part in ("prefills", "decodes"))
        if None in (*prefills, *decodes):
            return None
        return Traces(Facts(**index["facts"]), tuple(filter(None, prefills)), tuple(filter(None, decodes)))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _store(key: str, traces: Traces) -> None:
    index: dict[str, object] = {"facts": asdict(traces.facts)}
    for part, graphs in (("prefills", traces.prefills), ("decodes", traces.decodes)):
        index[part] = names = [f"{key}-{part}-{number}" for number in range(len(graphs))]
        for name, graph in zip(names, graphs, strict=True):
            cache.store(name, graph)
    with contextlib.suppress(GpucastError, OSError):  # a cache that cannot be written only costs time
        write_atomically(_index_path(key), json.dumps(index))


def _index_path(key: str) -> Path:
    return cache_dir() / "graphs" / key[:2] / f"{key}.json"
