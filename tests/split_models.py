"""Small language models, for the tests of how a step is divided."""

import functools
import json
from dataclasses import fields

from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

TOKENS = 48
LLAMA = {
    "num_hidden_layers": 8,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "vocab_size": 1000,
}


@functools.cache
def llama(model_type="llama", attention="fused", **keywords):
    """The graph of a training step in bf16. `keywords` are those of a workload, and changes to the config."""
    workload = {each.name: keywords.pop(each.name) for each in fields(Workload) if each.name in keywords}
    config = json.dumps(LLAMA | keywords, sort_keys=True)
    recipe = Recipe(model=f"transformers:{model_type}", config=config, seq_len=TOKENS, attention=attention)
    return build_graph(recipe, Workload(**{"mode": "train", "precision": "bf16"} | workload))
