"""The output of timm's `benchmark.py`, published or a user's own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.timm_models import timm_recipe
from gpucast.errors import GpucastError
from gpucast.hardware.device import Device
from gpucast.io.tables import Row
from gpucast.models.recipe import Attention, Recipe
from gpucast.workload import Mode, PrecisionName, Timing, Workload

# benchmark.py turns TF32 on, for matmuls too.
PRECISIONS: dict[str, PrecisionName] = {
    "amp": "amp-fp16",
    "amp_bfloat16": "amp-bf16",
    "amp_bf16": "amp-bf16",
    "float32": "tf32",
    "fp32": "tf32",
    "float16": "fp16",
    "fp16": "fp16",
    "bfloat16": "bf16",
    "bf16": "bf16",
}
_FILE_NAME = re.compile(
    rf"benchmark-(?:infer|train|both)-(?P<precision>{'|'.join(PRECISIONS)})-(?P<layout>nchw|nhwc)"
    r"-pt(?P<major>\d)(?P<minor>\d+)-(?:cpu|[a-z]+\d+)-(?P<device>.+?)(?P<dynamo>-dynamo)?(?: \(\d+\))?\.\w+$"
)
# Inferred from the parameter counts: repvgg_a2 has 25.5 M in that version's files and 28.2 M in the others.
_REPARAMETERIZED_UNDER = "2.9.1"


@dataclass(frozen=True, kw_only=True, slots=True)
class TimmRun:
    """What a file's name says, and its columns do not."""

    gpu: str
    precision: PrecisionName
    channels_last: bool = False
    compile: bool = False
    torch_version: str = ""


def parse_file_name(name: str) -> TimmRun | None:
    """Read a name such as `benchmark-infer-amp-nchw-pt291-cu130-5090-dynamo.csv`; None if it is not one."""
    match = _FILE_NAME.search(name.lower())
    if match is None:
        return None
    major, minor = match["major"], match["minor"]
    return TimmRun(
        gpu=match["device"],
        precision=PRECISIONS[match["precision"]],
        channels_last=match["layout"] == "nhwc",
        compile=bool(match["dynamo"]),
        # pt113 is 1.13, but pt291 is 2.9.1.
        torch_version=f"{major}.{minor}" if major == "1" or len(minor) == 1 else f"{major}.{minor[:-1]}.{minor[-1]}",
    )


def _attention(run: TimmRun) -> Attention:
    if run.torch_version.startswith("1."):
        return "explicit"
    return "fused-half" if re.match(r"2\.[0-4]\b", run.torch_version) and run.precision.endswith("16") else "fused"


def timm_measurements(row: Row, run: TimmRun, device: Device, source: str) -> Iterator[Measurement]:
    """A measurement for each mode that the row has columns for; with the status "error" where that mode failed."""
    name, parameters_m = row.text("model"), row.number("param_count")
    modes: tuple[Mode, ...] = ("infer", "train")
    for mode in (mode for mode in modes if f"{mode}_step_time" in row.cells):
        latency_ms, batch = row.number(f"{mode}_step_time"), row.count(f"{mode}_batch_size")
        size = row.count(f"{mode}_img_size")
        if not name or (latency_ms is not None and not (latency_ms > 0 and batch and size)):
            raise GpucastError(f"The row needs a model, and a positive {mode}_step_time, batch size and image size.")
        recipe = timm_recipe(
            name,
            size,
            attention=_attention(run),
            reparameterized=run.torch_version == _REPARAMETERIZED_UNDER,
        )
        yield Measurement(
            source=source,
            system=f"{device.name}/torch-{run.torch_version}" if run.torch_version else device.name,
            recipe=recipe or Recipe(model=f"timm:{name}", size=size),
            workload=Workload(
                batch=batch or 1,
                mode=mode,
                precision="fp32" if device.is_cpu and run.precision == "tf32" else run.precision,
                optimizer="sgd" if mode == "train" else "adamw",
                channels_last=run.channels_last,
                compile=run.compile,
            ),
            device=device,
            timing=Timing(torch_version=run.torch_version),
            status="error" if latency_ms is None else "ok",
            latency_ms=latency_ms,
            parameters=round(parameters_m * 1e6) if parameters_m else None,
        )
