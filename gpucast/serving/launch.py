"""The command that starts an engine as an answer assumes, and the benchmark that measures that answer."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from gpucast.generation import Generation
from gpucast.graph.generation.attention import FP8
from gpucast.models.names import split_name
from gpucast.serving.engines import EngineSettings
from gpucast.serving.plan import requests_of_replica
from gpucast.serving.rank import Rank
from gpucast.workload import Workload

Flags = Mapping[str, object]  # None and False leave a flag out, and True gives it without a value

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_ROUNDS = 10  # of a concurrency, in a benchmark of a steady state
_STEADY_S, _FEWEST_REQUESTS = 180, 20


def launch_line(
    model: str, rank: Rank, workload: Workload, generation: Generation, settings: EngineSettings, context: int
) -> str:
    """Return the command for one replica, whose longest request has `context` tokens."""
    program, flags = {"vllm": _vllm, "sglang": _sglang, "tensorrt-llm": _tensorrt_llm}[generation.engine](
        rank, workload, generation, settings, context
    )
    return f"{program} {_checkpoint(model, workload)}{_text(flags)}"


def benchmark_line(model: str, workload: Workload, generation: Generation) -> str:
    """Return the command that sends one replica its load. Its result holds all that `calibrate` needs but the GPU."""
    at_once = requests_of_replica(generation, workload.batch)
    rate = generation.request_rate and generation.request_rate / generation.replicas
    usual = (
        at_once
        if generation.is_batch
        else max(math.ceil(_STEADY_S * rate) if rate else _ROUNDS * at_once, _FEWEST_REQUESTS)
    )
    flags = {
        "--dataset-name": "random",
        "--random-input-len": generation.prompt_tokens - generation.shared_prefix_tokens,
        "--random-output-len": generation.output_tokens,
        "--random-range-ratio": generation.length_spread or None,
        "--random-prefix-len": generation.shared_prefix_tokens or None,
        "--ignore-eos": True,
        "--num-prompts": requests_of_replica(generation, generation.requests or 0) or usual,
        "--request-rate": rate and f"{rate:.4g}",
        "--max-concurrency": generation.steady and at_once,
        "--port": 30000 if generation.engine == "sglang" else None,
        "--save-result": True,
    }
    own = ("kv_cache", "shared_prefix_tokens", "max_running", "memory_share", "data_parallel_attention")
    facts = {"model": model, "engine": generation.engine, "length_spread": generation.length_spread}
    others = {"weights": workload.weights} | {name: getattr(generation, name) for name in own}
    others |= {name: count for name in ("gpus", "expert_parallel") if (count := getattr(workload, name)) > 1}
    facts |= {name: value for name, value in others.items() if value}
    facts |= {} if generation.cuda_graphs is None else {"cuda_graphs": generation.cuda_graphs}
    metadata = shlex.join(f"{name}={value}" for name, value in facts.items())
    return f"vllm bench serve --model {_checkpoint(model, workload)}{_text(flags)} --metadata {metadata}"


def _vllm(
    rank: Rank, workload: Workload, generation: Generation, settings: EngineSettings, context: int
) -> tuple[str, Flags]:
    config = rank.config
    return "vllm serve", {
        "--max-model-len": context,
        "--dtype": workload.precision != "bf16" and _DTYPES[workload.precision],
        "--quantization": {"fp8": "fp8", "nf4": "bitsandbytes"}.get(workload.weights or ""),
        "--kv-cache-dtype": config.cache_dtype == FP8 and "fp8",
        "--tensor-parallel-size": config.tensor > 1 and config.tensor,
        "--data-parallel-size": config.attention_replicas > 1 and config.attention_replicas,
        "--enable-expert-parallel": config.whole_experts,
        "--nnodes": workload.nodes > 1 and workload.nodes,
        # Later releases have other defaults.
        "--gpu-memory-utilization": settings.memory_share,
        "--max-num-seqs": generation.max_running and -(-settings.max_running // config.attention_replicas),
        "--enforce-eager": generation.cuda_graphs is False,
        "--max-cudagraph-capture-size": generation.cuda_graphs and settings.max_running // config.attention_replicas,
    }


def _sglang(
    rank: Rank, workload: Workload, generation: Generation, settings: EngineSettings, context: int
) -> tuple[str, Flags]:
    config = rank.config
    return "python -m sglang.launch_server --model-path", {
        "--context-length": context + 1,  # it wants more than the request has
        "--dtype": workload.precision != "bf16" and _DTYPES[workload.precision],
        "--quantization": {"fp8": "fp8", "nf4": "bitsandbytes"}.get(workload.weights or ""),
        "--kv-cache-dtype": config.cache_dtype == FP8 and "fp8_e4m3",
        "--tp-size": config.gpus > 1 and config.gpus,
        "--ep-size": config.whole_experts and config.gpus,
        "--dp-size": config.attention_replicas > 1 and config.attention_replicas,
        "--enable-dp-attention": config.attention_replicas > 1,
        "--nnodes": workload.nodes > 1 and workload.nodes,
        "--mem-fraction-static": settings.memory_share,
        "--max-running-requests": generation.max_running,
        "--disable-cuda-graph": generation.cuda_graphs is False,
        "--cuda-graph-max-bs": generation.cuda_graphs and settings.max_running // config.attention_replicas,
    }


def _tensorrt_llm(
    rank: Rank, workload: Workload, generation: Generation, settings: EngineSettings, context: int
) -> tuple[str, Flags]:
    config = rank.config
    step_tokens, longest = settings.step_tokens // config.attention_replicas, generation.longest_lengths[0]
    graphs = f"{{max_batch_size: {settings.max_running}}}" if generation.cuda_graphs else "null"
    options = ["enable_attention_dp: true"] * (config.attention_replicas > 1)
    options += ["kv_cache_config: {dtype: fp8}"] * (config.cache_dtype == FP8)
    options += [f"cuda_graph_config: {graphs}"] * (generation.cuda_graphs is not None)
    # These have no flags, and are read from a file.
    writing = f"echo {shlex.quote('{' + ', '.join(options) + '}')} > options.yaml && " * bool(options)
    return f"{writing}trtllm-serve", {
        "--max_seq_len": context,
        "--max_num_tokens": longest > step_tokens and longest,  # it takes whole prompts
        "--tp_size": config.gpus > 1 and config.gpus,
        "--ep_size": config.whole_experts and config.gpus,
        "--kv_cache_free_gpu_memory_fraction": settings.memory_share,
        "--max_batch_size": generation.max_running and -(-settings.max_running // config.attention_replicas),
        "--extra_llm_api_options": bool(options) and "options.yaml",
    }


def _checkpoint(model: str, workload: Workload) -> str:
    """A built-in name is no checkpoint's, and most formats need a checkpoint that was saved in them."""
    library, name = split_name(model)
    if workload.weights not in (None, "bf16", "fp16", "fp8", "nf4"):
        return f"${workload.weights}_MODEL".upper()
    if library == "hf":
        return shlex.quote(str(Path(name).parent) if name.endswith(".json") else name)
    return shlex.quote(model) if "/" in model else "$MODEL"


def _text(flags: Flags) -> str:
    return "".join(
        f" {flag}" if value is True else f" {flag} {value}"
        for flag, value in flags.items()
        if value is not None and value is not False
    )
