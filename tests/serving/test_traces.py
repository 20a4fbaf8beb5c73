"""What is read from the traces, against real passes on the CPU at lengths that were not traced."""

import numpy as np
import pytest
import torch
import transformers
from serving_models import CONFIGS, config_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gpucast import GpucastError, predict_generation
from gpucast.graph.backend import DEFAULT_BACKEND
from gpucast.graph.generation.experts import expected_experts
from gpucast.graph.generation.traces import DECODER_START_TOKENS
from gpucast.models.recipe import Recipe
from gpucast.models.traces import build_traces
from gpucast.workload import Workload

BATCH, PROMPT, OUTPUT = 3, 37, 13


def real_model(kind):
    config = transformers.AutoConfig.for_model(**CONFIGS[kind])
    name = getattr(config, "architectures", None)
    return (getattr(transformers, name[0]) if name else transformers.AutoModelForCausalLM.from_config)(config).eval()


def tokens(count):
    return torch.ones(BATCH, count, dtype=torch.long)


def cached_values(cache):
    """A layer with a window keeps one token fewer than it sees, since the new one joins them."""
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if hasattr(cache, "is_updated") else (cache,)
    layers = [layer for part in parts for layer in part.layers]
    return sum(
        each[:, :, 0].numel() * (each.shape[2] + layer.is_sliding)
        for layer in layers
        for each in (layer.keys, layer.values)
    )


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "latent"])
@torch.no_grad()
def test_the_weights_and_the_cache_are_those_of_the_real_model(tmp_path, kind, engine):
    model = real_model(kind)
    if model.config.is_encoder_decoder:
        prompt = torch.zeros(BATCH, 80, 80) if kind == "listener" else tokens(PROMPT)
        cache = model(prompt, decoder_input_ids=tokens(DECODER_START_TOKENS + OUTPUT)).past_key_values
    else:
        cache = model(tokens(PROMPT + OUTPUT), use_cache=True).past_key_values
    p = predict_generation(
        config_file(tmp_path, kind), gpu="A100", engine=engine, batch=BATCH, prompt_tokens=PROMPT, output_tokens=OUTPUT
    )
    assert p.kv_cache_bytes == 2 * cached_values(cache)
    # The allocator rounds each of these small tensors up.
    weight_bytes = 2 * model.num_parameters() + sum(each.nbytes for each in model.buffers())
    assert p.memory_bytes["weights"] == pytest.approx(weight_bytes, rel=0.05)


def test_a_serving_engine_keeps_one_latent_vector_for_each_token_on_every_gpu(tmp_path):
    question = {"gpu": "A100", "batch": BATCH, "prompt_tokens": PROMPT, "output_tokens": OUTPUT}
    if real_model("latent")(tokens(1), use_cache=True).past_key_values.layers[0].keys.shape[1] > 1:
        with pytest.raises(GpucastError, match="Upgrade transformers"):  # this one caches the keys of every head
            predict_generation(config_file(tmp_path, "latent"), **question)
        return
    for gpus, kv_cache, value_bytes in ((1, "bf16", 2), (2, "bf16", 2), (1, "fp8", 1)):
        p = predict_generation(config_file(tmp_path, "latent"), gpus=gpus, kv_cache=kv_cache, **question)
        assert p.kv_cache_bytes == BATCH * (PROMPT + OUTPUT) * 2 * (24 + 8) * value_bytes


@pytest.mark.parametrize("kind", ["grouped", "latent", "positions"])
@torch.no_grad()
def test_a_prefill_and_a_decode_step_have_the_flops_of_real_ones(tmp_path, kind):
    traces = build_traces(Recipe(model=config_file(tmp_path, kind)), Workload(precision="bf16"), DEFAULT_BACKEND)
    model = real_model(kind)
    with sdpa_kernel(SDPBackend.MATH):  # whose products the counter sees
        with FlopCounterMode(display=False) as prefill:
            cache = model(tokens(PROMPT), use_cache=True, logits_to_keep=1).past_key_values
        with FlopCounterMode(display=False) as decode:
            model(tokens(1), past_key_values=cache)
    assert traces.prefill.at(PROMPT).forward_flops(BATCH) == pytest.approx(prefill.get_total_flops(), rel=0.01)
    assert traces.decode(0).at(PROMPT + 1).forward_flops(BATCH) == pytest.approx(decode.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_batch_reaches_as_many_experts_as_random_draws_do(count):
    choices = np.random.default_rng(0).random((2000, count, 32)).argsort(2)[:, :, :4]
    assert expected_experts(32, 4, count) == pytest.approx(
        np.mean([len(np.unique(each)) for each in choices]), rel=0.01
    )


def test_a_cache_of_recurrent_states_is_refused_by_the_models_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2}')
    with pytest.raises(GpucastError, match=r"MambaForCausalLM.*recurrent"):
        predict_generation(f"hf:{tmp_path}", gpu="A100")


def test_a_context_beyond_the_learned_positions_is_refused(tmp_path):
    model = config_file(tmp_path, "positions")
    assert predict_generation(model, gpu="A100", prompt_tokens=500, output_tokens=13).fits
    with pytest.raises(GpucastError, match="512 positions, and this needs 513"):
        predict_generation(model, gpu="A100", prompt_tokens=500, output_tokens=14)
