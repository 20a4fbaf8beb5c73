"""Answers about one model's generation from one checkpoint. A single question and a table both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpucast.forecast.assumptions import changed_keywords, hardware_fields
from gpucast.forecast.caveats import emulation_warnings, no_price_warning, node_warnings
from gpucast.forecast.choice import Choice
from gpucast.forecast.energy import energy_as, within_limit
from gpucast.forecast.generation_prediction import GenerationPrediction
from gpucast.forecast.generation_search import Outcome, Search, fewest_replicas, highest_rate, most_requests
from gpucast.forecast.grid import COUNTS
from gpucast.forecast.prices import price_per_hour
from gpucast.forecast.request import Hardware, Request, check_agreement, make_generation_request
from gpucast.forecast.traced_model import Model, TracedModel, is_module
from gpucast.generation import Generation
from gpucast.gnn.setting import Setting
from gpucast.graph.generation.attention import FP8
from gpucast.graph.transforms.quantise import formats_text
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.tokens import GenerationQuestion, TimedGeneration, head_answers, head_inputs, time_generations
from gpucast.schema import keywords_of
from gpucast.serving.engines import settings_of
from gpucast.serving.launch import benchmark_line, launch_line
from gpucast.serving.memory import longest_context
from gpucast.serving.model import GenerativeModel
from gpucast.serving.support import check_support
from gpucast.workload import MAX_BATCH

_LIMITS = {"host": "launch", "communication": "link"}  # as `predict` names them
_HOURS_PER_MONTH = 730
_OWN_FIELDS = ("prompt_tokens", "output_tokens", "request_rate", "requests", "replicas", "engine", "kv_cache")


class GenerationForecaster:
    def __init__(self, model: Model, attention: str, predictor: Predictor, prices: Mapping[str, float]) -> None:
        """`prices` are those of `read_prices`, and may be empty."""
        self.recipe, self.predictor, self.prices = TracedModel(model, attention=attention).recipe, predictor, prices
        self._model = GenerativeModel(self.recipe, model if is_module(model) else None)

    def request(self, hardware: Hardware, options: Mapping[str, Any], is_largest: bool = False) -> Request:
        """`options` are those of `make_generation_request`."""
        return make_generation_request(hardware, **options)

    def check(self, request: Request) -> GenerationQuestion:
        """Raise if the model cannot be run this way."""
        check_agreement(request.workload)
        rank, (device, workload, *_), generation = question = self._question(request)
        check_support(rank, device, workload, generation, self.predictor.is_calibrated(device, generation.engine))
        return question

    def predict(self, requests: Sequence[Request]) -> list[GenerationPrediction]:
        """The prediction of each that has passed `check`, in one batched pass of the network."""
        questions = list(map(self._question, requests))
        return list(map(self._finish, requests, questions, time_generations(self.predictor, questions)))

    def largest(self, requests: Sequence[Request], choice: Choice) -> list[Request]:
        """Each with the value that it seeks. All the searches take their rounds together."""
        searches = {index: _search(request, bool(choice.limits)) for index, request in enumerate(requests)}
        values = [next(search) for search in searches.values()]
        at_rates = [index for index, each in enumerate(requests) if each.generation and each.generation.request_rate]
        # The steps that a rate can lead to are priced once, for all its rounds.
        priced = at_rates and head_inputs(self.predictor, [self._question(requests[index]) for index in at_rates])
        while searches:
            asked = {index: self._question(_with_value(requests[index], values[index])) for index in searches}
            others = [index for index in searches if index not in at_rates]
            timed = dict(zip(others, time_generations(self.predictor, [asked[index] for index in others]), strict=True))
            if priced and (places := [place for place, index in enumerate(at_rates) if index in searches]):
                own = [at_rates[place] for place in places]
                inputs = priced.take(places)._replace(questions=[asked[index] for index in own])
                timed |= zip(own, head_answers(self.predictor, inputs), strict=True)
            for index, answer in timed.items():
                try:
                    values[index] = searches[index].send(_outcome(asked[index], answer, choice))
                except StopIteration as end:
                    values[index] = end.value
                    del searches[index]
        return list(map(_with_value, requests, values))

    def _question(self, request: Request) -> GenerationQuestion:
        assert request.generation
        return GenerationQuestion.of(self._model, Setting(request.device, request.workload), request.generation)

    def _finish(self, request: Request, question: GenerationQuestion, timed: TimedGeneration) -> GenerationPrediction:
        (rank, _, generation), workload, memory = question, request.workload, timed.memory
        asked, flow = request.generation, timed.flow
        assert asked
        price = price_per_hour(self.prices, request)
        price, tokens_per_s = price and price * asked.replicas, flow.requests_per_s * asked.output_tokens
        settings = {} if generation.serves else changed_keywords(self.recipe)  # an engine has its own attention
        if not generation.serves and rank.step.traces.prefills[0].eager_attention:
            settings = settings | {"attention": "explicit"}
        warnings = [*timed.warnings, *self._warnings(request, generation, timed, price)]
        if self._model.sees_images and not asked.images:
            warnings.append("The prompts are text alone. Give `images` for those that have any.")
        if not memory.fits:
            warnings[0] += (
                f" It needs {memory.needed_bytes / 2**30:,.1f} GiB of each GPU, "
                f"with {memory.weight_bytes / 2**30:,.1f} for weights, "
                f"and the {request.device.name} has {request.device.usable_memory_bytes / 2**30:,.1f} GiB."
            )
        return GenerationPrediction(
            model=self.recipe.model,
            **hardware_fields(request),
            engine=generation.engine,
            engine_version=self.predictor.generation.newest_release(generation.engine) or None,
            precision=workload.precision,
            weights=formats_text(rank.schemes, workload) or workload.precision,
            kv_cache="fp8" if rank.config.cache_dtype == FP8 else generation.kv_cache or workload.precision,
            **{name: getattr(asked, name) for name in ("prompt_tokens", "output_tokens", "request_rate", "requests")},
            batch=workload.batch if asked.is_batch else None,
            concurrency=workload.batch if asked.steady else None,
            replicas=asked.replicas,
            settings=settings
            | _changed(asked)
            | ({"host": workload.host} if workload.host_is_given else {})
            | ({"expert_parallel": workload.gpus} if rank.config.whole_experts else {}),
            **timed.outputs | within_limit(timed.outputs, request.device),
            **energy_as("energy_per_token_j", timed.outputs, 1 / asked.output_tokens),
            **timed.percentiles,
            requests_per_s=flow.requests_per_s,
            max_request_rate=flow.capacity_per_s,
            tokens_per_s=tokens_per_s,
            tokens_per_s_per_user=1000 / timed.token_ms,
            tokens_per_s_per_gpu=tokens_per_s / workload.gpus / asked.replicas,
            limit=_LIMITS.get(timed.limit, timed.limit),
            token_parts_ms=timed.token_parts_ms,
            kv_cache_bytes=memory.kv_cache_bytes,
            peak_allocated_bytes=memory.peak_allocated_bytes,
            memory_bytes={
                "weights": memory.weight_bytes,
                "cache": memory.kv_cache_bytes,
                "working": memory.working_bytes,
            },
            fits=memory.fits,
            max_batch=memory.max_batch,
            running=flow.running,
            waves=flow.waves,
            keeps_up=flow.keeps_up,
            price_per_hour=price,
            cost_per_million_tokens=price and price / 3600 * 1e6 / tokens_per_s if memory.fits else None,
            cost_per_month=price and price * _HOURS_PER_MONTH if memory.fits else None,
            **(self._engine_fields(question, timed) if generation.serves else {}),
            calibrated=self.predictor.is_calibrated(request.device, generation.engine),
            warnings=warnings,
        )

    def _engine_fields(self, question: GenerationQuestion, timed: TimedGeneration) -> dict[str, Any]:
        rank, (device, workload, *_), generation = question
        engine, context = settings_of(generation, device, workload.gpus), longest_context(rank, generation)
        return {
            "max_running": engine.max_running,
            "max_context": context,
            "memory_share": engine.memory_share,
            "reserved_bytes": timed.memory.reserved_bytes,
            "pool_bytes": timed.memory.pool_bytes,
            "launch": launch_line(self.recipe.model, rank, workload, generation, engine, context),
            "benchmark": None if generation.images else benchmark_line(self.recipe.model, workload, generation),
        }

    def _warnings(
        self, request: Request, generation: Generation, timed: TimedGeneration, price: float | None
    ) -> list[str]:
        device, workload, head = request.device, request.workload, self.predictor.generation
        found, is_calibrated = node_warnings(request), self.predictor.is_calibrated(device, generation.engine)
        if head.measured and device.name not in head.measured and not is_calibrated:
            known = device.name in self.predictor.scope.devices
            basis = "its other measurements" if known else "its spec sheet"
            found.append(f"No generation was measured on the {device.name}: this comes from {basis} and other GPUs.")
        found += emulation_warnings(device, workload)
        if timed.limit == "host" and not workload.host_is_given and not is_calibrated:
            found.append(
                "The host's CPU limits each token, and hosts differ by a factor of 2 or more. "
                "If you know yours, give `host`: fast, slow or a factor."
            )
        if self.prices and price is None:
            found.append(no_price_warning(request))
        return found


def _changed(generation: Generation) -> dict[str, Any]:
    """The keywords that were given, and that have no field which says so."""
    values = {each.name: (getattr(generation, each.name), each.default) for each in keywords_of(Generation)}
    return {name: value for name, (value, default) in values.items() if name not in _OWN_FIELDS and value != default}


def _search(request: Request, has_limits: bool) -> Search:
    assert request.generation
    if request.sought == "replicas":
        rate = request.generation.request_rate
        return fewest_replicas(rate or request.workload.batch, bool(rate))
    return highest_rate(has_limits) if request.sought == "request_rate" else most_requests(has_limits)


def _with_value(request: Request, value: Any) -> Request:
    assert request.generation
    if request.sought in COUNTS:
        return request.varied(batch=value)
    return request._replace(generation=replace(request.generation, **{request.sought: value}))


def _outcome(question: GenerationQuestion, timed: TimedGeneration, choice: Choice) -> Outcome:
    (_, setting, generation), memory, flow = question, timed.memory, timed.flow
    room = memory.max_batch
    if generation.serves:
        room = min(room, settings_of(generation, setting.device, setting.workload.gpus).max_running)
    is_good = memory.fits and flow.keeps_up and choice.is_quick(timed.outputs | timed.percentiles)
    return Outcome(is_good, flow.capacity_per_s or min(room * generation.replicas, MAX_BATCH))
