"""What generating tokens asks of each GPU, by the usual formulas over a model's config. No graph is involved."""

import json
import math
from functools import cache
from typing import NamedTuple

import pandas as pd

from gpucast.dataset.measurement import Measurement
from gpucast.hardware.links import find_link
from gpucast.models.architectures import spelt_out
from gpucast.models.recipe import Recipe

_USUAL_TOKEN_MS = 15
_UNGATED = ("gptj", "opt", "bloom", "gpt_bigcode", "nemotron_h")
# The share of layers that look at a window, where not all do.
_WINDOWED = {"gemma2": 1 / 2, "gpt_oss": 1 / 2, "gemma3_text": 5 / 6}
_WEIGHT_BYTES = {None: 2.0, "fp8": 1.0, "int8": 1.0, "int4": 0.53, "nf4": 0.53, "fp4": 0.56}  # with their scales
_WEIGHT_BYTES |= {"bf16": 2.0, "fp16": 2.0, "awq": 0.53, "gptq": 0.53}


class Sizes(NamedTuple):
    layers: int
    hidden: int
    vocabulary: int
    shared_weights: float  # of the blocks, read for every token
    expert_weights: float
    routed_share: float  # of the experts, for one token
    cached_heads: int
    cached_values: float  # of one token in one layer
    attention_width: float  # of all query heads
    window: float
    windowed_share: float

    def attended(self, context: float) -> float:
        """The tokens that a layer looks at, on average."""
        return context - self.windowed_share * max(context - self.window, 0)


@cache
def sizes_of(recipe: Recipe) -> Sizes | None:
    """None for a model whose config the recipe does not spell out."""
    recipe = spelt_out(recipe)
    config, kind = json.loads(recipe.config), recipe.model.partition(":")[2]
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    if not all(name in config for name in names):
        return None
    layers, hidden, heads, vocabulary = map(config.get, names)

    def first(*names: str, default: int = 0) -> int:
        return next((config[name] for name in names if config.get(name)), default)

    if latent := first("kv_lora_rank"):
        rotary, plain = map(config.get, ("qk_rope_head_dim", "qk_nope_head_dim"))
        values = first("v_head_dim", default=rotary + plain)
        cached_heads, cached, width, queries = 1, latent + rotary, heads * (rotary + plain), config["q_lora_rank"]
        attention = hidden * (queries + cached + heads * values) + queries * width + latent * heads * (plain + values)
    else:
        cached_heads, head = first("num_key_value_heads", default=heads), first("head_dim", default=hidden // heads)
        cached, width = 2 * cached_heads * head, heads * head
        attention = hidden * (2 * width + cached)

    experts = first("num_local_experts", "num_experts", "n_routed_experts")
    expert = first("moe_intermediate_size", "intermediate_size")
    shared_experts = first("n_shared_experts", default=int(kind == "llama4_text"))
    sparse = (layers - first("first_k_dense_replace")) // first("interleave_moe_layer_step", default=1) * bool(experts)
    inner = (layers - sparse) * first("intermediate_size_mlp", "intermediate_size", "ffn_dim", default=4 * hidden)
    inner += sparse * first("shared_expert_intermediate_size", default=shared_experts * expert)
    matrices = 2 if kind in _UNGATED else 3
    return Sizes(
        layers=layers,
        hidden=hidden,
        vocabulary=vocabulary,
        shared_weights=layers * attention + matrices * hidden * inner,
        expert_weights=matrices * hidden * expert * experts * sparse,
        routed_share=first("num_experts_per_tok") / max(experts, 1),
        cached_heads=cached_heads,
        cached_values=cached,
        attention_width=width,
        window=first("sliding_window") or math.inf,
        windowed_share=_WINDOWED.get(kind, 1.0),
    )


def work_table(rows: list[Measurement]) -> pd.DataFrame:
    """A row for each measurement that has sizes, indexed by its place. No column comes from timing it.

    A `…_ms` is at the GPU's or link's nominal rate. It is that of one request's token, or under `prefill_` of its
    prompt, but `weights_ms` is that of a whole step.
    """
    found = {index: _work(row, sizes) for index, row in enumerate(rows) if (sizes := sizes_of(row.recipe))}
    return pd.DataFrame.from_dict(found, orient="index")


def _work(row: Measurement, sizes: Sizes) -> dict[str, object]:
    device, workload, requests = row.device, row.workload, row.generation
    assert requests
    tensor = 1 if requests.layers_spread else workload.gpus
    prompt, output = requests.prompt_tokens, requests.output_tokens
    weight_bytes, head_weights = _WEIGHT_BYTES[workload.weights], sizes.hidden * sizes.vocabulary

    attended = sizes.attended(prompt + output / 2)
    cache_bytes = sizes.layers * attended * sizes.cached_values * (1 if requests.kv_cache == "fp8" else 2)
    cache_bytes /= min(tensor, sizes.cached_heads)
    held_bytes = (weight_bytes * (sizes.shared_weights + sizes.expert_weights) + 4 * head_weights) / workload.gpus
    # The requests of a batch grow together, and those of a steady load are half done on average.
    needed_bytes = cache_bytes * (1 if requests.steady else sizes.attended(prompt + 0.75 * output) / attended)

    half_tflops = max(device.fp16_tflops, device.fp32_tflops)
    narrow = {"fp8": device.fp8_tflops, "int8": device.int8_tops, "fp4": device.fp4_tflops}
    tflops = (0 if requests.weight_only else narrow.get(workload.weights or "")) or half_tflops
    bytes_per_ms, half_flops_per_ms = 1e6 * device.memory_gbps, 1e9 * half_tflops * tensor
    token_ms = 2 * (sizes.shared_weights + sizes.routed_share * sizes.expert_weights) / (1e9 * tflops * tensor)
    head_ms = 2 * head_weights / half_flops_per_ms
    pair_ms = 4 * sizes.layers * sizes.attention_width / half_flops_per_ms  # of one query with one key
    # Two all-reduces in each layer, of which each sends a 16-bit token twice around the ring.
    link_bytes_per_ms = 1e6 * find_link(workload.link, device).among(tensor).gigabytes_per_s
    sending_ms = 8 * sizes.layers * sizes.hidden * (1 - 1 / tensor) / link_bytes_per_ms

    def weights_ms(tokens: float) -> float:
        reached = 1 - (1 - sizes.routed_share) ** tokens
        read_bytes = weight_bytes * (sizes.shared_weights + reached * sizes.expert_weights) + 2 * head_weights
        return read_bytes / tensor / bytes_per_ms

    # At a rate, the fit solves for the requests at once. This first guess only decides how many experts they reach.
    per_ms = (requests.request_rate or 0) / 1000
    batch = max(per_ms * output * _USUAL_TOKEN_MS, 1) if per_ms else workload.batch
    release = f"{requests.engine} {requests.release}"
    return {
        **{"source": row.source, "system": f"{row.source} {row.system}", "gpu": device.name},
        **{
            "engine": requests.engine,
            "release": release,
            "replay": f"{requests.serves} {requests.cuda_graphs is not False}",
        },
        "kernels": f"{requests.serves} {workload.weights} {row.timing.kernel_library}",
        "attention": f"{requests.serves} {row.recipe.attention} {requests.kv_cache}",
        "experts": f"{bool(sizes.expert_weights)} {workload.expert_parallel > 1}",
        "power_limit_w": device.tdp_w * workload.gpus,
        **{"layers": sizes.layers, "hidden": sizes.hidden, "vocabulary": sizes.vocabulary, "tensor": tensor},
        **{"prompt_tokens": prompt, "output_tokens": output, "batch": batch},
        **{"per_ms": per_ms, "gap_variation": requests.gap_variation, "sent": requests.requests or 0},
        "steady": not requests.is_batch,
        "queues": requests.serves and not requests.median_gap,
        # In requests' caches: the GPU's memory, and what the weights take of it.
        **{"memory": device.usable_memory_bytes / needed_bytes, "held": held_bytes / needed_bytes},
        **{name: getattr(requests, name) for name in ("median_gap", "greedy")},
        "cuda_graphs": requests.cuda_graphs is not False,
        **{"memory_gbps": device.memory_gbps, "tflops": tflops, "weight_bytes": weight_bytes},
        "query_groups": 2 * sizes.attention_width / sizes.cached_values,
        "exchanges": sizes.layers * math.log2(tensor),
        "weights_ms": weights_ms(batch),
        "cache_ms": cache_bytes / bytes_per_ms,
        "queries_ms": attended * pair_ms,
        "compute_ms": token_ms + head_ms,
        "sending_ms": sending_ms,
        "prefill_weights_ms": weights_ms(prompt),
        "prefill_compute_ms": prompt * (token_ms + head_ms * requests.all_logits),
        "prefill_attention_ms": prompt * sizes.attended(prompt / 2) * pair_ms,
        "prefill_sending_ms": prompt * sending_ms,
    }
