import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gpucast.models.build import build_graph
from gpucast.models.hf_config import nested_configs
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 100, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "use_cache": True}
TOWER = LAYERS | {"image_size": 56, "patch_size": 14}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "out_hidden_size": 32, "num_heads": 2, "patch_size": 14}
QWEN_TOKENS = {"vision_start_token_id": 98, "video_token_id": 97}


def config(text=TEXT, tower=TOWER, **fields):
    return {"text_config": text, "vision_config": tower, "image_token_id": 99, "image_token_index": 99, **fields}


# With the tokens that an image of 4 by 4 patches takes.
MODELS = {
    "llava": (config(), 16),
    "llava_next": (config(image_grid_pinpoints=[[56, 112], [112, 112]]), 16 + 4 * (4 + 1)),  # the whole, then rows
    "paligemma": (config(tower=TOWER | {"projection_dim": 32}, projection_dim=32), 16),
    "gemma3": (config(mm_tokens_per_image=4), 4),
    "idefics3": (config(scale_factor=2), 4),
    "internvl": (config(tower=LAYERS | {"image_size": [56, 56], "patch_size": [14, 14]}), 4),
    "mistral3": (config(tower=TOWER | {"head_dim": 16}), 4),
    "qwen2_vl": (config(QWEN_TEXT, QWEN_TOWER | {"embed_dim": 32}, **QWEN_TOKENS), 4),
    "qwen2_5_vl": (config(QWEN_TEXT, QWEN_TOWER | {"fullatt_block_indexes": [1]}, **QWEN_TOKENS), 4),
    "qwen3_vl": (config(QWEN_TEXT, QWEN_TOWER | {"deepstack_visual_indexes": [0]}, **QWEN_TOKENS), 4),
}


def recipe(model_type, fields=None, **options):
    fields = json.dumps(fields or MODELS[model_type][0], sort_keys=True)
    return Recipe(model=f"transformers:{model_type}", config=fields, **{"size": 56, "seq_len": 48, **options})


@pytest.mark.parametrize("model_type", MODELS)
def test_the_step_has_an_image_and_the_flops_of_a_real_run(model_type):
    model, _, inputs = load_model(recipe(model_type, attention="explicit"), 3, "cpu")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(**inputs)
    graph = build_graph(recipe(model_type), Workload(batch=3, mode="train", precision="bf16"))
    tokens = MODELS[model_type][1]
    assert graph.warnings[0] == f"Each sample has one image of 56 pixels a side, which takes {tokens} of its 48 tokens."
    assert graph.forward_flops(3) == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert any("vis" in gradient.parameter for gradient in graph.gradients)
    assert not any(part.use_cache for part in nested_configs(model.config))


def test_llava_costs_its_tower_its_projector_and_its_text():
    def block(tokens, mlp_matrices):
        return 2 * tokens * (4 * 32 * 32 + mlp_matrices * 32 * 48 + 2 * tokens * 32)

    tower = 2 * 16 * (3 * 14 * 14) * 32 + 2 * block(16 + 1, 2)
    projector, text = 2 * 16 * 2 * 32 * 32, 2 * block(48, 3) + 2 * 48 * 32 * 100
    flops = build_graph(recipe("llava"), Workload()).forward_flops(1)
    assert flops == pytest.approx(tower + projector + text, rel=1e-3)


def test_a_sequence_too_short_for_the_image_is_lengthened():
    graph = build_graph(recipe("llava", seq_len=8), Workload())
    assert graph.warnings[0] == "The sequence was lengthened to 18 tokens, to hold the image."


def test_a_warning_says_when_no_image_fits():
    graph = build_graph(recipe("idefics3", size=42), Workload())  # three patches cannot be merged in pairs
    assert "no vision tower ran" in graph.warnings[0]
    assert not any("vision" in node.module for node in graph.nodes)
