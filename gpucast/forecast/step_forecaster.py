"""Answers about one model from one checkpoint. `predict`, `sweep` and `explain` all come through here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpucast.errors import GpucastError
from gpucast.forecast.assumptions import changed_keywords, hardware_fields
from gpucast.forecast.caveats import ThinOperators, host_warning, no_price_warning, node_warnings, scope_warnings
from gpucast.forecast.choice import Choice
from gpucast.forecast.energy import energy_as, with_idle_time, within_limit
from gpucast.forecast.footprint import Footprint, Footprints
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.prices import price_per_hour, read_prices
from gpucast.forecast.request import Hardware, Request, check_agreement, find_hardware, make_request
from gpucast.forecast.traced_model import MODEL_KEYWORDS, Model, TracedModel
from gpucast.forecast.utilisation import peak_ms
from gpucast.frameworks import FRAMEWORKS
from gpucast.gnn.encode import encode
from gpucast.gnn.setting import Setting
from gpucast.graph.backend import Backend
from gpucast.graph.ir import ROUTING_WARNING, Affine, Graph, Role, per_graph
from gpucast.graph.times import LIMITS, StepTime
from gpucast.graph.transforms.experts import routed_experts
from gpucast.graph.transforms.fp8 import fp8_linears
from gpucast.graph.transforms.quantise import (
    formats_text,
    quantise_weights,
    schemes_in,
    step_quantisation,
)
from gpucast.parallel.coverage import parallel_warnings
from gpucast.parallel.launch import Job, launch_text
from gpucast.parallel.partition import most_stages, outline
from gpucast.parallel.rank import ParallelStep
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.predictor.intervals import by_answer, step_ranges
from gpucast.predictor.power import idle_power_w
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.steps import Question, TimedStep, check_step, output_columns, time_steps
from gpucast.workload import Workload

_JOULES_PER_KWH = 3.6e6
_backend_of = lru_cache(maxsize=256)(Backend.of)


@dataclass(frozen=True)
class Forecast:
    """A prediction with what it was made from."""

    prediction: Prediction
    graph: Graph  # that one rank runs, with all the stages of a pipeline
    step: StepTime  # one micro-batch and the optimizer, on one GPU
    parallel: ParallelStep  # the whole step, before any wait for input


class _Captured:
    """A graph, and all that is derived from it once."""

    def __init__(self, graph: Graph, predictor: Predictor) -> None:
        self.graph, self.encoded = graph, encode(graph)
        self.footprints = Footprints(graph, predictor)
        fixed = graph.forward_flops(0)
        self.flops = Affine(fixed, graph.forward_flops(1) - fixed)


class StepForecaster:
    def __init__(self, traced: TracedModel, predictor: Predictor, prices: Mapping[str, float] | None = None) -> None:
        """`prices` are those of `read_prices`."""
        self.traced, self.predictor, self.prices = traced, predictor, prices
        self._thin = per_graph(partial(ThinOperators, predictor.scope))
        self._by_graph: dict[int, _Captured] = {}
        self._by_workload: dict[tuple[Workload, Backend], _Captured] = {}

    def request(self, hardware: Hardware, options: Mapping[str, Any], is_largest: bool = False) -> Request:
        """`options` are those of `make_request`."""
        if is_largest and not options.get("global_batch"):
            options = {**options, "batch": options.get("micro_batches") or self.traced.batch}
        is_sized = options.get("batch") is not None or options.get("global_batch") is not None
        return make_request(hardware, 1 if is_sized else self.traced.batch, **options)

    def predict(self, requests: Sequence[Request]) -> list[Prediction]:
        return [each.prediction for each in self.forecast(requests)]

    def largest(self, requests: Sequence[Request], choice: Choice) -> list[Request]:
        """Each with the largest batch that fits, or within a global batch the largest micro-batch.

        That is a tight one only where every one is.
        """
        return list(map(self._largest, requests))

    def _largest(self, request: Request) -> Request:
        if not request.global_batch:
            batch = self.max_batch(request, not_tight=True) or self.max_batch(request)
            return request.varied(batch=batch or request.workload.batch)
        sizes = request.in_micro_batches(request.global_batch)[::-1]
        return next((each for not_tight in (True, False) for each in sizes if self.fits(each, not_tight)), request)

    def forecast(self, requests: Sequence[Request]) -> list[Forecast]:
        """Answer requests that have passed `check`, all in one batched pass of the network."""
        captures = list(map(self._capture, requests))
        requests = list(map(_as_run, requests, captures))
        questions = [
            Question(
                Setting(each.device, each.workload, self.predictor.calibration(each.device).timing),
                own.encoded,
                own.graph,
            )
            for each, own in zip(requests, captures, strict=True)
        ]
        steps = time_steps(self.predictor, questions)
        values = output_columns(steps)
        ends = step_ranges(self.predictor.intervals, values, [step.uncertainty for step in steps])
        return list(map(self._finish, requests, captures, steps, by_answer(values, ends)))

    def check(self, request: Request) -> _Captured:
        """Raise if the model cannot be run this way."""
        check_agreement(workload := request.workload)
        captured = self._capture(request)
        check_step(captured.graph, request.device, workload)
        if FRAMEWORKS[workload.framework_name].needs_tokens and not captured.graph.seq_len:
            raise GpucastError(
                f"The framework {workload.framework_name} runs language models, and {self.traced.name} takes no token "
                "ids. Give framework torch."
            )
        if request.is_largest and captured.graph.only_batch is not None:
            raise GpucastError(f"{self.traced.name} is traced one batch at a time, so give numbers, not max.")
        if request.feed.tokens and not captured.graph.seq_len:
            raise GpucastError(f"{self.traced.name} takes no token ids, so give samples in place of tokens.")
        return captured

    def fits(self, request: Request, not_tight: bool = False) -> bool:
        """False too if the model cannot be run this way. It needs no times, and so is much quicker than a forecast."""
        try:
            return self.needed_bytes(request, not_tight) <= request.device.usable_memory_bytes
        except GpucastError:
            return False

    def needed_bytes(self, request: Request, not_tight: bool = False) -> int:
        """The memory with which the step fits, or with which it is not tight either."""
        footprints = self.check(request).footprints
        return (footprints.most_needed_bytes if not_tight else footprints.needed_bytes)(
            request.device, request.workload
        )

    def footprint(self, request: Request) -> Footprint:
        return self.check(request).footprints.at(request.device, request.workload)

    def parts_on_one_gpu(self, request: Request) -> dict[Role, int]:
        """What one GPU would allocate for a replica's work, whether or not its framework can run on one."""
        return self._capture(request).footprints.peak(request.workload.on_one_gpu()).by_role

    def graph(self, request: Request) -> Graph:
        """The whole model's, as it was traced."""
        return self._capture(request).graph

    def max_batch(self, request: Request, not_tight: bool = False) -> int | None:
        return self._capture(request).footprints.max_batch(request.device, request.workload, not_tight)

    def _capture(self, request: Request) -> _Captured:
        key = request.workload, _backend_of(request.device, attention=self.traced.recipe.attention)
        if key not in self._by_workload:
            graph = self.traced.graph(*key)
            if id(graph) not in self._by_graph:
                self._by_graph[id(graph)] = _Captured(graph, self.predictor)
            self._by_workload[key] = self._by_graph[id(graph)]
        return self._by_workload[key]

    def _finish(self, request: Request, captured: _Captured, timed: TimedStep, outputs: dict[str, Any]) -> Forecast:
        device, workload, feed, predictor = request.device, request.workload, request.feed, self.predictor
        step, parallel, uncertainty, rank, _ = timed
        replicas, seq_len = workload.replicas, captured.graph.seq_len
        samples = workload.batch * workload.accumulate * replicas
        input_ms = 1000 * samples / feed.max_samples_per_s
        latency_ms = max(parallel.latency_ms, input_ms)
        if outputs.get("energy_j") and input_ms > parallel.latency_ms:
            outputs |= with_idle_time(outputs, idle_power_w(predictor.power, Setting(device, workload)), input_ms)
        outputs["latency_ms"] = latency_ms
        outputs["latency_range_ms"] = tuple(max(end_ms, input_ms) for end_ms in outputs["latency_range_ms"])
        single_ms = max(parallel.single_gpu_ms, input_ms / replicas)

        footprint = captured.footprints.at(device, workload)
        max_batch = captured.footprints.max_batch(device, workload)
        max_safe_batch = max_batch and captured.footprints.max_batch(device, workload, not_tight=True)
        warnings = [] if footprint.fits else [_does_not_fit(request, footprint, max_safe_batch, max_batch)]
        # Expert parallelism prices what uneven routing costs.
        warnings += [text for text in captured.graph.warnings if text != ROUTING_WARNING or workload.mesh.expert == 1]
        warnings += self._thin(rank).warnings(step)
        warnings += parallel_warnings(predictor.schedule.measured, captured.graph, device, workload)
        warnings += scope_warnings(predictor.scope, device, workload, captured.graph, step)
        warnings += node_warnings(request)
        limit = "input" if input_ms > parallel.latency_ms else self._limit(workload, timed)
        if limit == "launch":
            warnings.append(host_warning(workload, uncertainty.reasons))
        steps = math.ceil(feed.tokens / seq_len / samples if feed.tokens and seq_len else (feed.samples or 0) / samples)
        samples_per_s, epoch_s = 1000 * samples / latency_ms, steps * latency_ms / 1000 if steps else None
        graph, recipe = captured.graph, self.traced.recipe
        quantisation, runtime = step_quantisation(graph, workload, device)
        as_run = quantise_weights(graph, quantisation, runtime) if quantisation else graph
        as_run = fp8_linears(as_run, True) if workload.numerics.fp8_linears else as_run
        busy_ms = peak_ms(as_run, device, workload.numerics, workload.batch) * samples / workload.batch / workload.gpus
        settings = changed_keywords(recipe) | changed_keywords(workload)
        if graph.eager_attention:
            settings["attention"] = "explicit"
        if quantisation:
            settings["weights"] = formats_text(schemes_in(graph, quantisation, runtime), workload)
            settings = {name: value for name, value in settings.items() if value is not None}
        elif graph.quantisation and not workload.weights:
            warnings.append("The config's quantised weights cannot be trained this way, so they are widened.")
        price = price_per_hour(self.prices, request) if self.prices else None
        if self.prices and price is None:
            warnings.append(no_price_warning(request))
        per_s = price / 3600 if price is not None and footprint.fits else None
        prediction = Prediction(
            model=self.traced.name,
            batch=workload.batch,
            mode=workload.mode,
            precision=workload.precision,
            **hardware_fields(request),
            strategy=workload.strategy,
            framework=workload.framework_name,
            model_class=captured.graph.model_class or None,
            size=graph.size or (None if seq_len else recipe.size),
            seq_len=seq_len or (None if graph.size else recipe.seq_len),
            settings=settings,
            **outputs | within_limit(outputs, device),
            energy_per_sample_j=outputs.get("energy_j") and outputs["energy_j"] / samples,
            **energy_as("epoch_energy_kwh", outputs, steps / _JOULES_PER_KWH),
            samples_per_step=samples,
            samples_per_s=samples_per_s,
            tokens_per_s=samples_per_s * seq_len if seq_len else None,
            # Winograd's convolutions need fewer FLOPs than are counted, and some boards run above their nominal clock.
            mfu=min(busy_ms / latency_ms, 1.0),
            limit=limit,
            scaling_efficiency=single_ms / latency_ms * replicas / workload.gpus,
            exposed_communication_ms=parallel.exposed_communication_ms,
            epoch_s=epoch_s,
            flops=captured.flops.at(workload.batch),
            parameters=captured.graph.parameters,
            peak_allocated_bytes=footprint.allocated_bytes,
            peak_device_bytes=footprint.device_bytes,
            peak_device_range_bytes=footprint.device_range_bytes,
            memory_bytes=footprint.parts_bytes,
            fits=footprint.fits,
            tight=footprint.tight,
            max_batch=max_batch,
            max_safe_batch=max_safe_batch,
            price_per_hour=price,
            cost_per_million_samples=per_s and per_s * 1e6 / samples_per_s,
            cost_per_epoch=per_s and epoch_s and per_s * epoch_s,
            launch=_launch(graph, workload, settings.get("attention")) if workload.mode == "train" else None,
            calibrated=predictor.is_calibrated(device),
            warnings=warnings,
        )
        return Forecast(prediction, rank, step, parallel)

    def _limit(self, workload: Workload, timed: TimedStep) -> str:
        step, parallel = timed.single, timed.whole
        parts_ms, passes = step.limits_ms, workload.accumulate * workload.pipeline_batches[0]
        if passes != parallel.optimizer_share:
            node_ms = step.node_ms * node_repeats(timed.graph, workload, parallel)
            parts_ms = np.bincount(step.node_limit, node_ms, len(LIMITS))
        shares = parts_ms.tolist()
        computing_ms = parallel.latency_ms - parallel.exposed_communication_ms
        if parallel.exposed_communication_ms > max(shares) / sum(shares) * computing_ms:
            return "link"
        return LIMITS[shares.index(max(shares))]


def open_session(
    model: Model, gpu: Any, checkpoint: str | Path | None = None, prices: Any = None, **options: Any
) -> tuple[StepForecaster, Request]:
    """`options` are the other keywords of `predict`."""
    traced = TracedModel(model, **{name: options.pop(name) for name in MODEL_KEYWORDS if name in options})
    predictor = load_checkpoint(checkpoint)
    hardware = find_hardware(gpu, predictor)
    read = None if prices is None else read_prices(prices, [hardware.device])
    forecaster = StepForecaster(traced, predictor, read)
    forecaster.check(request := forecaster.request(hardware, options))
    return forecaster, request


def node_repeats(graph: Graph, workload: Workload, parallel: ParallelStep) -> np.ndarray:
    """How often a rank runs each node in a step: once for each micro-batch, or its share of the optimizer."""
    passes = workload.accumulate * workload.pipeline_batches[0]
    return np.where(outline(graph).optimizer, parallel.optimizer_share, passes)


def _as_run(request: Request, captured: _Captured) -> Request:
    """A module that is wrapped in `torch.compile`, or has its checkpointing on, runs so without being asked."""
    if captured.graph.checkpointed and request.workload.recompute == "none":
        request = request.varied(recompute="full")
    return request.varied(compile=True) if captured.graph.compiled else request


def _launch(graph: Graph, workload: Workload, attention: str | None) -> str:
    blocks = most_stages(graph) if workload.mesh.pipeline > 1 else 1
    return launch_text(Job(workload, blocks, graph.seq_len, attention, routed_experts(graph).per_layer > 0))


def _does_not_fit(request: Request, footprint: Footprint, max_safe_batch: int | None, max_batch: int | None) -> str:
    advice = {None: "", 0: " No batch fits."}.get(max_batch, f" The largest batch that fits is {max_batch}")
    if max_batch:
        advice += "." if max_safe_batch == max_batch else ", which is tight."
    return (
        f"Does not fit: it needs {footprint.device_bytes / 2**30:,.1f} GiB, and the {request.device.name} has "
        f"{request.device.usable_memory_bytes / 2**30:,.1f} GiB.{advice}"
    )
