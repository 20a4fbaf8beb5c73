"""What the sources of language-model training share: their models, and their workloads."""

import json
from typing import Any

from gpucast.graph.recipe import Attention, Recipe
from gpucast.workload import Workload


def decoder_recipe(model_type: str, seq_len: int, attention: Attention = "fused", **fields: Any) -> Recipe:
    """A decoder of transformers' class `model_type`, with these fields of its config."""
    config = json.dumps(fields, sort_keys=True)
    return Recipe(model=f"transformers:{model_type}", config=config, seq_len=seq_len, attention=attention)


def gpt_recipe(
    layers: int, hidden: int, heads: int, seq_len: int, attention: Attention = "fused", *, dropout: float, **fields: Any
) -> Recipe:
    """A model of GPT-2's kind: a learned position for each token, biases, LayerNorm and a tied embedding."""
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "n_positions": seq_len}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    return decoder_recipe("gpt2", seq_len, attention, **sizes, **dropouts, **fields)


def training_workload(
    *,
    micro_batch: int,
    global_batch: int,
    gpus: int,
    gpus_per_node: int = 8,
    link: str = "nvlink",
    network: str | None = None,
    **keywords: Any,
) -> Workload:
    """Return one optimizer step. The link and the network are named only where the step crosses them."""
    return Workload(
        mode="train",
        batch=micro_batch,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        link=link if gpus > 1 else None,
        network=network if gpus > gpus_per_node else None,
        **keywords,
    ).with_passes_for(global_batch)
