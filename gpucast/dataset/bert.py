"""BERT as the multi-GPU sources ran it."""

import json
from typing import Any

from gpucast.graph.recipe import Recipe

LARGE: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
}


def recipe(head: str = "BertForQuestionAnswering", seq_len: int = 384, **config: Any) -> Recipe:
    """Return BERT's recipe, by default the base model on SQuAD. None of the sources used fused attention."""
    overrides = json.dumps(config, sort_keys=True)
    return Recipe(model="transformers:bert", head=head, config=overrides, seq_len=seq_len, attention="explicit")
