"""A dense decoder and a mixture of experts whose weights are easy to count, and configs that quantise them."""

import json

LAYERS, HIDDEN, INNER, EXPERT, STACKED, VOCABULARY = 2, 1024, 2816, 768, 8, 512
DENSE = {"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": VOCABULARY}
DENSE |= {"max_position_embeddings": 2**17, "tie_word_embeddings": False}
SPARSE = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": EXPERT}
SPARSE |= {"num_experts": STACKED, "num_experts_per_tok": 2}

ATTENTION = LAYERS * 2 * HIDDEN * (HIDDEN + 256)
MLP = LAYERS * 3 * HIDDEN * INNER
EXPERTS = LAYERS * STACKED * 3 * HIDDEN * EXPERT
TABLE = VOCABULARY * HIDDEN  # the embedding, and as much again in the head


def saved(folder, fields, quantisation=None, **beside):
    """The name of a config in a new folder, with other JSON files beside it."""
    (own := folder / str(len(list(folder.iterdir())))).mkdir()
    config = fields | ({"quantization_config": quantisation} if quantisation else {})
    for name, content in {"config": config, **beside}.items():
        (own / f"{name}.json").write_text(json.dumps(content))
    return f"hf:{own}"


def group(targets, bits, kind, size=None, rows=None, **others):
    """One of the config_groups of compressed-tensors."""
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "group_size": size, **others}
    return {"targets": targets, "weights": weights, "input_activations": rows and {"num_bits": 8, "type": rows}}


def compressed(*groups, ignore=(), **others):
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ["lm_head", *ignore], **others}
