"""SemiAnalysis's InferenceX, from the fixtures of its dashboard: DeepSeek-R1 at a fixed concurrency, also on AMD."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import first_runs, model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.dataset.sources.aiconfigurator_serving import SILICON_SAMPLE, inferencex_requests
from gpucast.generation import Engine, Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Workload

_ENGINES: dict[str, tuple[Engine, str]] = {"sglang": ("sglang", "0.5"), "trt": ("tensorrt-llm", "1.1")}  # of late 2025
_AMD_FP8_CACHE_FROM = "2026-04"  # it changed at some time between January and June


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    (sample,) = (file for file in files if file.name.endswith(".csv"))
    known = {_times(float(row["silicon_ttft_ms"]), float(row["silicon_tpot_ms"])) for row in sample.csv_rows()}
    runs = (run for file in files if file is not sample for run in json.loads(file.path.read_bytes()))
    return first_runs(_measurement(run, known) for run in runs)


def _times(first_token_ms: float, token_ms: float) -> tuple[float, float]:
    return round(first_token_ms, 1), round(token_ms, 1)


def _measurement(run: dict[str, Any], known: set[tuple[float, float]]) -> Measurement | LeftOut:
    if run["disagg"]:
        return LeftOut("prefill and decode ran on separate machines")
    if run["spec_method"] != "none":
        return LeftOut("speculative decoding")
    if run["framework"] not in _ENGINES:
        return LeftOut("another engine")
    ms = {name: 1000 * seconds for name, seconds in run["metrics"].items()}
    if not known.isdisjoint(_times(ms[f"{each}_ttft"], ms[f"{each}_tpot"]) for each in ("mean", "median")):
        return LeftOut("a run that aiconfigurator-serving has")

    (engine, version), device, gpus = _ENGINES[run["framework"]], find_device(run["hardware"]), run["decode_tp"]
    version = next(iter(re.findall(r":v?(\d+\.\d+\.\d+)", run.get("image") or "")), version)
    has_fp8_cache = device.architecture == "Blackwell" or engine == "tensorrt-llm" or run["precision"] == "fp4"
    has_fp8_cache |= device.vendor == "AMD" and run["date"] >= _AMD_FP8_CACHE_FROM
    return Measurement(
        source=SOURCE.name,
        system=f"{device.name}/{engine}-{version}",
        **model_keys("deepseek-r1"),
        workload=Workload(
            batch=run["conc"], precision="bf16", weights=run["precision"], gpus=gpus, expert_parallel=run["decode_ep"]
        ),
        device=device,
        generation=Generation(
            **inferencex_requests(run["isl"], run["osl"], run["conc"]),
            engine=engine,
            engine_version=version,
            kv_cache="fp8" if has_fp8_cache else None,
            data_parallel_attention=run["decode_dp_attention"],
            steady=True,
            first_token_statistic="median",
        ),
        table=run["date"],
        first_token_ms=ms["median_ttft"],
        token_ms=ms["mean_tpot"],
    )


SOURCE = Source(
    name="inferencex", repositories=("vngcloud/InferenceX-app", SILICON_SAMPLE), read=read, holds="generation"
)
