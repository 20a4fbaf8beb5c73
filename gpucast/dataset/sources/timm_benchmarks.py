"""timm's published benchmarks: about 1,400 image models on three GPUs and two CPUs."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.record import Measurement, Protocol
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.timm_models import NOT_IN_TIMM, timm_recipe
from gpucast.dataset.timm_results import parse_file_name
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Mode, Workload

# Inferred from the parameter counts: repvgg_a2 has 25.5 M in these files and 28.2 M in the others.
_REPARAMETERIZED_UNDER = "2.9.1"


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        run = parse_file_name(file.name)
        assert run is not None, file.name
        device = find_device(run.device)
        mode: Mode = "train" if "-train-" in file.name else "infer"
        for row in file.csv_rows():
            if not row[f"{mode}_step_time"]:
                yield LeftOut("no time was recorded")
                continue
            recipe = timm_recipe(
                row["model"],
                int(row[f"{mode}_img_size"]),
                fused=run.fused_attention,
                reparameterized=run.torch_version == _REPARAMETERIZED_UNDER,
            )
            if recipe is None:
                yield NOT_IN_TIMM
                continue
            yield Measurement(
                source=SOURCE.name,
                system=f"{device.name}/torch-{run.torch_version}",
                recipe=recipe,
                workload=Workload(
                    batch=int(float(row[f"{mode}_batch_size"])),
                    mode=mode,
                    precision=run.precision,
                    optimizer="sgd" if mode == "train" else "adamw",
                    channels_last=run.channels_last,
                    compile=run.compile,
                ),
                device=device,
                protocol=Protocol(torch_version=run.torch_version),
                table=file.name.removeprefix("results/benchmark-").removesuffix(".csv"),
                latency_ms=float(row[f"{mode}_step_time"]),
                parameters=round(float(row["param_count"]) * 1e6),
            )


SOURCE = Source(name="timm", repositories=("huggingface/pytorch-image-models",), read=read)
