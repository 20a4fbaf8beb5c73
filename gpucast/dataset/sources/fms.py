"""IBM's fms-acceleration: full tuning, LoRA and QLoRA by transformers' Trainer on 1 to 4 GPUs, with their memory."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import has_experts, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.architectures import find_architecture
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload


class _Setup(NamedTuple):
    system: str
    torch_version: str
    gpu: str = "A100-SXM4-80GB"  # whether it is the SXM part is not stated, and nor is the link
    link: str = "nvlink"
    steps: int = 100


# By commit and file. The A100's systems are named after their version of transformers.
_SETUPS = {
    ("876e2ed", "a100_80gb.csv"): _Setup("transformers-4.48", "2.4"),
    ("876e2ed", "a100_80gb_granite.csv"): _Setup("transformers-4.45", "2.4"),
    ("876e2ed", "a100_80gb_liger.csv"): _Setup("liger", "2.4"),
    ("4e81c64", "a100_80gb.csv"): _Setup("transformers-4.44", "2.4"),
    ("b6c1455", "a100_80gb.csv"): _Setup("transformers-4.43", "2.4"),
    ("8af8fa7", "l40_40gb.csv"): _Setup("L40", "", "L40", "pcie4", steps=20),
}
# What each of the project's plug-ins does to a run. Those that end in -liger also fuse the adapters' matmuls.
_PLUG_INS: dict[str, dict[str, Any]] = {
    "none": {},
    "foak-fast-kernels-liger": {"fused_kernels": True},
    "baseline-peft-bnb": {"weights": "nf4"},
    "accelerated-peft-bnb": {"weights": "nf4"},
    "accelerated-peft-bnb-foak-liger": {"weights": "nf4", "fused_kernels": True},
    "accelerated-peft-autogptq": {"weights": "gptq"},
    "accelerated-peft-autogptq-foak-liger": {"weights": "gptq", "fused_kernels": True},
}
# No cause of a failure is recorded. One that filled this share of the GPU counts as out of memory.
_FULL = 0.95


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        if file.name.endswith("_moe.csv"):
            yield LeftOut("the text was not packed, so its length is not known", len(file.csv_rows()))
            continue
        setup = _SETUPS[file.commit[:7], file.name.rpartition("/")[2]]
        yield from (_result(row, setup) for row in file.csv_rows())


def _result(row: dict[str, str], setup: _Setup) -> Measurement | LeftOut:
    if row["framework_config"] not in _PLUG_INS:
        return LeftOut("a plug-in fused some kernels, but not the loss with the head as fused_kernels does")
    device, recipe = find_device(setup.gpu), _recipe(row["model_name_or_path"])
    if "bnb" in row["framework_config"] and has_experts(recipe):
        return LeftOut("bitsandbytes narrowed the experts, which it cannot since transformers stacks them")
    run = Measurement(
        source=SOURCE.name,
        system=setup.system,
        recipe=recipe,
        workload=_workload(row, setup.link),
        device=device,
        timing=Timing(torch_version=setup.torch_version, loader=True),
    )
    device_bytes = round(float(row.get("mem_nvidia_mem_reserved") or 0) * 2**20)
    if row["train_runtime"]:
        return replace(
            run,
            latency_ms=1000 * float(row["train_runtime"]) / setup.steps,  # the rates have too few digits
            peak_allocated_bytes=int(float(row.get("mem_peak_torch_mem_alloc_in_bytes") or 0)) or None,
            peak_device_bytes=device_bytes or None,
        )
    if device_bytes >= _FULL * device.memory_gb * 2**30:
        return replace(run, status="oom")
    return LeftOut("the run failed, and whether for want of memory is not known")


def _recipe(model: str) -> Recipe:
    architecture = find_architecture(model.replace("Nous-Hermes-", ""))
    # Mistral's window is as long as the sequence, so flash-attn computed plain causal attention.
    no_window = {"sliding_window": None} if "sliding_window" in architecture.fields else {}
    whole = replace(architecture, fields=architecture.fields | no_window)
    return whole.recipe(seq_len=min(4096, architecture.fields["max_position_embeddings"]), attention="flash2")


def _workload(row: dict[str, str], link: str) -> Workload:
    gpus, batch = int(row["num_gpus"]), int(row["per_device_train_batch_size"])
    rank = int(float(row["r"])) if row["peft_method"] == "lora" else None
    return training_workload(
        micro_batch=batch,
        global_batch=batch * gpus,
        gpus=gpus,
        link=link,
        strategy="fsdp" if gpus > 1 else "ddp",
        framework="transformers",
        precision=_precision(row),
        recompute="full",
        lora=rank,
        lora_targets=_targets(row),
        **_PLUG_INS[row["framework_config"]],
    )


def _targets(row: dict[str, str]) -> tuple[str, ...]:
    """Some runs list the layers of every model, and peft takes those that it finds. Only SantaCoder has c_attn."""
    is_santacoder = "santacoder" in row["model_name_or_path"]
    return tuple(name for name in row["target_modules"].split() if (name == "c_attn") == is_santacoder)


def _precision(row: dict[str, str]) -> str:
    half = "bf16" if row.get("torch_dtype") == "bfloat16" else "fp16"
    is_sharded, is_autocast = row["num_gpus"] != "1", row.get(half, "").lower() == "true"
    if row["framework_config"] == "baseline-peft-bnb" and not is_sharded:
        return f"amp-{half}"  # its norms were widened to float32, and with them all that lies between the matmuls
    # With autocast on, FSDP widened the trained weights to float32: 16 bytes a parameter stayed resident.
    return f"mixed-{half}" if is_autocast and is_sharded else half


SOURCE = Source(
    name="fms", repositories=("foundation-model-stack/fms-acceleration",), read=read, holds="language-training"
)
