"""The bytes of each block's weights and gradients, and the whole copies of them that FSDP makes.

FSDP wraps each block. What is outside the blocks, such as the embedding and the head, belongs to the root, which stays
gathered from the start of the forward pass to the end of the backward one.
"""

from typing import NamedTuple

import numpy as np

from gpucast.graph.ir import Graph, per_graph
from gpucast.graph.lifetimes import Storages
from gpucast.parallel.partition import Stages, layers, outline

_ALL_TRAINED = 0.9  # the share of the weights' bytes with gradients, above which the rest is taken to be buffers


class Blocks(NamedTuple):
    """Each array has an entry for each layer, which is zero where the layer has no block or is on another stage."""

    weights: np.ndarray  # bytes
    gradients: np.ndarray
    root_weights: np.ndarray  # what the layer reads besides its block
    root_gradients: np.ndarray
    weight_bytes: float  # of the blocks and the root. A tied weight is in two layers, but counts once
    gradient_bytes: float
    forward: np.ndarray  # [2, layers]: the block's first and last node in that pass
    backward: np.ndarray
    last_node: int  # of the passes
    # For each gradient: the node after which it is complete, the last node of its block, its bytes and its layer.
    ready: np.ndarray

    @property
    def largest_gradient_bytes(self) -> float:
        return max(self.gradients.max(), self.gradient_bytes - self.gradients.sum())

    def of_stage(self, stages: Stages, number: int) -> "Blocks":
        own = stages.of_layer == number
        if own.all():
            return self
        return self._replace(
            weights=self.weights * own,
            gradients=self.gradients * own,
            weight_bytes=min((self.weights + self.root_weights) @ own, self.weight_bytes),
            gradient_bytes=min((self.gradients + self.root_gradients) @ own, self.gradient_bytes),
            ready=self.ready[:, own[self.ready[3]]],
        )

    def scattered_after(self, nodes: np.ndarray) -> np.ndarray:
        """Return the node at which each gradient becomes a shard, given the nodes that make the gradients."""
        ready, scattered = self.ready[:2]
        return scattered[np.searchsorted(ready, nodes).clip(max=len(ready) - 1)] if len(ready) else nodes

    def gathered(self, reduced_width: int) -> Storages:
        """Return the buffers of `fully_shard`. `reduced_width` is the bytes reduced for each byte of a gradient."""
        own = np.flatnonzero(self.weights)
        weights, gradients = self.weights[own], self.gradients[own]
        forward, (start, end) = self.forward[:, own], self.backward[:, own]
        root_bytes = max(self.weight_bytes - weights.sum(), 0)
        root_gradient_bytes = max(self.gradient_bytes - gradients.sum(), 0)
        ready, scattered, sizes = self.ready[:3]
        # A block's weights are copied out of the all-gather's buffer. The backward pass gathers one block ahead, and
        # copies a block's gradients into a buffer that lives until the next block needs one.
        beside = np.append(0, weights[:-1])
        next_end = np.maximum(np.append(self.last_node, end[:-1] - 1), end)
        runs_back = end > 0
        return Storages.joined(
            Storages.new("weight", 0, self.last_node, root_bytes),
            Storages.new("temporary", 0, forward[0, :1].sum(), root_bytes),
            Storages.new("weight", forward[0], forward[1], 2 * weights),
            Storages.new("weight", forward[1, -1:] + 1, start[-1:] - 1, weights[-1:]).where(runs_back[-1:]),
            Storages.new("weight", start, end, weights + beside).where(runs_back),
            Storages.new("temporary", ready + 1, scattered, sizes).where(ready < scattered),
            Storages.new("temporary", end, next_end, reduced_width * gradients).where(runs_back),
            Storages.new("temporary", self.last_node, self.last_node, reduced_width * root_gradient_bytes),
        )


@per_graph
def blocks_of(graph: Graph, value_bytes: int) -> Blocks:
    """`value_bytes` is the width of the weights outside the blocks, which quantising leaves as they are."""
    shape, units = outline(graph), layers(graph)
    count, last_node = len(units), int(np.count_nonzero(~shape.optimizer)) - 1
    in_blocks = units.block_share * units.repeats
    root_share = max(1 - in_blocks.sum(), 0)
    root_bytes = min(root_share * graph.parameters * value_bytes, shape.weight_bytes)
    weights = in_blocks / (in_blocks.sum() or 1) * (shape.weight_bytes - root_bytes)
    root_weights = (units.weight_share - units.block_share).clip(min=0) * units.repeats * graph.parameters * value_bytes

    def span(phase: np.ndarray) -> np.ndarray:
        nodes = np.flatnonzero(phase & units.in_block)
        first, last = np.full(count, last_node), np.zeros(count, int)
        np.minimum.at(first, units.of_node[nodes], nodes)
        np.maximum.at(last, units.of_node[nodes], nodes)
        return np.stack([np.minimum(first, last), last])

    backward = span(shape.backward)
    nodes, sizes = np.array([(each.node, each.size_bytes) for each in graph.gradients], np.int64).reshape(-1, 2).T
    layer, in_block = units.of_node[nodes], units.in_block[nodes]
    root_gradients = np.bincount(layer, sizes * ~in_block, count)
    if shape.gradient_bytes >= _ALL_TRAINED * shape.weight_bytes:  # a tied weight's gradient is in both its layers
        root_gradients = np.maximum(root_gradients, root_weights)
    return Blocks(
        weights=weights,
        gradients=np.bincount(layer, sizes * in_block, count),
        root_weights=root_weights,
        root_gradients=root_gradients,
        weight_bytes=shape.weight_bytes,
        gradient_bytes=shape.gradient_bytes,
        forward=span(shape.forward),
        backward=backward,
        last_node=last_node,
        ready=np.stack([nodes, np.where(in_block, backward[1, layer], last_node), sizes, layer]),
    )
