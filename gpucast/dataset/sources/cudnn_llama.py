"""NVIDIA's benchmark of cuDNN's attention: Llama-3.2-1B trained in plain bfloat16 on one H200 and one B200.

The model was given embeddings in place of tokens, and its loss was taken on 16-bit logits. A recipe can say neither.
"""

from pathlib import PurePosixPath

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.architectures import find_architecture
from gpucast.workload import Timing, Workload

_LOCKED_MHZ = {"B200": 1665.0, "H200": 1500.0}
_ATTENTION = {"FLASH_ATTENTION": "flash2", "CUDNN_ATTENTION": "cudnn"}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        gpu = PurePosixPath(file.name).name.partition("_")[0].upper()
        for row in file.csv_rows():
            if row["backend"] not in _ATTENTION:
                yield LeftOut("ran PyTorch's memory-efficient attention, which it would not choose here")
                continue
            yield Measurement(
                source=SOURCE.name,
                system=gpu,
                recipe=find_architecture("llama-3.2-1b").recipe(
                    seq_len=int(row["seq_len"]), attention=_ATTENTION[row["backend"]]
                ),
                workload=Workload(
                    batch=int(row["batch_size"]),
                    mode="train",
                    precision="bf16",
                    optimizer="sgd-plain",
                    framework="torch",
                ),
                device=find_device(gpu),
                timing=Timing(torch_version="2.7", locked_mhz=_LOCKED_MHZ[gpu]),
                latency_ms=1000 * float(row["time"]),
            )


SOURCE = Source(
    name="cudnn",
    repositories=("NVIDIA/cudnn-frontend:benchmark/Llama-3.2-1B-Training/*",),
    read=read,
    holds="language-training",
)
