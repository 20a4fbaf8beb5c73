"""What the importers of language models share: recipes, training workloads, and the rows of generated tokens."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut
from gpucast.models.architectures import find_architecture
from gpucast.models.recipe import Attention, Recipe
from gpucast.workload import Workload

BERT_LARGE: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
}

# The longest context for which vLLM replayed a CUDA graph by default, until version 0.8.
GRAPHED_TOKENS = 8192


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


def has_experts(recipe: Recipe) -> bool:
    return "num_experts_per_tok" in json.loads(recipe.config)


def training_workload(
    *,
    micro_batch: int,
    global_batch: int,
    gpus: int,
    gpus_per_node: int = 8,
    link: str | None = "nvlink",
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


def bert_recipe(head: str = "BertForQuestionAnswering", seq_len: int = 384, **config: Any) -> Recipe:
    """Return BERT's recipe, by default the base model on SQuAD. None of the sources used fused attention."""
    overrides = json.dumps(config, sort_keys=True)
    return Recipe(model="transformers:bert", head=head, config=overrides, seq_len=seq_len, attention="explicit")


def model_keys(name: str, attention: Attention = "fused") -> dict[str, Any]:
    """A measurement's recipe and split keys. Models with equal layers, width and cached heads are one architecture."""
    found = find_architecture(name)
    sizes = found.fields
    cached_heads = sizes.get("num_key_value_heads", sizes["num_attention_heads"])
    return {
        "recipe": found.recipe(attention=attention),
        "architecture": f"{sizes['num_hidden_layers']}/{sizes['hidden_size']}/{cached_heads}",
        "family": found.model_type,
    }


def setup(row: Measurement) -> tuple[object, ...]:
    """Return a key that is equal for two runs of the same thing."""
    return row.system, row.recipe, row.workload, row.device, row.timing, row.generation


def first_runs(rows: Iterable[Measurement | LeftOut]) -> Iterator[Measurement | LeftOut]:
    """Yield each set-up once, so that one which was run again does not count twice."""
    seen = set()
    for row in rows:
        if isinstance(row, LeftOut):
            yield row
        elif (key := setup(row)) in seen:
            yield LeftOut("the row repeats another's settings")
        else:
            seen.add(key)
            yield row
