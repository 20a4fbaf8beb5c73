"""The steps that an engine runs for a batch of requests, and how many of each."""

import math
from typing import NamedTuple

from gpucast.generation import Generation
from gpucast.graph.generation.attention import AttentionLayer
from gpucast.hardware.device import Device
from gpucast.serving.engines import (
    PREFILL_CHUNK_TOKENS,
    has_fp8_attention,
    is_before,
    libraries_of,
    policy_of,
    reads_cache_per_query_head,
)
from gpucast.serving.memory import GenerationMemory
from gpucast.serving.parts import PartCall
from gpucast.serving.rank import EagerRank, Rank, ServedRank

# Before these releases, transformers looped over the experts in Python, and copied the cache for each query head.
_GROUPED_EXPERTS = (5, 0)
_GROUPED_ATTENTION = (4, 52)


class Step(NamedTuple):
    calls: list[PartCall]
    requests: float  # that get a token from it
    is_eager: bool  # Python launches each kernel, where a serving engine otherwise replays a CUDA graph
    reread_bytes: float = 0.0  # of the cache, by a kernel that reads it once for each query head
    looped_experts: float = 0.0


class EngineSteps(NamedTuple):
    """Steps are taken at their mean sizes, in which their times are nearly linear."""

    decode: Step  # of the requests that run at once
    prefill: Step  # a chunk of the prompts of a static batch, or of the one prompt that joins a steady concurrency
    other: Step  # at a steady concurrency, both of those in one; in waves, the mean decode step; else `decode`
    running: int  # requests at once
    waves: int
    first_prefills: float  # prefill steps before the first token
    later_prefills: float  # in later waves
    rounds: float  # as in `Waves`
    waiting: float  # at a steady concurrency, the requests that wait for room, for each that runs
    mixes: bool  # whether `other` holds a prefill


def plan_generation(
    rank: Rank, generation: Generation, batch: int, device: Device, memory: GenerationMemory
) -> EngineSteps:
    """A batch that does not fit at all is planned as if it did."""
    prompt, output = generation.prompt_tokens, generation.output_tokens
    first, context, last = (rank.step.context(prompt, tokens) for tokens in (0, output / 2, output))
    if isinstance(rank, EagerRank):
        return _eager_plan(rank, generation, batch, context)
    assert isinstance(rank, ServedRank)
    steps, policy = _ServedSteps(rank, generation, device, context), policy_of(generation)
    at_once = memory.max_batch or batch
    if generation.steady and policy.evicts and memory.fits:  # the requests are then at every stage of their answers
        at_once = max(at_once, int(memory.pool_bytes // rank.cache_bytes(context)))
    running = min(batch, at_once)
    decode = steps.decode(running)
    prefill, first_prefills = steps.prefill(1 if generation.steady else running)
    if generation.steady:
        mixes = policy.mixes_prefills and rank.step.facts.prompt == "decoder"
        other = steps.mixed(running) if mixes else decode
        return EngineSteps(decode, prefill, other, running, 1, first_prefills, 0.0, 1.0, batch / running - 1, mixes)
    waves = Waves(1.0, batch) if running == batch else in_turns(batch, running)
    if running < batch and policy.evicts:
        waves = with_evictions(batch, memory.pool_bytes, rank.cache_bytes(first), rank.cache_bytes(last))
    other = decode if running == batch else steps.decode(batch / waves.rounds)
    later_prefills = first_prefills * (waves.prefills / running - 1)
    turns = math.ceil(batch / running)
    return EngineSteps(decode, prefill, other, running, turns, first_prefills, later_prefills, waves.rounds, 0.0, False)


def _eager_plan(rank: EagerRank, generation: Generation, batch: int, context: float) -> EngineSteps:
    prompt, sampling = generation.prompt_tokens, PartCall(rank.sampling(generation.greedy), batch)
    looped = rank.decode.experts / 2 if is_before(generation, _GROUPED_EXPERTS) else 0
    # A trace of explicit attention has these copies already. Each is written, and then read in place of the cache.
    is_fused = any(kernel.kind == "attention" for kernel in rank.decode.graph.kernels)
    groups = _most_grouped(rank)
    repeats = 2 * groups if groups > 1 and is_fused and is_before(generation, _GROUPED_ATTENTION) else 0
    calls = [PartCall(rank.decode, batch, context), sampling]
    decode = Step(calls, batch, True, batch * repeats * rank.cache_bytes(context), looped)
    calls = [PartCall(rank.prefill, batch, prompt), sampling]
    if generation.all_logits:
        calls.append(PartCall(rank.head, batch * prompt))
    return EngineSteps(
        decode, Step(calls, batch, True, looped_experts=looped), decode, batch, 1, 1.0, 0.0, 1.0, 0.0, False
    )


def _most_grouped(rank: Rank) -> float:
    """The query heads that share a key-value head."""
    return max((layer.heads / layer.kv_heads for layer in rank.kinds if isinstance(layer, AttentionLayer)), default=1)


class _ServedSteps:
    def __init__(self, rank: ServedRank, generation: Generation, device: Device, context: float) -> None:
        self._rank, self._generation, self._context = rank, generation, context
        self._libraries = libraries_of(generation, device, rank.method)
        self._in_fp8 = has_fp8_attention(self._libraries.attention, device)
        self._reread_bytes = 0.0
        if reads_cache_per_query_head(generation, device, bool(rank.step.facts.windows)):
            self._reread_bytes = (_most_grouped(rank) - 1) * rank.cache_bytes(context)

    def decode(self, requests: float) -> Step:
        calls = [*self._body(self._rank, requests), self._attention(requests), *self._head(requests)]
        return Step(calls, requests, not self._generation.cuda_graphs, requests * self._reread_bytes)

    def prefill(self, requests: int) -> tuple[Step, float]:
        """One of the steps that prefill these requests, and their number."""
        rank, prompt = self._rank, self._generation.prompt_tokens
        if rank.step.facts.prompt != "decoder":  # an encoder takes whole prompts
            return Step([PartCall(rank.prefill, requests, prompt), self._head(requests)[-1]], requests, True), 1
        tokens, attention = self._chunk(requests)
        calls = [*self._body(rank.for_prompts, tokens), attention, *self._head(attention.batch)]
        return Step(calls, attention.batch, True), requests * prompt / tokens

    def mixed(self, requests: int) -> Step:
        """A chunk of one prompt beside the tokens of the running requests, with which it shares its weights."""
        tokens, attention = self._chunk(1)
        calls = [*self._body(self._rank.for_prompts, tokens + requests), attention]
        calls += [self._attention(requests), *self._head(requests)]
        return Step(calls, requests, True, requests * self._reread_bytes)

    def _chunk(self, requests: int) -> tuple[int, PartCall]:
        """The tokens of these requests' prompts that one step takes, and its share of their attention."""
        prompt = self._generation.prompt_tokens
        tokens = min(requests * prompt, PREFILL_CHUNK_TOKENS)
        prompts, part = tokens / prompt, self._rank.attention(True, self._in_fp8)
        return tokens, PartCall(part, max(prompts, 1), prompt, min(prompts, 1), self._libraries.attention)

    def _body(self, rank: ServedRank, tokens: float) -> list[PartCall]:
        parts = (rank.body, self._libraries.matmuls), (rank.experts, self._libraries.experts)
        return [PartCall(part, tokens, library=library) for part, library in parts if part]

    def _attention(self, requests: float) -> PartCall:
        return PartCall(
            self._rank.attention(False, self._in_fp8), requests, self._context, library=self._libraries.attention
        )

    def _head(self, requests: float) -> list[PartCall]:
        return [PartCall(self._rank.head, requests), PartCall(self._rank.sampling(self._generation.greedy), requests)]


class Waves(NamedTuple):
    """A static batch whose caches do not all fit at once."""

    rounds: float  # the decode steps of the whole batch, over those of one request
    prefills: float  # the tokens that are prefilled, over those of one prompt


def in_turns(batch: int, at_once: int) -> Waves:
    """Where a request is admitted only if there is room for its whole answer."""
    return Waves(math.ceil(batch / at_once), batch)


def with_evictions(batch: int, pool_bytes: float, first_bytes: float, last_bytes: float) -> Waves:
    """Where requests are admitted by their prompts, and the latest is evicted whenever the pool is full.

    A request's cache grows from `first_bytes` to `last_bytes`, so the i-th is evicted at pool / i. It is prefilled
    again later, with the tokens that it had generated. The first round finishes those that fit throughout. The rest
    take as long as the longest of them has left, or as the pool needs to hold all their remaining steps.
    """
    kept, growth = pool_bytes / last_bytes, last_bytes - first_bytes
    if batch <= kept or growth <= 0:
        return in_turns(batch, max(int(kept), 1))
    admitted = min(batch, pool_bytes / first_bytes)
    # The sum, over the requests that are left, of the squares of their sizes.
    squares = pool_bytes**2 * (1 / kept - 1 / admitted) + (batch - admitted) * first_bytes**2
    full_rounds = ((batch - kept) * last_bytes**2 - squares) / (2 * growth * pool_bytes)
    longest = (last_bytes - max(pool_bytes / batch, first_bytes)) / growth
    evicted = pool_bytes * math.log(admitted / kept) / first_bytes
    return Waves(1 + max(longest, full_rounds + longest / 2), batch + evicted * (1 + full_rounds / 2))
