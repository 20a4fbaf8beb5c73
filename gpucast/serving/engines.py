"""How the engines differ in what they run. How long their own code takes is learnt, in `head.py`."""

import math
from typing import NamedTuple

from gpucast.generation import Generation
from gpucast.graph.quantisation import Method
from gpucast.hardware.device import Device

VLLM_V1 = (0, 8)  # from here on a step mixes prompts with decoding, and attention always uses FlashAttention or better
VLLM_COUNTS_GRAPHS = (0, 20)  # from here on its share of the memory is larger, and holds the CUDA graphs too

# By the GPU's memory in GiB: the tokens of a chunk, and the largest CUDA graph on up to three GPUs and on more.
_SGLANG_SIZES = {20: (2048, 8, 8), 35: (4096, 48, 160), 60: (4096, 32, 160), 160: (8192, 256, 512)}
_SGLANG_SIZES |= {2**30: (16384, 512, 512)}


class EngineSettings(NamedTuple):
    """How a serving engine is started."""

    step_tokens: int  # the most that one step takes
    max_running: int
    memory_share: float  # of the GPU; under TensorRT-LLM, of what the weights and a step leave
    graphed_requests: float  # the largest decode step that is a CUDA graph
    graphed_tokens: int = 0  # the largest step with prompts that is one, but for its attention
    mixes: bool = True  # prompts share a step with the running requests, which otherwise wait for them
    chunks: bool = True  # a prompt may be cut, to fill a step
    evicts: bool = True  # it admits a request by its prompt, and preempts the latest when the cache is full


def settings_of(generation: Generation, device: Device, gpus: int) -> EngineSettings:
    """Return the engine's defaults on `gpus` of these GPUs, with the values that `generation` gives in their place."""
    defaults = {"vllm": _vllm, "sglang": _sglang, "tensorrt-llm": _tensorrt_llm}[generation.engine]
    settings = defaults(generation, device, gpus)
    given = {name: getattr(generation, name) for name in ("step_tokens", "max_running", "memory_share")}
    if generation.cuda_graphs is not None:
        given["graphed_requests"] = math.inf if generation.cuda_graphs else 0
        given["graphed_tokens"] = settings.graphed_tokens * generation.cuda_graphs
    return settings._replace(**{name: value for name, value in given.items() if value is not None})


def _vllm(generation: Generation, device: Device, gpus: int) -> EngineSettings:
    """vLLM 0.20: `get_batch_defaults` in engine/arg_utils.py for its server, config/cache.py and config/vllm.py."""
    if is_before(generation, VLLM_V1):
        return EngineSettings(8192, 256, 0.9, 256, mixes=False, chunks=False)
    is_large = device.usable_memory_bytes >= 70 * 2**30 and "A100" not in device.given_name
    step_tokens, max_running = (8192, 1024) if is_large else (2048, 256)
    share = 0.9 if is_before(generation, VLLM_COUNTS_GRAPHS) else 0.92
    engines = gpus if generation.data_parallel_attention else 1  # each GPU then has a scheduler of its own
    graphed = min(2 * (generation.max_running or max_running), 512) * engines
    return EngineSettings(step_tokens * engines, max_running * engines, share, graphed, graphed)


def _sglang(generation: Generation, device: Device, gpus: int) -> EngineSettings:
    """SGLang 0.5: srt/arg_groups/memory_hook.py, and the least of the caps in mem_cache/kv_cache_configurator.py."""
    memory_mib = device.usable_memory_bytes / 2**20
    step_tokens, on_few, on_many = next(sizes for gib, sizes in _SGLANG_SIZES.items() if memory_mib < 1024 * gib)
    graphed, engines = on_few if gpus < 4 else on_many, gpus if generation.data_parallel_attention else 1
    reserved_mib = 512 + 1.5 * max(step_tokens / engines, 2048) + 128 * gpus + 2 * graphed
    if engines > 1:
        reserved_mib += graphed * engines * (4.5 if graphed > 300 else 3)
    if memory_mib > 60 * 1024:
        reserved_mib = max(reserved_mib, 10 * 1024)
    share = round(max(1 - reserved_mib / memory_mib, 0.01), 3)
    return EngineSettings(step_tokens, 2048, share, graphed * engines, mixes=False)


def _tensorrt_llm(generation: Generation, device: Device, gpus: int) -> EngineSettings:
    """TensorRT-LLM 1: the defaults of trtllm-serve, whose scheduler admits only what it will never have to evict."""
    engines = gpus if generation.data_parallel_attention else 1
    return EngineSettings(8192 * engines, 2048, 0.9, 128 * engines, chunks=False, evicts=False)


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
