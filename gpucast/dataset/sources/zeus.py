"""The traces of Zeus (NSDI 2023): epochs of training on four GPUs, with their mean power, under many power limits."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import bert_recipe
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

# Inferred from each file's highest limit and largest batch.
_GPUS = {"p100": "P100-PCIe-16GB", "v100": "V100-PCIe-32GB", "rtx6000": "Quadro-RTX-6000", "a40": "A40"}
_RECIPES = {"imagenet": Recipe(model="torchvision:resnet50", size=224), "squad": bert_recipe()}
_IMAGENET_SAMPLES = 1_281_167
_PROTOCOL = Timing(torch_version="1.10", cudnn_benchmark=False, upload="pinned", loader=True)  # inferred from the date


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        device = find_device(_GPUS[file.name.removesuffix(".csv").rpartition("_")[2]])
        for row in file.csv_rows():
            if float(row["power_limit"]) < device.tdp_w:
                yield LeftOut("it ran under a lowered power limit")
                continue
            if row["dataset"] not in _RECIPES:
                yield LeftOut("its model or the size of its inputs is not known")
                continue
            batch, power_w = int(row["batch_size"]), float(row["average_power"])
            # An epoch of SQuAD takes longer at a larger batch, so its lengths vary, and only its power can be used.
            step_s = float(row["time_per_epoch"]) * batch / _IMAGENET_SAMPLES if row["dataset"] == "imagenet" else None
            yield Measurement(
                source=SOURCE.name,
                system=device.name,
                recipe=_RECIPES[row["dataset"]],
                # Adadelta keeps two states for each weight, as AdamW does. PyTorch then used TF32 wherever it could.
                workload=Workload(batch=batch, mode="train", precision="tf32"),
                device=device,
                timing=_PROTOCOL,
                table=row["dataset"],
                latency_ms=step_s and 1000 * step_s,
                power_w=power_w,
                energy_j=step_s and power_w * step_s,
            )


SOURCE = Source(name="zeus", repositories=("ml-energy/zeus",), read=read)
