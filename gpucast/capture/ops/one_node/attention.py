"""Timed fused attention: over a prompt, over a cache, and backward."""

from typing import Literal

import torch

from gpucast.capture.ops.calls import Call, Spec, dense, ordered
from gpucast.capture.ops.lowering import infer
from gpucast.capture.ops.one_node.launches import Format, Launch, aten_launch, fused_launch, in_formats

aten = torch.ops.aten


def attention(
    dtype: torch.dtype,
    batch: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    queries: int,
    keys: int,
    value_dim: int = 0,
    causal: bool = False,
    window: int = 0,
    arithmetic: Format = "plain",
    cache: Literal["none", "plain", "fp8"] = "none",
    kernel: Literal["flash", "cudnn"] = "flash",
    backward: bool = False,
) -> list[Launch]:
    """Return the kernels of one call of fused attention.

    Args:
        dtype: Of the result, and of the inputs unless they have a format.
        batch: Sequences.
        heads: Of the queries.
        kv_heads: Of the keys and values.
        head_dim: The width of a query and a key.
        queries: For each sequence. They are its last positions.
        keys: For each sequence, with those of the queries' own positions.
        value_dim: The width of a value, if it is not `head_dim`.
        causal: Whether a query sees no later key.
        window: The most keys that a causal query sees; 0 is no limit.
        arithmetic: The format of the queries, and without a cache also of the keys and values.
        cache: The format of a cache, to which the new keys and values are written first.
        kernel: Which of PyTorch's operators it is most like.
        backward: The gradients of queries, keys and values, in place of the forward pass.
    """
    if causal and queries > keys:
        raise RuntimeError("causal attention needs a key for each query")
    span = min(window or keys, keys) if causal else keys
    keys_read = min(keys, span + queries - 1)
    q = _by_head(batch, heads, queries, head_dim, dtype)
    k, v = (_by_head(batch, kv_heads, keys_read, width, dtype) for width in (head_dim, value_dim or head_dim))
    launch = _call(q, k, v, causal, kernel, backward)
    if causal and not queries == keys == span:
        launch = launch._replace(kernel=launch.kernel.with_visible_pairs(span))
    stored = arithmetic if cache == "none" else cache
    formats = (arithmetic, arithmetic, stored, stored) if backward else (arithmetic, stored, stored)
    launch = in_formats(launch, dict(enumerate(formats)))
    if cache == "none":
        return [launch]
    new = [dense((batch * queries, kv_heads, x.shape[-1]), dtype) for x in (k, v)]
    return [in_formats(fused_launch("write_cache", "index", new, new), {2: cache, 3: cache}), launch]


def _by_head(batch: int, heads: int, length: int, width: int, dtype: torch.dtype) -> Spec:
    """Return a tensor laid out as a projection leaves it, with the heads of one position side by side."""
    return ordered((batch, heads, length, width), dtype, (3, 1, 2, 0))


def _call(q: Spec, k: Spec, v: Spec, causal: bool, kernel: str, backward: bool) -> Launch:
    arguments: tuple
    if kernel == "flash":
        op, arguments = aten._scaled_dot_product_flash_attention.default, (q, k, v, 0.0, causal)
    else:
        op, arguments = aten._scaled_dot_product_cudnn_attention.default, (q, k, v, None, backward, 0.0, causal)
    if not backward:
        return aten_launch(op, *arguments)
    out, logsumexp, *lengths, seed, offset, _ = infer(Call(op, arguments, ()))
    if kernel == "flash":
        op, rest = aten._scaled_dot_product_flash_attention_backward.default, (*lengths, 0.0, causal, seed, offset)
    else:
        op, rest = (
            aten._scaled_dot_product_cudnn_attention_backward.default,
            (seed, offset, None, *lengths, 0.0, causal),
        )
    return aten_launch(op, out, q, k, v, out, logsumexp, *rest, phase="backward")
