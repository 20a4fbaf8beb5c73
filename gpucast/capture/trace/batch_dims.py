"""The sizes of a model's inputs: which dimension is the batch, the images' side and the sequences' length."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpucast.capture.ops.calls import PROBE_BATCH, NotAffine
from gpucast.capture.trace.example import Example, Inputs
from gpucast.capture.trace.step import first_call
from gpucast.capture.trace.structural_copy import map_tensors, tensors_in
from gpucast.capture.trace.values import tiled
from gpucast.errors import GpucastError

MAX_LISTED_IMAGES = 4096

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_PAIR_MASKS = {"mask", "attn_mask", "src_mask", "tgt_mask", "memory_mask", "causal_mask"}
_REMEDY = "Set batch_dim to name another."

_SEQUENCES = ("input_ids", "inputs_embeds", "decoder_input_ids")  # as transformers names them


@dataclass(frozen=True)
class Batching:
    example: Example
    size: int  # the example's own batch
    dims: dict[int, int]  # the batch dimension of each tensor that has one, by its id
    fixed: str = ""  # why the inputs cannot be resized, if they cannot
    warnings: tuple[str, ...] = ()

    def at(self, batch: int | None) -> Inputs:
        """The inputs at `batch`, or at the probe batch for None."""
        args, kwargs = self.example.args, self.example.kwargs
        listed = _is_image_list(_first_input(self.example))
        if batch is None and (self.fixed or listed or self.example.fixed_batch):
            raise NotAffine
        if self.fixed and batch != self.size:
            raise GpucastError(self.fixed)
        if listed and batch and batch != self.size:
            args = tuple(self._repeat(value, batch) for value in args)
            kwargs = {name: self._repeat(value, batch) for name, value in kwargs.items()}
        shapes = {}
        for tensor in _all_tensors((args, kwargs)):
            shape = [] if tensor.is_nested else list(tensor.shape)
            if id(tensor) in self.dims:
                shape[self.dims[id(tensor)]] = batch or PROBE_BATCH
            shapes[id(tensor)] = tuple(shape)
        return Inputs(args, kwargs, shapes, batch)

    def _repeat(self, value: Any, batch: int) -> Any:
        if batch > MAX_LISTED_IMAGES:
            raise GpucastError(f"A batch that is a list holds at most {MAX_LISTED_IMAGES:,} images.")
        if type(value) is not list or len(value) != self.size:
            return value
        return [map_tensors(Tensor.detach, item) for item in itertools.islice(itertools.cycle(value), batch)]

    def resizing_warnings(self) -> tuple[str, ...]:
        """Return the warnings that apply to these inputs at any batch but their own."""
        others = [x for x in _all_tensors((self.example.args, self.example.kwargs)) if id(x) not in self.dims]
        indices = [x for x in others if x.dtype in (torch.int32, torch.int64) and x.dim() and len(x) > 1]
        if self.example.stand_in or not self.dims or not indices:
            return ()
        return (f"The input of shape {_shown(indices[0])} has no batch dimension, and keeps its size at any batch.",)


def inputs_batch(example: Example) -> int:
    """Return the batch of a model's example inputs."""
    return find_batch(example).size


def with_batch(example: Example, batch: int, change: Callable[[Tensor], Tensor]) -> tuple[tuple, dict]:
    """Real inputs of `batch` samples, for which the example's are repeated or cut. `change` gets each tensor."""
    inputs = find_batch(example).at(batch)
    return map_tensors(lambda tensor: change(tiled(tensor, inputs.shapes[id(tensor)])), (inputs.args, inputs.kwargs))


def find_batch(example: Example) -> Batching:
    first, tensors = _first_input(example), _all_tensors((example.args, example.kwargs))
    if _is_image_list(first):
        return Batching(example, len(first), {})
    for value in (*example.args, *example.kwargs.values()):
        if isinstance(value, PackedSequence):
            size = int(value.batch_sizes[0])
            return Batching(example, size, {}, f"A packed sequence cannot be resized: its batch is {size}.")
    lead = next((x for x in tensors if not x.is_nested and x.dim() and len(x)), None)
    if lead is None:
        return Batching(example, 1, {}, "The inputs hold no tensor with a batch dimension, so batch cannot be set.")
    if example.fixed_batch:
        return Batching(example, len(lead), {})
    if example.stand_in:
        return Batching(example, len(lead), {id(x): 0 for x in tensors if x.shape[:1] == lead.shape[:1]})
    if graph := _graph_batching(example, lead, tensors):
        return graph
    if example.batch_dim is not None:
        if not -lead.dim() <= example.batch_dim < lead.dim():
            raise GpucastError(f"batch_dim is {example.batch_dim}, but the first input has shape {_shown(lead)}.")
        return _along(example, lead, example.batch_dim % lead.dim(), tensors)
    dim, subject = _observed_dim(example, lead, tensors), f"the first input ({_shown(lead)})"
    if dim is None:
        fact = f"The model takes {subject} as one sample, without a batch dimension"
        return Batching(example, 1, {}, f"{fact}, so batch cannot be set.", (f"{fact}.",))
    if not dim and _hides_sequence_first_layers(example):
        note = f"Dimension 0 of {subject} was taken as the batch, though some layers take sequences first. {_REMEDY}"
        return _along(example, lead, 0, tensors, (note,))
    note = f"The model takes sequences first, so dimension 1 of {subject} was taken as the batch. {_REMEDY}"
    return _along(example, lead, dim, tensors, (note,) if dim else ())


def _along(example: Example, lead: Tensor, dim: int, tensors: list[Tensor], warnings: tuple[str, ...] = ()) -> Batching:
    """The batch is `dim` of the leading tensor. Another has it in the same place, or else in front."""
    size = lead.shape[dim]
    if len(tensors) == 1:
        return Batching(example, size, {id(lead): dim}, warnings=warnings)
    states, masks = _state_shapes(example, size), _mask_dims(example)
    dims = {id(lead): dim}
    for tensor in tensors:
        if tensor is lead or tensor.is_nested or tensor.layout != torch.strided:
            continue
        is_state = tensor.shape in states and tensor.shape != lead.shape
        places = masks.get(id(tensor), (1,) if is_state else (dim, 0))
        dims |= {id(tensor): place for place in reversed(places) if tensor.shape[place : place + 1] == (size,)}
    return Batching(example, size, dims, warnings=warnings)


def _state_shapes(example: Example, batch: int) -> set[tuple[int, ...]]:
    """The states of recurrent layers, whose batch is their second dimension even with `batch_first`."""
    layers = [each for each in example.layers if isinstance(each, nn.RNNBase)]
    return {
        (each.num_layers * (1 + each.bidirectional), batch, width)
        for each in layers
        for width in (each.hidden_size, each.proj_size)
    }


def _mask_dims(example: Example) -> dict[int, tuple[int, ...]]:
    """Return the batch dimensions of attention masks, by id. Shapes cannot tell them if the batch equals the length."""
    if not any(isinstance(each, nn.MultiheadAttention) for each in example.layers):
        return {}
    named = dict(example.kwargs)
    with contextlib.suppress(TypeError, ValueError):
        named |= inspect.signature(example.module.forward).bind_partial(*example.args).arguments
    square = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.shape == x.shape[:1] * 2}
    over_pairs: dict[int, tuple[int, ...]] = {id(x): () for name, x in square.items() if name in _PAIR_MASKS}
    return over_pairs | {id(x): (0,) for name, x in square.items() if name.endswith("padding_mask")}


def _observed_dim(example: Example, lead: Tensor, tensors: list[Tensor]) -> int | None:
    """Return the batch dimension of `lead`, or None, going by what the first telling layer is given."""

    def can_tell(layer: nn.Module) -> bool:
        if isinstance(layer, _SEQUENCE_LAYERS):
            return not layer.batch_first or (lead.dim() == 2 and lead.is_floating_point())
        return isinstance(layer, nn.RNNCellBase) or (isinstance(layer, nn.Conv2d) and lead.dim() == 3)

    def batch_seen(length: int) -> int | None:
        """By that layer, when `lead` has this length. 0 if it gets `lead` as one sample, and None if it is not run."""
        layer, x = first_call(example, _along(example, lead, 0, tensors).at(length), can_tell) or (None, None)
        if isinstance(x, PackedSequence):
            return int(x.batch_sizes[0])
        if isinstance(layer, _SEQUENCE_LAYERS):
            return x.shape[not layer.batch_first] if x.dim() == 3 else 0 if len(x) == length else None
        if isinstance(layer, nn.RNNCellBase):
            return len(x) if x.dim() == 2 else None
        return 0 if layer is not None and x.shape == lead.shape else None

    seen = batch_seen(len(lead)) if any(map(can_tell, example.layers)) else None
    if seen == 0:
        return None
    if lead.shape[1:2] != (seen,):
        return 0
    if seen != len(lead):
        return 1
    return 0 if batch_seen(len(lead) + 1) == len(lead) + 1 else 1  # a tie, which a change of size breaks


def _hides_sequence_first_layers(example: Example) -> bool:
    """Return whether a scripted layer takes sequences first, since calls inside TorchScript cannot be watched."""
    scripted = (each for each in example.layers if isinstance(each, torch.jit.ScriptModule))
    return any(not getattr(each, "batch_first", True) for each in scripted)


def _graph_batching(example: Example, lead: Tensor, tensors: list[Tensor]) -> Batching | None:
    """Edges name nodes by their index, so a graph cannot be stretched like a batch of samples."""
    fixed = "A graph cannot be resized, and its batch is {}. To ask about another batch, give a graph of that size."
    if hasattr(type(first := _first_input(example)), "stores"):  # PyTorch Geometric's
        size = getattr(first, "num_graphs", 1)
        return Batching(example, size, {}, fixed.format(size))
    passes_messages = any(hasattr(kind, "propagate") for kind in set(map(type, example.layers)))

    def is_edges(x: Tensor) -> bool:
        is_pairs = x.dtype in (torch.int32, torch.int64) and x.dim() == 2 and len(x) == 2
        return is_pairs and (passes_messages or (x is not lead and len(lead) != 2 and lead.dim() == 2))

    def is_adjacency(x: Tensor) -> bool:
        return x.layout != torch.strided and not x.is_nested and x.shape[-1] == len(lead)

    if not any(is_edges(x) or is_adjacency(x) for x in tensors) and lead.layout == torch.strided:
        return None
    note = f"The inputs were taken as one graph, and its {len(lead):,} nodes as the batch."
    return Batching(example, len(lead), {}, fixed.format(len(lead)), (note,))


def _first_input(example: Example) -> Any:
    return next(itertools.chain(example.args, example.kwargs.values()), None)


def _is_image_list(value: Any) -> bool:
    """Return whether `value` is a list of images, which is how detection models take a batch."""
    return type(value) is list and bool(value) and all(isinstance(x, Tensor) and x.dim() == 3 == len(x) for x in value)


def _all_tensors(value: Any) -> list[Tensor]:
    """Return each tensor once: those of `tensors_in` in their order, and then those that lie deeper."""
    found = {id(tensor): tensor for tensor in tensors_in(value)}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), value)
    return list(found.values())


def _shown(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))


def image_side(example: Example) -> int | None:
    """The width of the first input, if that is a batch of images or of videos."""
    image = _leading(example, ("pixel_values",))
    is_listed = bool(example.args) and type(example.args[0]) is list
    is_image = image is not None and image.is_floating_point() and image.dim() + is_listed >= 4
    return example.size or (image.shape[-1] if image is not None and is_image else None)


def tokens_per_sample(batching: Batching) -> int | None:
    """The length of the first input, if that is a batch of token ids."""
    text = _leading(batching.example, _SEQUENCES)
    if text is None or text.dim() < 2:
        return None
    is_named = any(text is batching.example.kwargs.get(name) for name in _SEQUENCES)
    if not is_named and (text.dim() > 2 or text.is_floating_point()):
        return None
    return text.shape[0 if batching.dims.get(id(text)) == 1 else 1]


def _leading(example: Example, names: tuple[str, ...]) -> Tensor | None:
    named = [example.kwargs.get(name) for name in names]
    return next((x for x in tensors_in((named, example.args, example.kwargs)) if not x.is_nested), None)
