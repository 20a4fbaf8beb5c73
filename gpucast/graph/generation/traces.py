"""What tracing a model with its cache yields."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gpucast.graph.generation.lengths import Growing
from gpucast.graph.ir import Graph

DECODER_START_TOKENS = 2  # with which an encoder-decoder's decoder begins, such as a start token and a language


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What the graphs do not say."""

    first_length: int  # of the shortest traced prompt
    prompt: str  # who reads it: "decoder", "encoder", or "nobody" where the encoder listens to a sound of fixed length
    windows: dict[str, int] = field(default_factory=dict)  # by the module of each attention that has one
    positions: int = 0  # the longest context that the model was made for; 0 if it names none
    has_position_table: bool = False  # so that it cannot go beyond them
    experts_per_token: int = 0
    has_latent_attention: bool = False
    selected_tokens: int | None = None  # that an indexer chooses for each query
    recurrent_modules: list[str] = field(default_factory=list)  # which keep a state of fixed size


@dataclass(frozen=True, eq=False)
class Traces:
    """A model's prefill and its decode step, each at a few lengths and for every batch."""

    facts: Facts
    prefills: tuple[Graph, ...]  # by the prompt's length
    decodes: tuple[Graph, ...]  # at two contexts; where an encoder reads the prompt, two more after a longer one

    @cached_property
    def prefill(self) -> Growing:
        return Growing(self.prefills, self.facts.first_length)

    def decode(self, prompt_tokens: int) -> Growing:
        """By the context, which counts the new token. `prompt_tokens` matters only where an encoder reads them."""
        facts, traces = self.facts, self.decodes
        if facts.prompt == "encoder":
            traces = tuple(Growing(traces[start::2], facts.first_length).at(prompt_tokens) for start in (0, 1))
        first_context = (facts.first_length if facts.prompt == "decoder" else DECODER_START_TOKENS) + 1
        return Growing(traces, first_context, self.window_of)

    def window_of(self, module: str) -> int | None:
        while module and self.facts.windows:
            if module in self.facts.windows:
                return self.facts.windows[module]
            module = module.rpartition(".")[0]
        return None

    def in_float16(self) -> "Traces":
        """Models are traced in bfloat16, and launch the same kernels in float16."""

        def narrowed(graph: Graph) -> Graph:
            def renamed(each: Any) -> Any:
                return each._replace(dtype="float16") if each.dtype == "bfloat16" else each

            kernels = (
                renamed(each)._replace(inputs=(*map(renamed, each.inputs),), outputs=(*map(renamed, each.outputs),))
                for each in graph.kernels
            )
            return replace(graph, kernels=tuple(kernels))

        return Traces(self.facts, tuple(map(narrowed, self.prefills)), tuple(map(narrowed, self.decodes)))
