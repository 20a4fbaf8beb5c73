"""lifenyan's inference-lab: equal requests on one RTX 4090, with and without a cached prefix, up to a full cache."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Source
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Workload

_TEMPLATE_TOKENS = 12


def read(files: list[PinnedFile]) -> Iterator[Measurement]:
    contents = {PurePosixPath(file.name): json.loads(file.path.read_bytes()) for file in files}
    for path in (path for path in contents if path.name == "summary.json"):
        (result,), asked = contents[path], contents[path.with_name("workload.json")]
        yield Measurement(
            source=SOURCE.name,
            system="RTX-4090",
            **model_keys("qwen2.5-7b"),
            workload=Workload(batch=result["concurrency"], precision="fp16", weights="int4"),
            device=find_device("RTX-4090"),
            generation=Generation(
                prompt_tokens=asked["shared_prefix_tokens"] + asked["input_tokens"] + _TEMPLATE_TOKENS,
                output_tokens=asked["output_tokens"],
                shared_prefix_tokens=0 if "cache-off" in str(path) else asked["shared_prefix_tokens"],
                requests=result["num_requests"],
                memory_share=0.8 if "util0.80" in str(path) else 0.9,  # the sizes of the two caches give the second
                engine_version="0.25.1",
                steady=True,
                first_token_statistic="median",
            ),
            table="/".join(path.parts[-3:-1]),
            first_token_ms=1000 * result["ttft_s"]["p50"],
            token_ms=1000 * result["tpot_s"]["mean"],
        )


SOURCE = Source(name="inference-lab", repositories=("lifenyan/inference-lab",), read=read, holds="generation")
