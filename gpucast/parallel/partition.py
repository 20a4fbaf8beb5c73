"""How a graph divides: into phases and buckets of gradients, into layers, and into a pipeline's stages."""

import math
import re
from dataclasses import dataclass

import numpy as np

from gpucast.errors import GpucastError
from gpucast.graph.ir import Affine, Graph, Kernel, per_graph, total

# A block is one entry of a model's list of them, such as "h.3", "layer1.0" or "stages.2.blocks.5".
_BLOCK = re.compile(r"(?:[^.]+\.)*?(?:\w*_)?\d+(?:\.(?:blocks\.|layers\.)?\d+)?(?=\.|$)")
# Only for weighing operators against each other, so that a split does not depend on the device.
_FLOPS_PER_BYTE = 50
# These are DistributedDataParallel's defaults.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


@dataclass(frozen=True)
class Outline:
    """The phases of a graph's nodes, and the totals of its weights and gradients."""

    forward: np.ndarray  # [nodes], a mask
    backward: np.ndarray
    optimizer: np.ndarray
    weight_bytes: int
    weight_tensors: int
    gradient_bytes: int
    bucket_bytes: tuple[int, ...]  # of DDP's buckets of gradients, in the order in which they fill
    conv_share: float  # of the FLOPs


@dataclass(frozen=True)
class Layers:
    of_node: np.ndarray  # [nodes]; optimizer nodes have the last layer
    weight_share: np.ndarray  # [layers], sums to 1
    repeats: float  # the weights that the layers read over those that the model has; above 1 if some are tied
    work: np.ndarray  # [layers]
    entering_bytes: tuple[Affine, ...]  # the activations that cross from earlier layers into this one or a later one
    # A model without a list of blocks has each of its layers as one.
    in_block: np.ndarray  # [nodes], a mask that leaves out the embedding, the head and the like
    block_share: np.ndarray  # [layers]: the part of `weight_share` that is in a block

    def __len__(self) -> int:
        return len(self.work)


@dataclass(frozen=True)
class Stages:
    """A graph cut into a pipeline's stages. Without a pipeline there is one."""

    of_layer: np.ndarray
    of_node: np.ndarray
    weight_share: np.ndarray  # [stages], with a copy of a tied weight on each stage that reads it


@per_graph
def outline(graph: Graph) -> Outline:
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    phases = np.array([kernel.phase for kernel in kernels], str)
    weights = [storage.size_bytes.fixed for storage in graph.storages if storage.role == "weight"]
    conv_flops = sum(kernel.flops.at(1) for kernel in kernels if kernel.kind == "conv")
    buckets = [0]
    for gradient in graph.gradients:
        if buckets[-1] >= (_BUCKET_BYTES if len(buckets) > 1 else _FIRST_BUCKET_BYTES):
            buckets.append(0)
        buckets[-1] += gradient.size_bytes
    return Outline(
        forward=phases == "forward",
        backward=phases == "backward",
        optimizer=phases == "optimizer",
        weight_bytes=sum(weights),
        weight_tensors=len(weights),
        gradient_bytes=sum(buckets),
        bucket_bytes=tuple(buckets),
        conv_share=conv_flops / max(sum(kernel.flops.at(1) for kernel in kernels), 1),
    )


def multiplies_weights(kernel: Kernel) -> bool:
    if kernel.conv:
        return kernel.conv.groups == 1
    return kernel.kind == "matmul" and kernel.gemm is not None and "bmm" not in kernel.op


def weight_count(kernel: Kernel) -> int:
    """Return the number of weights that a forward kernel reads, apart from biases and norms."""
    if "embedding" in kernel.op:
        return math.prod(kernel.inputs[0].shape)
    if kernel.conv:
        return kernel.conv.in_channels * kernel.conv.out_channels * kernel.conv.kernel_area // kernel.conv.groups
    if kernel.kind == "recurrent":
        return sum(math.prod(operand.shape) for operand in kernel.inputs[1:] if len(operand.shape) == 2)
    if not (kernel.gemm and multiplies_weights(kernel)):
        return 0
    return kernel.gemm.k.at(1) * kernel.gemm.n.at(1) * (kernel.experts.matrices if kernel.experts else 1)


def head_output(graph: Graph) -> Affine:
    """Return the bytes that the forward pass's last layer writes."""
    kernels = (graph.kernels[node.kernel] for node in reversed(graph.nodes))
    return next((k.written_bytes for k in kernels if k.phase == "forward" and multiplies_weights(k)), Affine(0))


def _result_bytes(kernel: Kernel) -> Affine:
    """This leaves out the masks, indices and statistics that a kernel also writes for its backward pass."""
    return kernel.outputs[0].size_bytes if kernel.outputs else Affine(0)


@per_graph
def layers(graph: Graph) -> Layers:
    """A layer is a block with weights, or a lone linear layer or convolution, and what follows it without any."""
    shape = outline(graph)
    kernel_of = np.array([node.kernel for node in graph.nodes], int)
    forward = np.flatnonzero(shape.forward).tolist()
    modules = [node.module for node in graph.nodes]
    numbered = {module: match[0] for module in set(modules) if (match := _BLOCK.match(module))}
    blocks = [numbered.get(module, module) for module in modules]
    weights = np.array([weight_count(kernel) for kernel in graph.kernels], float)[kernel_of] * shape.forward
    looks_up = np.array(["embedding" in kernel.op for kernel in graph.kernels], bool)[kernel_of]
    weighted = {blocks[i] for i in np.flatnonzero(weights * ~looks_up).tolist()}

    layer_of = [max(len(weighted) - 1, 0)] * len(modules)
    started: set[str] = set()
    homes: dict[str, set[int]] = {}
    for i in forward:
        if blocks[i] in weighted:
            started.add(blocks[i])
        layer_of[i] = max(len(started) - 1, 0)
        homes.setdefault(modules[i], set()).add(layer_of[i])
    # A module that runs in several layers, such as the model's own forward, says nothing about where its
    # backward nodes belong. They stay with the node before them.
    for i in np.flatnonzero(shape.backward).tolist():
        home = homes.get(modules[i], ())
        layer_of[i] = min(home) if len(home) == 1 else layer_of[i - 1]

    of_node, count = np.array(layer_of, int), max(len(weighted), 1)
    listed = weighted.intersection(numbered.values()) or weighted
    in_block = np.array([block in listed for block in blocks], bool) & ~shape.optimizer
    weights = weights + 1e-9 * shape.forward
    work = np.array([k.flops.at(1) + _FLOPS_PER_BYTE * k.written_bytes.at(1) for k in graph.kernels], float)
    last_read = {producer: layer_of[i] for i in forward for producer in graph.nodes[i].producers}
    entering: list[list[Affine]] = [[] for _ in range(count)]
    for producer, last in last_read.items():
        for layer in range(layer_of[producer] + 1, last + 1):
            entering[layer].append(_result_bytes(graph.kernels[kernel_of[producer]]))
    return Layers(
        of_node=of_node,
        weight_share=np.bincount(of_node, weights, count) / (weights.sum() or 1),
        repeats=max(weights.sum() / max(graph.parameters, 1), 1),
        work=np.bincount(of_node, work[kernel_of] * shape.forward, count),
        entering_bytes=tuple(map(total, entering)),
        in_block=in_block,
        block_share=np.bincount(of_node, weights * in_block, count) / (weights.sum() or 1),
    )


def most_stages(graph: Graph) -> int:
    """Return the most stages of a pipeline in which each has a block."""
    return max(int(np.count_nonzero(layers(graph).block_share)), 1)


@per_graph
def stages_of(graph: Graph, count: int, even: bool = False) -> Stages:
    """Return the stages of `stage_of_layer`, with their nodes and their weights."""
    units = layers(graph)
    if count == 1:
        return Stages(np.zeros(len(units), int), np.zeros(len(graph.nodes), int), np.ones(1))
    of_layer = stage_of_layer(graph, count, even)
    shares = np.minimum(np.bincount(of_layer, units.weight_share) * units.repeats, 1)
    return Stages(of_layer, of_layer[units.of_node], shares)


def stage_of_layer(graph: Graph, stages: int, even: bool = False) -> np.ndarray:
    """Return each layer's stage. A stage is whole blocks; the first also has the embedding, and the last the head.

    Args:
        graph: One rank's graph, or the whole model's.
        stages: Their number. A layer outside the blocks gets its own stage only if stages outnumber blocks.
        even: Give each stage as many blocks, as Megatron does. The default gives the busiest stage the least work.
    """
    units = layers(graph)
    if stages > len(units):
        raise GpucastError(
            f"A pipeline over {stages:,} GPUs needs at least {stages:,} layers, and this model has {len(units):,}. "
            f"Use at most {most_stages(graph):,} stages, or another strategy."
        )
    block_of_layer = np.arange(len(units))
    if stages <= most_stages(graph):
        block_of_layer = (np.cumsum(units.block_share > 0) - 1).clip(min=0)
    work = np.bincount(block_of_layer, units.work + 1)
    stage_of_block = np.arange(len(work)) * stages // len(work) if even else _balanced(work, stages)
    return stage_of_block[block_of_layer]


def _balanced(work: np.ndarray, stages: int) -> np.ndarray:
    """The last stage is filled first, since the first keeps the most micro-batches and so needs the fewest blocks."""
    amounts = work[::-1].tolist()

    def fill(limit: float) -> list[int]:
        stage, load, assigned = 0, 0.0, []
        for block, amount in enumerate(amounts):
            if block and (load + amount > limit or len(amounts) - block < stages - stage):
                stage, load = stage + 1, 0.0
            load += amount
            assigned.append(stage)
        return assigned

    low, high = work.max(), work.sum() * 1.001
    while high > low * 1.001:
        middle = (low + high) / 2
        low, high = (low, middle) if fill(middle)[-1] < stages else (middle, high)
    return stages - 1 - np.array(fill(high)[::-1])
