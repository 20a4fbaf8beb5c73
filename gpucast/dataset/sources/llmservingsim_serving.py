"""The runs against which LLMServingSim is checked: every request of a load that is far beyond the capacity."""

import json
import math
import statistics
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Source
from gpucast.dataset.subsets import NEAR_CAPACITY
from gpucast.generation import MAX_SPREAD, Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Workload

_GPUS = {"RTX4090": "RTX-4090", "RTXPRO6000": "RTX-PRO-6000"}
_REQUESTS_PER_S = 10.0


def read(files: list[PinnedFile]) -> Iterator[Measurement]:
    by_name = {file.name: file for file in files}
    for name in (name for name in by_name if name.endswith("meta.json")):
        meta, device = json.loads(by_name[name].path.read_bytes()), find_device(_GPUS[name.split("/")[2]])
        lines = by_name[name.replace("meta.json", "requests.jsonl")].path.read_bytes().splitlines()
        requests, engine = list(map(json.loads, lines)), meta["engine_kwargs"]
        prompts, outputs = ([each[f"{side}_toks"] for each in requests] for side in ("input", "output"))
        variation = statistics.mean(statistics.pstdev(each) / statistics.mean(each) for each in (prompts, outputs))
        engines, gpus = engine["data_parallel_size"], engine["data_parallel_size"] * engine["tensor_parallel_size"]
        yield Measurement(
            source=SOURCE.name,
            system=device.name,
            **model_keys(meta["model"]),
            workload=Workload(
                precision="bf16", gpus=gpus, expert_parallel=gpus if engine["enable_expert_parallel"] else 1
            ),
            device=device,
            generation=Generation(
                prompt_tokens=round(statistics.mean(prompts)),
                output_tokens=round(statistics.mean(outputs)),
                length_spread=round(min(math.sqrt(3) * variation, MAX_SPREAD), 2),  # an even law with that deviation
                request_rate=_REQUESTS_PER_S,
                requests=len(requests),
                data_parallel_attention=engines > 1,
                max_running=engines * engine["max_num_seqs"],
                step_tokens=engines * engine["max_num_batched_tokens"],
                engine_version=meta["vllm_version"],
                first_token_statistic="median",
            ),
            table=NEAR_CAPACITY,
            # `arrival_time` is on another clock.
            first_token_ms=1000 * statistics.median(each["first_token_ts"] - each["queued_ts"] for each in requests),
            token_ms=1000
            * statistics.mean(
                (each["last_token_ts"] - each["first_token_ts"]) / (each["output_toks"] - 1) for each in requests
            ),
        )


SOURCE = Source(
    name="llmservingsim-serving", repositories=("casys-kaist/LLMServingSim:bench/*",), read=read, holds="generation"
)
