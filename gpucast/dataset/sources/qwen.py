"""The speed benchmarks of four Qwen releases: one request with a prompt of up to 129,024 tokens, in one timer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import GRAPHED_TOKENS, first_runs, model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.generation import Engine, Generation
from gpucast.hardware.catalogue import find_device
from gpucast.io.document_tables import html_tables, rst_tables
from gpucast.workload import Timing, WeightFormat, Workload


class _Release(NamedTuple):
    name: str
    gpu: str  # that the A100 is the SXM part is assumed
    versions: dict[Engine, str]
    memory_unit_bytes: int = 2**30
    all_logits: bool = False  # inferred from the memory
    counts_prompt: bool = False  # among the tokens of its speed


# By commit. The version of transformers under Qwen1.5 is inferred from the date.
_RELEASES = {
    "14544eb": _Release("qwen1.5", "A100-SXM4-80GB", {"transformers": "4.38"}, all_logits=True),
    "5c4e69c": _Release("qwen2", "A100-SXM4-80GB", {"transformers": "4.38.2", "vllm": "0.4.2"}, all_logits=True),
    "a912d23": _Release("qwen2.5", "A100-SXM4-80GB", {"transformers": "4.46.0", "vllm": "0.6.3"}),
    "7a2f61f": _Release("qwen3", "H20", {"transformers": "4.51.3", "sglang": "0.4.6"}, 2**20, counts_prompt=True),
}
# The format, and whose kernels multiply it.
_FORMATS: dict[str, tuple[WeightFormat | None, str]] = {
    "BF16": (None, "pytorch"),
    "FP8": ("fp8", "pytorch"),
    "GPTQ-INT8": ("int8", "gptq"),
    "GPTQ-INT4": ("int4", "gptq"),
    "AWQ": ("int4", "awq"),
    "AWQ-INT4": ("int4", "awq"),
}
_COLUMNS = {"model": "model", "prompt": "input", "format": "quant", "gpus": "num", "speed": "speed"}
_COLUMNS |= {"memory": "memory", "note": "note|setting"}
_OUTPUT_TOKENS = 2048


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    return first_runs(row for file in files for row in _read_page(file))


def _read_page(file: PinnedFile) -> Iterator[Measurement | LeftOut]:
    release, text = _RELEASES[file.commit[:7]], file.path.read_text(encoding="utf-8")
    for heading, (header, *rows) in (html_tables if file.name.endswith(".md") else rst_tables)(text):
        if "QPS" in header:
            yield LeftOut("a table of throughput under open load", len(rows))
            continue
        engine: Engine = "vllm" if "vLLM" in heading else "sglang" if "SGLang" in heading else "transformers"
        names = [next(key for key, word in _COLUMNS.items() if re.search(word, each.lower())) for each in header]
        row: dict[str, str] = {}
        for cells in rows:
            # A blank model or length is that of the row above.
            row |= {name: cell for name, cell in zip(names, cells, strict=True) if cell or name == "note"}
            # Qwen1.5 has two speeds in a cell. It does not say which run its memory is from.
            with_flash, *without = row["speed"].split("/")
            yield _measurement(release, engine, row | {"speed": with_flash})
            for speed in without:
                yield _measurement(release, engine, row | {"speed": speed, "memory": "-"}, attention="/sdpa")


def _measurement(release: _Release, engine: Engine, row: dict[str, str], attention: str = "") -> Measurement | LeftOut:
    if row["speed"] == "-":
        return LeftOut("no result")
    model, _, suffix = row["model"].partition("-Chat-")
    keys, (weights, library) = model_keys(model), _FORMATS[(row.get("format") or suffix or "BF16").upper()]
    gpus, prompt = int(row["gpus"]), int(row["prompt"].replace("129042", "129024"))
    eager = engine == "transformers"

    # The authors disown these times, as those of a Python loop over the experts or of untuned kernels.
    loops_over_experts = eager and keys["family"].endswith("moe")
    untuned = (engine, weights) == ("transformers", "fp8") or (engine, weights, library) == ("sglang", "int4", "gptq")
    has_time = not loops_over_experts and not untuned
    # On several GPUs the figure is a sum, and not the fullest one's.
    has_memory = eager and gpus == 1 and row["memory"] != "-"
    if not has_time and not has_memory:
        return LeftOut("a loop over the experts, or a kernel that the authors call untuned")

    version = release.versions[engine]
    enforces_eager = re.search(r"setting ?[123]\b", row.get("note", "").lower())
    # The speeds under 0.6.3 show no step at that length, so its limit must have been raised.
    outgrows_graphs = version == "0.4.2" and prompt + _OUTPUT_TOKENS > GRAPHED_TOKENS
    counted_tokens = _OUTPUT_TOKENS + (prompt if release.counts_prompt else 0)
    return Measurement(
        source=SOURCE.name,
        system=f"{release.name}/{engine}-{version}{attention}",
        **keys,
        # Quantised checkpoints may compute in float16, which has the size and the speed of bfloat16.
        workload=Workload(precision="bf16", weights=weights, gpus=gpus, link="nvlink" if gpus > 1 else None),
        device=find_device(release.gpu),
        timing=Timing(kernel_library=library),
        generation=Generation(
            prompt_tokens=prompt,
            output_tokens=_OUTPUT_TOKENS,
            engine=engine,
            engine_version=version,
            cuda_graphs=not enforces_eager and not outgrows_graphs,
            layers_spread=eager and gpus > 1,
            weight_only=weights == "int8",
            all_logits=eager and release.all_logits,
        ),
        table=release.name,
        latency_ms=1000 * counted_tokens / float(row["speed"]) if has_time else None,
        peak_allocated_bytes=round(float(row["memory"]) * release.memory_unit_bytes) if has_memory else None,
    )


SOURCE = Source(name="qwen", repositories=("QwenLM/Qwen3",), read=read, holds="generation")
