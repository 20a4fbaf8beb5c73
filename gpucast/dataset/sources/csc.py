"""CSC's benchmark of its supercomputers: ResNet-50 under DDP on V100, A100 and MI250X, from PyTorch 1.11 to 2.9."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import PrecisionName, Timing, Workload

_BATCH = 32
_PRECISIONS: dict[str, PrecisionName] = {"DDP, synthetic": "fp32", "DDP, synthetic, fp16": "amp-fp16"}
# The GPU, their number in a node, and the network. The file gives none of these, so they are recalled.
CLUSTERS = {
    "puhti": ("V100-SXM2-32GB", 4, "infiniband-200g"),
    "mahti": ("A100-SXM4-40GB", 4, "infiniband-400g"),
    "lumi": ("MI250X-GCD", 8, "infiniband-800g"),
}
_GRADIENTS_KEPT_SINCE = "2023-09"


def results(files: list[PinnedFile]) -> Iterator[list[str]]:
    """Each run's benchmark, framework, cluster, GPUs, date and samples per second."""
    (file,) = files
    for line in file.path.read_text("utf-8").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 6 and cells[2] in CLUSTERS:
            yield cells


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for benchmark, framework, cluster, gpus, date, rate in results(files):
        if benchmark not in _PRECISIONS:
            yield LeftOut("it reads image files, or runs another framework or model")
            continue
        gpu, gpus_per_node, network = CLUSTERS[cluster]
        version = framework.removeprefix("PyTorch ").partition("+")[0]
        yield Measurement(
            source=SOURCE.name,
            system=f"{cluster} {date}",
            recipe=Recipe(model="torchvision:resnet50", size=224),
            workload=Workload(
                batch=_BATCH,
                mode="train",
                precision=_PRECISIONS[benchmark],
                optimizer="sgd-plain",
                gpus=int(gpus),
                gpus_per_node=gpus_per_node,
                network=network if int(gpus) > gpus_per_node else None,
            ),
            device=find_device(gpu),
            timing=Timing(
                torch_version=version,
                cudnn_benchmark=False,
                upload="pinned",
                loader=True,
                resident_gradients=date >= _GRADIENTS_KEPT_SINCE,
            ),
            latency_ms=1000 * _BATCH * int(gpus) / float(rate),
        )


SOURCE = Source(name="csc", repositories=("mvsjober/ml-benchmarks",), read=read)
