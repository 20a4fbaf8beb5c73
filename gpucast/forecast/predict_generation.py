"""`gpucast.predict_generation`."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from gpucast.errors import GpucastError, check_count
from gpucast.forecast.choice import GenerationChoice
from gpucast.forecast.generation_forecaster import GenerationForecaster
from gpucast.forecast.generation_prediction import GenerationPrediction
from gpucast.forecast.grid import COUNTS, Grid, Progress, Table, check_values, columns_of, find_all_hardware, listed
from gpucast.forecast.prices import read_prices
from gpucast.forecast.remedy import with_remedies
from gpucast.forecast.request import GENERATION_KEYWORDS
from gpucast.forecast.time_tree import part_rows, token_tree
from gpucast.forecast.traced_model import Model, is_module
from gpucast.generation import CacheFormat, Engine
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.recorder.tree import MAX_LEVELS, Part
from gpucast.schema import keywords_of, plain

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")
OneOrMore: TypeAlias = Value | Iterable[Value]

DEPTH = 4
ONE_TO_EXPLAIN = "explain is for one question. Give one value of each keyword, and no filter."


def predict_generation(
    model: "Model | Iterable[Model]",
    *,
    gpu: OneOrMore[str | Path],
    prompt_tokens: OneOrMore[int] = 1024,
    output_tokens: OneOrMore[int] = 256,
    batch: OneOrMore[int | str] | None = None,
    concurrency: OneOrMore[int | str] | None = None,
    request_rate: OneOrMore[float | str] | None = None,
    requests: OneOrMore[int | None] = None,
    length_spread: OneOrMore[float] = 0.0,
    shared_prefix_tokens: OneOrMore[int] = 0,
    images: OneOrMore[int] = 0,
    replicas: OneOrMore[int | str] = 1,
    engine: OneOrMore[Engine] = "vllm",
    precision: OneOrMore[str] | None = None,
    weights: OneOrMore[str | None] = None,
    kv_cache: OneOrMore[CacheFormat | None] = None,
    attention: OneOrMore[str] = "fused",
    max_running: OneOrMore[int | None] = None,
    max_context: OneOrMore[int | None] = None,
    memory_share: OneOrMore[float | None] = None,
    cuda_graphs: OneOrMore[bool | None] = None,
    gpus: OneOrMore[int] = 1,
    expert_parallel: OneOrMore[int] = 1,
    data_parallel_attention: OneOrMore[bool] = False,
    gpus_per_node: OneOrMore[int | None] = None,
    link: OneOrMore[str | Path | None] = None,
    network: OneOrMore[str | Path | None] = None,
    host: OneOrMore[str | float] = "typical",
    prices: str | Path | Mapping[str, float] | None = None,
    fits: bool = False,
    max_first_token_ms: float | None = None,
    max_token_ms: float | None = None,
    percentile: int | None = None,
    rank: str | None = None,
    explain: bool = False,
    depth: int | None = DEPTH,
    checkpoint: str | Path | None = None,
) -> "GenerationPrediction | pd.DataFrame":
    """Predict how `model` generates tokens on `gpu`: the time to the first and for each later one, and the memory.

    With one value for each keyword, the answer is a `GenerationPrediction`. With a list for any up to `host`, with
    the GPU "all", or with a filter or `rank`, it is a table with a row for every combination, as from `sweep`.

    Args:
        model: A built-in name such as "llama-3.1-8b", "hf:" and a config, or a loaded transformers model.
        gpu: A name from `gpucast hardware`, a cloud's instance type such as "p5.48xlarge", a spec file, or "all".
        prompt_tokens: Tokens in each request's prompt.
        output_tokens: Tokens generated for each request.
        batch: Requests that start together; by default 1. "max" is the most that fit at once and meet the limits.
        concurrency: In place of `batch`, requests that are kept running, so that prefills fall between tokens.
        request_rate: In place of both, requests per second that arrive at random. "max" is the highest that is
            sustained and meets the limits.
        requests: How many are sent at that concurrency or rate, as in a benchmark. By default it is a steady state.
        length_spread: Both lengths are drawn evenly within this share of their means.
        shared_prefix_tokens: The tokens with which all prompts begin, which are prefilled and cached once.
        images: Images in each prompt of a vision-language model. Their tokens are added to `prompt_tokens`.
        replicas: Copies of the engine that share the load. "min" is the fewest that keep up and meet the limits.
        engine: "vllm", "sglang", "tensorrt-llm" or "transformers", each in its newest measured version.
        precision: "bf16" or "fp16". By default "bf16", or "fp16" on a GPU without bfloat16.
        weights: The format of the linear layers' weights: "fp8", "int8", "int4", "awq", "gptq", "nf4", "fp4",
            "bf16" or "fp16". By default as the model's config says, or else as `precision` does.
        kv_cache: "fp8" for 8-bit keys and values. By default as the model's config, or else `precision`, says.
        attention: Under transformers, "fused" (or "sdpa", "flash") or "explicit" (or "eager").
        max_running: The most requests that a replica runs at once. By default the engine's own cap on this GPU.
        max_context: The longest request that the engine is started for. By default what the lengths need.
        memory_share: The share of each GPU's memory that the engine takes. By default its own on this GPU.
        cuda_graphs: Whether all decode steps are CUDA graphs, or none. By default up to the engine's own size.
        gpus: The GPUs of one replica. More than one are tensor-parallel.
        expert_parallel: 1, or `gpus` for each GPU to hold some experts whole in place of a share of each.
        data_parallel_attention: Whether each GPU holds all but the experts, and attends to requests of its own.
        gpus_per_node: GPUs in each node. By default, as this GPU is usually rented.
        link: What joins the GPUs of a node: a name such as "pcie4", or a spec file. By default the GPU's usual link.
        network: What joins the nodes: a name such as "ethernet-25g", or a spec file. By default the usual node's.
        host: How quickly the CPU issues kernels: "typical", "fast", "slow", or a factor on the typical host's speed.
        prices: A price file, or a dict from the names of GPUs or instance types to prices per hour, for the cost.
        fits: Keep only the rows whose requests all fit at once, or whose rate is sustained.
        max_first_token_ms: Keep only the rows whose first token comes this soon.
        max_token_ms: Keep only the rows whose later tokens each take at most this long.
        percentile: 50, 90, 95 or 99: the share of the requests that must meet both limits. By default their mean must.
        rank: Order the rows by "throughput" (per GPU), "latency" or "energy" (per token), or "cost", the default
            with `prices`.
        explain: Whether `breakdown` lists where a token's time goes.
        depth: The levels of `breakdown`, or None for all, down to the operators.
        checkpoint: A folder from `gpucast train` or `gpucast calibrate`. By default the packaged checkpoint.

    Raises:
        GpucastError: For bad input, with a message that names the cause. In a table, a combination that fails is a
            row with its `error`, unless all of them fail.
    """
    given = locals()
    options = {each.name: given[each.name] for each in GENERATION_KEYWORDS}
    choice = GenerationChoice(**{each.name: plain(given[each.name]) for each in keywords_of(GenerationChoice)})
    grid = GenerationGrid(model, gpu, checkpoint, prices, choice, options)
    if grid.is_one_question and not any(map(_is_list, (model, gpu, *options.values()))):
        return grid.answer_one(explain, plain(depth))[0]
    if explain:
        raise GpucastError(ONE_TO_EXPLAIN)
    return grid.answer_all().to_frame()


class GenerationGrid(Grid):
    """The points of a question about generation. The arguments are those of `predict_generation`."""

    def __init__(
        self, model: Any, gpu: Any, checkpoint: Any, prices: Any, choice: GenerationChoice, options: Mapping[str, Any]
    ) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        if len(loads := [name for name in (*COUNTS, "request_rate") if name in options]) > 1:
            raise GpucastError(f"Give {loads[0]} or {loads[1]}, but not both: each says how the requests arrive.")
        choice.check_prices(prices)
        attentions = listed("attention", options.pop("attention", "fused"))
        check_values({"attention": attentions}, GENERATION_KEYWORDS)
        models, predictor = [model] if is_module(model) else listed("model", model), load_checkpoint(checkpoint)
        super().__init__(find_all_hardware(gpu, predictor), options, GENERATION_KEYWORDS, len(models) * len(attentions))
        self._prices = {} if prices is None else read_prices(prices, [each.device for each in self.hardware])
        self._forecasters = [
            GenerationForecaster(one, attention, predictor, self._prices)
            for one, attention in itertools.product(models, attentions)
        ]
        self._choice, self.is_one_question = choice, self.points == 1 and choice == GenerationChoice()

    def answer_one(self, explain: bool, depth: int | None) -> tuple[GenerationPrediction, Part | None]:
        """The prediction of the only point, and with `explain` the tree that its `breakdown` lists."""
        if depth is not None:
            check_count("depth", depth, MAX_LEVELS)
        [forecaster] = self._forecasters
        request = self.only_request(forecaster, self._choice)
        prediction = with_remedies(forecaster, request, *forecaster.predict([request]))
        if not explain:
            return prediction, None
        tree = token_tree(forecaster.predictor, forecaster.check(request), prediction)
        return replace(prediction, breakdown=part_rows(tree, depth)), tree

    def answer_all(self, show: Progress = lambda what, done, total: None) -> Table:
        labelled = (({"model": each.recipe.model}, each) for each in self._forecasters)
        return self.table(labelled, columns_of(GenerationPrediction), self._choice, bool(self._prices), show)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes) or is_module(value))
