"""What is generated and by which engine. A `Workload` gives the batch, the number formats and the GPUs."""

import math
from dataclasses import dataclass
from typing import Literal

from gpucast.errors import GpucastError
from gpucast.io.numbers import release_of
from gpucast.schema import bounded, check_keywords, keyword, keywords_of

Engine = Literal["vllm", "sglang", "tensorrt-llm", "transformers"]
CacheFormat = Literal["bf16", "fp16", "fp8"]
Statistic = Literal["mean", "median"]

MAX_TOKENS = 2**24
MAX_REQUESTS = 100_000  # the scheduler follows each one
MAX_RUNNING = 2**14
MAX_REPLICAS = 100_000
MAX_SPREAD = 0.99
PERCENTILES = (50, 90, 95, 99)

_FOR_SERVING = (
    *("length_spread", "shared_prefix_tokens", "request_rate", "requests", "data_parallel_attention"),
    *("max_running", "max_context", "memory_share"),
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Generation:
    """The requests and the engine. The fields that are no keywords describe a measurement, and default to a user's."""

    prompt_tokens: int = keyword(1024, "Tokens in each request's prompt.", affects="batch", most=MAX_TOKENS)
    output_tokens: int = keyword(256, "Tokens generated for each request.", affects="batch", most=MAX_TOKENS)
    length_spread: float = keyword(
        0.0,
        "Both lengths are drawn evenly within this share of their means.",
        affects="service",
        least=0,
        most=MAX_SPREAD,
    )
    shared_prefix_tokens: int = keyword(
        0, "Tokens with which all prompts begin, and which are cached.", affects="service", least=0, most=MAX_TOKENS
    )
    images: int = keyword(0, "Images in each prompt, beside its tokens.", affects="service", least=0, most=1000)
    request_rate: float | None = keyword(
        None, "Requests per second that arrive at random, or max.", affects="service", least=1e-6, most=1e9
    )
    requests: int | None = keyword(
        None, "Requests sent, as in a benchmark. Default: a steady state.", affects="service", most=MAX_REQUESTS
    )
    replicas: int = keyword(1, "Copies of the engine that share the load, or min.", affects="mesh", most=MAX_REPLICAS)
    data_parallel_attention: bool = keyword(
        False, "Each GPU attends to requests of its own, and only the experts are divided.", affects="mesh"
    )
    engine: Engine = keyword("vllm", "What runs the model, in its newest measured version.", affects="kernels")
    kv_cache: CacheFormat | None = keyword(
        None, "The format of the cached keys and values. Default: as precision says.", affects="rewrite"
    )
    max_running: int | None = keyword(
        None, "The most requests that run at once. Default: the engine's.", affects="service", most=MAX_RUNNING
    )
    max_context: int | None = keyword(
        None,
        "The longest request that is taken. Default: what the lengths need.",
        affects="service",
        most=4 * MAX_TOKENS,
    )
    memory_share: float | None = keyword(
        None, "The engine's share of the GPU's memory. Default: its own.", affects="service", least=0.01, most=1
    )
    cuda_graphs: bool | None = keyword(
        None, "Whether all decode steps are CUDA graphs, or none. Default: the engine's sizes.", affects="kernels"
    )
    steady: bool = False  # the batch is a concurrency: a new request is sent whenever one ends
    gap_variation: float = bounded(0, 10, default=1.0)  # the deviation of the gaps between arrivals, over their mean
    step_tokens: int | None = None  # the most in one step, where that is not the engine's default
    engine_version: str = ""  # such as "0.6.3"; empty for the newest that was measured
    layers_spread: bool = False  # the GPUs hold consecutive layers and run in turn, as under `device_map`
    weight_only: bool = False  # 8-bit weights are widened, even where the GPU could multiply them as they are
    greedy: bool = False  # the likeliest token is taken, in place of a sample
    all_logits: bool = False  # a prefill computes the logits of every position, as older versions of transformers did
    first_token_statistic: Statistic = "mean"  # over the requests
    median_gap: bool = False  # the time per token is the median gap, which leaves out other requests' prefills

    def __post_init__(self) -> None:
        check_keywords(self)
        if not self.serves:
            self._check_transformers()
        if self.requests and self.is_batch:
            raise GpucastError("requests counts those sent at a concurrency or a request_rate. Give one of these too.")
        if self.shared_prefix_tokens >= self.prompt_tokens:
            raise GpucastError(
                f"shared_prefix_tokens are part of the prompt, so they must be fewer than its {self.prompt_tokens:,}."
            )

    def _check_transformers(self) -> None:
        if self.steady:
            raise GpucastError("transformers generates one batch at a time. Give batch in place of concurrency.")
        if self.kv_cache == "fp8":
            raise GpucastError("transformers has no fp8 cache. Leave kv_cache out, or choose a serving engine.")
        for each in keywords_of(Generation):
            if each.name in _FOR_SERVING and getattr(self, each.name) != each.default:
                raise GpucastError(
                    f"transformers runs one batch of equal requests. Leave {each.name} out, or choose a serving engine."
                )

    @property
    def serves(self) -> bool:
        """Whether the engine is a serving engine, with fused kernels, a paged cache and a scheduler."""
        return self.engine != "transformers"

    @property
    def is_batch(self) -> bool:
        """Whether all requests start together."""
        return not self.steady and self.request_rate is None

    @property
    def longest_lengths(self) -> tuple[int, int]:
        """The tokens of the longest prompt and of the longest output. A shared prefix does not vary."""
        own_tokens, most = self.prompt_tokens - self.shared_prefix_tokens, 1 + self.length_spread
        return self.shared_prefix_tokens + math.ceil(most * own_tokens), math.ceil(most * self.output_tokens)

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor numbers of `engine_version`, and nothing for the newest."""
        return release_of(self.engine_version)
