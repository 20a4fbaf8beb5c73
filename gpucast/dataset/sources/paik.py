"""Will Paik's DDP scaling benchmark: ResNet-152 and ViT-B/16 on 1 to 8 A100 or V100 GPUs, under PyTorch 2.12."""

import json
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload


def read(files: list[PinnedFile]) -> Iterator[Measurement]:
    for file in files:
        if not file.name.endswith(".json"):
            continue
        run = json.loads(file.path.read_text("utf-8"))
        device = find_device(run["device_name"])
        half = run["precision"] == "fp16"
        yield Measurement(
            source="paik",
            system=device.name,
            recipe=Recipe(model=f"torchvision:{run['model']}", size=run["image_size"]),
            workload=Workload(
                batch=run["batch_size_per_gpu"],
                mode="train",
                precision="amp-fp16" if half else "amp-bf16",
                optimizer="sgd",
                channels_last=run["channels_last"],
                gpus=run["world_size"],
                link="nvlink" if run["world_size"] > 1 else None,
            ),
            device=device,
            timing=Timing(torch_version=run["torch_version"].partition("+")[0], grad_scaler=half),
            latency_ms=1000 * run["mean_step_sec"],
            spread_ms=1000 * run["stdev_step_sec"],
        )


SOURCE = Source(name="paik", repositories=("willgpaik/pytorch-ddp-scaling-benchmark",), read=read)
