"""SGLang's cookbook: large models at a fixed concurrency, with lengths drawn from nothing up to the nominal ones."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.serving_benchmark import benchmark_measurement, printed_results
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import MAX_SPREAD

_MINIMAX = {"gpus": 8, "expert_parallel": 8, "memory_share": 0.85}
# The model, the GPU and the flags of each set-up of a page, in its order. The A100's 80 GB are assumed.
_SETUPS: dict[str, list[tuple[str, str, dict[str, float]]]] = {
    "DeepSeek-R1": [("deepseek-r1", "B200", {"gpus": 8})],
    "DeepSeek-V3_1": [("deepseek-v3.1", "MI300X", {"gpus": 8})],
    "Llama3.1": [("llama-3.1-70b", "A100-SXM4-80GB", {"gpus": 8})],
    "Llama4": [("llama-4-scout", "MI300X", {"gpus": 8}), ("llama-4-maverick", "MI300X", {"gpus": 8})],
    "MiniMax-M2": [("minimax-m2", "MI300X", {"gpus": 4, "memory_share": 0.85})],
    "MiniMax-M2.5": [("minimax-m2.5", "B200", _MINIMAX), ("minimax-m2.5", "H100-SXM", _MINIMAX)],
    "Qwen3": [("qwen3-235b-a22b-2507", "B200", {"gpus": 8})],
}


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        text, page = file.path.read_text(encoding="utf-8"), PurePosixPath(file.name).stem
        for offset, result in printed_results(text):
            versions = re.findall(r"sglang version: (\d+\.\d+\.\d+)", text[:offset], re.IGNORECASE)
            model, gpu, flags = _SETUPS[page][len(versions) - 1]
            keys = {"engine": "sglang", "engine_version": versions[-1], "length_spread": MAX_SPREAD, **flags}
            system = f"{gpu}/sglang-{versions[-1]}"
            yield benchmark_measurement(result, model, source=SOURCE.name, system=system, table=page, gpu=gpu, **keys)


SOURCE = Source(name="sglang-cookbook", repositories=("sgl-project/sgl-cookbook",), read=read, holds="generation")
