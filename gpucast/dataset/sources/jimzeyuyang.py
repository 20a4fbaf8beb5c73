"""JimZeyuYang's energy study: timm models on the A100 and H100, each at its most efficient batch."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.timm_models import NOT_IN_TIMM, timm_recipe
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Timing, Workload

_DEVICES = {"data/A100_PT.csv": "A100-PCIe-40GB", "data/H100_PT.csv": "H100-PCIe"}
_PROTOCOL = Timing(torch_version="2.4.1", cudnn_benchmark=False, autograd=True)


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        device = find_device(_DEVICES[file.name])
        for row in file.csv_rows():
            recipe = timm_recipe(row["Model Name"], int(row["Input Size"]))
            if recipe is None:
                yield NOT_IN_TIMM
                continue
            latency_ms = float(row["Latency"])
            # Most rows name no batch, and `Max BS` is not the one that was timed.
            batch = float(row["Optimal BS"] or float(row["Throughput"]) * latency_ms / 1000)
            image_j = float(row["Energy"]) / 1000
            yield Measurement(
                source=SOURCE.name,
                system=device.name,
                recipe=recipe,
                workload=Workload(batch=round(batch)),
                device=device,
                timing=_PROTOCOL,
                latency_ms=latency_ms,
                power_w=image_j * float(row["Throughput"]),
                energy_j=image_j * round(batch),
                max_batch=int(float(row["Max BS"] or 0)) or None,
            )


SOURCE = Source(name="jimzeyuyang", repositories=("JimZeyuYang/DL-Inference-Energy-Efficiency",), read=read)
