"""timm's published benchmarks: about 1,400 image models on three GPUs and two CPUs."""

from collections.abc import Iterator
from dataclasses import replace

from gpucast.dataset.families import current_timm_name
from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.record import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.timm_models import NOT_IN_TIMM
from gpucast.dataset.timm_results import parse_file_name, timm_measurements
from gpucast.hardware.catalogue import find_device
from gpucast.userfiles import read_table


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        run = parse_file_name(file.name)
        assert run is not None, file.name
        table = file.name.removeprefix("results/benchmark-").removesuffix(".csv")
        for row in read_table(file.path, "model"):
            (measurement,) = timm_measurements(row, run, find_device(run.gpu), SOURCE.name)
            if measurement.latency_ms is None:
                yield LeftOut("no time was recorded")
            elif current_timm_name(row.text("model")) is None:
                yield NOT_IN_TIMM
            else:
                yield replace(measurement, table=table)


SOURCE = Source(name="timm", repositories=("huggingface/pytorch-image-models",), read=read)
