"""A user's own measurements: a crawl, a hand-made table, or the output of timm's or vLLM's benchmark."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpucast.dataset.headings import TIME_COLUMNS, measurement_column
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import from_row
from gpucast.dataset.serving_benchmark import benchmark_row, is_benchmark_result
from gpucast.dataset.table_rows import RATE_COLUMNS, check_time, is_stray, record_row
from gpucast.dataset.timm_results import PRECISIONS, TimmRun, parse_file_name, timm_measurements
from gpucast.errors import GpucastError, check_choice
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.io.settings import SETTINGS_SUFFIXES
from gpucast.io.tables import Row, read_table
from gpucast.io.text import column_name, read_text
from gpucast.io.workbook import is_workbook
from gpucast.workload import PrecisionName

SOURCE_NAME = "user"

_NOT_BLANK = re.compile(r"\S")
_TIMM_TIMES = ("infer_step_time", "train_step_time")
_TIMM_PRECISIONS: dict[str, PrecisionName] = {**PRECISIONS, "amp_fp16": "amp-fp16", "tf32": "tf32"}


def read_measurements(path: Path, gpu: str | None = None) -> list[Measurement]:
    """The file's rows, failed ones too. `gpu` names their device, in place of the one that the file names."""
    text = "" if is_workbook(path) else read_text(path)
    device = None if gpu is None else find_device(gpu)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\[\s*)?\{", text):
        measurements = list(_read_json(path, text, device))
    else:
        measurements = list(_read_table(path, device))
    if not measurements:
        raise GpucastError(f"{path} holds no measurements.")
    return measurements


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except GpucastError as error:
        raise GpucastError(f"{where}: {str(error).removeprefix(f'{where}: ')}") from error


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each JSON value of the text with its place. Values may span lines, and a list stands for its items."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            if end and "\n" not in text[found.start() :]:
                return  # a crawl was killed in its last line, or is still writing it
            raise GpucastError(f"{path}, line {line}: what starts here is not valid JSON. {error}.") from error
        if isinstance(value, list):
            yield from ((f"{path}, line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", found.start(), end)


def _read_json(path: Path, text: str, device: Device | None) -> Iterator[Measurement]:
    named = set()
    for place, row in _json_values(path, text):
        with _at(place):
            if not isinstance(row, dict):
                raise GpucastError("A measurement must be a JSON object.")
            if is_benchmark_result(row):
                if not (device or row.get("gpu")):
                    raise GpucastError("A benchmark's result does not name its GPU. Give --gpu.")
                row = benchmark_row(row)
            named.add(str(row.get("gpu") or ""))
            _check_one_device(named, device)
            yield _measurement(row, device, place)


def _read_table(path: Path, device: Device | None) -> Iterator[Measurement]:
    times = ("latency_ms", "token_ms", *RATE_COLUMNS, *TIME_COLUMNS, *_TIMM_TIMES)
    rows = read_table(path, "model", times, name_of=measurement_column, is_stray=is_stray)
    named = set()
    devices: dict[str, Device] = {}
    for row in rows:
        with _at(row.where):
            is_timm = any(column in row.cells for column in _TIMM_TIMES)
            run = _timm_run(path, row) if is_timm else None
            name = run.gpu if run else row.text("gpu")
            named.add(name)
            _check_one_device(named, device)
            if name not in devices:
                devices[name] = device or _named_device(name, path)
            if run is None:
                yield _measurement(record_row(row), devices[name], row.where, row.number("samples_per_s"))
                continue
            for measurement in timm_measurements(row, run, devices[name], SOURCE_NAME):
                check_time(measurement, row.number(f"{measurement.workload.mode}_samples_per_sec"))
                yield replace(measurement, place=row.where)


def _check_one_device(named: set[str], device: Device | None) -> None:
    if device is not None and len({column_name(name) for name in named if name}) > 1:
        raise GpucastError(f"The file names several GPUs, so --gpu cannot stand for them: {', '.join(sorted(named))}.")


def _named_device(name: str, path: Path) -> Device:
    if not name:
        raise GpucastError(
            "The row names no GPU. Fill in a gpu column, give --gpu, or remove a row of totals or units."
        )
    beside = path.parent / name
    return find_device(beside if name.lower().endswith(SETTINGS_SUFFIXES) and beside.is_file() else name)


def _measurement(
    row: dict[str, Any], device: Device | None, place: str, samples_per_s: float | None = None
) -> Measurement:
    measurement = from_row(row, device)
    if measurement.generation and not row.get("precision") and not measurement.device.bf16_tflops:
        measurement = from_row(row | {"precision": "fp16"}, device)  # as `predict_generation` assumes there
    sizes = (measurement.peak_allocated_bytes, measurement.peak_device_bytes)
    if measurement.status == "ok" and not any((measurement.scored_ms, measurement.first_token_ms, *sizes)):
        raise GpucastError("The row has no time. Fill it in, give a status such as oom, or remove the row.")
    check_time(measurement, samples_per_s)
    source, system = measurement.source or SOURCE_NAME, measurement.system or measurement.device.name
    return replace(measurement, source=source, system=system, place=place)


def _timm_run(path: Path, row: Row) -> TimmRun:
    """What timm leaves out of its columns: from columns that the user added, else from the file's name."""
    run = parse_file_name(path.name)
    if precision := column_name(row.text("precision")):
        check_choice("precision", precision, list(_TIMM_PRECISIONS))
        run = replace(run or TimmRun(gpu="", precision="fp32"), precision=_TIMM_PRECISIONS[precision])
    if run is None:
        raise GpucastError(
            "timm's output does not say its precision or GPU. Add precision and gpu columns, or name the file "
            "as timm does: benchmark-infer-amp-nchw-pt291-cu128-rtx4090.csv."
        )
    columns: dict[str, Any] = {name: row.flag(name) for name in ("channels_last", "compile")}
    columns |= {name: row.text(name) or None for name in ("gpu", "torch_version")}
    return replace(run, **{name: value for name, value in columns.items() if value is not None})
