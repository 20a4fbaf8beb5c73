"""The models of transformers under a flash-attention library, which is the only fused attention that some have.

PyTorch's own kernels take no sinks and no soft cap, so transformers runs gpt-oss, Gemma 2 and their like eagerly
unless such a library is chosen. Its kernel does the work of PyTorch's, and skips the keys outside a sliding window.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gpucast.capture.prepare.layers import attention_layers, transformers_models
from gpucast.errors import GpucastError

# transformers builds no mask for a name that it does not know. It would look for a library if this held "flash".
_IMPLEMENTATION = "gpucast_fused"
_tracing = threading.local()


def fuse_attention(module: nn.Module, without_masks: bool = False) -> None:
    """Switch each eager model of transformers in `module` to a fused kernel, if its class can take one.

    With `without_masks`, switch every model that can run as under flash-attn, which needs no mask for a window.
    """
    for outermost in transformers_models(module):
        import transformers

        transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
        for model in outermost.modules():
            if not isinstance(model, transformers.PreTrainedModel):
                continue
            is_flash = without_masks and model._supports_flash_attn
            if (is_flash or model.config._attn_implementation == "eager") and model._can_set_attn_implementation():
                other = _IMPLEMENTATION if model._supports_flash_attn else "eager"
                fused = "sdpa" if model._supports_sdpa and not is_flash else other
                model.config._attn_implementation = {"": fused}  # a plain name would reach the nested configs too


def has_eager_attention(module: nn.Module) -> bool:
    """Return whether a model of transformers in `module` spells out its attention, or that of its text tower."""
    return any(
        model.config.get_text_config()._attn_implementation == "eager" and attention_layers(model)
        for model in transformers_models(module)
    )


@contextmanager
def noting_windows() -> Iterator[dict[nn.Module, int]]:
    """Collect, for each layer that this thread runs with a sliding window, the most keys that a query sees."""
    _tracing.windows = {}
    try:
        yield _tracing.windows
    finally:
        del _tracing.windows


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    window = options.get("sliding_window")
    if not hasattr(_tracing, "windows"):
        if (window and window < key.shape[2]) or any(options.get(name) is not None for name in ("s_aux", "softcap")):
            raise GpucastError(
                f"A crawl cannot fuse {type(layer).__name__} without a mask, since PyTorch's kernels take no window, "
                "sinks or soft cap. Set attention to explicit."
            )
    elif window:
        _tracing.windows[layer] = window if getattr(layer, "is_causal", True) else 2 * window - 1
    kept = {name: options[name] for name in ("dropout", "scaling", "is_causal") if name in options}
    return sdpa_attention_forward(layer, query, key, value, mask, **kept)
