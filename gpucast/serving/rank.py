"""What one GPU holds and runs: the traced steps under transformers, and their rewritten parts under an engine."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from gpucast.generation import Generation
from gpucast.graph.generation.attention import AttentionLayer, Formats, attention_layers, cross_cache_bytes, paged
from gpucast.graph.generation.engine import as_served, chain, only, sampling
from gpucast.graph.generation.experts import fullest_share, with_routed_rows, with_whole_experts
from gpucast.graph.generation.lengths import Growing
from gpucast.graph.generation.recurrent import RecurrentLayer, recurrent_layers, without_states
from gpucast.graph.generation.traces import DECODER_START_TOKENS, Traces
from gpucast.graph.ir import Graph, Kernel, element_bytes
from gpucast.graph.lifetimes import Lifetimes
from gpucast.graph.quantisation import Method, Quantisation, Runtime
from gpucast.graph.transforms.quantise import quantise_weights, schemes_in
from gpucast.graph.transforms.tensor import check_tensor_degree, tensor_warnings
from gpucast.parallel.axes import rank_graph
from gpucast.serving.parts import StepPart
from gpucast.workload import Workload

Mixer = AttentionLayer | RecurrentLayer  # a layer that mixes a request's tokens


class RankConfig(NamedTuple):
    """All that decides a rank's graphs, besides the model."""

    tensor: int  # GPUs that share each matmul
    quantisation: Quantisation | None
    runtime: Runtime
    cache_dtype: str
    attention_replicas: int = 1  # GPUs that each hold all but the experts, for requests of their own
    whole_experts: bool = False  # each GPU holds some experts whole, in place of a share of each
    kept_share: float = 0.0  # of the context, which a layer caches even beyond its window

    @property
    def gpus(self) -> int:
        return self.tensor * self.attention_replicas


class Vision(NamedTuple):
    """What one image adds to a prompt."""

    tokens: int
    tower: StepPart


class TokenStep:
    """The whole model's decode step, and what is read from it. `source_tokens` are those of an encoder's prompt."""

    def __init__(self, traces: Traces, source_tokens: int, vision: Callable[[], Vision]) -> None:
        self.traces, self.facts, self._vision = traces, traces.facts, vision
        self.decode = traces.decode(source_tokens)
        self.layers = attention_layers(self.decode, self.facts.selected_tokens)
        self.recurrent = recurrent_layers(self.decode.structure, self.facts.recurrent_modules)
        self.cross_cache_bytes = cross_cache_bytes(self.decode) if self.facts.prompt != "decoder" else 0
        graph = self.decode.structure
        logits = graph.kernels[graph.nodes[_head_start(graph)].kernel].outputs[0]
        self.vocabulary, self.dtype = logits.shape[-1], logits.dtype
        self.has_experts = any(kernel.experts for kernel in graph.kernels)

    @cached_property
    def paged(self) -> Graph:
        return with_routed_rows(
            without_states(paged(self.decode, self.layers), self.facts.recurrent_modules), self.facts.experts_per_token
        )

    @cached_property
    def vision(self) -> Vision:
        """It is traced when a question first has images."""
        return self._vision()

    @cached_property
    def expert_kernels(self) -> list[Kernel]:
        """The grouped matmul of each node that is one."""
        return _expert_kernels(self.paged)

    def prompt_tokens(self, generation: Generation) -> int:
        return 0 if self.facts.prompt == "nobody" else generation.prompt_tokens

    def context(self, prompt_tokens: float, output_tokens: float) -> float:
        """The tokens in a request's cache, once so many have been generated."""
        return (prompt_tokens if self.facts.prompt == "decoder" else DECODER_START_TOKENS) + output_tokens


class Rank(ABC):
    def __init__(self, step: TokenStep, config: RankConfig) -> None:
        self.step, self.config = step, config
        self._workload = Workload(
            gpus=config.tensor, tensor_parallel=config.tensor, fused_kernels=config.runtime.serves
        )
        self.warnings: list[str] = []
        if config.tensor > 1:
            check_tensor_degree(step.paged, self._workload)
            self.warnings = tensor_warnings(step.paged, config.tensor)
        mixers: dict[str, Mixer] = {**step.layers, **step.recurrent}
        self.layers = tuple((module, layer.shared_among(config.tensor)) for module, layer in mixers.items())
        self.kinds = Counter(layer for _, layer in self.layers)
        self.schemes = schemes_in(step.paged, config.quantisation, config.runtime)
        self._prefill_lifetimes: dict[int, Lifetimes] = {}

    @property
    def method(self) -> Method | None:
        """How most of the quantised weights are multiplied. None if there are none."""
        return self.config.runtime.method(self.schemes[0]) if self.schemes else None

    @cached_property
    def for_prompts(self) -> Self:
        """The rank with the kernels that a prefill takes, which never has few rows."""
        runtime = self.config.runtime
        if not runtime.few_rows:
            return self
        return type(self)(self.step, self.config._replace(runtime=runtime._replace(few_rows=False)))

    @property
    @abstractmethod
    def token_graph(self) -> Graph:
        """A decode step of this rank, with its storages."""

    @cached_property
    def weight_bytes(self) -> int:
        return sum(storage.size_bytes.fixed for storage in self.token_graph.storages if storage.role == "weight")

    def cache_bytes(self, context: float) -> float:
        """Of one request that has this many tokens in its cache, on average over the GPUs."""
        config = self.config
        formats = config.cache_dtype, config.runtime.serves, config.kept_share
        own_bytes = sum(layer.cached_bytes(context, *formats) * count for layer, count in self.kinds.items())
        return (own_bytes + self.step.cross_cache_bytes / config.tensor) / config.attention_replicas

    @cached_property
    def prefill(self) -> StepPart:
        """The traced pass over a batch of prompts, up to the logits of their last tokens."""
        return StepPart.of(self._prefill, is_prefill=True)

    def prefill_bytes(self, batch: int, prompt_tokens: int) -> int:
        """The peak of `prefill` beyond the weights, with the cache that it has made by then."""
        if prompt_tokens not in self._prefill_lifetimes:
            self._prefill_lifetimes[prompt_tokens] = _beyond_weights(self._prefill.at(prompt_tokens))
        return self._prefill_lifetimes[prompt_tokens].peak(batch).allocated_bytes

    def sampling(self, greedy: bool) -> StepPart:
        return _sampling(self.step.vocabulary, self.step.dtype, greedy)

    @cached_property
    def _prefill(self) -> Growing:
        return self.step.traces.prefill.transformed(self.for_prompts._own_share)

    def _own_share(self, graph: Graph) -> Graph:
        graph, quantisation = rank_graph(graph, self._workload), self.config.quantisation
        return quantise_weights(graph, quantisation, self.config.runtime) if quantisation else graph


class EagerRank(Rank):
    """transformers' `generate`, which runs what was traced."""

    @property
    def token_graph(self) -> Graph:
        return self._decode.traces[0]

    @cached_property
    def decode(self) -> StepPart:
        return StepPart.of(self._decode)

    @cached_property
    def head(self) -> StepPart:
        graph = self.token_graph
        return StepPart(only(graph, range(_head_start(graph), len(graph.nodes))))

    def decode_bytes(self, batch: int, context: int) -> int:
        """The peak of a decode step beyond the weights and the cache. Each layer's cache is copied as it grows."""
        if context not in self._decode_lifetimes:
            graph = self._decode.at(context)
            last, windows = len(graph.nodes) - 1, self._decode.window_of
            storages = []
            for storage in graph.storages:
                node = graph.nodes[storage.born]
                if self._decode.grows[storage.born] and storage.role != "weight":
                    size_bytes = storage.size_bytes.times(min((windows(node.module) or context) / context, 1))
                    is_cache = storage.dies == last and graph.kernels[node.kernel].kind == "concat"
                    storage = storage._replace(size_bytes=size_bytes, dies=storage.born if is_cache else storage.dies)
                storages.append(storage)
            self._decode_lifetimes[context] = _beyond_weights(replace(graph, storages=tuple(storages)))
        return self._decode_lifetimes[context].peak(batch).allocated_bytes

    @cached_property
    def _decode(self) -> Growing:
        return self.step.decode.transformed(self._own_share)

    @cached_property
    def _decode_lifetimes(self) -> dict[int, Lifetimes]:
        return {}


class ServedRank(Rank):
    """A serving engine lays a step's tokens end to end, whichever requests they belong to.

    So the body follows their number, the head that of the requests, and only attention knows of lengths.
    """

    @cached_property
    def token_graph(self) -> Graph:
        return self._own_share(self.step.paged)

    @cached_property
    def body(self) -> StepPart:
        """All that lies before the head, but for attention and the experts."""
        graph, attends = self._served, self.step.layers
        return StepPart(
            only(
                graph,
                (
                    index
                    for index, node in enumerate(graph.nodes[: _head_start(graph)])
                    if index not in self._expert_nodes
                    and not (graph.kernels[node.kernel].kind == "attention" and node.module in attends)
                ),
            )
        )

    @cached_property
    def experts(self) -> StepPart | None:
        """From each router's choice to the weighted sum, which a library of its own runs."""
        config = self.config
        if config.attention_replicas == 1 and not config.whole_experts:
            return StepPart(only(self._served, sorted(self._expert_nodes))) if self._expert_nodes else None
        plain = config._replace(tensor=1 if config.whole_experts else config.gpus, attention_replicas=1)
        part = ServedRank(self.step, plain._replace(whole_experts=False)).experts
        assert part
        return StepPart(with_whole_experts(part.graph, config.gpus)) if config.whole_experts else part

    def expert_tokens(self, tokens: float) -> float:
        """The batch of `experts` in a step of so many tokens."""
        if not self.config.whole_experts:
            return tokens
        return fullest_share(tokens, self.step.facts.experts_per_token or 1, self.config.gpus)

    @cached_property
    def weight_bytes(self) -> int:
        experts_bytes = sum(math.prod(kernel.experts or ()) for kernel in _expert_kernels(self.token_graph))
        return super().weight_bytes - round(experts_bytes * (1 - 1 / self.config.attention_replicas))

    @cached_property
    def exchanges(self) -> tuple[int, float, float]:
        """A step's collectives, and their bytes for each token and for each request, as those of all-reduces."""
        if self.config.attention_replicas > 1:
            # Each layer of experts gathers all GPUs' tokens, and scatters the sums. Together that is one all-reduce.
            graph = self._served
            layers = {
                node.module.rpartition("experts")[0] for node in graph.nodes if graph.kernels[node.kernel].experts
            }
            widths = self.step.expert_kernels[0].inputs[0].shape
            return 2 * len(layers), len(layers) * widths[-1] * element_bytes(self.step.dtype), 0
        whole, head = StepPart(self._served).exchanged_bytes.per_sample, self.head.exchanged_bytes.per_sample
        return len(self._served.collectives), whole - head, head

    @cached_property
    def head(self) -> StepPart:
        graph = self._served
        return StepPart(only(graph, range(_head_start(graph), len(graph.nodes))))

    def attention(self, is_prefill: bool, in_fp8: bool) -> StepPart:
        """That of all layers, with their writes to the cache. `in_fp8` casts the queries to the cache's format."""
        if (is_prefill, in_fp8) not in self._attentions:
            cache = self.config.cache_dtype
            formats = Formats(self.step.dtype, cache, cache if in_fp8 else self.step.dtype)
            self._attentions[is_prefill, in_fp8] = _attention(self.layers, formats, is_prefill)
        return self._attentions[is_prefill, in_fp8]

    def body_bytes(self, tokens: int) -> int:
        """The peak of the body's activations."""
        return self._body_lifetimes.peak(tokens).allocated_bytes

    @cached_property
    def _served(self) -> Graph:
        return as_served(self.token_graph)

    @cached_property
    def _expert_nodes(self) -> set[int]:
        graph = self._served
        modules = {node.module for node in graph.nodes if graph.kernels[node.kernel].experts}
        return {i for i, node in enumerate(graph.nodes) if modules & {node.module, node.module.rpartition(".")[0]}}

    @cached_property
    def _attentions(self) -> dict[tuple[bool, bool], StepPart]:
        return {}

    @cached_property
    def _body_lifetimes(self) -> Lifetimes:
        graph = self.token_graph
        head = _head_start(graph)
        return _beyond_weights(replace(graph, storages=tuple(each for each in graph.storages if each.born < head)))


def _expert_kernels(graph: Graph) -> list[Kernel]:
    return [kernel for node in graph.nodes if (kernel := graph.kernels[node.kernel]).experts]


def _head_start(graph: Graph) -> int:
    """The last product, which makes the logits."""
    return next(i for i in reversed(range(len(graph.nodes))) if graph.kernels[graph.nodes[i].kernel].kind == "matmul")


def _beyond_weights(graph: Graph) -> Lifetimes:
    return Lifetimes(replace(graph, storages=tuple(each for each in graph.storages if each.role != "weight")))


@lru_cache(maxsize=256)  # ranks that differ in their weights share it, and so its times
def _attention(layers: tuple[tuple[str, Mixer], ...], formats: Formats, is_prefill: bool) -> StepPart:
    kinds = list(dict.fromkeys(layer for _, layer in layers))

    def kernels(length: int) -> tuple[Kernel, ...]:
        pairs = (
            (kind.write_kernel(length, formats), kind.prefill_kernel(length, formats))
            if is_prefill
            else (kind.write_kernel(1, formats), kind.decode_kernel(length, formats))
            for kind in kinds
        )
        return tuple(kernel for pair in pairs for kernel in pair)

    numbered = [(module, 2 * kinds.index(layer) + offset) for module, layer in layers for offset in (0, 1)]
    return StepPart(chain(kernels(1), numbered), kernels, is_prefill)


@lru_cache(maxsize=64)
def _sampling(vocabulary: int, dtype: str, greedy: bool) -> StepPart:
    return StepPart(sampling(vocabulary, dtype, greedy))
