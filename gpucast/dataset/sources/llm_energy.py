"""Daniel Cregg's llm-energy-framework: a static batch of one short prompt under transformers 5.2, in one timer."""

from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import first_runs, model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Timing, Workload

_VERSION = "5.2.0"


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    return first_runs(_measurement(row) for file in files for row in file.csv_rows())


def _measurement(row: dict[str, str]) -> Measurement:
    batch = int(row["batch_size"])
    # Both are totals over the batch.
    prompts, outputs = float(row["input_tokens_mean"]), float(row["output_tokens_mean"])
    # The file's own joules are net of the idle power.
    seconds, power_w = outputs / float(row["tok_per_s_mean"]), float(row["mean_watts"])
    return Measurement(
        source=SOURCE.name,
        system=f"transformers-{_VERSION}",
        **model_keys(row["model"]),
        workload=Workload(batch=batch, precision="fp16"),
        device=find_device("A100-PCIe-80GB"),
        timing=Timing(torch_version="2.10.0"),
        generation=Generation(
            prompt_tokens=round(prompts / batch),
            output_tokens=round(outputs / batch),
            engine="transformers",
            engine_version=_VERSION,
            greedy=True,
        ),
        table=row["prompt_id"],
        latency_ms=1000 * seconds,
        power_w=power_w,
        energy_j=power_w * seconds / batch,
    )


SOURCE = Source(name="llm-energy", repositories=("danielcregg/llm-energy-framework",), read=read, holds="generation")
