"""The answer to one question about token generation, and its summary for people."""

from dataclasses import dataclass, field
from typing import Any

from gpucast.forecast.phrases import figure_text, gpus_text, keywords_text, limit_text, nodes_text, summary_text
from gpucast.forecast.prediction import BasePrediction


@dataclass(frozen=True, kw_only=True)
class GenerationPrediction(BasePrediction):
    # What was given, or else assumed. None where it does not apply, such as the link of one GPU.
    model: str
    gpu: str
    instance: str | None  # the cloud's instance type, if `gpu` named one
    gpus: int  # tensor-parallel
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
    batch: int | None  # one of these two is None
    concurrency: int | None
    settings: dict[str, Any]  # the other keywords that differ from their defaults

    first_token_ms: float
    first_token_range_ms: tuple[float, float]  # each range is a 90% interval
    token_ms: float  # from one token of a request to its next, on average
    token_range_ms: tuple[float, float]
    latency_ms: float  # of the whole batch, or of one request at a steady concurrency
    latency_range_ms: tuple[float, float]
    tokens_per_s: float  # output tokens, of all requests and all GPUs
    tokens_per_s_per_user: float  # from the first token on
    tokens_per_s_per_gpu: float
    limit: str  # what takes most of a token: memory (its bandwidth), compute, launch (the host), link or prefills
    token_parts_ms: dict[str, float]  # kernels, communication, host and prefills, which add up to token_ms

    kv_cache_bytes: int  # per GPU, of the requests that run at once, at their last token
    peak_allocated_bytes: int  # per GPU. A serving engine reserves most of the GPU whatever this is
    memory_bytes: dict[str, int]  # the parts of peak_allocated_bytes
    fits: bool  # under transformers, whether the batch does; under a serving engine, whether one request does
    max_batch: int  # requests whose cache fits at once
    running: int  # requests at once. A serving engine has the others wait
    waves: int  # in which a batch runs
    fits_with: list[dict[str, Any]] = field(default_factory=list)  # if it does not fit: keywords that make it

    price_per_hour: float | None  # of all the GPUs, given `prices`. Only what fits has a cost
    cost_per_million_tokens: float | None  # of output

    breakdown: list[dict[str, Any]] = field(default_factory=list)  # with `explain`: rows as `gpucast.explain` has them
    calibrated: bool = False  # the checkpoint was fitted to your own runs of this engine on this GPU
    warnings: list[str]

    @property
    def requests(self) -> int:
        return self.batch or self.concurrency or 1

    def __str__(self) -> str:
        return _summary(self)


def _summary(p: GenerationPrediction) -> str:
    parts = ", ".join(f"{name} {figure_text(ms)}" for name, ms in p.token_parts_ms.items() if ms > p.token_ms / 200)
    held = ", ".join(f"{name} {size / 2**30:,.2f}" for name, size in p.memory_bytes.items())
    per_gpu = f", {figure_text(p.tokens_per_s_per_gpu)} per GPU" * (p.gpus > 1)
    rows = [
        ("engine", f"{p.engine} {p.engine_version or ''}".strip()),
        ("formats", keywords_text({"precision": p.precision, "weights": p.weights, "kv_cache": p.kv_cache})),
        ("settings", keywords_text(p.settings)),
        ("layout", p.gpus > 1 and f"tensor-parallel on {nodes_text(vars(p))}"),
        ("first token", _with_range(p.first_token_ms, p.first_token_range_ms)),
        ("per token", f"{_with_range(p.token_ms, p.token_range_ms)}, limit: {limit_text(p.limit)}"),
        ("", parts),
        ("latency", f"{_with_range(p.latency_ms, p.latency_range_ms)} for {_whose(p)}"),
        (
            "throughput",
            f"{figure_text(p.tokens_per_s)} tokens/s{per_gpu}, {figure_text(p.tokens_per_s_per_user)} per user",
        ),
        ("cost", _cost_text(p)),
        ("memory", f"{p.peak_allocated_bytes / 2**30:,.2f} GiB{' per GPU' * (p.gpus > 1)}: {held}"),
        ("fits", _fits_text(p)),
        ("calibrated", p.calibrated and "yes, to your own runs of this engine on this GPU"),
    ]
    load = f"concurrency {p.concurrency:,}" if p.concurrency else f"batch {p.batch:,}"
    title = (
        f"{p.model} on {gpus_text(vars(p))}: {load}, {p.prompt_tokens:,} prompt and {p.output_tokens:,} output tokens"
    )
    return summary_text(title, rows, p.warnings, p.fits)


def _with_range(ms: float, range_ms: tuple[float, float]) -> str:
    return "{} ms (90% interval {} to {})".format(*map(figure_text, (ms, *range_ms)))


def _whose(p: GenerationPrediction) -> str:
    if p.concurrency or p.batch == 1:
        return "a request"
    return "the whole batch" if p.waves == 1 else f"all {p.waves:,} waves"


def _cost_text(p: GenerationPrediction) -> str:
    if p.cost_per_million_tokens is None:
        return ""
    return f"{figure_text(p.cost_per_million_tokens)} per million output tokens, at {p.price_per_hour:,.4g} per hour"


def _fits_text(p: GenerationPrediction) -> str:
    most = f"up to {p.max_batch:,} request{'s' * (p.max_batch > 1)} at once"
    if not p.fits:
        return f"no, only {most}" if p.max_batch else "no"
    return f"yes, {most}" if p.running == p.requests else f"in turns, {most}"
