"""Prime Intellect's prime-rl: dense and sparse Qwen3 at long contexts, compiled, in full and with LoRA."""

import json
from dataclasses import replace
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import has_experts, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.architectures import find_architecture
from gpucast.workload import Timing

# The master weights and the float32 reductions are inferred from the project's defaults.
_TIMING = Timing(torch_version="2.9", float32_gradients=True)
_ATTENTION = {"flash_attention_2": "flash2", "flash_attention_3": "flash3"}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        result = json.loads(file.path.read_bytes())
        config, metrics = result["config"], result["metrics"]
        if config["ac"] == "Offload":
            yield LeftOut("activations were moved to the host")
        elif config["success"] and "B200" in config["device_name"] and has_experts(_run(config).recipe):
            yield LeftOut("its experts ran several times slower on the B200 than on the H100, which is a fault")
        elif config["success"]:
            yield replace(
                _run(config),
                latency_ms=1000 * metrics["step_time"]["mean"],  # the throughput also covers writing the weights out
                peak_reserved_bytes=round(metrics["peak_memory"]["gib"] * 2**30),
            )
        elif "OutOfMemoryError" in config["error_reason"]:
            yield replace(_run(config), status="oom")
        else:
            yield LeftOut("the run failed, and whether for want of memory is not known")


def _run(config: dict[str, Any]) -> Measurement:
    device, gpus = find_device(config["device_name"]), config["num_gpus"]
    return Measurement(
        source=SOURCE.name,
        system=f"{device.name}/{config['type']}/{config['attention']}",
        recipe=find_architecture(config["model_name"]).recipe(
            seq_len=config["seq_len"], attention=_ATTENTION[config["attention"]]
        ),
        workload=training_workload(
            micro_batch=1,
            global_batch=config["micro_batches"] * gpus,
            gpus=gpus,
            framework="torch",
            strategy="fsdp" if gpus > 1 else "ddp",
            precision="mixed-bf16",
            recompute="full",
            lora=config["lora_rank"],
            compile=True,
            fused_kernels=config["type"] == "rl",  # its policy's loss is computed in chunks
        ),
        device=device,
        timing=_TIMING,
    )


SOURCE = Source(name="prime-rl", repositories=("PrimeIntellect-ai/prime-rl",), read=read, holds="language-training")
