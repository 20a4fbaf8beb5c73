import json

import huggingface_hub
import pytest
import torch
from graph_helpers import kinds_of, ops_of
from torch.utils.flop_counter import FlopCounterMode

from gpucast import GpucastError
from gpucast.capture.trace.values import ROUTING_WARNING
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.hf_config import read_config
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

pytest.importorskip("transformers")

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4, "vocab_size": 99}
CONFIGS = {
    "bert": TINY,
    "llama": {**TINY, "num_key_value_heads": 2},
    "t5": T5,
    "vit": {**TINY, "image_size": 32},
    "whisper": {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20},
}


def saved(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    return f"hf:{folder / 'config.json'}"


@pytest.mark.parametrize("model_type", CONFIGS)
def test_flops_match_a_real_run_with_explicit_attention(model_type, tmp_path):
    name = saved(tmp_path, model_type=model_type, **CONFIGS[model_type])
    model, _, inputs = load_model(Recipe(model=name, seq_len=16, attention="explicit"), 2, "cpu")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(**inputs)
    graph = build_graph(Recipe(model=name, seq_len=16), Workload(batch=2, mode="train", precision="amp-bf16"))
    assert graph.forward_flops(2) == counter.get_total_flops()
    assert graph.parameters == model.num_parameters()
    assert kinds_of(graph, "forward")["attention"] >= 2 or not model._supports_sdpa
    assert ops_of(graph).count("nll_loss_forward") == 1


def test_a_70_billion_parameter_llama_needs_no_weights(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    name = saved(tmp_path, model_type="llama", num_key_value_heads=8, max_position_embeddings=131072, **sizes)
    graph = build_graph(Recipe(model=name), Workload(precision="bf16"))
    assert graph.parameters == 68_976_648_192
    assert Lifetimes(graph).peak(1).by_role["weight"] == pytest.approx(2 * graph.parameters, rel=1e-6)
    assert "4,096 tokens" in graph.warnings[0]


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_each_token_of_a_mixture_meets_only_its_experts(tmp_path, mode):
    def flops(model_type, **fields):
        name = saved(tmp_path, model_type=model_type, num_key_value_heads=4, **TINY, **fields)
        graph = build_graph(Recipe(model=name, seq_len=16), Workload(mode=mode))
        assert (ROUTING_WARNING in graph.warnings) == (model_type == "mixtral")
        return graph.forward_flops(1)

    second_expert, router = 3 * 32 * 64, 32 * 8
    assert flops("mixtral", num_local_experts=8) - flops("mistral") == 2 * 16 * 2 * (second_expert + router)


def test_switch_is_routed_evenly():
    config = json.dumps({**T5, "num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1})
    graph = build_graph(Recipe(model="transformers:switch_transformers", config=config, seq_len=20), Workload())
    assert graph.warnings == (ROUTING_WARNING,)
    rows = [
        graph.kernels[n.kernel].gemm.m.at(1)
        for n in graph.nodes
        if "expert_" in n.module and graph.kernels[n.kernel].gemm
    ]
    assert rows == [5] * 16


def test_an_edited_config_is_never_served_stale(tmp_path):
    def parameters(vocabulary):
        name = saved(tmp_path, model_type="bert", architectures=["BertModel"], **{**TINY, "vocab_size": vocabulary})
        return build_graph(Recipe(model=name), Workload()).parameters

    assert parameters(100) - parameters(99) == 32


def test_a_hub_id_fetches_only_its_configs(tmp_path, monkeypatch):
    saved(tmp_path, model_type="bert", **TINY)
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or tmp_path / "config.json")
    assert build_graph(Recipe(model="hf:someone/tiny"), Workload()).nodes
    assert set(asked) == {("someone/tiny", "config.json"), ("someone/tiny", "hf_quant_config.json")}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: 1 / 0)
    with pytest.raises(GpucastError, match="Cannot get the config of 'someone/other'"):
        build_graph(Recipe(model="hf:someone/other"), Workload())


def test_a_config_in_the_hubs_cache_is_found_where_the_library_finds_it(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    for folder in ("refs", "snapshots/0a1b"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0a1b")
    saved(repository / "snapshots/0a1b", model_type="bert")
    assert huggingface_hub.try_to_load_from_cache("someone/tiny", "config.json", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert read_config("someone/tiny") == {"model_type": "bert"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "remote code"),
        ({"model_type": "lama"}, "Did you mean llama"),
        ({"hidden_size": 8}, "no model_type"),
        ({"model_type": "bert", "hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"model_type": "bert", **TINY}, "more than the model's 512 positions"),
    ],
)
def test_errors_name_the_cause(tmp_path, fields, message):
    with pytest.raises(GpucastError, match=message):
        build_graph(Recipe(model=saved(tmp_path, **fields), seq_len=600), Workload())


@pytest.mark.parametrize("seq_len", [1024, 2048, 16_384])
def test_a_long_sequence_is_still_traced_for_every_batch_with_causal_attention(seq_len):
    recipe = Recipe(model="transformers:llama", config='{"num_hidden_layers": 1}', seq_len=seq_len)
    graph = build_graph(recipe, Workload(mode="train", precision="bf16"))
    assert graph.only_batch is None
    assert {kernel.causal for kernel in graph.kernels if kernel.kind == "attention"} == {True}


@pytest.mark.parametrize(
    ("model_type", "fields", "key"),
    [
        ("llama", {"num_hidden_layers": 10**10}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": -1}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": True}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 1e10}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 0}, "num_key_value_heads"),
        ("llama", {"intermediate_size": "64"}, "intermediate_size"),
        ("llama", {"vocab_size": [99]}, "vocab_size"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"architectures": "LlamaModel"}, "architectures"),
        ("bert", {"num_labels": 10**9}, "num_labels"),
        ("bert", {"num_labels": -2}, "num_labels"),
        ("bert", {"max_position_embeddings": 10**10}, "max_position_embeddings"),
        ("bert", {"max_position_embeddings": -5}, "max_position_embeddings"),
        ("gpt2", {"n_layer": 10**6}, "n_layer"),
        ("gpt2", {"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ("t5", {"num_decoder_layers": 10**6}, "num_decoder_layers"),
        ("albert", {"inner_group_num": 10**5}, "inner_group_num"),
        ("mixtral", {"num_local_experts": 10**7}, "num_local_experts"),
        ("mixtral", {"num_experts_per_tok": -2}, "num_experts_per_tok"),
        ("convnext", {"depths": [3, 3, 10**9, 3]}, "depths"),
        ("convnext", {"depths": [3, -3, 3, 3]}, "depths"),
        (
            "llava",
            {"text_config": {"model_type": "qwen2", "num_hidden_layers": 10**10}},
            "text_config.num_hidden_layers",
        ),
        ("qwen2_vl", {"vision_config": {"depth": -1}}, "vision_config.depth"),
        ("gemma3", {"text_config": {"num_labels": 10**9}}, "text_config.num_labels"),
    ],
)
def test_an_impossible_or_vast_config_is_refused_by_its_key(tmp_path, model_type, fields, key):
    with pytest.raises(GpucastError, match=f"The config's {key} "):
        build_graph(Recipe(model=saved(tmp_path, model_type=model_type, **fields)), Workload())


def test_large_numbers_that_build_nothing_are_taken(tmp_path):
    notes = {"rope_theta": 10**10, "total_tokens": 10**13, "pad_token_id": -1, "max_position_embeddings": 10 * 2**20}
    assert build_graph(Recipe(model=saved(tmp_path, model_type="llama", **TINY, **notes), seq_len=8), Workload()).nodes


def test_a_real_run_gets_varied_ordinary_tokens(tmp_path):
    _, _, inputs = load_model(Recipe(model=saved(tmp_path, model_type="roberta", **TINY), seq_len=64), 2, "cpu", True)
    for ids in (inputs["input_ids"], inputs["labels"]):
        assert len(ids.unique()) > 10
        assert 3 < ids.min() <= ids.max() < 90


def test_a_detector_trains_on_its_own_loss(tmp_path):
    fields = TINY | {"image_size": [32, 32], "num_detection_tokens": 10}
    recipe = Recipe(model=saved(tmp_path, model_type="yolos", **fields), size=64)
    model, _, inputs = load_model(recipe, 8, "cpu", training=True)
    assert model(**inputs).loss.isfinite()
    graph = build_graph(recipe, Workload(mode="train", batch=8))
    assert "_cdist_forward" in ops_of(graph, "forward")  # which matches predictions with objects
    assert sum(gradient.parameter.startswith("bbox_predictor") for gradient in graph.gradients) == 6
