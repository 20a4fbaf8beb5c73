"""A mixture of experts from its config to the answer, with the sizes of Qwen3-30B-A3B."""

import json

import pytest

import gpucast

QWEN3 = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 2048, "head_dim": 128}
QWEN3 |= {"num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3 |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
EXPERT_BYTES = 2 * 3 * 2048 * 768
ATTENTION_BYTES = 2 * 2048 * 128 * (2 * 32 + 2 * 4)


def model(folder, **sizes):
    (folder / "config.json").write_text(json.dumps(QWEN3 | sizes))
    return f"hf:{folder}"


def test_one_token_reads_only_its_own_experts(tmp_path):
    small = model(tmp_path, num_hidden_layers=4, vocab_size=1024)
    moved_bytes = gpucast.explain(small, gpu="h100", precision="bf16", seq_len=1, depth=1)["bytes"].iloc[0]
    assert moved_bytes == pytest.approx(4 * (8 * EXPERT_BYTES + ATTENTION_BYTES), rel=0.05)


def test_a_pipelines_stage_holds_all_the_experts_of_its_layers(tmp_path):
    whole = model(tmp_path, num_hidden_layers=48, vocab_size=151_936)
    p = gpucast.predict(whole, gpu="h100", precision="bf16", mode="train", seq_len=1024, gpus=8, strategy="pipeline")
    # Each stage gets 6 of the 48 blocks, and the last the output layer too. Beside their weights it has gradients,
    # AdamW's two moments and one temporary of that size: 37.7 GiB.
    stage_bytes = 6 * (128 * EXPERT_BYTES + ATTENTION_BYTES) + 2 * 2048 * 151_936
    assert p.peak_allocated_bytes == pytest.approx(5 * stage_bytes, rel=0.01)
    assert p.fits
