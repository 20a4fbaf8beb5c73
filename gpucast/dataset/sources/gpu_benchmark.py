"""ryujaehun's pytorch-gpu-benchmark and its forks: torchvision models at batch 12, also under DataParallel."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from statistics import median, quantiles

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.links import find_link
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

_FILE_NAME = re.compile(r"(?P<gpu>.+?)_(?P<gpus>\d)_gpus_+(?P<type>float|half)_model_(?P<mode>inference|train)")
# By folder. ARCCA and ryujaehun state theirs; the others are inferred from the date and the CUDA and cuDNN versions.
_TORCH_VERSIONS = {
    "aisensiy/modelarts": "1.4",
    "aisensiy/openbayes": "1.4",
    "aisensiy/tencent": "1.4",
    "ARCCA/results-isambard": "1.12",
    "Dipeshtamboli/auriga_results": "1.9",
    "Dipeshtamboli/draco_results": "1.9",
    "Dipeshtamboli/gilbreth_results": "1.9",
    "Dipeshtamboli/gilbrethG_results": "1.9",
    "MatrixSP/4060Ti16GB": "2.1",
    "MatrixSP/5090": "2.7",
    "lamikr/3090": "1.7",
    "ryujaehun/2080ti(2)": "1.4",
    "ryujaehun/dgx-a100": "1.7",
    "ryujaehun/TITANXP": "1.4",
    "ryujaehun/TitanRTX": "1.4",
}
_TF32_MATMULS_BY_DEFAULT = ("1.7", "1.9")


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        path = PurePosixPath(file.name)
        match = _FILE_NAME.match(path.name)
        assert match is not None, file.name
        folder = f"{file.repository.partition('/')[0]}/{path.parent.parts[:2][-1]}"
        device, gpus, is_half = find_device(match["gpu"]), int(match["gpus"]), match["type"] == "half"
        steps = file.csv_rows()
        if folder == "ryujaehun/TITANXP" and gpus == 4 and not is_half:
            yield LeftOut("a faulty run: four GPUs take twice as long as three", len(steps[0]))
            continue
        torch_version = _TORCH_VERSIONS[folder]
        has_tf32 = device.tf32_tflops > 0 and torch_version in _TF32_MATMULS_BY_DEFAULT
        training = match["mode"] == "train"
        workload = Workload(
            batch=12,
            mode="train" if training else "infer",
            precision="fp16" if is_half else "tf32" if has_tf32 else "fp32",
            optimizer="none" if training else "adamw",
            gpus=gpus,
            link=find_link(None, device).name if gpus > 1 else None,  # not recorded
            strategy="dp" if gpus > 1 else "ddp",
        )
        for model in steps[0]:
            times_ms = [float(step[model]) for step in steps]
            low_ms, _, high_ms = quantiles(times_ms)
            yield Measurement(
                source=SOURCE.name,
                system=f"{folder}/{device.name}",
                recipe=Recipe(model=f"torchvision:{model}", size=224),
                workload=workload,
                device=device,
                timing=Timing(torch_version=torch_version, upload="pageable"),
                latency_ms=median(times_ms),
                spread_ms=high_ms - low_ms,
            )


SOURCE = Source(
    name="gpu-benchmark",
    repositories=(
        "aisensiy/pytorch-gpu-benchmark",
        "ARCCA/pytorch-gpu-benchmark-synthetic",
        "Dipeshtamboli/GPU-Benchmarking",
        "lamikr/pytorch-gpu-benchmark",
        "MatrixSP/pytorch-gpu-benchmark",
        "ryujaehun/pytorch-gpu-benchmark",
    ),
    read=read,
)
