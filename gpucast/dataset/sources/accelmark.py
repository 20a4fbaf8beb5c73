"""AccelMark: real prompts on 16 NVIDIA GPUs, one request at a time and at a fixed concurrency."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import GRAPHED_TOKENS, model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import WeightFormat, Workload


class _Lengths(NamedTuple):
    """In tokens, inferred from the totals of the offline runs and from the file of prompts."""

    mean_prompt: int
    mean_output: int
    median_prompt: int | None = None  # goes with the median time to the first token


# B and G have A's prompts, which Mixtral's tokenizer cuts into a fifth more tokens.
_SUITES = {
    "suite_A": _Lengths(258, 348, 205),
    "suite_B": _Lengths(256, 343, 205),
    "suite_C": _Lengths(280, 360),
    "suite_D": _Lengths(28_620, 256),
    "suite_F": _Lengths(102, 208, 85),
    "suite_G": _Lengths(307, 336, 245),
}
_WEIGHTS: dict[str, WeightFormat] = {"FP8": "fp8", "W8A8": "int8", "W8A16": "int8", "W4A16": "int4"}
_FAULTY_QUANTISED_RELEASE = "0.20.1"
_SPREAD = 0.9  # ShareGPT's lengths vary widely, and the long prompts hardly


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        result = json.loads(file.path.read_bytes())
        metrics, lengths = result["metrics"], _SUITES[result["suite_id"]]
        base, requests = _base(result)
        ragged = sum(bool(metrics.get(scenario)) for scenario in ("offline", "quantization", "online", "burst"))
        yield LeftOut("a ragged batch, or an open load", ragged)

        if alone := metrics.get("interactive"):
            generation = replace(
                requests, prompt_tokens=lengths.median_prompt or lengths.mean_prompt, first_token_statistic="median"
            )
            times = {"first_token_ms": alone["ttft_ms_p50"], "token_ms": alone["tpot_ms_p50"]}
            yield replace(base, generation=generation, table="interactive", **times)
        if sustained := metrics.get("sustained"):
            yield _sustained(base, requests, sustained)
        for run in (metrics.get("quantization_sustained") or {}).get("results_by_precision", []):
            weights = _WEIGHTS.get(run["precision"])
            if weights and requests.engine_version == _FAULTY_QUANTISED_RELEASE:
                yield LeftOut("vLLM 0.20.1's quantised runs, which are slower than its 16-bit one")
                continue
            widened = run["precision"] == "W8A16" or (weights == "fp8" and not base.device.fp8_tflops)
            quantised = replace(base, workload=replace(base.workload, weights=weights))
            yield _sustained(quantised, replace(requests, weight_only=widened), run)


def _base(result: dict[str, Any]) -> tuple[Measurement, Generation]:
    """What all runs of one file share."""
    device, gpus, lengths = find_device(result["chip"]["name"]), result["chip"]["count"], _SUITES[result["suite_id"]]
    engine = result["software"]["framework"].lower()
    version = ".".join(re.findall(r"\d+", result["software"]["framework_version"])[:3])
    has_nvlink = gpus > 1 and re.search(r"\bNV\d", result["environment"]["accelerator_topology"])
    measurement = Measurement(
        source=SOURCE.name,
        system=f"{gpus}x{device.name}/{engine}-{version}",
        **model_keys(result["model"]["model_id"]),
        workload=Workload(
            precision="fp16" if result["model"]["effective_dtype"] == "float16" else "bf16",
            gpus=gpus,
            link="nvlink" if has_nvlink else "pcie" if gpus > 1 else None,
        ),
        device=device,
    )
    return measurement, Generation(
        prompt_tokens=lengths.mean_prompt,
        output_tokens=lengths.mean_output,
        engine=engine,
        engine_version=version,
        cuda_graphs=False if version == "0.7.3" and lengths.mean_prompt > GRAPHED_TOKENS else None,
        greedy=True,
    )


def _sustained(base: Measurement, requests: Generation, run: dict[str, Any]) -> Measurement:
    """Only the throughput is given. By Little's law, it fixes the mean time of a request."""
    concurrency = run["sustained_concurrency"]
    return replace(
        base,
        workload=replace(base.workload, batch=concurrency),
        generation=replace(
            requests, steady=True, length_spread=0.0 if requests.prompt_tokens > GRAPHED_TOKENS else _SPREAD
        ),
        table="sustained",
        latency_ms=1000 * concurrency * requests.output_tokens / run["sustained_throughput_tokens_per_sec"],
    )


SOURCE = Source(name="accelmark", repositories=("FreedomIntelligence/AccelMark",), read=read, holds="generation")
