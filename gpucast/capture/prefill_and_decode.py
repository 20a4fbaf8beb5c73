"""Tracing a transformers model with its cache: a prefill and the decode step after it, at a few lengths."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.ops.calls import PROBE_BATCH, NotAffine
from gpucast.capture.trace.example import Example, Inputs
from gpucast.capture.trace.step import Trace
from gpucast.capture.trace.undisturbed import undisturbed
from gpucast.errors import GpucastError
from gpucast.graph.backend import Backend
from gpucast.graph.generation.engine import only
from gpucast.graph.generation.lengths import SPACING, have_one_structure
from gpucast.graph.generation.traces import DECODER_START_TOKENS, Facts, Traces
from gpucast.graph.ir import Graph, Storage
from gpucast.workload import Workload

_PREFILLS = 3
_STATE_CACHES = ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")
_KNOWN_CACHES = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", *_STATE_CACHES)
_INDEXED_CACHE = "DynamicCompressedLayer"


class _Choice(nn.Module):
    """Its one kernel marks the end of the prefill in a trace."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, -1:].argmax(-1)


class _TwoSteps(nn.Module):
    """The first two passes of `generate`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.choice = model, _Choice()

    def forward(self, **inputs: Tensor) -> Tensor:
        model = self.model
        accepted = inspect.signature(model.forward).parameters
        cache_name = "cache" if "cache" in accepted else "past_key_values"
        options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in accepted:
            options["logits_to_keep"] = 1
        if not model.config.is_encoder_decoder:
            options[cache_name] = _cache_without_windows(model)
        first = model(**inputs, **options)
        token = self.choice(first.logits)
        options[cache_name] = first[cache_name]
        if model.config.is_encoder_decoder:
            options |= {"decoder_input_ids": token, "encoder_outputs": (first.encoder_last_hidden_state,)}
        else:
            options["input_ids"] = token
        del first
        return model(**options).logits


def trace_model(model: Any, name: str, attention: str, workload: Workload, backend: Backend) -> Traces:
    """The traces of a transformers model, which stays as it is. `name` and `attention` are those of its recipe."""
    with undisturbed():
        facts = _facts(model, name)
    lengths = [facts.first_length + SPACING * step for step in range(_PREFILLS)]

    def trace(prompt_tokens: int, start_tokens: int = DECODER_START_TOKENS) -> tuple[Graph, Graph]:
        inputs = _inputs(model, facts, prompt_tokens, start_tokens)
        shapes = {id(tensor): (PROBE_BATCH, *tensor.shape[1:]) for tensor in inputs.values()}
        example = Example(_TwoSteps(model), (), inputs, name, stand_in=True, attention=attention)
        try:
            return _cut(Trace(example, Inputs((), inputs, shapes, None), workload, backend).graph())
        except NotAffine:
            raise _refusal(model, name, "its work depends on the values of its tokens") from None

    prefills, decodes = zip(*map(trace, lengths[:1] if facts.prompt == "nobody" else lengths), strict=True)
    decodes = decodes[:2]
    if facts.prompt != "decoder":
        later = [trace(length, DECODER_START_TOKENS + SPACING)[1] for length in lengths[: len(decodes)]]
        decodes = tuple(graph for pair in zip(decodes, later, strict=True) for graph in pair)
    if not have_one_structure(prefills) or not have_one_structure(decodes):
        raise _refusal(model, name, "it runs other kernels as its context grows")
    return Traces(facts, prefills, decodes)


def _refusal(model: Any, name: str, why: str) -> GpucastError:
    return GpucastError(f"gpucast cannot predict generation for {name} ({type(model).__name__}): {why}.")


def _facts(model: Any, name: str) -> Facts:
    if not hasattr(model, "can_generate"):
        raise GpucastError(f"Generation needs a transformers model, and {name} is none. Use predict for its steps.")
    if not model.can_generate():
        raise GpucastError(f"{name} ({type(model).__name__}) has no head that generates tokens. Use predict for it.")
    config, text = model.config, model.config.get_text_config(decoder=True)
    accepted = inspect.signature(model.forward).parameters
    kinds = {type(layer).__name__ for layer in _own_cache(model).layers}
    selected = getattr(text, "index_topk", None) if _INDEXED_CACHE in kinds else None
    if kinds <= {_STATE_CACHES[0], "DummyLayer"} or not {"cache", "past_key_values"} & set(accepted):
        raise _refusal(model, name, "it has only recurrent states, and no layer that caches keys and values")
    if not kinds <= {*_KNOWN_CACHES, selected and _INDEXED_CACHE}:
        raise _refusal(model, name, "its cache holds compressed states, which gpucast cannot follow")
    is_sound = model.main_input_name == "input_features" and hasattr(config, "max_source_positions")
    if model.main_input_name != "input_ids" and not (is_sound and config.is_encoder_decoder):
        raise _refusal(model, name, f"its prompt is {model.main_input_name}, which gpucast cannot make up")
    windows = _windows(model)
    # A mask is built only for a context beyond the window, and must be built in all traces or in none.
    small = [window for window in windows.values() if window <= SPACING * _PREFILLS + 1]
    positions = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 0
    return Facts(
        first_length=SPACING * (_PREFILLS + 1 if small else 1),
        prompt="nobody" if is_sound else "encoder" if config.is_encoder_decoder else "decoder",
        windows=windows,
        positions=max(positions, 0),
        has_position_table=any(
            isinstance(module, nn.Embedding)
            and ("position" in path or "wpe" in path)
            and len(module.weight) >= positions > 0
            for path, module in model.named_modules()
        ),
        experts_per_token=getattr(text, "num_experts_per_tok", None) or 0,
        has_latent_attention=bool(getattr(text, "kv_lora_rank", None)),
        selected_tokens=selected,
        recurrent_modules=_recurrent_modules(model),
    )


def _own_cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


def _cache_without_windows(model: Any) -> Any:
    """Every layer then grows in the traces, and `Growing` stops it at its window."""
    from transformers.cache_utils import DynamicLayer

    cache = _own_cache(model)
    cache.layers = [DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in cache.layers]
    return cache


def _recurrent_modules(model: Any) -> list[str]:
    """Each begins with a short convolution, which tells it from the attention that some blocks have beside it."""
    stateful = {index for index, layer in enumerate(_own_cache(model).layers) if type(layer).__name__ in _STATE_CACHES}
    return [
        path
        for path, module in model.named_modules()
        if getattr(module, "layer_idx", None) in stateful
        and any(isinstance(each, nn.Conv1d) for each in module.children())
    ]


def _windows(model: Any) -> dict[str, int]:
    layers, windows = _own_cache(model).layers, {}
    for path, module in model.named_modules():
        index = getattr(module, "layer_idx", None)
        if type(index) is int:
            # A layer that reads another's cache has none of its own.
            owner = layers[index] if index < len(layers) and type(layers[index]).__name__ != "DummyLayer" else module
            if type(window := getattr(owner, "sliding_window", None)) is int:
                windows[path] = window
    return windows


def _inputs(model: Any, facts: Facts, prompt_tokens: int, start_tokens: int) -> dict[str, Tensor]:
    def tokens(count: int) -> Tensor:
        return torch.ones(1, count, dtype=torch.long, device="meta")

    if facts.prompt == "decoder":
        return {"input_ids": tokens(prompt_tokens)}
    start = {"decoder_input_ids": tokens(start_tokens)}
    if facts.prompt == "encoder":
        return {"input_ids": tokens(prompt_tokens), **start}
    config = model.config
    return {
        "input_features": torch.empty(1, config.num_mel_bins, 2 * config.max_source_positions, device="meta"),
        **start,
    }


def _cut(graph: Graph) -> tuple[Graph, Graph]:
    """The prefill and the decode step. The second holds the weights and what it makes, but not the cache it finds."""
    choice = next(index for index, node in enumerate(graph.nodes) if node.module == "choice")
    return _part(graph, 0, choice), _part(graph, choice + 1, len(graph.nodes))


def _part(graph: Graph, start: int, end: int) -> Graph:
    part = only(graph, range(start, end))
    return replace(
        part,
        nodes=tuple(node._replace(module=node.module.partition(".")[2]) for node in part.nodes),
        storages=tuple(
            Storage(size, role, max(born - start, 0), min(dies, end - 1) - start)
            for size, role, born, dies in graph.storages
            if role == "weight" or start <= born < end
        ),
    )
