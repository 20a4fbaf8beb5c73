"""What NVIDIA's tables share: their models, and the columns that give a layout."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gpucast.dataset.language_models import decoder_recipe, gpt_recipe, has_experts, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.nodes import usual_node
from gpucast.models.architectures import find_architecture
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing

UNKNOWN_ADAPTERS = LeftOut("the adapters' rank and layers are not stated")
UNKNOWN_MODEL = LeftOut("the model is a hybrid or has sparse attention, and its sizes are not given")

_MEGATRON: dict[str, Any] = {
    "framework": "megatron",
    "strategy": "zero1",
    "optimizer": "adamw-fused",
    "fused_kernels": True,
}


def _published(name: str, seq_len: int, **changes: Any) -> Recipe:
    """The model is trained in full width, whatever format its weights were published in."""
    found = find_architecture(name)
    fields = {key: value for key, value in found.fields.items() if key != "quantization_config"}
    return decoder_recipe(found.model_type, seq_len, **fields | changes)


def _gpt(layers: int, hidden: int, heads: int, seq_len: int) -> Recipe:
    return gpt_recipe(
        layers, hidden, heads, seq_len, dropout=0.1, vocab_size=51200, activation_function="gelu_pytorch_tanh"
    )


def _nemotron(layers: int, hidden: int, heads: int, kv_heads: int, seq_len: int) -> Recipe:
    sizes: dict[str, Any] = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return decoder_recipe(
        "nemotron", seq_len, **sizes, num_key_value_heads=kv_heads, intermediate_size=4 * hidden, vocab_size=256000
    )


_GROK = {"num_hidden_layers": 64, "hidden_size": 6144, "num_attention_heads": 48, "intermediate_size": 32768}
_UNPUBLISHED = {
    "gpt3-5b": partial(_gpt, 24, 4096, 32),
    "gpt3-20b": partial(_gpt, 44, 6144, 48),
    "gpt3-175b": partial(_gpt, 96, 12288, 96),
    "nemotron-8b": partial(_nemotron, 32, 4096, 32, 32),
    "nemotron-15b": partial(_nemotron, 32, 6144, 48, 8),
    "nemotron-22b": partial(_nemotron, 40, 6144, 48, 48),
    "nemotron-340b": partial(_nemotron, 96, 18432, 96, 8),
    "grok-1": partial(_published, "mixtral-8x7b", **_GROK, hidden_act="gelu", vocab_size=128256),
    # NeMo's recipe has twice the key-value heads of the published weights.
    "nemo-llama-405b": partial(_published, "llama-3.1-405b", num_key_value_heads=16),
}


def recipe_of(model: str, seq_len: int, **changes: Any) -> Recipe:
    """Return the recipe of one of NVIDIA's own models, or of a built-in name. `changes` are fields of its config."""
    return _UNPUBLISHED.get(model.lower(), partial(_published, model))(seq_len, **changes)


def tuned_run(
    system: str,
    recipe: Recipe,
    gpu: str,
    gpus: int,
    layout: Mapping[str, str],
    step_ms: float,
    even_routing: bool = True,
    **keywords: Any,
) -> Measurement:
    """Return a row that ran under Megatron in the GPU's usual node, unless `keywords` say otherwise.

    Args:
        system: The table and its release.
        recipe: The model.
        gpu: Its name in the catalogue.
        gpus: How many.
        layout: The cells GBS and MBS, and any of TP, PP, CP, VP, EP and ETP. One without a number counts as 1.
        step_ms: One optimizer step.
        even_routing: Whether every expert was made to take the same number of tokens.
        **keywords: Of the workload.
    """
    degree = {name: _count(layout.get(name, "")) for name in ("TP", "PP", "CP", "VP", "EP", "ETP")}
    device = find_device(gpu)
    node = usual_node(device).for_job(gpus)
    settings: dict[str, Any] = {
        "tensor_parallel": degree["TP"],
        "sequence_parallel": degree["TP"] > 1,
        "pipeline_parallel": degree["PP"],
        "virtual_stages": degree["VP"],
        "context_parallel": degree["CP"],
        # Megatron may keep experts whole (ETP 1) and spread them over the tensor-parallel GPUs too. Here those GPUs
        # always split each expert, so a smaller degree gives every GPU the same weights and the same arithmetic.
        "expert_parallel": max(degree["EP"] * degree["ETP"] // degree["TP"], 1),
    }
    return Measurement(
        source="nvidia",
        system=system,
        recipe=recipe,
        workload=training_workload(
            micro_batch=int(layout["MBS"]),
            global_batch=int(layout["GBS"]),
            gpus=gpus,
            gpus_per_node=node.gpus,
            network=node.network,
            **_MEGATRON | settings | keywords,
        ),
        device=device,
        timing=Timing(tuned=True, even_routing=even_routing and has_experts(recipe)),
        latency_ms=step_ms,
    )


def step_ms_of(tokens_per_gpu_s: float, global_batch: int, seq_len: int, gpus: int) -> float:
    return 1000 * global_batch * seq_len / (gpus * tokens_per_gpu_s)


def _count(cell: str) -> int:
    return int(cell) if cell.isdigit() else 1
