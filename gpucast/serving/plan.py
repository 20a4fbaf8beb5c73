"""What one replica does for a question: its load, its limits, and the parts of each step that is priced."""

import math
from typing import NamedTuple

import numpy as np

from gpucast.generation import Generation
from gpucast.graph.generation.attention import AttentionLayer
from gpucast.hardware.device import Device
from gpucast.serving import timeline
from gpucast.serving.engines import (
    EngineSettings,
    has_fp8_attention,
    is_before,
    libraries_of,
    reads_cache_per_query_head,
    settings_of,
)
from gpucast.serving.memory import PAGE_TOKENS, GenerationMemory
from gpucast.serving.parts import PartCall
from gpucast.serving.rank import EagerRank, Rank, ServedRank
from gpucast.serving.scheduler import Limits, Load
from gpucast.serving.timeline import Timeline

# Before these releases, transformers looped over the experts in Python, and copied the cache for each query head.
_GROUPED_EXPERTS = (5, 0)
_GROUPED_ATTENTION = (4, 52)
_EAGER_SHARE_OF_PIECES = 0.25  # where all but attention is replayed, Python launches about this share of the kernels


class Step(NamedTuple):
    calls: list[PartCall]
    requests: float  # that get a token from it
    has_prompts: bool
    eager_share: float  # of the kernels, which Python launches. A serving engine replays the others as a CUDA graph
    exchanges: int
    exchanged_bytes: float  # as those of all-reduces
    reread_bytes: float = 0.0  # of the cache, by a kernel that reads it once for each query head
    looped_experts: float = 0.0


class Plan(NamedTuple):
    """The steps are taken at the mean context, in which their times are nearly linear."""

    steps: list[Step]  # one for each of the timeline's sizes
    load: Load
    limits: Limits | None  # None under transformers
    fixed: Timeline | None  # None at a rate, where the schedule follows the steps' times

    def timeline(self, generation: Generation, step_ms: np.ndarray) -> Timeline:
        """Return the timeline, given the time of each step. A plan for one rate serves any other, on any replicas."""
        if self.fixed:
            return self.fixed
        assert self.limits
        sent = requests_of_replica(generation, generation.requests or 0)
        return timeline.of_rate(self.load._replace(requests=sent, per_ms=_per_ms(generation)), self.limits, step_ms)


def requests_of_replica(generation: Generation, batch: int) -> int:
    """Return the fullest replica's share of a batch or a concurrency."""
    return -(-batch // generation.replicas)


def _per_ms(generation: Generation) -> float:
    return (generation.request_rate or 0) / generation.replicas / 1000


def _load(rank: Rank, generation: Generation, batch: int) -> Load:
    """Return what one replica is sent."""
    at_once, sent = (requests_of_replica(generation, count) for count in (batch, generation.requests or 0))
    is_decoder = rank.step.facts.prompt == "decoder"
    shared_tokens = generation.shared_prefix_tokens * is_decoder
    return Load(
        requests=at_once if generation.is_batch else sent,
        prompt_tokens=max(rank.step.prompt_tokens(generation) - shared_tokens, 1),
        output_tokens=generation.output_tokens,
        length_spread=generation.length_spread,
        shared_tokens=shared_tokens,
        concurrency=min(at_once, sent or at_once) if generation.steady else math.inf,
        per_ms=_per_ms(generation),
        gap_variation=generation.gap_variation,
    )


def plan_generation(rank: Rank, generation: Generation, batch: int, device: Device, memory: GenerationMemory) -> Plan:
    """A question of which not even one request fits is planned as if the cache had room for all."""
    load = _load(rank, generation, batch)
    if isinstance(rank, EagerRank):
        fixed = timeline.in_one_pass(load.requests, load.prompt_tokens, load.output_tokens)
        return Plan(_eager_steps(rank, generation, load.requests), load, None, fixed)
    assert isinstance(rank, ServedRank)
    settings = settings_of(generation, device, rank.config.gpus)
    limits = _limits(rank, generation, load, settings, memory.pool_bytes if memory.fits else math.inf)
    steps = _ServedSteps(rank, generation, device, load, settings)
    if load.per_ms:
        return Plan([steps.of(*size) for size in timeline.grid_for_rates(load, limits).sizes], load, limits, None)
    fixed = (timeline.of_concurrency if generation.steady else timeline.of_batch)(load, _binding(limits, load))
    return Plan([steps.of(*size) for size in fixed.sizes], load, limits, fixed)


def mean_context(rank: Rank, generation: Generation) -> float:
    """Return the tokens in the cache of a running request. Long answers run for longer."""
    generated = generation.output_tokens / 2 * (1 + generation.length_spread**2 / 3)
    return rank.step.context(generation.prompt_tokens, generated)


def _limits(rank: Rank, generation: Generation, load: Load, settings: EngineSettings, pool_bytes: float) -> Limits:
    """The cache is counted in tokens of the size by which a request's grows, on average."""
    is_decoder = rank.step.facts.prompt == "decoder"
    chunks = settings.chunks and is_decoder  # an encoder takes whole prompts, in steps of their own
    step_tokens = settings.step_tokens if chunks else max(settings.step_tokens, generation.longest_lengths[0])
    limits = Limits(
        step_tokens, settings.max_running, math.inf, 0, settings.mixes and is_decoder, chunks, settings.evicts
    )
    if pool_bytes == math.inf:
        return limits
    pool_bytes -= rank.cache_bytes(load.shared_tokens) - rank.cache_bytes(0)
    first, last = (
        rank.cache_bytes(rank.step.context(generation.prompt_tokens, tokens) + PAGE_TOKENS / 2)
        - (rank.cache_bytes(load.shared_tokens) - rank.cache_bytes(0))
        for tokens in (0, load.output_tokens)
    )
    if (token_bytes := (last - first) / load.output_tokens) < 1:
        return limits._replace(max_running=max(min(limits.max_running, int(pool_bytes // max(last, 1))), 1))
    fixed_tokens = round(first / token_bytes) - load.prompt_tokens
    return limits._replace(pool_tokens=pool_bytes // token_bytes, fixed_tokens=fixed_tokens)


def _binding(limits: Limits, load: Load) -> Limits:
    """Leave out the limits that the load cannot reach, so that the rows of a table share their schedules."""
    at_once = int(min(load.concurrency, load.requests or math.inf))
    longest = max(limits.fixed_tokens, 0) + (1 + load.length_spread) * (load.prompt_tokens + load.output_tokens) + 2
    if at_once * longest < limits.pool_tokens:
        limits = limits._replace(pool_tokens=math.inf, fixed_tokens=0)
    return limits._replace(max_running=min(limits.max_running, at_once))


def _eager_steps(rank: EagerRank, generation: Generation, batch: int) -> list[Step]:
    prompt, sampling = generation.prompt_tokens, PartCall(rank.sampling(generation.greedy), batch)
    context = mean_context(rank, generation)
    looped = rank.decode.experts / 2 if is_before(generation, _GROUPED_EXPERTS) else 0
    # A trace of explicit attention has these copies already. Each is written, and then read in place of the cache.
    is_fused = any(kernel.kind == "attention" for kernel in rank.decode.graph.kernels)
    groups = _most_grouped(rank)
    repeats = 2 * groups if groups > 1 and is_fused and is_before(generation, _GROUPED_ATTENTION) else 0
    decode, prefill = (
        [PartCall(rank.decode, batch, context), sampling],
        [PartCall(rank.prefill, batch, prompt), sampling],
    )
    if generation.all_logits:
        prefill.append(PartCall(rank.head, batch * prompt))
    prefill += _images(rank, generation, batch)
    return [
        Step(decode, batch, False, 1, *_exchanges(decode), batch * repeats * rank.cache_bytes(context), looped),
        Step(prefill, batch, True, 1, *_exchanges(prefill), 0, looped),
    ]


def _images(rank: Rank, generation: Generation, prompts: float) -> list[PartCall]:
    return [PartCall(rank.step.vision.tower, 1, share=prompts * generation.images)] if generation.images else []


def _exchanges(calls: list[PartCall]) -> tuple[int, float]:
    calls = [call for call in calls if call.part.graph.collectives]
    return sum(len(call.part.graph.collectives) for call in calls), sum(call.exchanged_bytes for call in calls)


def _most_grouped(rank: Rank) -> float:
    """The query heads that share a key-value head."""
    return max((layer.heads / layer.kv_heads for layer in rank.kinds if isinstance(layer, AttentionLayer)), default=1)


class _ServedSteps:
    def __init__(
        self, rank: ServedRank, generation: Generation, device: Device, load: Load, settings: EngineSettings
    ) -> None:
        self._rank, self._generation, self._load, self._settings = rank, generation, load, settings
        self._context, self._libraries = mean_context(rank, generation), libraries_of(generation, device, rank.method)
        self._in_fp8 = has_fp8_attention(self._libraries.attention, device)
        self._reread_bytes = 0.0
        if reads_cache_per_query_head(generation, device, bool(rank.step.facts.windows)):
            self._reread_bytes = (_most_grouped(rank) - 1) * rank.cache_bytes(self._context)

    def of(self, prompt_tokens: int, decoding: int) -> Step:
        """The step that takes so many tokens of prompts, and gives so many requests their next token."""
        rank, prompt, libraries = self._rank, self._generation.prompt_tokens, self._libraries
        prompts = prompt_tokens / self._load.prompt_tokens
        if prompts and rank.step.facts.prompt != "decoder":
            calls = [PartCall(rank.prefill, prompts, prompt), PartCall(rank.sampling(self._generation.greedy), prompts)]
            return Step(calls, prompts, True, 1, *_exchanges(calls))
        # Under data-parallel attention the step waits for the fullest GPU, and a prompt stays on one.
        ranks, tokens = rank.config.attention_replicas, prompt_tokens + decoding
        own_prompts, own_decoding = max(prompts / ranks, min(prompts, 1)), math.ceil(decoding / ranks)
        answered = own_decoding + math.ceil(own_prompts)
        rank = rank.for_prompts if prompts else rank
        calls = [
            PartCall(rank.body, own_prompts * self._load.prompt_tokens + own_decoding, library=libraries.matmuls),
            *([PartCall(rank.experts, rank.expert_tokens(tokens), library=libraries.experts)] if rank.experts else []),
        ]
        if prompts:
            calls += [self._prompt_attention(own_prompts), *_images(rank, self._generation, own_prompts)]
        if decoding:
            attention = rank.attention(False, self._in_fp8)
            calls.append(PartCall(attention, own_decoding, self._context, library=libraries.attention))
        calls += [PartCall(rank.head, answered), PartCall(rank.sampling(self._generation.greedy), answered)]
        exchanges, token_bytes, request_bytes = rank.exchanges
        return Step(
            calls=calls,
            requests=answered,
            has_prompts=prompts > 0,
            eager_share=self._eager_share(prompt_tokens, decoding),
            exchanges=exchanges,
            exchanged_bytes=tokens * token_bytes + answered * request_bytes,
            reread_bytes=decoding * self._reread_bytes,
        )

    def _prompt_attention(self, prompts: float) -> PartCall:
        """It grows with the square of a prompt's length, of which a cached prefix has done its own part."""
        prompt, load = self._generation.prompt_tokens, self._load
        share = 1 - (load.shared_tokens / prompt) ** 2 + (load.length_spread * load.prompt_tokens / prompt) ** 2 / 3
        part = self._rank.attention(True, self._in_fp8)
        return PartCall(part, max(prompts, 1), prompt, share * min(prompts, 1), self._libraries.attention)

    def _eager_share(self, prompt_tokens: int, decoding: int) -> float:
        if not prompt_tokens:
            return float(decoding > self._settings.graphed_requests)
        return _EAGER_SHARE_OF_PIECES if prompt_tokens + decoding <= self._settings.graphed_tokens else 1
