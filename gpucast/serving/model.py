"""A model that generates tokens, traced once for each precision and divided once for each way of running it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.graph.backend import ATTENTION_LIBRARIES, DEFAULT_BACKEND, Backend
from gpucast.graph.generation.attention import FP8
from gpucast.graph.generation.traces import Traces
from gpucast.graph.quantisation import Quantisation, Runtime, chosen_quantisation, units_of
from gpucast.hardware.device import Device
from gpucast.models.architectures import architecture_names, find_architecture
from gpucast.models.build import config_fields
from gpucast.models.hf_config import module_config
from gpucast.models.names import split_name
from gpucast.models.quantisation import quantisation_of
from gpucast.models.recipe import Recipe
from gpucast.models.traces import build_traces
from gpucast.serving.engines import is_before
from gpucast.serving.rank import EagerRank, Rank, RankConfig, ServedRank, TokenStep
from gpucast.workload import Timing, Workload

MAX_LAYERS = 256  # twice those of the deepest model. Generation traces each layer six times
_DEPTH_KEYS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
)


class GenerativeModel:
    """Nothing is captured until `rank` is asked.

    Args:
        recipe: A built-in name or a Hugging Face config. Beside a module, it gives only its name and its attention.
        module: A loaded transformers model, which is never changed.
    """

    def __init__(self, recipe: Recipe, module: Any = None) -> None:
        self.name, self._recipe, self._module = recipe.model, replace(recipe, seq_len=None), module
        self._traces: dict[tuple[Backend, str], Traces | str] = {}
        self._steps: dict[tuple[Traces, int], TokenStep] = {}
        self._ranks: dict[tuple[TokenStep, RankConfig], Rank] = {}

    def rank(self, device: Device, workload: Workload, generation: Generation, timing: Timing) -> Rank:
        """What each of the workload's GPUs runs."""
        dtype = workload.numerics.weights
        if (dtype == "float32" and generation.serves) or workload.numerics.master or workload.numerics.autocast:
            raise GpucastError(f"Generation runs in the precision bf16 or fp16, not {workload.precision}.")
        # A serving engine brings its own kernels, so that one trace serves every GPU.
        attention = self._recipe.attention
        if generation.serves and attention in ATTENTION_LIBRARIES:
            raise GpucastError(f"{generation.engine} chooses its own attention library. Leave attention out.")
        backend = DEFAULT_BACKEND if generation.serves else Backend.of(device, timing.torch_version, attention)
        traces = self._traced(backend, dtype)
        source_tokens = generation.prompt_tokens if traces.facts.prompt == "encoder" else 0
        if (traces, source_tokens) not in self._steps:
            self._steps[traces, source_tokens] = TokenStep(traces, source_tokens)
        step, quantisation = (
            self._steps[traces, source_tokens],
            chosen_quantisation(self.own_quantisation, workload.weights),
        )
        keeps_latent = any(layer.is_latent for layer in step.layers.values())
        if generation.serves and traces.facts.has_latent_attention and not keeps_latent:
            raise GpucastError(
                f"A serving engine caches the latent vectors of {self.name}, but the installed transformers expands "
                "them first, so its trace does not show that cache. Upgrade transformers."
            )
        if step.recurrent and not generation.serves:
            raise GpucastError(
                f"How transformers runs the recurrent layers of {self.name} depends on the libraries beside it, "
                "so gpucast prices them only under a serving engine."
            )
        rank_config = RankConfig(
            tensor=1 if generation.layers_spread else workload.gpus,
            quantisation=quantisation,
            runtime=_runtime(quantisation, device, workload, generation),
            cache_dtype=FP8 if (generation.kv_cache or _own_cache(quantisation, generation)) == "fp8" else dtype,
        )
        key = step, rank_config
        if key not in self._ranks:
            self._ranks[key] = (ServedRank if generation.serves else EagerRank)(*key)
        return self._ranks[key]

    @cached_property
    def own_quantisation(self) -> Quantisation | None:
        """What the model's config names."""
        return quantisation_of(self._config)

    @cached_property
    def _config(self) -> dict[str, Any]:
        if self._module is not None:
            return module_config(self._module)
        library, name = split_name(self.name)
        if library == "any":
            find_architecture(name)  # it suggests the nearest names
        if library not in ("hf", "transformers"):
            raise GpucastError(
                f"Generation needs a language model: a built-in name such as {architecture_names()[0]}, a Hugging Face "
                f"config as hf:PATH, or a loaded transformers model. {self.name} is none of these."
            )
        return config_fields(self._recipe)

    def _traced(self, backend: Backend, dtype: str) -> Traces:
        key = backend, dtype
        if key not in self._traces and dtype == "float16":
            self._traces[key] = self._traced(backend, "bfloat16").in_float16()
        elif key not in self._traces:
            try:
                self._traces[key] = self._capture(backend, Workload(precision="fp32" if dtype == "float32" else "bf16"))
            except GpucastError as error:  # a table asks again for each point, and a capture can take seconds to fail
                self._traces[key] = str(error)
                raise
        if isinstance(traces := self._traces[key], str):
            raise GpucastError(traces)
        return traces

    def _capture(self, backend: Backend, workload: Workload) -> Traces:
        config, recipe = self._config, self._recipe
        if (layers := max(_depths(config), default=0)) > MAX_LAYERS:
            raise GpucastError(f"{self.name} has {layers:,} layers, and the limit in generation is {MAX_LAYERS}.")
        if self._module is not None and config.get("quantization_config"):
            # Its layers are a quantiser's own, which cannot be traced. Its config describes the same model.
            fields = json.dumps(config, default=str)
            recipe = replace(recipe, model=f"transformers:{config['model_type']}", config=fields)
        elif self._module is not None:
            from gpucast.capture.prefill_and_decode import trace_model

            return trace_model(self._module, self.name, recipe.attention, workload, backend)
        return build_traces(recipe, workload, backend)


def _depths(config: dict[str, Any]) -> Iterator[int]:
    """The numbers of layers in a config and in those that it holds, such as that of its text."""
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        yield from (part[key] for key in _DEPTH_KEYS if type(part.get(key)) is int)


def _own_cache(quantisation: Quantisation | None, generation: Generation) -> str | None:
    """A serving engine takes the format of the cache from the checkpoint, and transformers does not."""
    cache = quantisation.cache if quantisation and generation.serves else None
    if cache not in (None, "fp8"):
        raise GpucastError(
            f"gpucast does not know the format of the cache that the model's config names: {cache[:40]!r}. "
            "Give kv_cache, the format that is nearest to it."
        )
    return cache


def _runtime(quantisation: Quantisation | None, device: Device, workload: Workload, generation: Generation) -> Runtime:
    if not quantisation:
        return Runtime(serves=generation.serves)
    # bitsandbytes multiplies up to four rows by 4-bit weights as they are. Beside transformers 4, it was one row.
    most_rows = 1 if is_before(generation, (5, 0)) else 4
    few_rows = "nf4" in quantisation.formats and workload.batch <= most_rows
    return Runtime(frozenset() if generation.weight_only else units_of(device), False, generation.serves, few_rows)
