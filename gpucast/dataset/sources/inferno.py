"""llm-inferno's sweeps with GuideLLM: evenly spaced requests at rates up to the capacity, under vLLM on one H100."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.subsets import NEAR_CAPACITY, NEAR_CAPACITY_SHARE
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Workload

# The model, and the release of vLLM. No file names the GPU or the release, so both are inferred.
_EXPERIMENTS = {"exp1": ("llama-3.1-8b", "0.11"), "exp2": ("qwen2.5-14b", "0.15")}
_FLOOD = 512  # requests at once, which is also the most that the client keeps in flight at a rate
_SPREAD = 0.5
_MOST_ERRORED_SHARE = 0.01
_COUNTS, _STATISTICS = slice(19, 22), 23  # among the cells of a row in the second experiment


class _Run(NamedTuple):
    kind: str  # synchronous, throughput or constant
    rate: float | None
    duration_s: float
    counts: list[int]  # the successful, the incomplete and the errored requests
    output_tokens: float
    median_first_token_ms: float
    token_ms: float
    latency_ms: float


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        experiment, prompt, output = re.findall(r"(exp\d)/.*-i(\d+)-o(\d+)", file.name)[0]
        runs = list(_json_runs(file) if experiment == "exp1" else _csv_runs(file, int(output)))
        capacity = next(run.counts[0] / run.duration_s for run in runs if run.kind == "throughput")
        for run in runs:
            yield _measurement(experiment, int(prompt), int(output), run, capacity)


def _json_runs(file: PinnedFile) -> Iterator[_Run]:
    for run in json.loads(file.path.read_bytes()):
        kind, _, rate = run["Name"].partition("@")
        yield _Run(
            kind=kind,
            rate=float(rate) if rate else None,
            duration_s=float(run["Duration"]),
            counts=[int(run[f"{outcome} Requests"]) for outcome in ("Successful", "Incomplete", "Errored")],
            output_tokens=float(run["Successful Output token count mean"]),
            median_first_token_ms=float(run["Successful Time to first token ms median"]),
            token_ms=float(run["Successful Inter token latency ms mean"]),
            latency_ms=1000 * float(run["Successful Request latency mean"]),
        )


def _csv_runs(file: PinnedFile, output_tokens: int) -> Iterator[_Run]:
    """The header fits only the first row: each time has four statistics for every outcome that some request had."""
    with file.path.open(encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))[3:]
    for row, strategy in zip(rows, json.loads(rows[-1][2])["completed_strategies"], strict=True):
        counts, cells = list(map(int, row[_COUNTS])), list(filter(None, row[_STATISTICS:]))
        width = 4 * sum(map(bool, counts))
        yield _Run(
            kind=strategy["type_"],
            rate=strategy.get("rate"),
            duration_s=float(row[16]),
            counts=counts,
            output_tokens=output_tokens,
            median_first_token_ms=float(cells[4 + width + 1]),
            token_ms=float(cells[4 + 3 * width]),
            latency_ms=1000 * float(cells[0]),
        )


def _measurement(experiment: str, prompt: int, output: int, run: _Run, capacity: float) -> Measurement | LeftOut:
    successful, _, errored = run.counts
    if errored > _MOST_ERRORED_SHARE * successful:
        return LeftOut("over 1% of the requests failed")
    if not 0.5 < (run.median_first_token_ms + (run.output_tokens - 1) * run.token_ms) / run.latency_ms < 2:
        return LeftOut("the cells are shifted, so that the times do not add up to the latency")
    model, version = _EXPERIMENTS[experiment]
    requests = Generation(
        prompt_tokens=prompt,
        output_tokens=output,
        length_spread=_SPREAD,
        engine_version=version,
        steady=True,
        requests=sum(run.counts),
        first_token_statistic="median",
    )
    return Measurement(
        source=SOURCE.name,
        system=experiment,
        **model_keys(model),
        workload=Workload(batch=1 if run.kind == "synchronous" else _FLOOD, precision="bf16"),
        device=find_device("H100-SXM"),
        generation=replace(requests, request_rate=run.rate, gap_variation=0) if run.rate else requests,
        table=NEAR_CAPACITY if (run.rate or 0) >= NEAR_CAPACITY_SHARE * capacity else run.kind,
        first_token_ms=run.median_first_token_ms,
        token_ms=run.token_ms,
    )


SOURCE = Source(name="inferno", repositories=("llm-inferno/model-trainer",), read=read, holds="generation")
