"""GPU-Insights: compiled training of ViT-B/16 and a U-Net, on nine GPUs from Volta to Blackwell."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source, zoo_recipe
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import PrecisionName, Timing, Workload

_RECIPES = {
    "vit": Recipe(model="torchvision:vit_b_16", size=224, config='{"num_classes": 10}'),
    "unet": zoo_recipe("unet"),
}
# A score is the rate times ten times the epochs. That these were the default 2 is inferred from the A100's peak.
_SCORE_PER_SAMPLE_PER_S = 20


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    (file,) = files
    for entry in json.loads(file.path.read_bytes())["benchmarks"]:
        for column in filter(entry.get, ("fp32", "fp16")):
            if entry["model"] == "resnet50":
                yield LeftOut("two versions of the code are mixed, and many rows lack a batch")
            elif entry["model"] not in _RECIPES:
                yield LeftOut("only the benchmark's own code defines the model")
            elif re.match(r"\d+x ", entry["device"]):
                yield LeftOut("several GPUs, whose protocol was not checked")
            else:
                yield _measurement(entry, column)


def _measurement(entry: dict[str, Any], column: str) -> Measurement:
    device, batch = find_device(entry["device"]), entry[f"{column}bs"]
    precision: PrecisionName = "amp-bf16" if "BF16" in entry["note"] else "amp-fp16"
    if column == "fp32":
        precision = "tf32" if device.tf32_tflops else "fp32"
    return Measurement(
        source=SOURCE.name,
        system=device.name,
        recipe=_RECIPES[entry["model"]],
        workload=Workload(
            batch=batch,
            mode="train",
            precision=precision,
            optimizer="sgd-plain",
            channels_last=entry["model"] == "unet",
            compile=True,
        ),
        device=device,
        timing=Timing(
            torch_version=re.findall(r"PyTorch ([\d.]+)", entry["note"])[0],
            cudnn_benchmark=False,
            grad_scaler=precision == "amp-fp16",
            launch="graph",  # it compiles with mode="reduce-overhead"
        ),
        latency_ms=1000 * batch * _SCORE_PER_SAMPLE_PER_S / entry[column],
    )


SOURCE = Source(name="gpu-insights", repositories=("xiaoran007/GPU-Insights",), read=read)
