"""ElasticFlow's throughput tables: five models at fixed global batches on 1 to 64 A100 GPUs over InfiniBand."""

import csv
from collections.abc import Iterator
from pathlib import PurePosixPath

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

_RECIPES = {
    "resnet50": Recipe(model="torchvision:resnet50", size=224),
    "vgg16": Recipe(model="torchvision:vgg16", size=224),
    "inception3": Recipe(model="torchvision:inception_v3", size=299, config='{"aux_logits": false}'),
    "resnet50_cifar10": Recipe(model="torchvision:resnet50", size=32, config='{"num_classes": 10}'),
    "gpt2": Recipe(
        model="transformers:gpt2",
        head="GPT2ForSequenceClassification",
        config='{"num_labels": 2, "pad_token_id": 50256}',
        seq_len=60,
        attention="explicit",
    ),
}
_GPUS_PER_NODE = 8
_NETWORK = "infiniband-1600g"  # eight HDR adapters


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        model = PurePosixPath(file.name).stem
        if model not in _RECIPES:
            continue
        for row in csv.DictReader(file.path.read_text("utf-8").splitlines()):
            global_batch = int(row.pop("global_batch_size"))
            for gpus, cell in row.items():
                steps_per_s = float(cell or 0)
                yield _measurement(model, global_batch, int(gpus), steps_per_s) if steps_per_s else LeftOut("not run")


def _measurement(model: str, global_batch: int, gpus: int, steps_per_s: float) -> Measurement:
    images = model != "gpt2"
    return Measurement(
        source="elasticflow",
        system="A100-SXM4-40GB",
        recipe=_RECIPES[model],
        workload=Workload(
            batch=global_batch // gpus,
            mode="train",
            precision="tf32",  # GPT-2's rate is beyond strict matmuls
            optimizer="sgd" if images else "adamw",  # not stated; the usual ones
            gpus=gpus,
            gpus_per_node=_GPUS_PER_NODE,
            link="nvlink" if gpus > 1 else None,
            network=_NETWORK if gpus > _GPUS_PER_NODE else None,
        ),
        device=find_device("A100-SXM4-40GB"),
        # TF32 matmuls were the default from 1.7 to 1.11; the version itself is not stated.
        timing=Timing(torch_version="1.9", cudnn_benchmark=False, upload="pageable", loader=images),
        latency_ms=1000 / steps_per_s,
    )


SOURCE = Source(name="elasticflow", repositories=("pkusys/ElasticFlow",), read=read)
