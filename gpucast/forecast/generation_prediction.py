"""The answer to one question about token generation, and its summary for people."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpucast.forecast.phrases import (
    figure_text,
    gpus_text,
    keywords_text,
    limit_text,
    load_text,
    nodes_text,
    power_text,
    range_text,
    summary_text,
)
from gpucast.forecast.prediction import BasePrediction


@dataclass(frozen=True, kw_only=True)
class GenerationPrediction(BasePrediction):
    # What was given, or else assumed. None where it does not apply, such as the link of one GPU.
    model: str
    gpu: str
    instance: str | None  # the cloud's instance type, if `gpu` named one
    gpus: int  # of one replica
    gpus_per_node: int | None
    link: str | None
    network: str | None
    engine: str
    engine_version: str | None  # the newest that the checkpoint has measurements of
    precision: str
    weights: str  # the format of the linear layers, which the model's config may have named
    kv_cache: str
    prompt_tokens: int
    output_tokens: int
    batch: int | None  # two of these three are None. Each is over all replicas
    concurrency: int | None
    request_rate: float | None
    requests: int | None  # that are sent; None for a steady state
    replicas: int
    settings: dict[str, Any]  # the other keywords that differ from their defaults

    first_token_ms: float  # infinite at a steady rate above `max_request_rate`
    first_token_range_ms: tuple[float, float]  # each range is a 90% interval
    token_ms: float  # from one token of a request to its next, on average
    token_range_ms: tuple[float, float]
    latency_ms: float  # of a whole batch, or else of one request
    latency_range_ms: tuple[float, float]
    # Over the requests. A request's time per token is its own mean.
    first_token_p50_ms: float
    first_token_p90_ms: float
    first_token_p95_ms: float
    first_token_p99_ms: float
    token_p50_ms: float
    token_p90_ms: float
    token_p95_ms: float
    token_p99_ms: float
    requests_per_s: float  # that end
    max_request_rate: float | None  # the highest that the replicas sustain, in a question with a rate
    tokens_per_s: float  # output tokens, of all requests and all GPUs
    tokens_per_s_per_user: float  # from the first token on
    tokens_per_s_per_gpu: float
    limit: str  # what takes most of a token: memory (its bandwidth), compute, launch (the host), link or prefills
    token_parts_ms: dict[str, float]  # kernels, communication, host and prefills, which add up to token_ms

    # By the GPUs' own sensors. None on a CPU, and from a checkpoint that has learned no energy.
    power_w: float | None = None  # the mean of each GPU
    power_range_w: tuple[float, float] | None = None
    energy_j: float | None = None  # of one request, on all GPUs, with its share of any idle time
    energy_range_j: tuple[float, float] | None = None
    energy_per_token_j: float | None = None  # of output
    energy_per_token_range_j: tuple[float, float] | None = None

    kv_cache_bytes: int  # per GPU, of the requests that run at once, at their last token
    peak_allocated_bytes: int  # per GPU. A serving engine reserves most of the GPU whatever this is
    memory_bytes: dict[str, int]  # the parts of peak_allocated_bytes
    fits: bool  # under transformers, whether the batch does; under a serving engine, whether one request does
    max_batch: int  # requests whose cache fits at once
    running: int  # requests at once on a replica, at a rate on average. A serving engine has the others wait
    waves: int  # in which a batch runs
    keeps_up: bool  # a batch or a concurrency runs all at once, and a rate is sustained
    # Of a serving engine: three settings, what it takes of each GPU at its start, and the part of that for caches.
    max_running: int | None = None
    max_context: int | None = None
    memory_share: float | None = None
    reserved_bytes: int | None = None
    pool_bytes: int | None = None
    fits_with: list[dict[str, Any]] = field(default_factory=list)  # if it does not fit: keywords that make it

    price_per_hour: float | None  # of all the GPUs, given `prices`. Only what fits has a cost
    cost_per_million_tokens: float | None  # of output
    cost_per_month: float | None  # of 730 hours

    launch: str | None = None  # the command that starts one replica of a serving engine
    benchmark: str | None = None  # the command that measures this answer on it

    breakdown: list[dict[str, Any]] = field(default_factory=list)  # with `explain`: rows as `gpucast.explain` has them
    calibrated: bool = False  # the checkpoint was fitted to your own runs of this engine on this GPU
    warnings: list[str]

    def __str__(self) -> str:
        return _summary(self)


def _summary(p: GenerationPrediction) -> str:
    parts = ", ".join(f"{name} {figure_text(ms)}" for name, ms in p.token_parts_ms.items() if ms > p.token_ms / 200)
    held = ", ".join(f"{name} {size / 2**30:,.2f}" for name, size in p.memory_bytes.items())
    per_gpu = f", {figure_text(p.tokens_per_s_per_gpu)} per GPU" * (p.gpus * p.replicas > 1)
    has_tail = not p.batch and p.concurrency != 1 and math.isfinite(p.first_token_ms)
    rows = [
        ("engine", f"{p.engine} {p.engine_version or ''}".strip()),
        ("formats", keywords_text({"precision": p.precision, "weights": p.weights, "kv_cache": p.kv_cache})),
        ("settings", keywords_text(p.settings)),
        ("layout", _layout_text(p)),
        ("first token", _with_range(p, "first_token_ms")),
        ("", has_tail and _percentiles_text(p.first_token_p50_ms, p.first_token_p99_ms)),
        ("per token", f"{_with_range(p, 'token_ms')}, limit: {limit_text(p.limit)}"),
        ("", has_tail and _percentiles_text(p.token_p50_ms, p.token_p99_ms)),
        ("", parts),
        ("latency", f"{_with_range(p, 'latency_ms')} for {_whose(p)}"),
        (
            "throughput",
            f"{figure_text(p.tokens_per_s)} tokens/s{per_gpu}, {figure_text(p.tokens_per_s_per_user)} per user",
        ),
        ("", _requests_text(p)),
        ("energy", p.fits and _energy_text(p)),
        ("cost", _cost_text(p)),
        ("memory", f"{p.peak_allocated_bytes / 2**30:,.2f} GiB{' per GPU' * (p.gpus > 1)}: {held}"),
        ("reserved", _reserve_text(p)),
        ("fits", _fits_text(p)),
        ("launch", p.fits and p.launch),
        ("benchmark", p.fits and p.benchmark),
        ("calibrated", p.calibrated and "yes, to your own runs of this engine on this GPU"),
    ]
    load = load_text(vars(p)) + (f", {p.requests:,} requests in all" if p.requests else "")
    place = f"{p.replicas:,} replicas of " * (p.replicas > 1) + gpus_text(vars(p))
    title = f"{p.model} on {place}: {load}, {p.prompt_tokens:,} prompt and {p.output_tokens:,} output tokens"
    return summary_text(title, rows, p.warnings, p.fits)


def _with_range(p: GenerationPrediction, name: str) -> str:
    return "no bound" if math.isinf(getattr(p, name)) else range_text(vars(p), name, "ms")


def _percentiles_text(p50_ms: float, p99_ms: float) -> str:
    return f"median {figure_text(p50_ms)}, 99th percentile {figure_text(p99_ms)}"


def _layout_text(p: GenerationPrediction) -> str:
    ways = ["data-parallel attention" if p.settings.get("data_parallel_attention") else "tensor-parallel"]
    ways += ["whole experts"] * ("expert_parallel" in p.settings)
    return f"{' with '.join(ways)} on {nodes_text(vars(p))}" * (p.gpus > 1)


def _requests_text(p: GenerationPrediction) -> str:
    if not p.max_request_rate:
        return f"{figure_text(p.requests_per_s)} requests/s" * bool(p.concurrency)
    running = f"about {p.running:,} at once{' on each replica' * (p.replicas > 1)}"
    return f"{figure_text(p.requests_per_s)} requests/s of at most {figure_text(p.max_request_rate)}, {running}"


def _reserve_text(p: GenerationPrediction) -> str:
    if not (p.fits and p.reserved_bytes and p.pool_bytes):
        return ""
    weight_bytes = p.memory_bytes["weights"]
    parts = {
        "weights": weight_bytes,
        "its own use": p.reserved_bytes - weight_bytes - p.pool_bytes,
        "pool": p.pool_bytes,
    }
    held = ", ".join(f"{name} {size / 2**30:,.2f}" for name, size in parts.items() if size > 1)
    return f"{p.reserved_bytes / 2**30:,.2f} GiB at a share of {p.memory_share:g}: {held}"


def _whose(p: GenerationPrediction) -> str:
    if p.batch in (None, 1):
        return "a request"
    return "the whole batch" if p.waves == 1 else f"all {p.waves:,} waves"


def _energy_text(p: GenerationPrediction) -> str:
    return f"{range_text(vars(p), 'energy_per_token_j', 'J')} a token, {power_text(vars(p))}" if p.energy_j else ""


def _cost_text(p: GenerationPrediction) -> str:
    if p.cost_per_million_tokens is None:
        return ""
    month = f" and {figure_text(p.cost_per_month)} per month" if p.request_rate and p.cost_per_month else ""
    price = f"{p.price_per_hour:,.4g} per hour{month}"
    return f"{figure_text(p.cost_per_million_tokens)} per million output tokens, at {price}"


def _fits_text(p: GenerationPrediction) -> str:
    most = f"up to {p.max_batch:,} request{'s' * (p.max_batch > 1)} at once"
    if not p.fits:
        return f"no, only {most}" if p.max_batch else "no"
    if p.max_running and p.max_running < p.max_batch:
        most += f", of which max_running allows {p.max_running:,}"
    return f"yes, {most}" if p.keeps_up or p.request_rate else f"in turns, {most}"
