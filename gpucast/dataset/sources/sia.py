"""The Sia and Pollux traces: three models on up to 64 GPUs of four clusters.

AdaptDL adds gradient statistics to every step, so only the ratios between these times carry over to plain DDP.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import bert_recipe
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Optimizer, PrecisionName, Timing, Workload


class _Cluster(NamedTuple):
    gpu: str
    gpus_per_node: int
    link: str
    network: str | None
    torch_version: str


_CLUSTERS = {
    "aws": _Cluster("T4", 4, "pcie3", "ethernet-50g", "1.7"),  # g4dn.12xlarge, at its advertised speed
    "rtx": _Cluster("RTX-2080-Ti", 8, "pcie3", "ethernet-50g", "1.9"),
    "dgx": _Cluster("A100-SXM4-40GB", 8, "nvlink", "infiniband-1600g", "1.9"),
    "quad": _Cluster("Quadro-RTX-6000", 4, "pcie3", None, "1.9"),
}
_MODELS: dict[str, tuple[Recipe, Optimizer]] = {
    "imagenet": (Recipe(model="torchvision:resnet50", size=224), "sgd"),
    "bert": (bert_recipe(), "adamw"),
    "cifar10": (Recipe(model="gpucast.graph.zoo:cifar_resnet18"), "sgd"),
}
_FILE = re.compile(r"traces/(?P<model>\w+)/(?:placements|scalability)-(?P<cluster>[a-z]+)(?:-ext)?\.csv$")


def read(files: list[PinnedFile]) -> Iterator[Measurement]:
    for file in files:
        match = _FILE.search(file.name)
        if not match:
            continue
        cluster = _CLUSTERS[match["cluster"]]
        device = find_device(cluster.gpu)
        recipe, optimizer = _MODELS[match["model"]]
        amp = match["model"] == "imagenet"
        precision: PrecisionName = "amp-fp16" if amp else "tf32" if device.tf32_tflops else "fp32"
        timing = Timing(torch_version=cluster.torch_version, upload="pageable", grad_scaler=amp, ratios_only=True)
        for row in csv.DictReader(file.path.read_text("utf-8").splitlines()):
            gpus, nodes, fullest = _placement(row)
            yield Measurement(
                source="sia",
                system=match["cluster"],
                recipe=recipe,
                workload=Workload(
                    batch=int(float(row["local_bsz"])),
                    mode="train",
                    precision=precision,
                    optimizer=optimizer,
                    gpus=gpus,
                    gpus_per_node=cluster.gpus_per_node if nodes == 1 else _gpus_per_node(gpus, nodes, fullest),
                    link=cluster.link if gpus > 1 else None,
                    network=cluster.network if nodes > 1 else None,
                ),
                device=device,
                timing=timing,
                table=file.name.partition("traces/")[2],
                latency_ms=1000 * float(row["step_time"]),  # sync_time is part of it
            )


def _placement(row: dict[str, str]) -> tuple[int, int, int]:
    """GPUs, nodes, and GPUs on the fullest node."""
    if "placement" in row:
        counts = [int(digit) for digit in str(int(float(row["placement"])))]
        return sum(counts), len(counts), max(counts)
    gpus, nodes = int(float(row["num_replicas"])), int(float(row["num_nodes"]))
    return gpus, nodes, -(-gpus // nodes)


def _gpus_per_node(gpus: int, nodes: int, fullest: int) -> int:
    """A workload fills its nodes in turn, so an uneven placement becomes the nearest one of that kind."""
    return max(min(fullest, (gpus - 1) // (nodes - 1)), -(-gpus // nodes))


SOURCE = Source(name="sia", repositories=("siasosp23/artifacts",), read=read)
