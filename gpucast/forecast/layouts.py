"""`gpucast.layouts`: the ways to run one training step on a number of GPUs, fastest first."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucast.errors import GpucastError, check_count
from gpucast.forecast.assumptions import changed_keywords
from gpucast.forecast.choice import SweepRow
from gpucast.forecast.grid import check_values, columns_with, listed, row_of
from gpucast.forecast.predict import predict
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.remedy import remedies, remedy_text
from gpucast.forecast.request import Request, divisors, find_hardware
from gpucast.forecast.session import Forecaster, open_session
from gpucast.forecast.subject import Model
from gpucast.forecast.summary import keywords_text
from gpucast.forecast.sweep import Sweep
from gpucast.gnn.checkpoint import load_checkpoint
from gpucast.graph.transforms.tensor import tensor_degrees
from gpucast.io.settings import check_keys
from gpucast.parallel.partition import most_stages
from gpucast.schema import plain
from gpucast.workload import GLOBAL_BATCH, MAX_BATCH, Workload

if TYPE_CHECKING:
    import pandas as pd

SEARCHED = ("tensor_parallel", "pipeline_parallel", "sequence_parallel", "strategy", "recompute", "batch")
DERIVED = ("accumulate", "micro_batches")  # they follow from the micro-batch and the global batch
LAYOUT_COLUMNS = ("tensor_parallel", "pipeline_parallel", "data_parallel", *SEARCHED[2:], "accumulate")
SAMPLES_PER_GPU = 8  # in a step, where no global batch is given
_MOST_TENSOR_GPUS = 8  # unless a node has more
_STRATEGIES = ("fsdp", "hsdp", "zero2", "zero1", "ddp")  # fsdp needs the least memory
_RECOMPUTES = ("none", "selective", "full")  # the quickest first
_LAYOUTS_PER_PASS = 64


def layouts(
    model: Model, *, gpu: str | Path, gpus: int, global_batch: int | None = None, **options: Any
) -> "pd.DataFrame":
    """The layouts of a training step that fit in memory, fastest first, with a prediction for each.

    The search covers `tensor_parallel`, `pipeline_parallel`, `sequence_parallel`, `strategy`, `recompute` and the
    micro-batch, `batch`. Give any of them a value or a list to narrow it. A layout recomputes no more than it must.

    Args:
        model: As in `predict`.
        gpu: As in `predict`.
        gpus: GPUs in all.
        global_batch: Samples per step, which is the same in every layout. By default 8 for each GPU.
        options: Other keywords of `predict`, which hold for every layout. `mode` is "train" by default, and
            `precision` is "mixed-bf16", or "mixed-fp16" on a GPU without bfloat16.

    Raises:
        GpucastError: For bad input, and if no layout fits. The message then says what would.
    """
    return find_layouts(model, gpu=gpu, gpus=gpus, global_batch=global_batch, **options).to_frame()


def find_layouts(
    model: Model,
    *,
    gpu: Any,
    gpus: int,
    global_batch: int | None = None,
    show: Callable[[str, int, int], None] = lambda what, done, total: None,
    **options: Any,
) -> Sweep:
    """`show` is told how far the search has come."""
    check_keys(options, list(inspect.signature(predict).parameters), "layouts")
    if given := [name for name in DERIVED if name in options]:
        raise GpucastError(f"layouts sets {given[0]} from global_batch and each micro-batch, so leave it out.")
    wanted = {name: list(map(plain, listed(name, options.pop(name)))) for name in SEARCHED if name in options}
    wanted = {name: values for name, values in wanted.items() if values != [None]}
    check_values(wanted | {"gpus": [gpus]})
    for batch in wanted.get("batch", ()):
        check_count("batch", batch, MAX_BATCH)
    has_bf16 = find_hardware(gpu, load_checkpoint(options.get("checkpoint"))).device.bf16_tflops
    options.setdefault("mode", "train")
    options.setdefault("precision", f"{'mixed-' * (options['mode'] == 'train')}{'bf16' if has_bf16 else 'fp16'}")
    forecaster, base = open_session(model, gpu, gpus=gpus, batch=1, **options)
    samples = SAMPLES_PER_GPU * base.workload.gpus if global_batch is None else plain(global_batch)
    GLOBAL_BATCH.check(samples)

    search = _Search(forecaster, base, samples, wanted)
    meshes, fitting = search.meshes(), []
    for done, mesh in enumerate(meshes):
        show("Checking memory", done, len(meshes))
        fitting += search.fitting(mesh)
    if not fitting:
        raise GpucastError(search.why_none())
    rows: list[SweepRow] = []
    for start in range(0, len(fitting), _LAYOUTS_PER_PASS):
        show("Timing the layouts that fit", start, len(fitting))
        part = fitting[start : start + _LAYOUTS_PER_PASS]
        forecasts = forecaster.forecast(part)
        rows += [_row(each.workload, forecast.prediction) for each, forecast in zip(part, forecasts, strict=True)]
    columns = list(dict.fromkeys([*LAYOUT_COLUMNS, *columns_with(["global_batch", "micro_batches"])]))
    assumed = f"This assumes a global batch of {samples:,} samples. Give global_batch, since the ranking depends on it."
    ranked = [{name: row[name] for name in columns} for row in _ranked(rows)]
    return Sweep(columns, ranked, [assumed] * (global_batch is None))


class _Search:
    """It asks only for memory, which is much quicker than time."""

    def __init__(self, forecaster: Forecaster, base: Request, global_batch: int, wanted: dict[str, list[Any]]) -> None:
        self.forecaster, self.base, self.global_batch, self.wanted = forecaster, base, global_batch, wanted
        trains, graph = base.workload.mode == "train", forecaster.graph(base)
        self.strategies = wanted.get("strategy", _STRATEGIES if trains else ("fsdp", "ddp"))
        # A fused kernel keeps no scores, so recomputing attention alone would save next to nothing.
        is_fused = any(kernel.kind == "attention" for kernel in graph.kernels)
        usual = [name for name in _RECOMPUTES if name == "none" or (trains and (name == "full" or not is_fused))]
        self.recomputes = [name for name in _RECOMPUTES if name in wanted.get("recompute", usual)]
        self.smallest: tuple[int, Request] | None = None  # of those that do not fit, with its bytes
        self.first_error: GpucastError | None = None

    def meshes(self) -> list[dict[str, Any]]:
        gpus, most_tensor = self.base.workload.gpus, max(self.base.node.linked_gpus, _MOST_TENSOR_GPUS)
        graph = self.forecaster.graph(self.base)
        tensors = self.wanted.get("tensor_parallel", [size for size in tensor_degrees(graph) if size <= most_tensor])
        pipelines = self.wanted.get(
            "pipeline_parallel", [size for size in divisors(gpus) if size <= most_stages(graph)]
        )
        sequences = self.wanted.get("sequence_parallel", [True, False])
        return [
            {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "sequence_parallel": sequence}
            for tensor, pipeline in itertools.product(tensors, pipelines)
            for sequence in (sequences if tensor > 1 else [False])
        ]

    def fitting(self, mesh: dict[str, Any]) -> list[Request]:
        found: list[Request] = []
        hopeless: set[tuple[int, str]] = set()  # the micro-batches and recomputations that fail even under fsdp
        for request in self._divisions(mesh):
            too_large: set[str] = set()
            for each in self._sized(request):
                batch, is_last = each.workload.batch, each.workload.accumulate == 1
                for recompute in self.recomputes:
                    # A single pass keeps no gradients from earlier ones, and so may fit where a smaller one does not.
                    is_open = (batch, recompute) not in hopeless and (is_last or recompute not in too_large)
                    if is_open and self._fits(layout := each.varied(recompute=recompute)):
                        found.append(layout)
                        if "recompute" in self.wanted:
                            continue
                        break
                    too_large.add(recompute)
                    if request.workload.strategy == "fsdp":
                        hopeless.add((batch, recompute))
        return found

    def why_none(self) -> str:
        if self.smallest is None:
            return f"No layout can run. {self.first_error}"
        (size_bytes, request), device = self.smallest, self.base.device
        layout = {"batch": request.workload.batch} | changed_keywords(request.workload)
        layout = {"strategy": request.workload.strategy} | {name: layout[name] for name in SEARCHED if name in layout}
        return " ".join(
            [
                f"No layout fits. The smallest, with {keywords_text(layout)}, needs {size_bytes / 2**30:,.1f} GiB, "
                f"and the {device.name} has {device.usable_memory_bytes / 2**30:,.1f} GiB.",
                *map(remedy_text, remedies(self.forecaster, request)),
            ]
        )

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

    def _fits(self, request: Request) -> bool:
        with self._noting_errors():
            footprint = self.forecaster.footprint(request)
            if not footprint.fits and (self.smallest is None or footprint.device_bytes < self.smallest[0]):
                self.smallest = footprint.device_bytes, request
            return footprint.fits
        return False

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except GpucastError as error:
            self.first_error = self.first_error or error.with_traceback(None)


def _row(workload: Workload, prediction: Prediction) -> SweepRow:
    keywords = {name: getattr(workload, name) for name in (*SEARCHED, *DERIVED)}
    fixed = {name: value for name, value in prediction.settings.items() if name not in keywords}
    sizes = {"data_parallel": workload.replicas, "global_batch": prediction.samples_per_step}
    return row_of(prediction) | keywords | sizes | {"settings": fixed}


def _ranked(rows: list[SweepRow]) -> list[SweepRow]:
    """Of two layouts that differ only in `sequence_parallel`, the quicker stands for both."""
    best: dict[object, SweepRow] = {}
    for row in sorted(rows, key=lambda row: (row["latency_ms"], row["peak_allocated_bytes"])):
        best.setdefault(tuple(row[name] for name in SEARCHED if name != "sequence_parallel"), row)
    return list(best.values())
