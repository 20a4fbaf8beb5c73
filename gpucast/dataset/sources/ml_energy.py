"""The ML.ENERGY leaderboard: vLLM kept full on the H100 and B200. The median gap between tokens is one decode step."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import WeightFormat, Workload

_VERSION = "0.11.1"
_WEIGHTS: dict[str, WeightFormat | None] = {"bfloat16": None, "fp8": "fp8", "mxfp4": "fp4"}
# No file records these. GPQA's is small beside its answers. Chat's is what the cache had room for beside the answers,
# in the runs that filled it: from 235 to 470 tokens.
_PROMPT_TOKENS = {"gpqa": 300, "lm-arena-chat": 350}
# GPQA's longer contexts add far less than this at the smallest batch.
_MOST_OVER_CHAT = 2.0
_SPREAD = 0.9  # the lengths vary widely. Their mean is chosen to give the running requests the measured length


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    series: dict[tuple[object, ...], list[Measurement]] = defaultdict(list)
    # The files of tasks repeat those of models, without the lengths of the answers.
    for model in (json.loads(file.path.read_bytes()) for file in files if "/models/" in file.name):
        for run in model["configurations"]:
            row = _measurement(model, run)
            if isinstance(row, LeftOut):
                yield row
            else:
                series[row.table, row.recipe, row.device, row.workload.gpus, row.workload.weights].append(row)
    for (_, *settings), rows in series.items():
        chat = series.get(("lm-arena-chat", *settings))
        if chat and _smallest_batch_ms(rows) > _MOST_OVER_CHAT * _smallest_batch_ms(chat):
            yield LeftOut("a GPQA series that is over twice as slow as the same set-up in chat", len(rows))
        else:
            yield from rows


def _smallest_batch_ms(rows: list[Measurement]) -> float:
    return min(rows, key=lambda row: row.workload.batch).token_ms or 0.0


def _measurement(model: dict[str, Any], run: dict[str, Any]) -> Measurement | LeftOut:
    batch, gpus, device = round(run["avg_batch_size"]), run["num_gpus"], find_device(run["gpu_model"])
    # A request ends, and the next one's prompt is read, batch / length times a step.
    if batch / run["avg_output_len"] > math.log(2):
        return LeftOut("most steps hold a prefill, so the median gap is no decode step")
    output_tokens = round(_running_length(**run["output_length_distribution"]) / (1 + _SPREAD**2 / 3))
    return Measurement(
        source=SOURCE.name,
        system=f"{device.name}/vllm-{_VERSION}",
        **model_keys(model["model_id"].removesuffix("-FP8").replace("NVIDIA-", "")),
        workload=Workload(
            batch=batch,
            precision="bf16",
            weights=_WEIGHTS[model["weight_precision"]],
            gpus=gpus,
            expert_parallel=gpus if run["parallelization"]["expert_parallel"] > 1 else 1,
            link="nvlink" if gpus > 1 else None,
        ),
        device=device,
        generation=Generation(
            prompt_tokens=_PROMPT_TOKENS[model["task"]],
            output_tokens=output_tokens,
            length_spread=_SPREAD,
            engine="vllm",
            engine_version=_VERSION,
            steady=True,
            max_running=batch,
            median_gap=True,
        ),
        table=model["task"],
        token_ms=run["median_itl_ms"],
        power_w=run["avg_power_watts"] / gpus,
        energy_j=run["energy_per_token_joules"] * output_tokens,
    )


def _running_length(bins: list[float], counts: list[int]) -> int:
    """The mean length of the answers that are running at one moment, E[L²] / E[L], since long ones stay longer."""
    lengths = [(low + high) / 2 for low, high in pairwise(bins)]
    tokens = [count * length for count, length in zip(counts, lengths, strict=True)]
    return round(sum(share * length for share, length in zip(tokens, lengths, strict=True)) / sum(tokens))


SOURCE = Source(
    name="ml-energy",
    repositories=("ml-energy/leaderboard:*gpqa.json", "ml-energy/leaderboard:*-chat.json"),
    read=read,
    holds="generation",
)
