"""What the fullest GPU holds while it generates, and how many requests' caches it has room for."""

from bisect import bisect_right
from typing import NamedTuple

from gpucast.generation import Generation
from gpucast.hardware.device import Device
from gpucast.serving.engines import VLLM_COUNTS_GRAPHS, VLLM_V1, is_before, settings_of
from gpucast.serving.rank import EagerRank, Rank, ServedRank
from gpucast.workload import MAX_BATCH

PAGE_TOKENS = 16

_LOGIT_BYTES = 2 + 4  # the head's result, and a copy in float32
_SAMPLING_BYTES = _LOGIT_BYTES + 2 * 4  # with the probabilities and the noise
# vLLM sizes its cache after sampling with top-k and top-p for as many requests as may run, which sorts every logit.
_SORTING_BYTES = 36
_GRAPH_BYTES = 2**29  # of an engine's CUDA graphs, which is a round figure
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
    reserved_bytes: int = 0  # what it takes at its start: the weights, the pool, and any room for its work
    request_bytes: int = 0  # of its pool, for each request

    def with_running(self, requests: int) -> "GenerationMemory":
        """Return the memory of a serving engine with so many requests in place of one."""
        cache_bytes = max(
            min(self.kv_cache_bytes + (requests - 1) * self.request_bytes, self.pool_bytes), self.kv_cache_bytes
        )
        return self._replace(
            kv_cache_bytes=cache_bytes, peak_allocated_bytes=self.weight_bytes + cache_bytes + self.working_bytes
        )


class Room(NamedTuple):
    """What a GPU offers to PyTorch's allocator."""

    device: Device
    context_bytes: float  # of its memory, what CUDA itself takes
    spare_share: float  # the gaps that the allocator leaves, beside what is freed and allocated again


def generation_memory(rank: Rank, generation: Generation, batch: int, gpus: int, room: Room) -> GenerationMemory:
    if isinstance(rank, ServedRank):
        return _served(rank, generation, batch, room)
    assert isinstance(rank, EagerRank)
    return _eager(rank, generation, batch, gpus if generation.layers_spread else 1, room)


def longest_context(rank: Rank, generation: Generation) -> int:
    """Return the tokens of the longest request that the engine is started for."""
    return generation.max_context or round(rank.step.context(*generation.longest_lengths))


def _served(rank: ServedRank, generation: Generation, batch: int, room: Room) -> GenerationMemory:
    step, weight_bytes, ranks = rank.step, rank.weight_bytes, rank.config.attention_replicas
    settings = settings_of(generation, room.device, rank.config.gpus)
    context = step.context(generation.prompt_tokens, generation.output_tokens)
    shared_bytes = rank.cache_bytes(generation.shared_prefix_tokens) - rank.cache_bytes(0)
    request_bytes = max(rank.cache_bytes(context) - shared_bytes, 1)
    if step.facts.prompt == "decoder":
        whole_prompt = 0 if settings.chunks else generation.longest_lengths[0]
        working_bytes = rank.body_bytes(max(settings.step_tokens // ranks, whole_prompt))
    else:
        working_bytes = rank.prefill_bytes(1, generation.prompt_tokens)

    # Each engine takes its share of another whole, and keeps other things within it.
    outside_bytes = room.context_bytes + _EXCHANGE_BYTES * (rank.config.gpus > 1)
    share, total_bytes = settings.memory_share, room.device.usable_memory_bytes
    if generation.engine == "tensorrt-llm":
        within_bytes = weight_bytes + working_bytes + outside_bytes
        pool_bytes = share * (total_bytes - within_bytes)
    elif generation.engine == "sglang":
        within_bytes = weight_bytes
        pool_bytes = share * total_bytes - within_bytes
    else:
        sorting_bytes = _SORTING_BYTES * step.vocabulary * settings.max_running // ranks
        within_bytes = weight_bytes + max(working_bytes, sorting_bytes) + outside_bytes * is_before(generation, VLLM_V1)
        within_bytes += _GRAPH_BYTES * (settings.graphed_requests > 0 and not is_before(generation, VLLM_COUNTS_GRAPHS))
        pool_bytes = share * total_bytes - within_bytes
    # Whatever the share, CUDA and a step need their room.
    pool_bytes = max(min(pool_bytes, total_bytes - weight_bytes - working_bytes - outside_bytes), 0)

    # An engine does not start unless its longest request fits. Under data-parallel attention that lies on one GPU.
    longest_bytes = max(ranks * rank.cache_bytes(longest_context(rank, generation)), request_bytes + shared_bytes)
    paged_bytes = max(rank.cache_bytes(context + PAGE_TOKENS / 2) - shared_bytes, 1)  # a last page is half empty
    max_batch = min(int((pool_bytes - shared_bytes) // paged_bytes), MAX_BATCH) if longest_bytes <= pool_bytes else 0
    running = max(min(batch, max_batch, settings.max_running), 1)
    cache_bytes = round(shared_bytes + running * request_bytes)
    least_bytes = weight_bytes + working_bytes + outside_bytes + longest_bytes
    working_bytes += running * step.vocabulary * _SAMPLING_BYTES // ranks
    if generation.engine == "tensorrt-llm":
        needed_bytes = within_bytes + longest_bytes / share
    else:
        needed_bytes = (within_bytes + longest_bytes) / share
    return GenerationMemory(
        weight_bytes=weight_bytes,
        kv_cache_bytes=cache_bytes,
        working_bytes=working_bytes,
        peak_allocated_bytes=weight_bytes + cache_bytes + working_bytes,
        fits=max_batch > 0,
        max_batch=max_batch,
        needed_bytes=round(max(needed_bytes, least_bytes)),
        pool_bytes=round(pool_bytes),
        reserved_bytes=round(within_bytes + pool_bytes),
        request_bytes=round(request_bytes),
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

    free_bytes = (room.device.usable_memory_bytes - room.context_bytes - weight_bytes) / (1 + room.spare_share)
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
