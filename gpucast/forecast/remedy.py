"""The cheapest change that makes a workload fit.

Changes are tried from the mildest to the dearest, by their memory alone. A change that needs a trace of its own is
tried only where the weights and the optimizer's state leave it a chance. The quickest of those that fit is predicted.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gpucast.errors import GpucastError
from gpucast.forecast.phrases import figure_text, keywords_text
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.request import Request
from gpucast.forecast.step_forecaster import Forecast, StepForecaster
from gpucast.graph.ir import Graph
from gpucast.graph.transforms.context import context_degrees
from gpucast.graph.transforms.tensor import tensor_degrees
from gpucast.schema import Affects, keywords_of
from gpucast.workload import MAX_GPUS, STRATEGIES, Strategy, Workload

if TYPE_CHECKING:  # a prediction of a step need not wait for all that generation imports
    from gpucast.forecast.generation_forecaster import GenerationForecaster
    from gpucast.forecast.generation_prediction import GenerationPrediction

Keywords = dict[str, Any]
Answer = TypeVar("Answer", Prediction, "GenerationPrediction")

_IN_BLOCK = re.compile(r"(^|\.)\d+\.")  # a layer within a member of a list
_NAMED_IN_TURN: tuple[Affects, ...] = ("mesh", "state", "graph", "rewrite", "batch", "passes")
_LORA_RANK = 16
_MOST_TENSOR_GPUS = 8
# Times the GPUs that the model's state needs. Beyond that it is the activations that do not fit.
_MOST_GPUS_FACTOR = 8
_MOST_SERVING_GPUS = 32
_NARROWER = {"bf16": ("fp8", "int4"), "fp8": ("int4",), "int8": ("int4",)}


class Remedy(NamedTuple):
    keywords: Keywords  # to give in place of the question's
    outcome: str  # what is predicted with them
    same_result: bool = True  # it computes what was asked for, in another way

    def __str__(self) -> str:
        text = f"fits with {keywords_text(self.keywords)} ({self.outcome})."
        return f"It {text}" if self.same_result else f"If the result may change, it {text}"


def with_remedies(forecaster: "StepForecaster | GenerationForecaster", request: Request, prediction: Answer) -> Answer:
    """The request's prediction. If it does not fit, its first warning and `fits_with` say what does."""
    if prediction.fits:
        return prediction
    found: list[Remedy] = remedies(forecaster, request)
    first, *others = prediction.warnings
    warnings = [" ".join([first, *map(str, found)]), *others]
    return replace(prediction, warnings=warnings, fits_with=[remedy.keywords for remedy in found])


def remedied_forecast(forecaster: StepForecaster, request: Request) -> Forecast:
    [forecast] = forecaster.forecast([request])
    return replace(forecast, prediction=with_remedies(forecaster, request, forecast.prediction))


def remedies(forecaster: "StepForecaster | GenerationForecaster", request: Request) -> list[Remedy]:
    """The cheapest change that keeps the result. If that takes more GPUs, also the mildest one that takes none."""
    if not isinstance(forecaster, StepForecaster):
        return _found_by(_GenerationSearch(forecaster, request))
    return _found_by(_StepSearch(forecaster, request, True)) or _found_by(_StepSearch(forecaster, request, False))


def _found_by(search: "_StepSearch | _GenerationSearch") -> list[Remedy]:
    def first(changes: Iterator[Keywords], same_result: bool = True) -> list[Remedy]:
        found = next(filter(None, map(search.best_with, changes)), None)
        return [found._replace(same_result=found.same_result and same_result)] if found else []

    return first(search.same_gpus()) or first(search.more_gpus()) + first(search.savings(), same_result=False)


class _GenerationSearch:
    """A model that generates fits with more GPUs, or with narrower weights."""

    def __init__(self, forecaster: "GenerationForecaster", request: Request) -> None:
        self.forecaster, self.request = forecaster, request

    def same_gpus(self) -> Iterator[Keywords]:
        return iter(())

    def more_gpus(self) -> Iterator[Keywords]:
        counts = (2**power for power in range(_MOST_SERVING_GPUS.bit_length()))
        names = ("gpus", "expert_parallel")[: 1 + (self.request.workload.expert_parallel > 1)]
        return (dict.fromkeys(names, count) for count in counts if count > self.request.workload.gpus)

    def savings(self) -> Iterator[Keywords]:
        schemes = self.forecaster.check(self.request).rank.schemes
        return ({"weights": name} for name in _NARROWER.get(schemes[0].format if schemes else "bf16", ()))

    def best_with(self, keywords: Keywords) -> Remedy | None:
        try:
            self.forecaster.check(request := self.request.varied(**keywords))
            [other] = self.forecaster.predict([request])
        except GpucastError:  # the model does not divide among that many, or the GPU does not run the format
            return None
        return Remedy(keywords, f"{figure_text(other.token_ms)} ms per token") if other.fits else None


class _StepSearch:
    def __init__(self, forecaster: StepForecaster, request: Request, not_tight: bool) -> None:
        self.forecaster, self.request, self.workload = forecaster, request, request.workload
        self.not_tight, self.fits = not_tight, partial(forecaster.fits, not_tight=not_tight)
        self.graph = forecaster.graph(request)
        self.has_blocks = _has_blocks(self.graph)
        self.trains, self.samples = self.workload.mode == "train", _samples(self.workload)
        parts = forecaster.parts_on_one_gpu(request)
        self.state_bytes = parts["weight"] + parts["optimizer"] + parts["gradient"]

    def same_gpus(self) -> Iterator[Keywords]:
        if self._has_room(self.state_bytes, self.workload.gpus):
            yield {}

    def more_gpus(self) -> Iterator[Keywords]:
        counts = (self.workload.gpus * 2**power for power in range(1, MAX_GPUS.bit_length()))
        roomy = [gpus for gpus in counts if self._has_room(self.state_bytes, gpus) and gpus <= MAX_GPUS]
        return ({"gpus": gpus} for gpus in roomy if gpus <= _MOST_GPUS_FACTOR * roomy[0])

    def savings(self) -> Iterator[Keywords]:
        for keywords, bytes_per_parameter in self._savings():
            is_new = any(getattr(self.workload, name) != value for name, value in keywords.items())
            if is_new and self._has_room(bytes_per_parameter * self.graph.parameters, self.workload.gpus):
                yield keywords

    def best_with(self, keywords: Keywords) -> Remedy | None:
        """Samples are added to a step only where the GPUs can share its own in no way that fits."""
        has_more_gpus = "gpus" in keywords and (self.trains or self.request.global_batch)
        return self._quickest(keywords, False) or (self._quickest(keywords, True) if has_more_gpus else None)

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

    def _quickest(self, keywords: Keywords, adds_samples: bool) -> Remedy | None:
        """Of the ways to fit with `keywords` that change the fewest others."""
        for dear in self._dear_changes(keywords.get("gpus", self.workload.gpus)):
            tried = (keywords | dear | cheap for cheap in self._cheap_changes())
            if fitting := [found for each in tried for found in self._fitted(each, adds_samples)]:
                counts = [
                    len(self._changes(each).keys() - {"accumulate", "micro_batches", "global_batch"})
                    for each in fitting
                ]
                fewest = [each for each, count in zip(fitting, counts, strict=True) if count == min(counts)]
                pairs = zip(fewest, self.forecaster.predict(fewest), strict=True)
                best, p = max(pairs, key=lambda pair: pair[1].samples_per_s)
                rate = f"{figure_text(p.tokens_per_s or p.samples_per_s)} {'tokens' if p.tokens_per_s else 'samples'}/s"
                outcome = f"{p.peak_allocated_bytes / 2**30:,.1f} GiB allocated, {rate}"
                outcome += f", {p.samples_per_step:,} samples per step" * adds_samples + ", tight" * p.tight
                return Remedy(self._changes(best), outcome, same_result=not adds_samples)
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
        if self.trains:
            left = gpus // (mesh.tensor * mesh.pipeline)
            sizes = context_degrees(self.graph, left)
            yield from (dear | {"context_parallel": size} for size in sizes if size > mesh.context)

    def _cheap_changes(self) -> Iterator[Keywords]:
        sharded = len(self.workload.division.sharded)
        names: tuple[Strategy, ...] = ("zero1", "zero2", "fsdp") if self.trains else ("fsdp",)
        more = [name for name in names if len(STRATEGIES[name].sharded) > sharded or self.workload.division.within_node]
        strategies: list[Keywords] = [{}, *({"strategy": name} for name in more)]
        fused: list[Keywords] = [{}, {"fused_kernels": True}] if self.graph.seq_len and self.trains else [{}]
        return (first | second for first, second in itertools.product(strategies, fused))

    def _fitted(self, keywords: Keywords, adds_samples: bool) -> list[Request]:
        """The request with `keywords` at the largest micro-batch that fits, if there is one."""
        workload = self.workload
        try:
            varied = self.request.varied(**keywords)
            if "strategy" in keywords and varied.workload.mesh.shard == 1:
                return []
            if not self.trains and not self.request.global_batch:
                batch = min(self.forecaster.max_batch(varied, self.not_tight) or 1, workload.batch)
                sizes = [varied.varied(batch=batch)]
            else:
                sizes = varied.in_micro_batches(
                    self.samples + adds_samples * (-self.samples % varied.workload.replicas)
                )
        except GpucastError:
            return []
        sizes = [each for each in sizes if each.workload.batch <= workload.batch]
        if not sizes or not self.fits(sizes[0]):
            return [each for each in sizes[1:][-1:] if self.fits(each)]
        return list(itertools.takewhile(self.fits, sizes))[-1:]

    def _changes(self, request: Request) -> Keywords:
        old, new = self.workload, request.workload
        names = (each.name for affects in _NAMED_IN_TURN for each in keywords_of(Workload, affects))
        changes = {name: getattr(new, name) for name in names if getattr(new, name) != getattr(old, name)}
        if self.request.global_batch not in (None, samples := _samples(new)):
            changes["global_batch"] = samples
        return changes


def _samples(workload: Workload) -> int:
    return workload.batch * workload.accumulate * workload.replicas


def _has_blocks(graph: Graph) -> bool:
    """A trace that fails is not cached, so this spares a repeated question the wait for one."""
    return any(map(_IN_BLOCK.search, {node.module for node in graph.nodes}))
