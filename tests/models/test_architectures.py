import json
from dataclasses import replace

import pytest

from gpucast import GpucastError
from gpucast.models.architectures import (
    architecture_names,
    find_architecture,
    list_architectures,
    match_architecture,
    spelt_out,
)
from gpucast.models.names import split_name
from gpucast.models.recipe import Recipe

# In billions, as the models' cards and papers give them, less any vision tower and any layer that drafts tokens.
PUBLISHED = """
    llama-2-7b 6.74  llama-2-13b 13.0  llama-65b 65.3  llama-2-70b 69.0  llama-3.1-8b 8.03  llama-3.1-70b 70.6
    llama-3.1-405b 406  llama-3.2-1b 1.24  llama-3.2-3b 3.21  llama-4-scout 108  llama-4-maverick 401  aquila-7b 7.3
    mistral-7b-v0.1 7.24  mistral-7b-v0.3 7.25  mistral-small-2409 22.2  mixtral-8x7b 46.7  qwen1.5-0.5b 0.464
    qwen1.5-1.8b 1.84  qwen1.5-4b 3.95  qwen1.5-7b 7.72  qwen1.5-14b 14.2  qwen1.5-72b 72.3  qwen1.5-moe-a2.7b 14.3
    qwen2-57b-a14b 57.4  qwen2.5-0.5b 0.494  qwen2.5-1.5b 1.54  qwen2.5-3b 3.09  qwen2.5-7b 7.62  qwen2.5-14b 14.8
    qwen2.5-32b 32.8  qwen2.5-72b 72.7  qwen3-0.6b 0.596  qwen3-1.7b 1.72  qwen3-4b 4.02  qwen3-8b 8.19  qwen3-14b 14.8
    qwen3-32b 32.8  qwen3-30b-a3b 30.5  qwen3-235b-a22b 235  qwen3.5-397b-a17b 397  gemma-2-2b 2.61  gemma-2-9b 9.24
    gemma-2-27b 27.2  gemma-3-12b 11.8  gemma-3-27b 27.0  phi-3-mini-4k 3.82  phi-3-medium-4k 14.0  gpt-oss-20b 20.9
    gpt-oss-120b 117  deepseek-v3 671  kimi-k2.5 1026  glm-5 744  minimax-m2.5 229  nemotron-nano-9b-v2 8.89
    nemotron-nano-12b-v2 12.3  gpt-j-6b 6.05  opt-6.7b 6.66  bloom-7b1 7.07  santacoder 1.125  powerlm-3b 3.51
"""
BILLIONS = dict(zip(PUBLISHED.split()[::2], map(float, PUBLISHED.split()[1::2]), strict=True))
UNEVEN = ("llama4_text", "qwen3_5_moe_text", "deepseek_v3", "glm_moe_dsa", "nemotron_h")  # their layers differ


def count_parameters(architecture):
    """Equal layers are built once, since building them all takes long."""
    import torch

    from gpucast.models import huggingface

    layers = architecture.fields["num_hidden_layers"]
    built = layers if architecture.model_type in UNEVEN else 1
    recipe = replace(architecture, fields=architecture.fields | {"num_hidden_layers": built}).recipe()
    with torch.device("meta"):
        model = huggingface.build(architecture.model_type, recipe)
    assert "CausalLM" in type(model).__name__
    first_layer = sum(weight.numel() for name, weight in model.named_parameters() if ".0." in name)
    return sum(weight.numel() for weight in model.parameters()) + (layers - built) * first_layer


@pytest.mark.parametrize("architecture", list_architectures(), ids=lambda each: each.name)
def test_the_parameters_are_as_many_as_published(architecture):
    transformers = pytest.importorskip("transformers")
    if architecture.model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("This transformers is older than the model.")
    assert count_parameters(architecture) / 1e9 == pytest.approx(BILLIONS[architecture.name], rel=0.005)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("meta-llama/Meta-Llama-3-8B", "llama-3.1-8b"),
        ("llama3.3_70b", "llama-3.1-70b"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistral-7b-v0.1"),
        ("qwen-2.5-7b", "qwen2.5-7b"),
        ("Qwen3-235B-A22B-Thinking-2507", "qwen3-235b-a22b"),
        ("google/gemma-2-9b-it", "gemma-2-9b"),
    ],
)
def test_the_hubs_spellings_are_forgiven(spelling, name):
    assert find_architecture(spelling).name == name


@pytest.mark.parametrize("name", ["resnet50", "llama-27b", "llama-3.1-8b-vision", "hf:meta-llama/Llama-3.1-8B", ""])
def test_other_names_are_left_alone(name):
    assert match_architecture(name) is None
    assert spelt_out(Recipe(model=name)) == Recipe(model=name)


def test_no_two_architectures_share_a_name():
    assert [match_architecture(name) for name in architecture_names()] == [
        each for each in list_architectures() for _ in (each.name, *each.aliases)
    ]


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(GpucastError, match=r"Did you mean llama-3\.1-8b"):
        find_architecture("meta-llama/Llama-3.1-9B")


def test_all_names_of_a_model_spell_one_recipe():
    recipes = {spelt_out(Recipe(model=name, seq_len=64)) for name in ("llama-3.1-8b", "meta-llama/Llama-3.1-8B")}
    assert recipes == {find_architecture("llama-3.1-8b").recipe(seq_len=64)}
    assert split_name("llama-3-8b") == ("transformers", "llama")


def test_a_recipes_config_changes_the_built_in_one():
    fields = json.loads(spelt_out(Recipe(model="qwen3-32b", config='{"num_hidden_layers": 2}')).config)
    assert (fields["num_hidden_layers"], fields["hidden_size"]) == (2, 5120)
