"""Models whose cache is more than keys and values, against arithmetic on their configs."""

import pytest
from quantised_models import DENSE, saved

from gpucast import GpucastError, predict_generation

pytest.importorskip("transformers", minversion="5.27")

DELTA_NET = DENSE | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 128}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
MAMBA = DENSE | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 16}
MAMBA |= {"mamba_head_dim": 64, "ssm_state_size": 32, "n_groups": 2}
INDEXED = {name: value for name, value in DENSE.items() if name != "head_dim"} | {"model_type": "deepseek_v32"}
INDEXED |= {"num_key_value_heads": 8, "first_k_dense_replace": 2, "q_lora_rank": 384, "kv_lora_rank": 512}
INDEXED |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
INDEXED |= {"index_head_dim": 128, "index_n_heads": 4, "index_topk": 2048}


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(
    ("fields", "state_bytes"),
    # The recurrent state in float32, and the last four inputs of the convolution in 16 bits.
    [
        (DELTA_NET, 4 * 8 * 64 * 128 + 2 * 4 * (2 * 4 * 64 + 8 * 128)),
        (MAMBA, 4 * 16 * 64 * 32 + 2 * 4 * (1024 + 2 * 2 * 32)),
    ],
    ids=["delta", "mamba"],
)
def test_a_recurrent_layer_keeps_a_state_of_fixed_size_which_gpus_share(tmp_path, fields, state_bytes, gpus):
    model = saved(tmp_path, fields)
    whole = predict_generation(model, gpu="H100").memory_bytes["weights"]
    for tokens in (1000, 50_000):
        p = predict_generation(model, gpu="H100", gpus=gpus, batch=3, prompt_tokens=tokens - 256)
        assert p.kv_cache_bytes == 3 * (state_bytes + tokens * 2 * 2 * 128 * 2) / gpus
        assert p.memory_bytes["weights"] == pytest.approx(whole / gpus, rel=0.01)
    with pytest.raises(GpucastError, match="only under a serving engine"):
        predict_generation(model, gpu="H100", engine="transformers")


@pytest.mark.parametrize("gpus", [1, 2])
def test_an_indexer_caches_a_narrow_key_beside_each_latent_vector(tmp_path, gpus):
    p = predict_generation(saved(tmp_path, INDEXED), gpu="H100", gpus=gpus, prompt_tokens=10_000 - 256)
    assert p.kv_cache_bytes == 10_000 * 2 * (2 * (512 + 64) + 128 + 4)
    assert not any("splits only" in each or "no pair" in each for each in p.warnings)


def test_a_long_context_costs_a_sparse_model_less_than_a_dense_one(tmp_path):
    sparse, dense = (
        predict_generation(saved(tmp_path, INDEXED | {"model_type": kind}), gpu="H100", batch=64, prompt_tokens=100_000)
        for kind in ("deepseek_v32", "deepseek_v3")
    )
    # A step reads 132 bytes of each token and 2,048 latent vectors, in place of 1,152 bytes of each token.
    assert 0.1 < sparse.token_parts_ms["kernels"] / dense.token_parts_ms["kernels"] < 0.4
