"""Answers about one model's generation from one checkpoint. A single question and a table both come through here."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpucast.forecast.assumptions import changed_keywords, hardware_fields
from gpucast.forecast.caveats import emulation_warnings, no_price_warning, node_warnings
from gpucast.forecast.choice import Choice
from gpucast.forecast.generation_prediction import GenerationPrediction
from gpucast.forecast.prices import price_per_hour
from gpucast.forecast.request import Hardware, Request, check_agreement, make_generation_request
from gpucast.forecast.traced_model import Model, TracedModel, is_module
from gpucast.generation import Generation
from gpucast.gnn.setting import Setting
from gpucast.graph.generation.attention import FP8
from gpucast.graph.transforms.quantise import formats_text
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.tokens import GenerationQuestion, TimedGeneration, time_generations
from gpucast.serving.model import GenerativeModel
from gpucast.serving.support import check_support

_LIMITS = {"host": "launch", "communication": "link"}  # as `predict` names them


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
        device, workload, generation = request.device, request.workload, request.generation
        assert generation
        check_agreement(workload)
        question = GenerationQuestion.of(self._model, Setting(device, workload), generation)
        check_support(
            question.rank, device, workload, generation, self.predictor.is_calibrated(device, generation.engine)
        )
        return question

    def predict(self, requests: Sequence[Request]) -> list[GenerationPrediction]:
        """All in one batched pass of the network."""
        questions = list(map(self.check, requests))
        return list(map(self._finish, requests, questions, time_generations(self.predictor, questions)))

    def largest(self, requests: Sequence[Request], choice: Choice) -> list[Request]:
        """Each with the most requests that fit at once and keep within the limits. One, where not even one does."""
        too_many = [prediction.max_batch + 1 for prediction in self.predict(requests)]
        most = [1 if choice.limits else max(count - 1, 1) for count in too_many]
        # More requests are never quicker, so all the rows bisect together.
        while unsettled := [index for index, count in enumerate(most) if too_many[index] - count > 1]:
            counts = [(most[index] + too_many[index]) // 2 for index in unsettled]
            tried = [requests[index].varied(batch=count) for index, count in zip(unsettled, counts, strict=True)]
            for index, count, prediction in zip(unsettled, counts, self.predict(tried), strict=True):
                (most if choice.is_quick(vars(prediction)) else too_many)[index] = count
        return [request.varied(batch=count) for request, count in zip(requests, most, strict=True)]

    def _finish(self, request: Request, question: GenerationQuestion, timed: TimedGeneration) -> GenerationPrediction:
        (rank, _, generation), workload, memory = question, request.workload, timed.memory
        price = price_per_hour(self.prices, request)
        settings = {} if generation.serves else changed_keywords(self.recipe)  # an engine has its own attention
        if not generation.serves and rank.step.traces.prefills[0].eager_attention:
            settings = settings | {"attention": "explicit"}
        warnings = [*timed.warnings, *self._warnings(request, generation, timed, price)]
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
            prompt_tokens=generation.prompt_tokens,
            output_tokens=generation.output_tokens,
            batch=None if generation.steady else workload.batch,
            concurrency=workload.batch if generation.steady else None,
            settings=settings | ({"host": workload.host} if workload.host_is_given else {}),
            **timed.outputs,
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
            cost_per_million_tokens=price and price / 3600 * 1e6 / timed.tokens_per_s if memory.fits else None,
            calibrated=self.predictor.is_calibrated(request.device, generation.engine),
            warnings=warnings,
        )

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
