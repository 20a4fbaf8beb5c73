"""timm's published benchmarks: about 1,400 image models on three GPUs and two CPUs."""

from collections.abc import Iterator
from dataclasses import replace

from gpucast.dataset.families import current_timm_name
from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.timm_models import NOT_IN_TIMM, fast_norms
from gpucast.dataset.timm_results import parse_file_name, timm_measurements
from gpucast.hardware.catalogue import find_device
from gpucast.io.tables import read_table
from gpucast.models.recipe import Recipe

# Inferred: in these GPUs' inference files, group-norm models beat the time that float32 norms need for memory alone.
_RUN_WITH_FAST_NORM = ("RTX-3090", "RTX-4090")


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
                yield replace(measurement, table=table, recipe=_as_run(measurement))


def _as_run(row: Measurement) -> Recipe:
    if row.workload.mode == "train" or row.device.name not in _RUN_WITH_FAST_NORM:
        return row.recipe
    old_timm = not row.timing.torch_version.startswith("2.9")
    return replace(row.recipe, fast_norm=fast_norms(row.recipe.model.removeprefix("timm:"), old_timm))


SOURCE = Source(name="timm", repositories=("huggingface/pytorch-image-models",), read=read)
