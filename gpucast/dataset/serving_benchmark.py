"""The results of `vllm bench serve`, and of the scripts that descend from it, as rows of the record."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import RULES, from_row
from gpucast.dataset.source import LeftOut
from gpucast.errors import GpucastError, check_count, check_number
from gpucast.generation import MAX_REQUESTS, MAX_SPREAD, MAX_TOKENS, Generation
from gpucast.models.architectures import match_architecture
from gpucast.schema import keywords_of

# What a result does not say can be added with `--metadata KEY=VALUE`, under these keys of the record.
METADATA_KEYS = (
    *("model", "gpu", "gpus", "expert_parallel", "link", "network", "gpus_per_node", "precision", "weights"),
    *(each.name for each in keywords_of(Generation) if each.name not in ("request_rate", "requests")),
    "engine_version",
)

_MOST_FAILED_SHARE = 0.01
_REPORT = re.compile(r"Serving Benchmark Result =+(.*?)^\s*={20,}", re.DOTALL | re.MULTILINE)
_REPORT_KEYS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Request rate configured (RPS)": "request_rate",
    "Max request concurrency": "max_concurrency",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Mean TTFT (ms)": "mean_ttft_ms",
    "Median TTFT (ms)": "median_ttft_ms",
    "Mean TPOT (ms)": "mean_tpot_ms",
}


def is_benchmark_result(values: Mapping[str, Any]) -> bool:
    return "total_input_tokens" in values


def printed_results(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each report that a text holds with its offset, under the keys of a result's JSON file."""
    for report in _REPORT.finditer(text):
        lines = re.findall(r"^\s*(.+?):\s+([\d.]+)\s*$", report[1], re.MULTILINE)
        yield report.start(), {_REPORT_KEYS[name]: json.loads(value) for name, value in lines if name in _REPORT_KEYS}


def benchmark_row(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row that a result stands for, as `from_row` takes it."""
    completed, failed = _count(result, "completed", MAX_REQUESTS), _number(result, "failed") or 0
    totals = [_count(result, f"total_{side}_tokens", completed * MAX_TOKENS) for side in ("input", "output")]
    rate, concurrency = _number(result, "request_rate"), _number(result, "max_concurrency")
    if result.get("ramp_up_strategy"):
        raise GpucastError("The run's rate was ramped up, and gpucast needs one rate.")
    row: dict[str, Any] = {
        "model": _model(result.get("model_id")),
        "engine": "sglang" if str(result.get("backend")).startswith("sglang") else "vllm",
        "prompt_tokens": max(round(totals[0] / completed), 1),
        "output_tokens": max(round(totals[1] / completed), 1),
        # Only forced lengths that are all equal add up to a multiple of the requests. Natural ones vary widely.
        "length_spread": MAX_SPREAD * bool(totals[1] % completed),
        "status": "failed" if failed > _MOST_FAILED_SHARE * completed else "ok",
    }
    if not rate and not concurrency:
        # The client's own pace in sending such a flood decides the first tokens, so only the whole time counts.
        duration_s = _number(result, "duration")
        row |= {"batch": completed, "latency_ms": duration_s and 1000 * duration_s}
    else:
        median_ms = _number(result, "median_ttft_ms")
        row |= {"requests": completed, "request_rate": rate, "batch": concurrency or 1, "steady": bool(concurrency)}
        row |= {"gap_variation": (_number(result, "burstiness") or math.inf if "burstiness" in result else 1) ** -0.5}
        row |= {
            "first_token_ms": median_ms or _number(result, "mean_ttft_ms"),
            "token_ms": _number(result, "mean_tpot_ms"),
        }
        row |= {"first_token_statistic": "median" if median_ms else "mean"}
    return row | {key: RULES[key].parse(result[key]) for key in METADATA_KEYS if result.get(key) is not None}


def benchmark_measurement(result: Mapping[str, Any], model: str, **keys: Any) -> Measurement | LeftOut:
    """Return a public source's result for a built-in `model`. `keys` are those of the record that it leaves open."""
    row = from_row(benchmark_row(result) | keys | {"model": model})
    return replace(row, **model_keys(model)) if row.status == "ok" else LeftOut("over 1% of the requests failed")


def _model(name: Any) -> Any:
    """An id that is no built-in model's is that of a config, in a folder or on the Hugging Face hub."""
    return f"hf:{name}" if isinstance(name, str) and not match_architecture(name) else name


def _count(result: Mapping[str, Any], key: str, most: int) -> int:
    check_count(f"A benchmark's {key}", result.get(key), most)
    return result[key]


def _number(result: Mapping[str, Any], key: str) -> float | None:
    """None stands for a value that is missing, zero or infinite, which is how the benchmark says that there is none."""
    if (value := result.get(key)) in (None, 0, "inf", math.inf):
        return None
    check_number(f"A benchmark's {key}", value, 0, 1e12)
    return value
