"""What each framework keeps, against its own documentation's bytes for each parameter, and what `fits` then says."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpucast
from gpucast import GpucastError

STEP = {"gpu": "H100", "gpus": 8, "mode": "train", "precision": "mixed-bf16", "seq_len": 4096}
SAME_KERNELS = {"fused_kernels": True, "optimizer": "adamw-fused"}


def state_bytes(p):
    return sum(p.memory_bytes[name] for name in ("weights", "gradients", "optimizer")) / p.parameters


@pytest.mark.parametrize(
    ("framework", "strategy", "precision", "expected"),
    [
        # Megatron's docs/user-guide/features/dist_optimizer.md, and the ZeRO paper.
        ("megatron", "ddp", "mixed-bf16", 18),
        ("megatron", "zero1", "mixed-bf16", 6 + 12 / 8),
        ("deepspeed", "zero1", "mixed-bf16", 4 + 12 / 8),
        ("deepspeed", "zero2", "mixed-bf16", 2 + 14 / 8),
    ],
)
def test_the_state_has_the_frameworks_bytes_for_each_parameter(llama, framework, strategy, precision, expected):
    p = gpucast.predict(llama, **STEP | {"precision": precision}, framework=framework, strategy=strategy, batch=8)
    assert state_bytes(p) == pytest.approx(expected, rel=0.01)
    assert p.framework == framework
    assert f"framework {framework}" in str(p)


def test_the_trainer_keeps_whole_gradients_while_it_accumulates(llama):
    own, trainer = (
        gpucast.predict(llama, **STEP, strategy="fsdp", accumulate=2, batch=4, framework=name)
        for name in ("torch", "transformers")
    )
    assert own.memory_bytes["gradients"] == pytest.approx(4 / 8 * own.parameters, rel=0.01)
    assert trainer.memory_bytes["gradients"] == pytest.approx(2 * own.parameters, rel=0.01)


def test_deepspeed_moves_twice_the_bytes_of_sharded_gradients(llama):
    slow = STEP | {"strategy": "zero2", "accumulate": 32, "gpus_per_node": 1, "network": "infiniband-1g"}
    own, theirs = (gpucast.predict(llama, **slow, framework=name) for name in ("torch", "deepspeed"))
    assert theirs.exposed_communication_ms / own.exposed_communication_ms == pytest.approx(65 / 33, rel=0.1)


def test_without_a_framework_the_answer_is_torchs_and_its_interval_spans_the_others(llama):
    question = STEP | SAME_KERNELS | {"strategy": "fsdp", "accumulate": 2}
    unnamed = gpucast.predict(llama, **question)
    named = {name: gpucast.predict(llama, **question, framework=name) for name in ("torch", "transformers", "megatron")}
    assert (unnamed.framework, unnamed.latency_ms) == ("torch", named["torch"].latency_ms)
    assert unnamed.peak_device_range_bytes[0] == named["torch"].peak_device_range_bytes[0]
    assert all(p.peak_device_range_bytes[1] <= unnamed.peak_device_range_bytes[1] for p in named.values())


def test_what_torch_lacks_goes_to_the_first_framework_that_has_it(llama):
    assert gpucast.predict(llama, **STEP, strategy="zero2", offload="optimizer").framework == "deepspeed"


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"framework": "transformers", "strategy": "zero1"}, "cannot run strategy zero1.*torch or deepspeed"),
        (
            {"framework": "deepspeed", "strategy": "zero2", "pipeline_parallel": 2},
            "pipeline with sharded.*torch, which",
        ),
        ({"framework": "megatron", "lora": 8}, "cannot run lora"),
        ({"framework": "torch", "strategy": "zero1", "offload": "optimizer"}, "deepspeed or megatron"),
        ({"strategy": "zero1", "offload": "optimizer", "context_parallel": 2, "lora": 8}, "No framework runs"),
        ({"virtual_stages": 2}, "needs pipeline_parallel"),
    ],
)
def test_what_a_framework_cannot_run_is_refused_with_one_that_can(llama, keywords, cause):
    with pytest.raises(GpucastError, match=cause):
        gpucast.predict(llama, **STEP, **keywords)


def test_megatron_is_refused_for_a_model_of_images():
    with pytest.raises(GpucastError, match="Give framework torch"):
        gpucast.predict("resnet18", gpu="H100", mode="train", framework="megatron")


@settings(max_examples=15)
@given(gpu=st.sampled_from(["L4", "A100", "H100"]), framework=st.sampled_from([None, "torch", "megatron"]))
def test_fits_and_tight_follow_the_ends_of_the_interval(llama, gpu, framework):
    question = STEP | {"gpu": gpu, "strategy": "zero1", "framework": framework, "seq_len": 512}
    usable_bytes = gpucast.hardware.catalogue.find_device(gpu).usable_memory_bytes
    [best] = gpucast.sweep(llama, **question, batch="max").to_dict("records")
    assert (best["batch"], best["tight"]) == (best["max_safe_batch"], False)
    batches = [1, best["batch"], best["batch"] + 1, best["max_batch"], best["max_batch"] + 1]
    for row in gpucast.sweep(llama, **question, batch=batches).to_dict("records"):
        low, high = row["peak_device_range_bytes"]
        assert row["peak_allocated_bytes"] < low <= row["peak_device_bytes"] <= high
        assert (row["fits"], row["tight"]) == (low <= usable_bytes, low <= usable_bytes < high)
        assert row["tight"] == (best["batch"] < row["batch"] <= best["max_batch"])


def test_a_tight_step_says_so_and_is_never_chosen_over_one_with_room(llama, cli):
    question = STEP | {"strategy": "zero1", "seq_len": 512}
    largest = gpucast.predict(llama, **question).max_batch
    assert "tight: it may run out of memory" in str(gpucast.predict(llama, **question, batch=largest))
    ranked = gpucast.sweep(llama, **question, batch=[largest, 1], rank="throughput")
    assert ranked["samples_per_s"].is_monotonic_increasing
    assert (list(ranked["tight"]), list(ranked["pareto"])) == ([False, True], [True, False])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in question.items()]
    assert " tight " in cli("sweep", llama, *flags, "--batch", f"1,{largest}")[1]

    too_large = gpucast.predict(llama, **question, batch=2 * largest)
    remedied = gpucast.predict(llama, **question | {"batch": 2 * largest} | too_large.fits_with[0])
    assert (remedied.fits, remedied.tight) == (True, False)
    assert not gpucast.layouts(llama, gpu="L4", gpus=4, global_batch=16)["tight"].any()


def test_layouts_keeps_to_a_framework_and_prints_its_flags(llama, cli):
    _, out, _ = cli("layouts", llama, "--gpu", "H100", "--gpus", 4, "--framework", "megatron", "--seq-len", 8192)
    assert "--global-batch-size 32" in out
    found = gpucast.layouts(llama, gpu="H100", gpus=4, framework="megatron", seq_len=8192)
    assert (set(found["context_parallel"]), set(found["virtual_stages"])) == ({1, 2}, {1, 2})
    assert not ((found["pipeline_parallel"] > 1) & found["strategy"].isin(["zero2", "fsdp"])).any()


def test_megatrons_flags_give_the_layout(llama):
    layout = {"tensor_parallel": 2, "pipeline_parallel": 2, "virtual_stages": 2, "strategy": "zero1"}
    flags = gpucast.predict(llama, **STEP, **layout, framework="megatron", batch=2, global_batch=32).launch
    assert flags.startswith("--micro-batch-size 2 --global-batch-size 32 --seq-length 4096")
    for flag in ("--tensor-model-parallel-size 2", "--num-virtual-stages-per-pipeline-rank 2", "--bf16"):
        assert flag in flags
    uneven = gpucast.predict(llama, **STEP | {"gpus": 3}, pipeline_parallel=3, framework="megatron", accumulate=3)
    assert "Ett|t|tL" in shlex.split(uneven.launch)


def test_deepspeeds_config_keeps_its_own_rule_for_the_batch(llama):
    p = gpucast.predict(
        llama, **STEP, framework="deepspeed", strategy="zero3", offload="weights", batch=2, accumulate=3
    )
    config = json.loads(p.launch)
    assert config["train_batch_size"] == config["train_micro_batch_size_per_gpu"] * 3 * 8 == p.samples_per_step
    assert config["zero_optimization"] == {"stage": 3} | {
        name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param")
    }


def test_the_trainers_own_parser_takes_its_flags(llama):
    transformers = pytest.importorskip("transformers", minversion="5.20")
    p = gpucast.predict(llama, **STEP, framework="transformers", strategy="zero2", accumulate=4, recompute="full")
    parsed = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args(shlex.split(p.launch))
    assert (parsed.gradient_accumulation_steps, parsed.bf16, parsed.fsdp) == (4, True, True)
    assert parsed.gradient_checkpointing
    assert json.loads(parsed.fsdp_config)["reshard_after_forward"] is False


def test_torchs_calls_are_python(llama):
    p = gpucast.predict(llama, **STEP | {"gpus": 32}, strategy="hsdp", tensor_parallel=2)
    command, *calls = p.launch.splitlines()
    assert command == "torchrun --nnodes 4 --nproc-per-node 8"
    assert "(4, 4, 2), mesh_dim_names=('replicate', 'shard', 'tensor')" in calls[0]
    compile("\n".join(calls), "launch", "exec")
    assert gpucast.predict(llama, gpu="H100").launch is None
