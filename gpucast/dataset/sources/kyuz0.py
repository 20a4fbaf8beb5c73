"""kyuz0's runs of `vllm bench serve`: ShareGPT prompts that arrive at random, mostly on consumer GPUs."""

import json
import re
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.serving_benchmark import benchmark_measurement, printed_results
from gpucast.dataset.source import LeftOut, Source

# That the A100 is the SXM part is assumed.
_GPUS = {
    "3090": "RTX-3090",
    "4090": "RTX-4090",
    "5090": "RTX-5090",
    "a100": "A100-SXM4-40GB",
    "ada5000": "RTX-5000-Ada",
}
# By a word of the file's name: the model, its weights, and the most requests at once on a card of 24 GB.
_MODELS = {
    "Llama-3.1-8B": ("llama-3.1-8b", None, 64),
    "Qwen3-14B": ("qwen3-14b", "fp8", 32),
    "gpt-oss-20b": ("gpt-oss-20b", "fp4", 32),
    "Qwen3-Coder": ("qwen3-coder-30b-a3b", "int4", 64),
}


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        gpu = _GPUS[re.findall(r"nvidia-(\w+)/", file.name)[0]]
        model, weights, on_small_cards = next(found for word, found in _MODELS.items() if word in file.name)
        ((_, result),) = printed_results(json.loads(file.path.read_bytes())["raw_output"])
        max_running = on_small_cards if gpu in ("RTX-3090", "RTX-4090") else 64
        keys = {"gpu": gpu, "weights": weights, "engine_version": "0.12.0", "max_running": max_running}
        yield benchmark_measurement(result, model, source=SOURCE.name, system=gpu, **keys)


SOURCE = Source(name="kyuz0", repositories=("kyuz0/amd-r9700-vllm-toolboxes",), read=read, holds="generation")
