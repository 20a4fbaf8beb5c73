"""Answers about one model's generation from one checkpoint. A single question and a table both come through here."""

from collections.abc import Mapping, Sequence

from gpucast.forecast.assumptions import changed_keywords, hardware_fields
from gpucast.forecast.caveats import node_warnings
from gpucast.forecast.generation.prediction import GenerationPrediction
from gpucast.forecast.generation.request import GenerationRequest
from gpucast.forecast.prices import price_per_hour
from gpucast.forecast.subject import Model, Subject, is_module
from gpucast.gnn.generation import GenerationQuestion, TimedGeneration, time_generations
from gpucast.gnn.predictor import Predictor
from gpucast.gnn.setting import Setting
from gpucast.serving.model import GenerativeModel

_LIMITS = {"host": "launch", "communication": "link"}  # as `predict` names them


class GenerationForecaster:
    def __init__(self, model: Model, attention: str, predictor: Predictor, prices: Mapping[str, float]) -> None:
        """`prices` are those of `read_prices`, and may be empty."""
        self.recipe, self.predictor, self.prices = Subject(model, attention=attention).recipe, predictor, prices
        self._model = GenerativeModel(self.recipe, model if is_module(model) else None)

    def question(self, request: GenerationRequest) -> GenerationQuestion:
        """Raises if the model cannot be run this way."""
        setting = Setting(request.placed.device, request.placed.workload)
        return GenerationQuestion.of(self._model, setting, request.generation)

    def times(self, requests: Sequence[GenerationRequest]) -> list[TimedGeneration]:
        """All in one batched pass of the network."""
        return time_generations(self.predictor, list(map(self.question, requests)))

    def forecast(self, requests: Sequence[GenerationRequest]) -> list[GenerationPrediction]:
        return list(map(self._finish, requests, self.times(requests)))

    def _finish(self, request: GenerationRequest, timed: TimedGeneration) -> GenerationPrediction:
        workload, generation, memory = request.placed.workload, request.generation, timed.memory
        price = price_per_hour(self.prices, request.placed)
        return GenerationPrediction(
            model=self.recipe.model,
            **hardware_fields(request.placed),
            engine=generation.engine,
            engine_version=self.predictor.generation.newest_release(generation.engine) or None,
            precision=workload.precision,
            weights=timed.weights or workload.precision,
            kv_cache=generation.kv_cache or workload.precision,
            prompt_tokens=generation.prompt_tokens,
            output_tokens=generation.output_tokens,
            batch=None if generation.steady else workload.batch,
            concurrency=workload.batch if generation.steady else None,
            settings=changed_keywords(self.recipe) | ({"host": workload.host} if workload.host_is_given else {}),
            first_token_ms=timed.first_token_ms,
            first_token_range_ms=timed.first_token_range_ms,
            token_ms=timed.token_ms,
            token_range_ms=timed.token_range_ms,
            latency_ms=timed.latency_ms,
            latency_range_ms=timed.latency_range_ms,
            tokens_per_s=timed.tokens_per_s,
            tokens_per_s_per_user=1000 / timed.token_ms,
            tokens_per_s_per_gpu=timed.tokens_per_s / workload.gpus,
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
            running=timed.running,
            waves=timed.waves,
            price_per_hour=price,
            cost_per_million_tokens=price and price / 3600 * 1e6 / timed.tokens_per_s,
            warnings=[*timed.warnings, *self._warnings(request, timed, price)],
        )

    def _warnings(self, request: GenerationRequest, timed: TimedGeneration, price: float | None) -> list[str]:
        device, workload, head = request.placed.device, request.placed.workload, self.predictor.generation
        found, is_calibrated = node_warnings(request.placed), head.is_calibrated(device, request.generation.engine)
        if head.measured and device.name not in head.measured and not is_calibrated:
            known = device.name in self.predictor.scope.devices
            basis = "its other measurements" if known else "its spec sheet"
            found.append(f"No generation was measured on the {device.name}: this comes from {basis} and other GPUs.")
        if workload.precision == "bf16" and not device.bf16_tflops:
            found.append(f"The {device.name} has no bfloat16 matrix units, so this assumes slow emulation.")
        if request.asks_16_bit_weights and timed.weights:
            found.append(f"The model's config names quantised weights, so they stay {timed.weights}.")
        if timed.limit == "host" and not workload.host_is_given and not is_calibrated:
            found.append(
                "The host's CPU limits each token, and hosts differ by a factor of 2 or more. "
                "If you know yours, give `host`: fast, slow or a factor."
            )
        if self.prices and price is None:
            found.append(f"There is no price for the {request.placed.node.instance or device.name}.")
        return found
