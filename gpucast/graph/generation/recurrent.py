"""Layers that keep a state of fixed size in place of a growing cache, such as Mamba and linear attention."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gpucast.graph.generation.attention import Formats
from gpucast.graph.ir import Graph, Kernel, Operand, Storage
from gpucast.graph.transforms.edit import Edit
from gpucast.graph.transforms.library_kernels import (
    SCAN_ACTIVATION_PASSES,
    SCAN_CHUNK_TOKENS,
    SCAN_STATE_PASSES,
    library_kernel,
)


class RecurrentLayer(NamedTuple):
    """It has the methods by which an `AttentionLayer` is priced."""

    width: int  # of its result for a token
    state_values: int  # of one request, with the last inputs of its convolution
    state_bytes: int

    def shared_among(self, gpus: int) -> "RecurrentLayer":
        return RecurrentLayer(*(-(-size // gpus) for size in self))

    def cached_bytes(self, context: float, dtype: str, serves: bool, kept_share: float = 0) -> float:
        return self.state_bytes

    def decode_kernel(self, context: int, formats: Formats) -> Kernel:
        return _pass_over(self.state_bytes // 2, formats)

    def prefill_kernel(self, tokens: int, formats: Formats) -> Kernel:
        values = SCAN_ACTIVATION_PASSES * self.width + SCAN_STATE_PASSES * self.state_values // SCAN_CHUNK_TOKENS
        return _pass_over(tokens * values // 2, formats)

    def write_kernel(self, tokens: int, formats: Formats) -> Kernel:
        """The convolution, which also keeps its last inputs."""
        return _pass_over(tokens * self.width, formats)


def recurrent_layers(decode: Graph, modules: Sequence[str]) -> dict[str, RecurrentLayer]:
    """By module. A layer's state is what a decode step overwrites, where that is larger than a token's result."""
    layers = {}
    for module, members in _members(decode, modules).items():
        kernels = [decode.kernels[decode.nodes[index].kernel] for index in members]
        width = list(filter(_is_projection, kernels))[-1].inputs[-2].values.per_sample
        written = {kernel.outputs[0]._replace(layout="contiguous") for kernel in kernels if kernel.op == "aten.copy_"}
        states = [each for each in written if each.values.per_sample > width]
        layers[module] = RecurrentLayer(
            width, sum(each.values.per_sample for each in states), sum(each.size_bytes.per_sample for each in states)
        )
    return layers


def without_states(graph: Graph, modules: Sequence[str]) -> Graph:
    """One token's step, in which one kernel stands for all between a recurrent layer's projections.

    What that does to the state is priced apart, as attention is, since a prompt's tokens share one state.
    """
    if not modules:
        return graph
    edit, merged = Edit(graph), set()
    for members in _members(graph, modules).values():
        projections = [index for index in members if _is_projection(edit.kernel(index))]
        for before, after in itertools.pairwise(projections):
            if between := [index for index in members if before < index < after]:
                sources = sorted({each for index in between for each in graph.nodes[index].producers} & {*projections})
                inputs, result = [edit.kernel(each).outputs[0] for each in sources], edit.kernel(after).inputs[-2]
                kernel = library_kernel("fused.silu_mul", "elementwise", "forward", inputs or [result], [result])
                edit.merge(between, kernel, between[-1])
                edit.storages.append(Storage(result.size_bytes, "activation", between[-1], after))
                merged.update(between)
    traced, added = edit.storages[: len(graph.storages)], edit.storages[len(graph.storages) :]
    edit.storages = [each for each in traced if each.role == "weight" or each.born not in merged] + added
    return edit.finish()


def _members(graph: Graph, modules: Sequence[str]) -> dict[str, list[int]]:
    """The nodes of each module and of the layers within it."""
    found: dict[str, list[int]] = {module: [] for module in modules}
    for index, node in enumerate(graph.nodes):
        for owner in (node.module, node.module.rpartition(".")[0]):
            found.get(owner, []).append(index)
    return found


def _is_projection(kernel: Kernel) -> bool:
    return kernel.kind == "matmul" and kernel.inputs[-1].batch_dim is None


def _pass_over(values: int, formats: Formats) -> Kernel:
    """A kernel that reads and writes so many 16-bit values for each request."""
    operand = Operand((1, values), 0, formats.model, "contiguous")
    return library_kernel("fused.silu_mul", "elementwise", "forward", [operand], [operand])
