"""Measurements joined to their encoded graphs, which are built once and kept in the cache."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from gpucast.capture.ops.optimizer import without_grad_scaler
from gpucast.dataset.load import load_measurements, load_operators
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.public import source_names
from gpucast.dataset.source import ZOO_PREFIX
from gpucast.dataset.splits import Run, split_runs
from gpucast.errors import GpucastError
from gpucast.gnn.config import Config
from gpucast.gnn.encode import KERNEL_COLUMNS, EncodedGraph, encode
from gpucast.gnn.setting import Setting
from gpucast.graph.backend import AMPERE, Backend
from gpucast.graph.cache import names_for, names_of
from gpucast.graph.ir import Graph
from gpucast.io.digest import ENCODING_CODE, code_digest, digest
from gpucast.io.files import cache_dir, write_atomically
from gpucast.models.build import build_graph, config_fields, environment_key, graph_key
from gpucast.models.quantisation import quantisation_of
from gpucast.models.recipe import Recipe
from gpucast.predictor.steps import Question, needs_graph
from gpucast.training.plausibility import check_times
from gpucast.training.pool import run_all
from gpucast.workload import Workload

Progress = Callable[[str, int, int], None]

_PARAMETER_TOLERANCE = 0.01
# Sources give parameter counts in millions, to two decimals.
_PARAMETER_ROUNDING = 5_000
_MODELS_WORTH_A_POOL = 40
_LIBRARY_PREFIXES = ("timm:", "torchvision:", "transformers:", "diffusers:", "gpucast.graph.zoo:", ZOO_PREFIX)


class GraphRequest(NamedTuple):
    recipe: Recipe
    workload: Workload
    backend: Backend
    lacks_scaler: bool  # float16 autocast without the gradient scaler, as some sources ran it

    @classmethod
    def of(cls, row: Measurement) -> "GraphRequest":
        workload = row.workload
        lacks_scaler = (
            workload.mode == "train" and workload.numerics.autocast == "float16" and not row.timing.grad_scaler
        )
        backend = Backend.of(row.device, row.timing.torch_version, row.recipe.attention)
        if row.timing.flash_attention and backend.cudnn_attention:
            backend = AMPERE
        return cls(row.recipe, workload, backend, lacks_scaler)

    @property
    def key(self) -> str:
        return graph_key(self.recipe, self.workload) + "-unscaled" * self.lacks_scaler

    def build(self) -> Graph:
        graph = build_graph(self.recipe, self.workload, scalable=True, backend=self.backend)
        return without_grad_scaler(graph) if self.lacks_scaler else graph


@dataclass(frozen=True)
class Corpus:
    rows: list[Measurement]
    graphs: list[EncodedGraph]  # one for each row; rows with the same graph share the object
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # by source and reason
    _full_graphs: dict[EncodedGraph, Graph] = field(default_factory=dict)  # shared with the parts taken from it

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Iterable[int]) -> "Corpus":
        chosen = list(indices)
        return Corpus([self.rows[i] for i in chosen], [self.graphs[i] for i in chosen], Counter(), self._full_graphs)

    def where(self, keep: Callable[[Measurement], bool]) -> "Corpus":
        return self.take(index for index, row in enumerate(self.rows) if keep(row))

    def left_out_lines(self) -> list[str]:
        return [f"Left out {rows:,} of {source}'s rows: {why}" for (source, why), rows in sorted(self.left_out.items())]

    def runs(self, split: str, salt: str = "") -> list[Run]:
        return split_runs(split, self.rows, salt, [graph.identity for graph in self.graphs])

    @property
    def settings(self) -> list[Setting]:
        return [Setting.of(row) for row in self.rows]

    @property
    def questions(self) -> list[Question]:
        # A config can name formats for its weights, which rewrite the graph as the keyword `weights` does.
        quantised = {recipe for recipe in {row.recipe for row in self.rows} if quantisation_of(config_fields(recipe))}
        column = KERNEL_COLUMNS.index("experts")
        routed = {graph for graph in set(self.graphs) if graph.gradient_bytes and graph.kernels[:, column].any()}
        return [
            Question(
                setting,
                encoded,
                self.full_graph(index)
                if needs_graph(setting) or row.recipe in quantised or encoded in routed
                else None,
            )
            for index, (row, setting, encoded) in enumerate(zip(self.rows, self.settings, self.graphs, strict=True))
        ]

    def full_graph(self, index: int) -> Graph:
        """A row's graph before it was encoded. Few rows need one, and they are large."""
        if self.graphs[index] not in self._full_graphs:
            self._full_graphs[self.graphs[index]] = GraphRequest.of(self.rows[index]).build()
        return self._full_graphs[self.graphs[index]]

    @property
    def latency_ms(self) -> np.ndarray:
        return np.array([row.latency_ms for row in self.rows], float)


def load_corpus(config: Config, progress: Progress | None = None) -> Corpus:
    """The data that `config` names: its steps, and a sample of its single operators."""
    rows = load_measurements(config.data, config.gpu or None)
    if config.operator_rows:
        rows += load_operators(config.data, config.operators_per_table)
    return build_corpus(rows, config.workers, progress)


def build_corpus(
    rows: Sequence[Measurement], workers: int = 1, progress: Progress | None = None, folder: Path | None = None
) -> Corpus:
    """Leave out, and count, the rows whose model cannot be built or is no longer the one that was measured.

    The graphs are kept in `folder`, or else in the cache.
    """
    found = _find_graphs({GraphRequest.of(row) for row in rows if row.status == "ok"}, workers, progress, folder)
    corpus = Corpus([], [])
    for row in rows:
        graph = found[GraphRequest.of(row)] if row.status == "ok" else f"its status is {row.status}"
        if isinstance(graph, str):
            corpus.left_out[row.source, graph] += 1
        elif row.parameters and _differ(graph.parameters, row.parameters):
            corpus.left_out[row.source, "the parameter count differs from today's model by over 1%"] += 1
        else:
            corpus.rows.append(row)
            corpus.graphs.append(graph)
    public = set(source_names())
    own = corpus.where(lambda row: row.source not in public)
    check_times(own.rows, own.graphs)
    return corpus


def corpus_with_failures(rows: Sequence[Measurement], workers: int = 1, progress: Progress | None = None) -> Corpus:
    """Build a corpus that also keeps the runs that ran out of memory, after the others."""
    ran = build_corpus([row for row in rows if row.status != "oom"], workers, progress)
    failed = build_corpus([replace(row, status="ok") for row in rows if row.status == "oom"], workers, progress)
    kept = [replace(row, status="oom", latency_ms=None) for row in failed.rows]
    return Corpus(ran.rows + kept, ran.graphs + failed.graphs, ran.left_out + failed.left_out)


def _differ(built: int, reported: int) -> bool:
    return abs(built - reported) > max(_PARAMETER_TOLERANCE * reported, _PARAMETER_ROUNDING)


def _find_graphs(
    requests: set[GraphRequest], workers: int, progress: Progress | None, folder: Path | None
) -> dict[GraphRequest, EncodedGraph | str]:
    """Each request's graph, or why it has none."""
    cache = EncodedCache(folder)
    found: dict[GraphRequest, EncodedGraph | str] = {}
    missing: dict[str, list[GraphRequest]] = defaultdict(list)
    for request in requests:
        if request.recipe.model.startswith("op:"):
            found[request] = encode(request.build())
        elif (stored := cache.get(request)) is not None:
            found[request] = stored
        else:
            missing[request.recipe.model].append(request)
    jobs = [(missing[model], folder) for model in sorted(missing)]
    for done, built in enumerate(run_all(_build, jobs, workers if len(jobs) > _MODELS_WORTH_A_POOL else 1), 1):
        found.update(built)
        if progress:
            progress("Capturing models", done, len(jobs))
    return found


def _build(requests: list[GraphRequest], folder: Path | None) -> dict[GraphRequest, EncodedGraph | str]:
    """All the variants of one model, so that it is constructed once."""
    cache = EncodedCache(folder)
    built: dict[GraphRequest, EncodedGraph | str] = {}
    for request in sorted(requests, key=repr):
        try:
            built[request] = cache.get(request) or cache.put(request, request.build())
        except GpucastError as error:
            built[request] = str(error).partition("\n")[0]
    return built


def _is_of_a_library(recipe: Recipe) -> bool:
    return recipe.model.startswith(_LIBRARY_PREFIXES) or ":" not in recipe.model


class EncodedCache:
    """Encoded graphs in the cache. Only a library's models go there, because the user's code can change unseen."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or cache_dir() / "encoded") / digest(code_digest(*ENCODING_CODE), environment_key())
        self.loaded: dict[str, EncodedGraph | None] = {}

    def get(self, request: GraphRequest) -> EncodedGraph | None:
        try:
            key = request.key
        except GpucastError:
            return None  # building it will say why
        find = self._read if _is_of_a_library(request.recipe) else self.loaded.get
        return next(filter(None, map(find, names_for(key, request.workload, request.backend))), None)

    def put(self, request: GraphRequest, graph: Graph) -> EncodedGraph:
        encoded = encode(graph)
        for name in names_of(request.key, graph):
            self.loaded[name] = encoded
            if _is_of_a_library(request.recipe):
                # A cache that cannot be written only costs time.
                with contextlib.suppress(GpucastError):
                    write_atomically(self.folder / name, safetensors.numpy.save(asdict(encoded)))
        return encoded

    def _read(self, name: str) -> EncodedGraph | None:
        if name not in self.loaded:
            try:
                self.loaded[name] = EncodedGraph(**safetensors.numpy.load((self.folder / name).read_bytes()))
            except (OSError, SafetensorError, TypeError):
                self.loaded[name] = None
        return self.loaded[name]
