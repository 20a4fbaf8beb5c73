"""NVIDIA's tables of training speed, with experts, long contexts and FP8, on GPUs from the H100 to the GB300.

They are one vendor's best runs of related code, so they count as one source, and every row is marked as tuned.
"""

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.source import Rows, Source
from gpucast.dataset.sources.nvidia import automodel, bridge, dgx_cloud, model_zoo, nemo

_READERS = {
    "NVIDIA/dgxc-benchmarking": dgx_cloud.read,
    "NVIDIA-NeMo/Megatron-Bridge": bridge.read,
    "NVIDIA-NeMo/Automodel": automodel.read,
    "NVIDIA-NeMo/NeMo": nemo.read,
    "yanring/Megatron-MoE-ModelZoo": model_zoo.read,
}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        yield from _READERS[file.repository](file)


SOURCE = Source(name="nvidia", repositories=tuple(_READERS), read=read, holds="language-training")
