"""The cheapest change that makes a workload fit.

Changes are tried from the mildest to the dearest, by their memory alone. A change that needs a trace of its own is
tried only where the weights and the optimizer's state leave it a chance. The quickest of those that fit is predicted.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from gpucast.errors import GpucastError
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.request import Request
from gpucast.forecast.session import Forecast, Forecaster
from gpucast.forecast.summary import figure_text, keywords_text
from gpucast.graph.ir import Graph
from gpucast.graph.transforms.tensor import tensor_degrees
from gpucast.schema import Affects, keywords_of
from gpucast.workload import MAX_GPUS, STRATEGIES, Strategy, Workload

Keywords = dict[str, Any]

_IN_BLOCK = re.compile(r"(^|\.)\d+\.")  # a layer within a member of a list
_NAMED_IN_TURN: tuple[Affects, ...] = ("mesh", "graph", "rewrite", "batch", "passes")
_LORA_RANK = 16
_MOST_TENSOR_GPUS = 8
# Times the GPUs that the model's state needs. Beyond that it is the activations that do not fit.
_MOST_GPUS_FACTOR = 8


class Remedy(NamedTuple):
    keywords: Keywords  # of `predict`, to give in place of the question's
    prediction: Prediction
    same_result: bool  # it computes what was asked for, in another way


def with_remedies(forecaster: Forecaster, request: Request) -> Forecast:
    """The forecast. If it does not fit, its first warning and `fits_with` say what does."""
    [forecast] = forecaster.forecast([request])
    if forecast.prediction.fits:
        return forecast
    found = remedies(forecaster, request)
    first, *others = forecast.prediction.warnings
    warnings = [" ".join([first, *map(remedy_text, found)]), *others]
    fits_with = [remedy.keywords for remedy in found]
    return replace(forecast, prediction=replace(forecast.prediction, warnings=warnings, fits_with=fits_with))


def remedies(forecaster: Forecaster, request: Request) -> list[Remedy]:
    """The cheapest change that keeps the result. If that takes more GPUs, also the mildest one that takes none."""
    search = _Search(forecaster, request)
    if same := search.on_the_same_gpus():
        return [same]
    return list(filter(None, (search.on_more_gpus(), search.with_another_result())))


def remedy_text(remedy: Remedy) -> str:
    p = remedy.prediction
    rate = f"{figure_text(p.tokens_per_s)} tokens/s" if p.tokens_per_s else f"{figure_text(p.samples_per_s)} samples/s"
    text = f"{keywords_text(remedy.keywords)} ({p.peak_allocated_bytes / 2**30:,.1f} GiB allocated, {rate})"
    return f"It fits with {text}." if remedy.same_result else f"If the result may change, it fits with {text}."


class _Search:
    def __init__(self, forecaster: Forecaster, request: Request) -> None:
        self.forecaster, self.request, self.workload = forecaster, request, request.workload
        self.graph = forecaster.graph(request)
        self.has_blocks = _has_blocks(self.graph)
        self.trains = self.workload.mode == "train"
        parts = forecaster.footprint(replace(request, workload=self.workload.on_one_gpu())).parts_bytes
        self.state_bytes = parts["weights"] + parts["optimizer"] + parts["gradients"]

    def on_the_same_gpus(self) -> Remedy | None:
        return self._quickest({}) if self._has_room(self.state_bytes, self.workload.gpus) else None

    def on_more_gpus(self) -> Remedy | None:
        counts = (self.workload.gpus * 2**power for power in range(1, MAX_GPUS.bit_length()))
        roomy = [gpus for gpus in counts if self._has_room(self.state_bytes, gpus) and gpus <= MAX_GPUS]
        found = (self._quickest({"gpus": gpus}) for gpus in roomy if gpus <= _MOST_GPUS_FACTOR * roomy[0])
        return next(filter(None, found), None)

    def with_another_result(self) -> Remedy | None:
        for keywords, bytes_per_parameter in self._savings():
            is_new = any(getattr(self.workload, name) != value for name, value in keywords.items())
            has_room = self._has_room(bytes_per_parameter * self.graph.parameters, self.workload.gpus)
            if is_new and has_room and (remedy := self._quickest(keywords)):
                return remedy._replace(same_result=False)
        return None

    def _savings(self) -> Iterator[tuple[Keywords, float]]:
        """Each with the fewest bytes of state that it leaves for a parameter."""
        workload, half = self.workload, "bf16" if self.request.device.bf16_tflops else "fp16"
        narrow = (
            {} if workload.numerics.weights != "float32" else {"precision": f"mixed-{half}" if self.trains else half}
        )
        if not self.trains:
            yield narrow, 2
            if self.graph.seq_len and not workload.weights:
                yield narrow | {"weights": "int8"}, 1
            if self.graph.seq_len and workload.weights in (None, "int8", "fp8"):
                yield narrow | {"weights": "int4"}, 0.5
            return
        yield narrow, self.state_bytes / self.graph.parameters * 0.75
        if workload.optimizer in ("adamw", "adamw-fused", "adam") and not workload.lora:
            yield narrow | {"optimizer": "adamw-8bit"}, 10 if narrow or workload.numerics.master else 6
        if self.graph.seq_len and self.has_blocks and find_spec("peft"):
            adapters = narrow | {"lora": workload.lora or _LORA_RANK}
            yield adapters, 2
            if workload.weights in (None, "int8", "fp8"):
                yield adapters | {"weights": "nf4"}, 0.5

    def _has_room(self, state_bytes: float, gpus: int) -> bool:
        return state_bytes / gpus < self.request.device.usable_memory_bytes

    def _quickest(self, keywords: Keywords) -> Remedy | None:
        """Of the ways to fit with `keywords` that change the fewest others."""
        for dear in self._dear_changes(keywords.get("gpus", self.workload.gpus)):
            fitting = [found for cheap in self._cheap_changes() for found in self._fitted(keywords | dear | cheap)]
            if fitting:
                changes = [self._changes(each) for each in fitting]
                counts = [len(each.keys() - {"accumulate", "micro_batches", "global_batch"}) for each in changes]
                fewest = [index for index, count in enumerate(counts) if count == min(counts)]
                forecasts = self.forecaster.forecast([fitting[index] for index in fewest])
                found = (Remedy(changes[i], each.prediction, True) for i, each in zip(fewest, forecasts, strict=True))
                return max(found, key=lambda remedy: remedy.prediction.samples_per_s)
        return None

    def _dear_changes(self, gpus: int) -> Iterator[Keywords]:
        """Those that cost a good part of the speed, or need another framework. Each includes the one before."""
        mesh = self.workload.mesh
        dear: Keywords = {}
        degrees = [
            size for size in tensor_degrees(self.graph) if size > mesh.tensor and gpus // mesh.pipeline % size == 0
        ]
        tensor = [
            {"tensor_parallel": size, "sequence_parallel": self.trains}
            for size in degrees
            if size <= min(self.request.node.linked_gpus, _MOST_TENSOR_GPUS) and self.has_blocks
        ]
        if not self.trains and gpus > self.workload.gpus:  # where sharding would gather every weight for each batch
            yield from tensor[-1:]
        yield dear
        if self.trains and self.has_blocks:
            yield (dear := {"recompute": "full"})
        yield from (dear | each for each in tensor)

    def _cheap_changes(self) -> Iterator[Keywords]:
        sharded = len(self.workload.division.sharded)
        names: tuple[Strategy, ...] = ("zero1", "zero2", "fsdp") if self.trains else ("fsdp",)
        more = [name for name in names if len(STRATEGIES[name].sharded) > sharded or self.workload.division.within_node]
        strategies: list[Keywords] = [{}, *({"strategy": name} for name in more)]
        fused: list[Keywords] = [{}, {"fused_kernels": True}] if self.graph.seq_len and self.trains else [{}]
        return (first | second for first, second in itertools.product(strategies, fused))

    def _fitted(self, keywords: Keywords) -> list[Request]:
        """The request with `keywords` at the largest micro-batch that fits, if there is one."""
        workload = self.workload
        try:
            varied = self.request.varied(**keywords)
            if "strategy" in keywords and varied.workload.mesh.shard == 1:
                return []
            samples = workload.batch * workload.accumulate * workload.replicas
            if not self.trains and not self.request.global_batch:
                batch = min(self.forecaster.max_batch(varied) or 1, workload.batch)
                sizes = [varied.varied(batch=batch)]
            else:
                sizes = varied.in_micro_batches(samples + -samples % varied.workload.replicas)
        except GpucastError:
            return []
        sizes = [each for each in sizes if each.workload.batch <= workload.batch]
        if not sizes or not self.forecaster.fits(sizes[0]):
            return [each for each in sizes[1:][-1:] if self.forecaster.fits(each)]
        return list(itertools.takewhile(self.forecaster.fits, sizes))[-1:]

    def _changes(self, request: Request) -> Keywords:
        old, new = self.workload, request.workload
        names = (each.name for affects in _NAMED_IN_TURN for each in keywords_of(Workload, affects))
        changes = {name: getattr(new, name) for name in names if getattr(new, name) != getattr(old, name)}
        if self.request.global_batch not in (None, samples := new.batch * new.accumulate * new.replicas):
            changes["global_batch"] = samples
        return changes


def _has_blocks(graph: Graph) -> bool:
    """A trace that fails is not cached, so this spares a repeated question the wait for one."""
    return any(map(_IN_BLOCK.search, {node.module for node in graph.nodes}))
