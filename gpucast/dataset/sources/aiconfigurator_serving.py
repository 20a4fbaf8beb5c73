"""The serving runs against which NVIDIA checks aiconfigurator: a fixed concurrency, as the client saw it.

The first token includes the wait behind other prompts, and the time per token includes their prefills.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys, setup
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Engine, Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import WeightFormat, Workload

GPUS = {"h100_sxm": "H100-SXM", "h200_sxm": "H200", "b200_sxm": "B200", "b300_sxm": "B300", "gb200": "GB200"}
ENGINES: dict[str, Engine] = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt-llm"}
_WEIGHTS: dict[str, WeightFormat | None] = {"": None, "bf16": None, "fp8": "fp8", "fp4": "fp4", "int4": "int4"}
_WEIGHT_BYTES = {None: 2, "fp8": 1, "fp4": 0.5, "int4": 0.5}
# The mixtures of experts, with their billions of parameters.
_EXPERTS = {
    "gpt-oss-120b": 117,
    "MiniMax-M2.5": 229,
    "Qwen3-235B-A22B": 235,
    **dict.fromkeys(("DeepSeek-R1", "DeepSeek-V3", "DeepSeek-V3.1"), 671),
    "Kimi-K2.5": 1027,
    "Qwen3.5-397B-A17B": 397,
    "GLM-5": 744,
}
# For a run that names no release: the one that was current, by the year of the run.
_RELEASES = {
    "2025": {"vllm": "0.10", "sglang": "0.5", "trtllm": "1.1"},
    "2026": {"vllm": "0.19", "sglang": "0.5", "trtllm": "1.2"},
}
_MOST_SPREAD = 1.3
SILICON_SAMPLE = "ai-dynamo/aiconfigurator:*/silicon_sample.csv"


def inferencex_requests(prompt_tokens: int, output_tokens: int, concurrency: int) -> dict[str, Any]:
    """InferenceX sends ten rounds of requests, with lengths from 80 to 100% of these, to a tuned engine."""
    lengths = {"prompt_tokens": round(0.9 * prompt_tokens), "output_tokens": round(0.9 * output_tokens)}
    return lengths | {"length_spread": 0.11, "requests": 10 * concurrency, "cuda_graphs": True}


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    (file,) = files
    runs: dict[object, list[Measurement]] = defaultdict(list)
    seen = set()
    for row in file.csv_rows():
        result = _measurement(row)
        if isinstance(result, LeftOut):
            yield result
        elif (times := (result.first_token_ms, result.token_ms)) in seen:
            yield LeftOut("the row repeats another's times")
        else:
            seen.add(times)
            runs[setup(result)].append(result)
    for rows in runs.values():
        token_ms = [row.token_ms or 0.0 for row in rows]
        if rows[0].family == "deepseek_v3" and max(token_ms) > _MOST_SPREAD * min(token_ms):
            yield LeftOut("runs of one set-up disagree, probably since some decoded speculatively", len(rows))
        else:
            yield rows[0]
            yield LeftOut("the row repeats another's settings", len(rows) - 1)


def _measurement(row: dict[str, str]) -> Measurement | LeftOut:
    if row["mode"] != "agg":
        return LeftOut("prefill and decode ran on separate machines")
    # The column also holds somebody's local paths, so only these facts are taken from it.
    origin = row["silicon_data_source"]
    is_inferencemax = "source_file=/" not in origin
    facts = dict(re.findall(r"(silicon_concurrency|measured)=(\d+)", origin))
    # Under data-parallel attention, the batch is that of one GPU.
    ranks = max(int(row["attention_dp_size"] or 1), 1)
    if facts.get("silicon_concurrency") != str(concurrency := ranks * int(row["batch_size"])):
        return LeftOut("the concurrency is missing, or is not the batch")
    model = re.sub(r"-(FP8|NVFP4)$", "", row["model_path"].rpartition("/")[2])
    device, engine, gpus = find_device(GPUS[row["system"]]), ENGINES[row["backend"]], ranks * int(row["tp_size"])
    # gpt-oss is published in MXFP4 alone, whatever the row says.
    weights = "fp4" if model == "gpt-oss-120b" else _WEIGHTS[row["precision"]]
    groups = 1
    if model in _EXPERTS:
        shares, groups = int(row["moe_tp_size"]), int(row["moe_ep_size"])
        if ranks not in (1, gpus) or min(shares, groups) > 1 or not shares * groups == gpus <= 8:
            return LeftOut("the GPUs are miscounted, or attention or the experts are divided in two ways at once")
        if _EXPERTS[model] * 1e9 * _WEIGHT_BYTES[weights] > gpus * device.usable_memory_bytes:
            return LeftOut("fewer GPUs than the weights need")

    numbered = re.match(r"\d+\.\d+\.\d+", row["backend_version"])
    if not numbered and "measured" not in facts:
        return LeftOut("neither a release nor a date")
    version = numbered[0] if numbered else _RELEASES[facts["measured"]][row["backend"]]
    requests = inferencex_requests(int(row["isl"]), int(row["osl"]), concurrency)
    if not is_inferencemax:
        # Most of NVIDIA's first tokens are too soon for requests that stay in step, so its lengths are taken to vary.
        requests |= {"prompt_tokens": int(row["isl"]), "output_tokens": int(row["osl"]), "length_spread": 0.02}
    # No column gives the cache's format. InferenceMAX's script asks for fp8 for the 70B. That TensorRT-LLM takes it
    # from a quantised checkpoint, and that the runs on Blackwell ask for it, is assumed.
    asks_for_fp8 = is_inferencemax and (model not in _EXPERTS or device.architecture == "Blackwell")
    has_fp8_cache = weights in ("fp8", "fp4") and (asks_for_fp8 or engine == "tensorrt-llm")
    runner = "inferencemax" if is_inferencemax else "nvidia"
    return Measurement(
        source="aiconfigurator-experts" if model in _EXPERTS else SOURCE.name,
        system=f"{runner}/{device.name}/{engine}-{version}",
        **model_keys(model),
        workload=Workload(
            batch=concurrency,
            precision="bf16",
            weights=weights,
            gpus=gpus,
            expert_parallel=groups,
            link="nvlink" if gpus > 1 else None,
        ),
        device=device,
        generation=Generation(
            **requests,
            engine=engine,
            engine_version=version,
            kv_cache="fp8" if has_fp8_cache else None,
            steady=True,
            data_parallel_attention=ranks > 1,
        ),
        table=row["id"],
        first_token_ms=float(row["silicon_ttft_ms"]),
        token_ms=float(row["silicon_tpot_ms"]),
    )


# The repository's kernel tables are the source `aiconfigurator`, whose terms and `--data` entry stay their own.
SOURCE = Source(
    name="aiconfigurator-serving",
    repositories=(SILICON_SAMPLE,),
    read=read,
    holds="generation",
)
