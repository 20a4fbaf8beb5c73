"""`gpucast.layouts`: the ways to run one training step on some clusters, the best first."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucast.errors import GpucastError, check_count
from gpucast.forecast.assumptions import changed_keywords, hardware_fields
from gpucast.forecast.choice import Row
from gpucast.forecast.grid import Grid, Progress, Table, columns_of, find_all_hardware, listed, row_of
from gpucast.forecast.phrases import gpus_text, keywords_text
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.prices import read_prices
from gpucast.forecast.remedy import Remedy, remedies
from gpucast.forecast.request import KEYWORDS, Request, divisors
from gpucast.forecast.step_forecaster import StepForecaster
from gpucast.forecast.sweep import step_choice
from gpucast.forecast.traced_model import MODEL_KEYWORDS, Model, TracedModel
from gpucast.frameworks import FRAMEWORKS
from gpucast.graph.transforms.context import context_degrees
from gpucast.graph.transforms.experts import routed_experts
from gpucast.graph.transforms.tensor import tensor_degrees
from gpucast.parallel.partition import most_stages
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.schema import Keyword, plain
from gpucast.workload import GLOBAL_BATCH, MAX_BATCH

if TYPE_CHECKING:
    import pandas as pd

# The degrees that most layouts leave at 1.
FURTHER_DEGREES = ("expert_parallel", "context_parallel", "virtual_stages")
_CHOICES = ("sequence_parallel", "strategy", "recompute", "batch")
SEARCHED = ("tensor_parallel", "pipeline_parallel", *FURTHER_DEGREES, *_CHOICES)
LISTED = (*SEARCHED, "gpus")  # these take several values
DERIVED = ("accumulate", "micro_batches")  # they follow from the micro-batch and the global batch
LAYOUT_COLUMNS = ("tensor_parallel", "pipeline_parallel", "data_parallel", *FURTHER_DEGREES, *_CHOICES, "accumulate")
SAMPLES_PER_GPU = 8  # in a step, where no global batch is given
MAX_CLUSTERS = 256
_MOST_TENSOR_GPUS = 8  # unless a node has more
_STRATEGIES = ("fsdp", "hsdp", "zero2", "zero1", "ddp")  # fsdp needs the least memory
_RECOMPUTES = ("none", "selective", "full")  # the quickest first
_LAYOUTS_PER_PASS = 64
_VIRTUAL_STAGES = (4, 2)
_OWN_HELP = {
    "gpus": "GPUs in all, which must be given. Default: none.",
    "mode": "A whole training step, or a forward pass. Default: train.",
    "precision": "The number formats. Default: mixed-bf16, or mixed-fp16 on a GPU without bfloat16.",
    "global_batch": f"Samples per step, in every layout. Default: {SAMPLES_PER_GPU} for each GPU.",
    "batch": "The micro-batches to try. Default: all that divide the global batch.",
    "strategy": "The strategies to try. Default: ddp, zero1, zero2, fsdp and hsdp.",
    "recompute": "What to recompute. Default: as little as fits.",
    "tensor_parallel": "The tensor degrees to try. Default: all within a node.",
    "pipeline_parallel": "The numbers of stages to try. Default: all.",
    "expert_parallel": "The expert degrees to try. Default: 1, the GPUs of a node, and as many as can be.",
    "context_parallel": "The context degrees to try. Default: those that leave each GPU 4,096 tokens or more.",
    "virtual_stages": "The runs of layers on each GPU of a pipeline to try. Default: 1, and 4 or else 2.",
    "sequence_parallel": "Try tensor parallelism only with sequence parallelism.",
}


def layout_keywords() -> list[Keyword]:
    """Those of `predict` that a search takes, each described as it acts here."""
    own = [each for each in KEYWORDS if each.name not in DERIVED]
    return [
        replace(each, help=_OWN_HELP[each.name], default=False if each.kind is bool else None)
        if each.name in _OWN_HELP
        else each
        for each in own
    ]


def layouts(
    model: Model,
    *,
    gpu: str | Path | Iterable[str | Path],
    gpus: int | Iterable[int],
    global_batch: int | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """The layouts of a training step that fit in memory, the best first, with a prediction for each.

    The search covers `tensor_parallel`, `pipeline_parallel`, `expert_parallel`, `context_parallel`, `virtual_stages`,
    `sequence_parallel`, `strategy`, `recompute` and the micro-batch, `batch`. Give any of them a value or a list to
    narrow it. A layout recomputes no more than it must. Tight layouts are listed only for a cluster that has no others.

    Args:
        model: As in `predict`.
        gpu: As in `predict`, or a list of them.
        gpus: GPUs in all, or a list of counts. Each is tried with each `gpu`.
        global_batch: Samples per step, which is the same in every layout. By default 8 for each GPU, of the smallest
            number of GPUs that all the counts divide.
        options: Other keywords of `predict`, which hold for every layout. `mode` is "train" by default, and
            `precision` is "mixed-bf16", or "mixed-fp16" on a GPU without bfloat16. `max_latency_ms`, `deadline_hours`
            and `rank` are as in `sweep`. The rank is "cost" with `prices`, and otherwise "latency".

    Raises:
        GpucastError: For bad input, and if no layout fits. The message then says what would.
    """
    return find_layouts(model, gpu=gpu, gpus=gpus, global_batch=global_batch, **options).to_frame()


def find_layouts(
    model: Model,
    *,
    gpu: Any,
    gpus: Any,
    global_batch: int | None = None,
    prices: Any = None,
    checkpoint: Any = None,
    show: Progress = lambda what, done, total: None,
    **options: Any,
) -> Table:
    """`show` is told how far the search has come."""
    choice = step_choice(options, prices, "layouts")
    if given := [name for name in DERIVED if name in options]:
        raise GpucastError(f"layouts sets {given[0]} from global_batch and each micro-batch, so leave it out.")
    wanted = {name: listed(name, options.pop(name)) for name in SEARCHED if name in options}
    wanted = {name: values for name, values in wanted.items() if values != [None]}
    predictor, counts = load_checkpoint(checkpoint), list(dict.fromkeys(listed("gpus", gpus)))
    hardware = find_all_hardware(gpu, predictor)
    if len(hardware) * len(counts) > MAX_CLUSTERS:
        raise GpucastError(f"That is {len(hardware) * len(counts):,} clusters to search; the limit is {MAX_CLUSTERS}.")
    Grid(hardware, wanted | {"gpus": counts}, KEYWORDS, 1)  # which checks the values, and how many they are
    for batch in wanted.get("batch", ()):
        check_count("batch", batch, MAX_BATCH)
    samples = SAMPLES_PER_GPU * math.lcm(*counts) if global_batch is None else plain(global_batch)
    GLOBAL_BATCH.check(samples)
    traced = TracedModel(model, **{name: options.pop(name) for name in MODEL_KEYWORDS if name in options})
    read = {} if prices is None else read_prices(prices, [each.device for each in hardware])
    forecaster, trains = StepForecaster(traced, predictor, read), options.setdefault("mode", "train") == "train"

    if (name := options.get("framework")) in FRAMEWORKS and "context_exchange ring" in FRAMEWORKS[name].lacks:
        options.setdefault("context_exchange", "all-to-all")

    rows: list[Row] = []
    empty: list[_Search] = []
    for count, each in itertools.product(counts, hardware):
        precision = "mixed-" * trains + ("bf16" if each.device.bf16_tflops else "fp16")
        base = forecaster.request(each, {"precision": precision, **options, "gpus": count, "batch": 1})
        rows += (found := (search := _Search(forecaster, base, samples, wanted)).rows(show))
        empty += [search] * (not found)
    if not rows:
        nearest = min(empty, key=lambda search: search.shortfall)
        raise GpucastError(" ".join([nearest.why_none(), *map(str, nearest.remedies())]))
    if not (kept := sorted(filter(choice.keeps, rows), key=lambda row: (row["tight"], row["latency_ms"]))):
        raise GpucastError(choice.why_none(rows))
    assumed = f"This assumes a global batch of {samples:,} samples. Give global_batch, since the ranking depends on it."
    warnings = [assumed] * (global_batch is None) + [
        f"{gpus_text(hardware_fields(each.base))}: {each.why_none()}" for each in empty
    ]
    columns = list(dict.fromkeys([*LAYOUT_COLUMNS, *columns_of(Prediction, ["global_batch", "micro_batches"])[:-1]]))
    ordered = [{name: row[name] for name in columns} for row in choice.ordered(kept, bool(read))]
    return Table(columns, ordered, warnings, choice.rank_of(bool(read)) or "latency")


class _Search:
    """The layouts on one cluster. It asks first for memory alone, which is much quicker than time."""

    def __init__(
        self, forecaster: StepForecaster, base: Request, global_batch: int, wanted: dict[str, list[Any]]
    ) -> None:
        self.forecaster, self.base, self.global_batch, self.wanted = forecaster, base, global_batch, wanted
        trains, graph = base.workload.mode == "train", forecaster.graph(base)
        self.strategies = wanted.get("strategy", _STRATEGIES if trains else ("fsdp", "ddp"))
        # A fused kernel keeps no scores, so recomputing attention alone would save next to nothing.
        is_fused = any(kernel.kind == "attention" for kernel in graph.kernels)
        usual = [name for name in _RECOMPUTES if name == "none" or (trains and (name == "full" or not is_fused))]
        self.recomputes = [name for name in _RECOMPUTES if name in wanted.get("recompute", usual)]
        self.smallest: tuple[int, Request] | None = None  # with its bytes
        self.first_error: GpucastError | None = None

    def rows(self, show: Progress) -> list[Row]:
        """Of two layouts that differ only in `sequence_parallel`, the quicker stands for both."""
        meshes, fitting, rows = self.meshes(), list[Request](), list[Row]()
        for not_tight in (True, False):
            for done, mesh in enumerate(meshes):
                show("Checking memory", done, len(meshes))
                fitting += self.fitting(mesh, not_tight)
            if fitting or self.shortfall > 1:
                break
        for start in range(0, len(fitting), _LAYOUTS_PER_PASS):
            show("Timing the layouts that fit", start, len(fitting))
            part = fitting[start : start + _LAYOUTS_PER_PASS]
            rows += map(_row, part, self.forecaster.predict(part))
        best: dict[object, Row] = {}
        for row in sorted(rows, key=lambda row: (row["latency_ms"], row["peak_allocated_bytes"])):
            best.setdefault(tuple(row[name] for name in SEARCHED if name != "sequence_parallel"), row)
        return list(best.values())

    def meshes(self) -> list[dict[str, Any]]:
        gpus, most_tensor = self.base.workload.gpus, max(self.base.node.linked_gpus, _MOST_TENSOR_GPUS)
        graph = self.forecaster.graph(self.base)
        tensors = self.wanted.get("tensor_parallel", [size for size in tensor_degrees(graph) if size <= most_tensor])
        pipelines = self.wanted.get(
            "pipeline_parallel", [size for size in divisors(gpus) if size <= most_stages(graph)]
        )
        sequences = self.wanted.get("sequence_parallel", [True, False])
        return [
            {"tensor_parallel": tensor, "sequence_parallel": sequence, "pipeline_parallel": pipeline} | further
            for tensor, pipeline in itertools.product(tensors, pipelines)
            for sequence in (sequences if tensor > 1 else [False])
            for further in self._further_degrees(tensor, pipeline)
        ]

    def _further_degrees(self, tensor: int, pipeline: int) -> Iterator[dict[str, int]]:
        """Experts are spread over no GPUs, over those that the fast link joins, or over as many as can be."""
        base, graph = self.base, self.forecaster.graph(self.base)
        copies, trains = max(base.workload.gpus // (tensor * pipeline), 1), base.workload.mode == "train"
        widest = math.gcd(routed_experts(graph).per_layer or 1, copies)
        usual = {
            "expert_parallel": sorted({1, math.gcd(widest, max(base.node.linked_gpus // tensor, 1)), widest}),
            "context_parallel": context_degrees(graph, copies),
            "virtual_stages": [1],
        }
        if trains and pipeline > 1:
            usual["virtual_stages"] += [runs for runs in _VIRTUAL_STAGES if runs * pipeline <= most_stages(graph)][:1]
        for degrees in itertools.product(*(self.wanted.get(name, usual[name]) for name in FURTHER_DEGREES)):
            yield dict(zip(FURTHER_DEGREES, degrees, strict=True))

    def fitting(self, mesh: dict[str, Any], not_tight: bool) -> list[Request]:
        found: list[Request] = []
        hopeless: set[tuple[int, str]] = set()  # the micro-batches and recomputations that fail even under fsdp
        for request in self._divisions(mesh):
            too_large: set[str] = set()
            for each in self._sized(request):
                batch, is_last = each.workload.batch, each.workload.accumulate == 1
                for recompute in self.recomputes:
                    # A single pass keeps no gradients from earlier ones, and so may fit where a smaller one does not.
                    is_open = (batch, recompute) not in hopeless and (is_last or recompute not in too_large)
                    fits = is_open and self._fits(layout := each.varied(recompute=recompute), not_tight)
                    if fits is None:
                        continue
                    if fits:
                        found.append(layout)
                        if "recompute" in self.wanted:
                            continue
                        break
                    too_large.add(recompute)
                    if request.workload.strategy == "fsdp":
                        hopeless.add((batch, recompute))
        return found

    @property
    def shortfall(self) -> float:
        """What the smallest layout needs, over what the GPU has."""
        return self.smallest[0] / self.base.device.usable_memory_bytes if self.smallest else math.inf

    def why_none(self) -> str:
        device = self.base.device
        if self.smallest is None:
            return f"No layout can run. {self.first_error}"
        size_bytes, request = self.smallest
        layout = {"batch": request.workload.batch} | changed_keywords(request.workload)
        layout = {"strategy": request.workload.strategy} | {name: layout[name] for name in SEARCHED if name in layout}
        return (
            f"No layout fits. The smallest, with {keywords_text(layout)}, needs "
            f"{size_bytes / 2**30:,.1f} GiB, and the {device.name} has {device.usable_memory_bytes / 2**30:,.1f} GiB."
        )

    def remedies(self) -> list[Remedy]:
        return remedies(self.forecaster, self.smallest[1]) if self.smallest else []

    def _divisions(self, mesh: dict[str, Any]) -> Sequence[Request]:
        """A request for each strategy that differs from the others on this mesh."""
        distinct: dict[object, Request] = {}
        for strategy in self.strategies:
            with self._noting_errors():
                request = self.base.varied(**mesh, strategy=strategy)
                workload = request.workload
                key = workload.mesh, workload.division.sharded if workload.mesh.shard > 1 else ()
                if key not in distinct or strategy == "ddp":
                    distinct[key] = request
        return list(distinct.values())

    def _sized(self, request: Request) -> list[Request]:
        with self._noting_errors():
            request.workload.with_passes_for(self.global_batch)  # which says why the replicas cannot share it
        sized = request.in_micro_batches(self.global_batch)
        if "batch" not in self.wanted:
            return sized
        for batch in self.wanted["batch"]:
            with self._noting_errors():
                request.varied(batch=batch).workload.with_passes_for(self.global_batch)
        return [each for each in sized if each.workload.batch in self.wanted["batch"]]

    def _fits(self, request: Request, not_tight: bool) -> bool | None:
        """None if the layout cannot run, which says nothing about the memory of its neighbours."""
        with self._noting_errors():
            size_bytes, usable_bytes = self.forecaster.needed_bytes(request), request.device.usable_memory_bytes
            if self.smallest is None or size_bytes < self.smallest[0]:
                self.smallest = size_bytes, request
            return size_bytes <= usable_bytes and self.forecaster.needed_bytes(request, not_tight) <= usable_bytes
        return None

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except GpucastError as error:
            self.first_error = self.first_error or error.with_traceback(None)


def _row(request: Request, prediction: Prediction) -> Row:
    keywords = {name: getattr(request.workload, name) for name in (*SEARCHED, *DERIVED)}
    fixed = {name: value for name, value in prediction.settings.items() if name not in keywords}
    sizes = {"data_parallel": request.workload.replicas, "global_batch": prediction.samples_per_step}
    return row_of(prediction) | keywords | sizes | {"settings": fixed, "pareto": False, "error": None}
