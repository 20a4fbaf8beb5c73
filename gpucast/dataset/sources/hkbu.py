"""HKBU's Horovod benchmark: three models on up to 32 RTX 2080 Ti GPUs, over three networks."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import BERT_LARGE, bert_recipe
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

_RECIPES = {
    "ResNet-50": Recipe(model="torchvision:resnet50", size=224),
    "BERT-Base": bert_recipe("BertForPreTraining", 64, vocab_size=30528),
    "BERT-Large": bert_recipe("BertForPreTraining", 64, vocab_size=30528, **BERT_LARGE),
}
_NETWORKS = {
    "10GbE with TCP/IP": "ethernet-10g",
    "100GbE with TCP/IP": "ethernet-100g",
    "100GbIB with RDMA": "infiniband-100g",
}
_GPU_COUNTS = (1, 4, 8, 16, 32)
_GPUS_PER_NODE = 4
# Merged gradients that overlap the backward pass, as DDP's buckets do.
_METHOD_LIKE_DDP = "MG-WFBP"


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    lines = (line for file in files if file.name.endswith(".md") for line in file.path.read_text("utf-8").splitlines())
    timed_alone = set()
    for line in lines:
        model, *cells = (cell.strip() for cell in line.strip("| ").split("|"))
        if model not in _RECIPES:
            continue
        batch, network, method, *rates = cells
        if method != _METHOD_LIKE_DDP:
            yield LeftOut("exchanges gradients unlike DDP", rows=len(_GPU_COUNTS) - 1)
            continue
        for gpus, rate in zip(_GPU_COUNTS, rates, strict=True):
            if gpus > 1 or model not in timed_alone:  # every row repeats the one-GPU figure
                yield _measurement(model, int(batch), _NETWORKS[network], gpus, float(rate.split()[0]))
        timed_alone.add(model)


def _measurement(model: str, batch: int, network: str, gpus: int, samples_per_s: float) -> Measurement:
    return Measurement(
        source="hkbu",
        system="RTX-2080-Ti",
        recipe=_RECIPES[model],
        workload=Workload(
            batch=batch,
            mode="train",
            optimizer="sgd" if model == "ResNet-50" else "adamw",
            gpus=gpus,
            gpus_per_node=_GPUS_PER_NODE,
            link="pcie3" if gpus > 1 else None,
            network=network if gpus > _GPUS_PER_NODE else None,
        ),
        device=find_device("RTX-2080-Ti"),
        timing=Timing(torch_version="1.4"),
        latency_ms=1000 * gpus * batch / samples_per_s,
    )


SOURCE = Source(name="hkbu", repositories=("HKBU-HPML/ddl-benchmarks",), read=read)
