"""The headings, values and units that people and serving benchmarks write in a table, in the record's terms."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from gpucast.dataset.rows import RULES
from gpucast.errors import GpucastError
from gpucast.io.tables import Row
from gpucast.io.text import column_name

MS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1000.0),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "microsecond", "microseconds"), 0.001),
}
# What was timed, by its usual name. A gap is a single token's time, where "token" is a request's mean.
_WORDS = {
    "latency": "latency|time|step_time|step|duration|e2el|(?:e2e|end_to_end|request|total)(?:_latency|_time)?",
    "first_token": "ttft|(?:time_to_)?first_token(?:_latency|_time)?",
    "token": "tpot|(?:time_|latency_)?(?:per_)?(?:output_)?token(?:_latency|_time)?",
    "gap": "gap|itl|tbt|inter_token(?:_latency)?|time_between_tokens",
}
_KEYS = {"latency": "latency_ms", "first_token": "first_token_ms", "token": "token_ms", "gap": "token_ms"}
# Best first. Benchmarks print several, and the tails say nothing of the typical time.
_STATISTICS = ("", "mean", "median")
_STATISTIC = re.compile(r"(?:^|_)(mean|avg|average|median|p\d\d+(?:_\d+)?|std|min|max)(?=_|$)")
_USUAL_STATISTICS = {"avg": "mean", "average": "mean", "p50": "median"}
_UNIT = "|".join(sorted(MS_PER_UNIT, key=len, reverse=True))

_PER_SECOND = ("per_s", "per_sec", "per_second", "s", "sec")
_LENGTHS = ("tokens", "len", "length", "sequence_length")
_OTHER_NAMES = {
    "model": ("model_name", "model_id"),
    "gpu": ("device", "gpu_name", "device_name", "hardware"),
    "batch": ("batch_size", "batchsize", "bs", "micro_batch", "micro_batch_size", "per_device_train_batch_size"),
    "global_batch": ("global_batch_size", "gbs"),
    "size": ("img_size", "image_size", "input_size", "resolution"),
    "seq_len": ("sequence_length", "seq_length", "seqlen"),
    "precision": ("dtype",),
    "gpus": ("num_gpus", "n_gpus", "gpu_count"),
    "accumulate": ("grad_accum", "gradient_accumulation", "gradient_accumulation_steps"),
    "recompute": ("gradient_checkpointing", "activation_checkpointing"),
    "lora": ("lora_rank", "lora_r"),
    "lora_targets": ("target_modules", "lora_target_modules"),
    "attention": ("attn_implementation",),
    "tensor_parallel": ("tp", "tp_size", "tensor_parallel_size"),
    "pipeline_parallel": ("pp", "pp_size", "pipeline_parallel_size"),
    "weights": ("quantization", "quantisation", "quant"),
    "engine": ("backend", "framework"),
    "kv_cache": ("kv_cache_dtype", "kv_dtype"),
    "concurrency": ("max_concurrency", "concurrent_requests", "concurrent_users", "users"),
    "request_rate": ("qps", "rps", "arrival_rate"),
    "requests": ("num_prompts", "num_requests"),
    "prompt_tokens": ("isl", "prompt", *(f"{side}_{word}" for side in ("prompt", "input") for word in _LENGTHS)),
    "output_tokens": ("osl", "output", "new_tokens", "max_new_tokens", *(f"output_{word}" for word in _LENGTHS)),
    "samples_per_s": tuple(f"{what}_{per}" for what in ("samples", "images", "img", "imgs") for per in _PER_SECOND),
    "tokens_per_s": (
        *(f"{what}_{per}" for what in ("tokens", "tok", "output_tokens", "output_tok") for per in _PER_SECOND),
        "output_throughput",
    ),
}
_USUAL_NAMES = {other: usual for usual, others in _OTHER_NAMES.items() for other in (usual, *others)}

_FORMATS = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "fp8-e4m3": "fp8"}
_OFF = ("none", "no", "false", "off", "0")
# By column. None leaves the key at its default.
_USUAL_VALUES: dict[str, dict[str, str | None]] = {
    "mode": {"inference": "infer", "eval": "infer", "training": "train"},
    "precision": {**_FORMATS, "amp": "amp-fp16"},
    "optimizer": {"adamw-torch": "adamw", "adamw-torch-fused": "adamw-fused", "adamw-bnb-8bit": "adamw-8bit"},
    "strategy": {f"zero-{word}{stage}": f"zero{stage}" for word in ("", "stage-") for stage in "123"},
    "attention": dict.fromkeys(("flash-attention", "flash-attention-2", "flash-attention-3", "fa2", "fa3"), "fused"),
    "recompute": {**dict.fromkeys(_OFF), **dict.fromkeys(("true", "yes", "on", "1"), "full")},
    "weights": {**_FORMATS, **dict.fromkeys(_OFF), "w4a16": "int4", "w8a8": "int8", "nvfp4": "fp4", "mxfp4": "fp4"},
    "kv_cache": {**_FORMATS, "fp8-e5m2": "fp8", "auto": None},
    "engine": {
        **dict.fromkeys(("trtllm", "trt-llm", "tensorrtllm"), "tensorrt-llm"),
        **dict.fromkeys(("hf", "huggingface", "hugging-face", "hf-transformers"), "transformers"),
    },
    "upload": {},
    "status": {},
}
CHOICE_COLUMNS = tuple(_USUAL_VALUES)


class _Time(NamedTuple):
    what: str
    statistic: str
    unit: str  # empty where the heading states none

    @property
    def column(self) -> str:
        return "_".join(filter(None, (self.statistic, self.what, self.unit)))


TIME_COLUMNS = {
    time.column: time
    for time in (_Time(what, kind, unit) for kind in _STATISTICS for unit in (*MS_PER_UNIT, "") for what in _WORDS)
}


def time_column(name: str) -> str | None:
    """The usual name of a column of times, such as `time_ms_step` or `ttft_p50_ms`; None for any other column.

    The name of a percentile or a spread starts with `tail_`.
    """
    found = _STATISTIC.search(name)
    statistic = _USUAL_STATISTICS.get(found[1], found[1]) if found else ""
    rest = re.sub(r"_(per_)?(step|iteration|iter|it|batch)(?=_|$)", "", _STATISTIC.sub("", name, 1).strip("_"))
    if alone := re.fullmatch(rf"({_UNIT})(_(?:per_)?token)?", rest):
        rest = f"{'token' if alone[2] else 'latency'}_{alone[1]}"
    for what, words in _WORDS.items():
        per_token = "(?:_(?:per_)?token)?" if _KEYS[what] == "token_ms" else ""
        if (timed := re.fullmatch(rf"(?:{words})(?:(?:_in)?_?({_UNIT}))?{per_token}", rest)) and name != "step":
            return _Time(what, statistic, timed[1] or "").column if statistic in _STATISTICS else f"tail_{name}"
    return None


def times_of(row: Row) -> dict[str, Any]:
    """The row's times in milliseconds, by their keys in the record."""
    given = {time: column for column, time in TIME_COLUMNS.items() if row.text(column)}
    values: dict[str, Any] = {}
    # A request's mean time per token goes before the gaps, which are then only another view of it.
    for time in sorted(given, key=lambda time: (time.what == "gap", _STATISTICS.index(time.statistic))):
        if len(twice := [column for other, column in given.items() if other[:2] == time[:2]]) > 1:
            raise GpucastError(f"The time is given twice, as {' and '.join(twice)}.")
        if _KEYS[time.what] not in values:
            values[_KEYS[time.what]] = _time_ms(row, time)
            if time[:2] == ("gap", "median"):
                values["median_gap"] = True
            if time[:2] == ("first_token", "median"):
                values["first_token_statistic"] = "median"
    return values


def _time_ms(row: Row, time: _Time) -> float:
    column = time.column
    with_unit = re.fullmatch(r"(.*\d)\s*([^\W\d_]+)", row.text(column))
    number, cell_unit = with_unit.groups() if with_unit else (row.text(column), "")
    units = [unit.casefold() for unit in (time.unit, row.text("unit"), cell_unit) if unit]
    value = replace(row, cells=row.cells | {column: number}).number(column)
    if not units:
        raise GpucastError(f"{column} has no unit. Name the column {column}_ms or {column}_s.")
    if value is None or any(unit not in MS_PER_UNIT for unit in units):
        raise GpucastError(f"The unit of {column} must be s, ms or us, not {units[-1]!r}.")
    if len({MS_PER_UNIT[unit] for unit in units}) > 1:
        raise GpucastError(f"{column} {row.text(column)!r} is said to be in both {' and '.join(dict.fromkeys(units))}.")
    return value * MS_PER_UNIT[units[0]]


def measurement_column(heading: str) -> str:
    """A column's name. Its heading may state a unit: `Image size (px)`, `Time (ms/step)`, `Throughput (img/s)`."""
    name = column_name(heading)
    plain = re.sub(r"^(output_(token_)?)?throughput_(in_)?|_(in_)?(px|pixels|tokens|samples|images)$", "", name)
    for each in (name, plain):
        if each in _USUAL_NAMES or each in RULES:
            return _USUAL_NAMES.get(each, each)
    return time_column(name) or name


def choice_values(column: str, text: str) -> dict[str, Any]:
    """Return what a cell of one of CHOICE_COLUMNS says, by key. `vLLM 0.6.3` and `GPTQ-Int8` each give two keys."""
    if column == "engine" and (numbered := re.fullmatch(r"(.+?)[\s=@_-]*v?(\d+\.\d.*)", text)):
        return choice_values(column, numbered[1]) | {"engine_version": numbered[2]}
    choice = column_name(text).replace("_", "-")
    if column == "weights" and (packed := re.fullmatch(r"(awq|gptq)(?:-marlin)?(?:-(int[48]))?", choice)):
        return {"weights": packed[2] or "int4", "kernel_library": packed[1]}
    return {column: _USUAL_VALUES[column].get(choice, choice)}


def is_off(text: str) -> bool:
    return text.lower() in _OFF
