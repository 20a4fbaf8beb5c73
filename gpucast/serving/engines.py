"""How the engines differ in what they run. How long their own code takes is learnt, in `head.py`."""

from typing import NamedTuple

from gpucast.generation import Generation
from gpucast.graph.quantisation import Method
from gpucast.hardware.device import Device

PREFILL_CHUNK_TOKENS = 8192  # the most that a serving engine prefills in one step, by default
POOL_SHARE = 0.9  # of a GPU's memory, which a serving engine takes at its start

VLLM_V1 = (0, 8)  # from here on a step mixes prompts with decoding, and attention always uses FlashAttention or better


class Policy(NamedTuple):
    mixes_prefills: bool  # a chunk of a prompt shares its step with the running requests; otherwise they wait for it
    evicts: bool  # it admits requests by their prompts, and evicts the latest when the cache fills up
    pool_follows_weights: bool  # its share is of what the weights leave, and not of the whole GPU


def policy_of(generation: Generation) -> Policy:
    engine = generation.engine
    return Policy(
        mixes_prefills=engine == "tensorrt-llm" or (engine == "vllm" and not is_before(generation, VLLM_V1)),
        evicts=engine == "vllm",
        pool_follows_weights=engine == "tensorrt-llm",
    )


def is_before(generation: Generation, release: tuple[int, int]) -> bool:
    return () < generation.release < release


class Libraries(NamedTuple):
    """Whose kernels run, as the timed tables name them."""

    matmuls: str
    attention: str
    experts: str


def libraries_of(generation: Generation, device: Device, method: Method | None) -> Libraries:
    """What the engine takes on this GPU by default. `method` is how it multiplies by quantised weights."""
    major = int(float(device.compute_capability or 0)) if device.vendor == "NVIDIA" else 0
    matmuls = "cutlass" if method == "narrow" else "pytorch"
    if generation.engine == "tensorrt-llm" or major == 10:
        return Libraries(matmuls, "tensorrt-llm", "tensorrt-llm")
    is_old = generation.engine == "vllm" and is_before(generation, (0, 7))
    attention = "flash-attention-3" if major == 9 and not is_old else "flash-attention-2"
    return Libraries(matmuls, attention, "marlin" if method == "weight-only" else "triton")


def has_fp8_attention(library: str, device: Device) -> bool:
    """Whether an fp8 cache is multiplied as it is, with the queries cast to it."""
    return library != "flash-attention-2" and device.fp8_tflops > 0


def reads_cache_per_query_head(generation: Generation, device: Device, has_windows: bool) -> bool:
    """Whether decoding falls back on vLLM's first PagedAttention kernel, which shares no key among grouped heads."""
    if generation.engine != "vllm" or not is_before(generation, VLLM_V1):
        return False
    has_flash = device.vendor == "NVIDIA" and float(device.compute_capability or 8) >= 8
    return not has_flash or generation.kv_cache == "fp8" or (has_windows and is_before(generation, (0, 7)))
