"""A model that generates tokens, traced once for each precision and divided once for each way of running it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.graph.backend import ATTENTION_LIBRARIES, DEFAULT_BACKEND, Backend
from gpucast.graph.generation.attention import FP8
from gpucast.graph.generation.engine import only
from gpucast.graph.generation.traces import Traces
from gpucast.graph.quantisation import Quantisation, Runtime, chosen_quantisation, units_of
from gpucast.hardware.device import Device
from gpucast.models.architectures import architecture_names, find_architecture
from gpucast.models.build import build_graph, config_fields
from gpucast.models.hf_config import module_config
from gpucast.models.names import split_name
from gpucast.models.quantisation import quantisation_of
from gpucast.models.recipe import Recipe
from gpucast.models.traces import build_traces
from gpucast.serving.engines import is_before
from gpucast.serving.parts import StepPart
from gpucast.serving.rank import EagerRank, Rank, RankConfig, ServedRank, TokenStep, Vision
from gpucast.workload import Timing, Workload

MAX_LAYERS = 256  # twice those of the deepest model. Generation traces each layer six times
_SGLANG_WINDOW_SHARE = 0.8  # `swa_full_tokens_ratio`, in srt/model_executor/pool_configurator.py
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
            self._steps[traces, source_tokens] = TokenStep(traces, source_tokens, partial(self._vision, traces))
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
        _check_experts(self.name, step, workload, generation)
        rank_config = RankConfig(
            tensor=1 if generation.layers_spread or generation.data_parallel_attention else workload.gpus,
            attention_replicas=workload.gpus if generation.data_parallel_attention else 1,
            whole_experts=workload.expert_parallel > 1,
            kept_share=self._kept_share(step) if generation.engine == "sglang" else 0.0,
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

    @property
    def sees_images(self) -> bool:
        return "vision_config" in self._config

    def _kept_share(self, step: TokenStep) -> float:
        """SGLang has a smaller pool for windowed layers only beside full ones, and not for Gemma 2 and 3."""
        windows = {layer.window for layer in step.layers.values()}
        if windows == {None}:
            return 0.0
        return _SGLANG_WINDOW_SHARE if None in windows and not self._type.startswith(("gemma2", "gemma3")) else 1.0

    def _vision(self, traces: Traces) -> Vision:
        """The shortest step that holds an image has its tokens, and its tower is what a prefill of text lacks."""
        text_modules = {node.module for node in traces.prefills[0].nodes}
        if self.sees_images:
            recipe = self._recipe if self._module is None else self._recipe_of_config()
            graph = build_graph(replace(recipe, seq_len=1), Workload(precision="bf16"))
            if tower := [index for index, node in enumerate(graph.nodes) if node.module not in text_modules]:
                return Vision(graph.seq_len or 1, StepPart(only(graph, tower), is_prefill=True))
        raise GpucastError(f"{self.name} has no vision tower that gpucast can trace. Leave images out.")

    def _recipe_of_config(self) -> Recipe:
        return replace(self._recipe, model=f"transformers:{self._type}", config=json.dumps(self._config, default=str))

    @property
    def _type(self) -> str:
        return self._config.get("model_type") or split_name(self.name)[1]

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
            recipe = self._recipe_of_config()
        elif self._module is not None:
            from gpucast.capture.prefill_and_decode import trace_model

            return trace_model(self._module, self.name, recipe.attention, workload, backend)
        return build_traces(recipe, workload, backend)


def _depths(config: dict[str, Any]) -> Iterator[int]:
    """The numbers of layers in a config and in those that it holds, such as that of its text."""
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        yield from (part[key] for key in _DEPTH_KEYS if type(part.get(key)) is int)


def _check_experts(name: str, step: TokenStep, workload: Workload, generation: Generation) -> None:
    if workload.expert_parallel == 1 and not generation.data_parallel_attention:
        return
    keyword = "expert_parallel" if workload.expert_parallel > 1 else "data_parallel_attention"
    if not generation.serves or not step.expert_kernels:
        raise GpucastError(f"{keyword} is for a mixture of experts under a serving engine. Leave it out for {name}.")
    if workload.gpus == 1 or workload.expert_parallel not in (1, workload.gpus):
        raise GpucastError(f"An engine's {keyword} takes all of several GPUs, and gpus is {workload.gpus:,}.")
    if any(kernel.experts and kernel.experts.matrices % workload.expert_parallel for kernel in step.expert_kernels):
        raise GpucastError(f"The experts of {name} do not divide among {workload.expert_parallel:,} GPUs.")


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
    few_rows = "nf4" in quantisation.formats and workload.batch <= most_rows and not generation.request_rate
    return Runtime(frozenset() if generation.weight_only else units_of(device), False, generation.serves, few_rows)
