"""The attention layers of a decode step: what each one caches, and the kernels that a serving engine runs for it."""

import math
from collections import defaultdict
from typing import NamedTuple

from gpucast.graph.generation.lengths import Growing
from gpucast.graph.ir import Affine, Gemm, Graph, Kernel, Operand, element_bytes, total
from gpucast.graph.transforms.edit import Edit
from gpucast.graph.transforms.library_kernels import library_kernel

PAGED_ATTENTION = "aten._scaled_dot_product_flash_attention"  # the network has learnt all engines' under this name
FP8 = "float8_e4m3fn"
_INDEX_SCALE_BYTES = 4  # an engine keeps an indexer's key in fp8, with a scale


class Formats(NamedTuple):
    """The dtypes of an attention kernel."""

    model: str
    cache: str
    queries: str  # and so of its arithmetic


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    window: int | None  # the most keys that a query sees
    cached_widths: tuple[int, ...]  # of what each key-value head keeps of a token; none if it reads another's cache
    is_latent: bool  # all heads share one compressed vector, from which a layer with weights makes keys and values
    selected: int | None = None  # the most keys that an indexer chooses for a query, from a cache that stays whole
    is_indexer: bool = False  # it only scores the keys, for another layer

    def shared_among(self, gpus: int) -> "AttentionLayer":
        """One GPU's heads. A key-value head, and so a latent vector, is never divided. Nor is an indexer."""
        if self.is_indexer:
            return self
        return self._replace(heads=-(-self.heads // gpus), kv_heads=-(-self.kv_heads // gpus))

    def cached_bytes(self, context: float, dtype: str, serves: bool, kept_share: float = 0) -> float:
        """Of one request, in a cache of `dtype`. An engine may keep `kept_share` of the context beyond a window."""
        values = (1 if self.is_latent else self.kv_heads) * sum(self.cached_widths)
        token_bytes = values + _INDEX_SCALE_BYTES if self.is_indexer and serves else values * element_bytes(dtype)
        return token_bytes * max(min(context, self.window or context), kept_share * context)

    def decode_kernel(self, context: int, formats: Formats) -> Kernel:
        """Over a latent cache, the weights are absorbed into the queries, and all heads are rows of one product."""
        keys = min(context, self.window or self.selected or context)
        if not (self.is_latent or self.is_indexer):
            return _attention(self, 1, keys, keys, formats)
        kernel = _attention(self._absorbed()._replace(heads=1), self.heads, keys, self.heads * keys, self._own(formats))
        return kernel._replace(read_bytes=total(each.size_bytes for each in kernel.inputs[:2]))  # values are keys too

    def prefill_kernel(self, tokens: int, formats: Formats) -> Kernel:
        span = min(self.window or self.selected or tokens, tokens)
        if span == tokens:
            return _attention(self, tokens, tokens, tokens**2, self._own(formats))._replace(causal=True)
        # Each query has a selection of its own, so the keys cannot be expanded once for all.
        layer = self._absorbed() if self.selected and self.is_latent else self
        return _attention(layer, tokens, tokens, span * (span + 1) // 2 + (tokens - span) * span, formats)

    def write_kernel(self, tokens: int, formats: Formats) -> Kernel:
        """Puts new keys and values into their pages."""
        heads, widths = 1 if self.is_latent else self.kv_heads, self.cached_widths or (self.key_width,)
        new = [Operand((tokens, heads, width), 0, formats.model, "contiguous") for width in widths]
        return library_kernel(
            "fused.write_cache", "index", "forward", new, [x._replace(dtype=formats.cache) for x in new]
        )

    def _absorbed(self) -> "AttentionLayer":
        value_width = self.value_width if self.is_indexer else max(self.cached_widths)
        return self._replace(kv_heads=1, key_width=sum(self.cached_widths), value_width=value_width)

    def _own(self, formats: Formats) -> Formats:
        return formats._replace(cache=FP8) if self.is_indexer else formats


def _attention(layer: AttentionLayer, queries: int, keys: int, pairs: int, formats: Formats) -> Kernel:
    """As `op:attention` spells it. `pairs` are those of a query and a key, in each head."""

    def by_head(heads: int, length: int, width: int, dtype: str) -> Operand:
        return Operand((1, heads, length, width), 0, dtype, "contiguous" if 1 in (heads, length) else "strided")

    inputs = (
        by_head(layer.heads, queries, layer.key_width, formats.queries),
        *(by_head(layer.kv_heads, keys, width, formats.cache) for width in (layer.key_width, layer.value_width)),
    )
    outputs = (
        by_head(layer.heads, queries, layer.value_width, formats.model),
        Operand((1, layer.heads, queries), 0, "float32", "contiguous"),
        *(Operand(shape, None, "uint64", "contiguous") for shape in ((2,), ())),  # the state of its dropout
        Operand((0,), None, formats.model, "contiguous"),
    )
    return Kernel(
        op=PAGED_ATTENTION,
        kind="attention",
        phase="forward",
        dtype=formats.queries,
        inputs=inputs,
        outputs=outputs,
        flops=Affine(0, 2 * layer.heads * pairs * (layer.key_width + layer.value_width)),
        read_bytes=total(each.size_bytes for each in inputs),
        written_bytes=total(each.size_bytes for each in outputs),
        gemm=Gemm(Affine(0, layer.heads), Affine(queries), Affine(-(-pairs // queries)), Affine(layer.key_width)),
    )


def attention_layers(decode: Growing, selected: int | None = None) -> dict[str, AttentionLayer]:
    """By module, in their order. They are found by what grows with the context, whatever the model calls them.

    In a model with indexers, the other layers attend only to the `selected` tokens that those score highest.
    """
    graph, layers = decode.structure, {}
    for module, members in _growing_nodes(decode).items():
        kernels = [graph.kernels[graph.nodes[index].kernel] for index in members]
        first, *_, last = [kernel for kernel in kernels if _mixes_tokens(kernel)] * 2
        assert first.gemm
        heads, key_width = first.gemm.groups.at(1) * first.gemm.m.at(1), first.gemm.k.at(1)
        if any(kernel.op == "aten.topk" for kernel in kernels):
            layers[module] = AttentionLayer(heads, 1, key_width, 1, None, (key_width,), False, is_indexer=True)
            continue
        # The cache is what is joined to the new token before anything else has grown.
        cached = [
            kernel.outputs[0].shape
            for index, kernel in zip(members, kernels, strict=True)
            if kernel.kind == "concat" and not any(decode.grows[each] for each in graph.nodes[index].producers)
        ]
        is_latent = any(map(_expands_cache, kernels))
        kv_heads = math.prod((cached[0] if cached else first.inputs[1].shape)[:-2])
        layers[module] = AttentionLayer(
            heads=heads,
            kv_heads=heads if is_latent else kv_heads,
            key_width=key_width,
            value_width=last.outputs[0].shape[-1],
            window=decode.window_of(module),
            cached_widths=tuple(shape[-1] for shape in cached),
            is_latent=is_latent,
            selected=selected,
        )
    return layers


def cross_cache_bytes(decode: Growing) -> int:
    """The keys and values of an encoder's output that a request keeps: what attention reads that does not grow."""
    graph, size_bytes = decode.structure, 0
    for node, grows in zip(graph.nodes, decode.grows, strict=True):
        kernel = graph.kernels[node.kernel]
        if not grows and _mixes_tokens(kernel):
            read = kernel.inputs[1:3] if kernel.kind == "attention" else kernel.inputs[-1:]
            size_bytes += sum(each.values.per_sample * element_bytes(each.dtype) for each in read)
    return size_bytes


def paged(decode: Growing, layers: dict[str, AttentionLayer]) -> Graph:
    """One token's step, in which a single kernel stands for each layer's attention over a cache that is in place.

    Masks, copies of the cache and repeats of its heads are gone. No size depends on the context any more.
    """
    graph = decode.at(1)
    edit, gone = Edit(graph), {index for index, grows in enumerate(decode.grows) if grows}
    for module, members in _growing_nodes(decode).items():
        # A layer that expands a latent cache runs on the new token alone.
        expansions = [index for index in members if _expands_cache(edit.kernel(index))]
        merged = [index for index in members if index > max(expansions, default=-1)]
        dtype = edit.kernel(members[-1]).outputs[0].dtype
        edit.merge(merged, _attention(layers[module], 1, 1, 1, Formats(dtype, dtype, dtype)), members[-1])
        gone -= {*expansions, *merged}
    # The GPUs that share a layer each run its indexer whole, so the split must not follow that result into the layer.
    scores = {
        index for module, members in _growing_nodes(decode).items() if layers[module].is_indexer for index in members
    }
    for index, node in enumerate(edit.nodes if scores else ()):
        if index not in scores and not scores.isdisjoint(node.producers):
            edit.replace(index, edit.kernel(index), set(node.producers) - scores)
    for index in gone:
        edit.remove(index)
    edit.storages = [storage for storage in edit.storages if storage.role == "weight" or not decode.grows[storage.born]]
    return edit.finish()


def _growing_nodes(decode: Growing) -> dict[str, list[int]]:
    """Those of each attention module, and of the layers within it."""
    graph = decode.structure
    growing = [(index, node) for index, node in enumerate(graph.nodes) if decode.grows[index]]
    owners = {node.module for _, node in growing if _mixes_tokens(graph.kernels[node.kernel])}
    found = defaultdict(list)
    for index, node in growing:
        if owner := next((each for each in (node.module, node.module.rpartition(".")[0]) if each in owners), None):
            found[owner].append(index)
    return found


def _mixes_tokens(kernel: Kernel) -> bool:
    """Fused attention, or one of the two products of explicit attention, in which neither factor is a weight."""
    return kernel.kind == "attention" or (
        kernel.kind == "matmul" and all(each.batch_dim is not None for each in kernel.inputs[-2:])
    )


def _expands_cache(kernel: Kernel) -> bool:
    """For a kernel that grows with the context."""
    return kernel.kind == "matmul" and not _mixes_tokens(kernel)
