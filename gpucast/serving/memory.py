"""What the fullest GPU holds while it generates, and how many requests' caches it has room for."""

from bisect import bisect_right
from typing import NamedTuple

from gpucast.generation import Generation
from gpucast.serving.engines import POOL_SHARE, PREFILL_CHUNK_TOKENS, is_before, policy_of
from gpucast.serving.rank import EagerRank, Rank, ServedRank
from gpucast.workload import MAX_BATCH

_LOGIT_BYTES = 2 + 4  # the head's result, and a copy in float32
_SAMPLING_BYTES = _LOGIT_BYTES + 2 * 4  # with the probabilities and the noise
_EXCHANGE_BYTES = 3 * 2**28  # the buffers of NCCL, and of an engine's own all-reduce
_CACHE_OBJECTS = (4, 36)  # before this release of transformers, a step kept the old cache until the new one was whole


class GenerationMemory(NamedTuple):
    """On the fullest GPU, for the requests that run at once. A serving engine reserves its whole pool regardless."""

    weight_bytes: int
    kv_cache_bytes: int  # when the requests have their last token
    working_bytes: int  # what the peak has besides
    peak_allocated_bytes: int
    fits: bool  # under a serving engine, whether one request does
    max_batch: int  # requests whose whole cache fits at once
    needed_bytes: int  # of the GPU, with all that is kept free: for the batch, or under an engine for one request
    pool_bytes: int = 0  # what a serving engine has for caches


class Room(NamedTuple):
    """What a GPU offers to PyTorch's allocator."""

    usable_bytes: int
    context_bytes: float  # of those, what CUDA itself takes
    spare_share: float  # the gaps that the allocator leaves, beside what is freed and allocated again


def generation_memory(rank: Rank, generation: Generation, batch: int, gpus: int, room: Room) -> GenerationMemory:
    if isinstance(rank, ServedRank):
        return _served(rank, generation, batch, room)
    assert isinstance(rank, EagerRank)
    return _eager(rank, generation, batch, gpus if generation.layers_spread else 1, room)


def _served(rank: ServedRank, generation: Generation, batch: int, room: Room) -> GenerationMemory:
    step, weight_bytes = rank.step, rank.weight_bytes
    request_bytes = max(rank.cache_bytes(step.context(generation.prompt_tokens, generation.output_tokens)), 1)
    if step.facts.prompt == "decoder":
        working_bytes = rank.body_bytes(PREFILL_CHUNK_TOKENS)
    else:
        working_bytes = rank.prefill_bytes(1, generation.prompt_tokens)
    logits_bytes = step.vocabulary * _SAMPLING_BYTES
    taken_bytes = weight_bytes + working_bytes + room.context_bytes + _EXCHANGE_BYTES * (rank.config.tensor > 1)
    if policy_of(generation).pool_follows_weights:
        pool_bytes = POOL_SHARE * (room.usable_bytes - taken_bytes)
        needed_bytes = taken_bytes + (request_bytes + logits_bytes) / POOL_SHARE
    else:
        pool_bytes = POOL_SHARE * room.usable_bytes - taken_bytes
        needed_bytes = (taken_bytes + request_bytes + logits_bytes) / POOL_SHARE
    max_batch = min(max(int(pool_bytes // (request_bytes + logits_bytes)), 0), MAX_BATCH)
    running = max(min(batch, max_batch), 1)
    cache_bytes, working_bytes = round(running * request_bytes), working_bytes + running * logits_bytes
    return GenerationMemory(
        weight_bytes=weight_bytes,
        kv_cache_bytes=cache_bytes,
        working_bytes=working_bytes,
        peak_allocated_bytes=weight_bytes + cache_bytes + working_bytes,
        fits=max_batch > 0,
        max_batch=max_batch,
        needed_bytes=round(needed_bytes),
        pool_bytes=max(round(pool_bytes * request_bytes / (request_bytes + logits_bytes)), 0),
    )


def _eager(rank: EagerRank, generation: Generation, batch: int, stages: int, room: Room) -> GenerationMemory:
    """`stages` are the GPUs over which the layers are spread."""
    step, prompt = rank.step, generation.prompt_tokens
    context = round(step.context(prompt, generation.output_tokens))
    weight_bytes = rank.weight_bytes // stages
    first_bytes, last_bytes = rank.cache_bytes(step.context(prompt, 0)), rank.cache_bytes(context)
    caches = 2 if is_before(generation, _CACHE_OBJECTS) else 1

    def beyond_weights(requests: int) -> int:
        logits_bytes = step.vocabulary * (_LOGIT_BYTES * prompt if generation.all_logits else _SAMPLING_BYTES)
        phases = (
            rank.prefill_bytes(requests, prompt) - requests * first_bytes * (1 - 1 / stages),
            requests * (first_bytes / stages + logits_bytes),
            requests * caches * last_bytes / stages + rank.decode_bytes(requests, context),
        )
        return round(max(phases))

    free_bytes = (room.usable_bytes - room.context_bytes - weight_bytes) / (1 + room.spare_share)
    # No more fit than their caches alone allow.
    most = min(max(int(free_bytes * stages // max(last_bytes, 1)), 0), MAX_BATCH)
    max_batch = bisect_right(range(1, most + 1), free_bytes, key=beyond_weights)
    cache_bytes, peak_bytes = round(batch * last_bytes / stages), beyond_weights(batch)
    return GenerationMemory(
        weight_bytes=weight_bytes,
        kv_cache_bytes=cache_bytes,
        working_bytes=peak_bytes - cache_bytes,
        peak_allocated_bytes=weight_bytes + peak_bytes,
        fits=batch <= max_batch,
        max_batch=max_batch,
        needed_bytes=round(room.context_bytes + weight_bytes + peak_bytes * (1 + room.spare_share)),
    )
