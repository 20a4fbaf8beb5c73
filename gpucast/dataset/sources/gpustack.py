"""GPUStack's performance lab: a flood of ShareGPT prompts under each engine and layout, and its duration."""

import re
from collections.abc import Iterator
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.serving_benchmark import benchmark_measurement, printed_results
from gpucast.dataset.source import LeftOut, Source

_GPUS = {"a100": "A100-SXM4-80GB", "h100": "H100-SXM", "h200": "H200"}
_ENGINES = {
    "vllm serve": ("vllm", "vLLM"),
    "python3 -m sglang.launch_server --model-path": ("sglang", "SGLang"),
    "trtllm-serve": ("tensorrt-llm", "TensorRT-LLM"),
}
_SCRIPT = re.compile(r'Serving script"\s+```\w*(.*?)```', re.DOTALL)
_COMMAND = re.compile(rf"({'|'.join(_ENGINES)}) (\S+)(.*)")
_FLAG = re.compile(
    r" (?:(?:-tp|--tp.size) (?P<gpus>\d)|(?P<expert_parallel>--enable-expert-parallel|--ep_size \d)"
    r"|(?P<data_parallel_attention>--enable-dp-attention)"
    r"|--(?:host|port|max-model-len|max_seq_len) \S+|--async-scheduling)"
)
_WEIGHTS = {"FP8": "fp8", "AWQ": "int4"}


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    for file in files:
        text, last_offset = file.path.read_text(encoding="utf-8"), 0
        for offset, result in printed_results(text):
            scripts, last_offset = _SCRIPT.findall(text, last_offset, offset), offset
            if scripts:
                yield _measurement(text, file.name.removesuffix(".md").rpartition("/")[2], scripts[-1], result)
            else:
                yield LeftOut("a run without its own command")


def _measurement(page: str, gpu: str, script: str, result: dict[str, Any]) -> Measurement | LeftOut:
    words = " ".join(re.sub(r"#.*|\\\n", "", script).split())
    if not (command := _COMMAND.fullmatch(words)) or _FLAG.sub("", command[3]):
        return LeftOut("a command with flags that gpucast does not model")
    (engine, title), (model, _, ending) = _ENGINES[command[1]], re.split(r"(-|$)(?=FP8|AWQ|$)", command[2], maxsplit=1)
    flags = {name: value for flag in _FLAG.finditer(command[3]) for name, value in flag.groupdict().items() if value}
    gpus, version = int(flags.get("gpus", 1)), re.findall(rf"- {title}: v(\d+\.\d+\.\d+)", page)[0]
    return benchmark_measurement(
        result,
        model,
        source=SOURCE.name,
        system=f"{_GPUS[gpu]}/{engine}-{version}",
        gpu=_GPUS[gpu],
        gpus=gpus,
        weights="fp4" if "gpt-oss" in model else _WEIGHTS.get(ending),
        engine=engine,
        engine_version=version,
        expert_parallel=gpus if "expert_parallel" in flags else 1,
        data_parallel_attention="data_parallel_attention" in flags,
    )


SOURCE = Source(name="gpustack", repositories=("gpustack/gpustack",), read=read, holds="generation")
