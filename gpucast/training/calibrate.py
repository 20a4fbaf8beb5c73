"""Fit a checkpoint to a user's own steps and generation runs. What the rows say nothing about stays as it was."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import rows_from_text, rows_text
from gpucast.errors import GpucastError
from gpucast.io.digest import digest
from gpucast.io.numbers import release_of
from gpucast.metrics import mape
from gpucast.parallel.rank_memory import parallel_memory
from gpucast.predictor.checkpoint import INDEX, checkpoint_folder, load_checkpoint, save_checkpoint
from gpucast.predictor.intervals import COVERAGE, STEP, no_narrower_than
from gpucast.predictor.predictor import Predictor, step_calibration_origin
from gpucast.predictor.steps import check_step
from gpucast.serving.head import TIMES, calibration_origin
from gpucast.serving.rank import Rank
from gpucast.serving.support import check_support
from gpucast.training.corpus import Corpus, Progress, build_corpus
from gpucast.training.device_terms import host_speed, with_device_terms, with_steps_in_scope, without_device_terms
from gpucast.training.generation_head import (
    GenerationCases,
    answer_generations,
    generation_cases,
    measured_times_ms,
    why_it_cannot_run,
    with_engine_terms,
    without_engine_terms,
)
from gpucast.training.plausibility import check_memory, check_ratios, refusal
from gpucast.training.scoring import answer_rows

MIN_ROWS = 4  # of steps. One run of generation is enough, since the priors hold its factors
MAX_ROWS = 240  # in one fit; more add time and no accuracy to a dozen terms
_FOLDS = 4
_FIRST_TOKEN, _TOKEN, _WHOLE = range(len(TIMES))


@dataclass(frozen=True, kw_only=True)
class Report:
    """The errors on one device's steps, or on its generation runs, in percent.

    Each row is scored by a fit that saw no row of its model, or where there are too few models, not the row itself.
    A generation run counts its time per token, or else its whole time.
    """

    gpu: str
    rows: int
    mape_before: float
    mape_after: float
    details: dict[str, Any]  # `host` for steps; `engines` and the first token's errors for generation

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "details"} | self.details


class Calibrated(NamedTuple):
    predictor: Predictor
    reports: list[Report]
    left_out: Counter[tuple[str, str]]  # by source and reason


class _Kind(NamedTuple):
    """All that differs between steps and generation. A kind's cases have `rows`, `left_out` and `take`."""

    outputs: tuple[str, ...]  # the name of each of TIMES among the intervals, or nothing if this kind lacks it
    cases: Callable[[Predictor, list[Measurement], Progress | None], Any]  # refuses the rows that cannot have run
    times_ms: Callable[[Predictor, Any], np.ndarray]  # [TIMES, cases]
    fit: Callable[[Predictor, Any], Predictor]
    forget: Callable[[Predictor, list[Measurement]], Predictor]


def _step_cases(predictor: Predictor, rows: list[Measurement], progress: Progress | None) -> Corpus:
    corpus = build_corpus(list(map(_as_asked, rows)), progress=progress)
    for index, row in enumerate(corpus.rows):
        if row.place:
            try:
                check_step(graph := corpus.full_graph(index), row.device, row.workload)
                peak = parallel_memory(graph, row.workload, row.timing)
            except GpucastError as error:
                raise refusal(row, str(error)) from error
            check_memory(row, predictor.overhead.needed_bytes(peak, row.device))
    return corpus


def _step_times_ms(predictor: Predictor, corpus: Corpus) -> np.ndarray:
    return np.vstack([np.full((_WHOLE, len(corpus)), np.nan), answer_rows(predictor, corpus).step_ms])


def _generation_cases(predictor: Predictor, rows: list[Measurement], progress: Progress | None) -> GenerationCases:
    cases = generation_cases(predictor, list(map(_as_asked, rows)), progress)
    as_written = {row.place: row for row in rows}
    for row in rows if cases.left_out else ():
        if row.place and (reason := why_it_cannot_run(row)):
            raise refusal(row, reason)
    for row, (rank, *_), memory in zip(cases.rows, cases.inputs.questions, cases.inputs.memories, strict=True):
        if not memory.fits:
            # An engine can be told to take all of the memory, so the share that it leaves free is not counted.
            check_memory(row, memory.peak_allocated_bytes + predictor.overhead.context_bytes_on(row.device))
        if row.place:
            _check_engine(predictor, as_written[row.place], rank)
    return cases


def _check_engine(predictor: Predictor, row: Measurement, rank: Rank) -> None:
    """The rules are those of the newest release. Earlier ones ran on NVIDIA's older GPUs too."""
    generation = row.generation
    assert generation
    newest = predictor.generation.newest_release(generation.engine)
    is_nvidia = row.device.vendor == "NVIDIA"
    if not (is_nvidia and () < generation.release < release_of(newest)):
        try:
            check_support(rank, row.device, row.workload, generation)
        except GpucastError as error:
            advice = f" If a release before {newest} ran it, give that as engine_version." * bool(is_nvidia and newest)
            raise refusal(row, f"{error}{advice}") from error


def _generation_times_ms(predictor: Predictor, cases: GenerationCases) -> np.ndarray:
    return np.array([answer[: len(TIMES)] for answer in answer_generations(predictor, cases)]).T


_STEPS = _Kind(("", "", STEP), _step_cases, _step_times_ms, with_device_terms, without_device_terms)
_GENERATION = _Kind(TIMES, _generation_cases, _generation_times_ms, with_engine_terms, without_engine_terms)


def calibrate_into(
    out: Path,
    rows: Sequence[Measurement],
    refitted: Sequence[Path] = (),
    checkpoint: str | Path | None = None,
    progress: Progress | None = None,
) -> Calibrated:
    """Calibrate and save. A calibration that is in `out` already is added to, and loses nothing.

    Args:
        out: The folder of the result.
        rows: New measurements.
        refitted: The folders of calibrations whose measurements are used too.
        checkpoint: The one to start from. By default it is the calibration in `out`, unless that is among `refitted`,
            and otherwise the packaged one.
        progress: Is told of each captured model.
    """
    earlier = load_checkpoint(out) if (out / INDEX).exists() else None
    if earlier and not (earlier.calibrations or earlier.calibration_rows):
        raise GpucastError(f"{out} holds a trained checkpoint, which this would replace. Choose another --out.")
    index = earlier and (out / INDEX).read_bytes()
    if earlier and checkpoint is None and not any(map(out.samefile, refitted)):
        checkpoint = out
    start = load_checkpoint(checkpoint)
    for folder in refitted:
        rows = _union(rows, calibration_rows(folder))
    if earlier and not checkpoint_folder(checkpoint).samefile(out):
        rows = _union(rows, calibration_rows(out, "Leave --checkpoint out to add to it, or choose another --out."))
    result = calibrate(start, rows, progress)
    if not result.reports:
        reasons = "".join(f" Left out: {why}" for _, why in list(result.left_out)[:1])
        raise GpucastError(f"The data holds no timed step or generation run to calibrate to.{reasons}")
    if index != ((out / INDEX).read_bytes() if (out / INDEX).exists() else None):
        raise GpucastError(f"Another command has written to {out} meanwhile. Run this one again.")
    save_checkpoint(result.predictor, out)
    return result


def calibration_rows(folder: Path, remedy: str = "Give the measurement files themselves.") -> list[Measurement]:
    """Return the measurements that the checkpoint in `folder` was calibrated to, or refuse if it lacks any."""
    predictor = load_checkpoint(folder)
    if lacking := [name for name, calibration in predictor.calibrations.items() if not calibration.has_all_rows]:
        raise GpucastError(
            f"{folder} does not hold the measurements of the {lacking[0]}, as version 1 of the format did not keep "
            f"them. {remedy}"
        )
    if not predictor.calibration_rows:
        raise GpucastError(f"{folder} is a checkpoint that was never calibrated, so it holds no measurements.")
    return rows_from_text(predictor.calibration_rows)


def calibrate(start: Predictor, rows: Sequence[Measurement], progress: Progress | None = None) -> Calibrated:
    """Fit each device of `rows` anew, to them and to the rows that `start` has kept of it.

    New steps move the kernels' times on their device, so its generation is fitted again too.
    """
    left_out = Counter((row.source, why) for row in rows if (why := _why_untimed(row)))
    new, stored = [row for row in rows if not _why_untimed(row)], rows_from_text(start.calibration_rows)
    every = _union(new, stored)
    predictor, reports, unusable = start, [], set()
    for kind in (_STEPS, _GENERATION):
        for name in sorted({row.device.name for row in new if kind is _GENERATION or not row.generation}):
            own = [row for row in every if row.device.name == name and bool(row.generation) == (kind is _GENERATION)]
            groups = []
            for sample in _samples(own):
                cases = kind.cases(predictor, sample, progress)
                usable = set(cases.rows)
                unusable |= {row for row in sample if _as_asked(row) not in usable}
                left_out += Counter({(sample[0].source, why): count for (_, why), count in cases.left_out.items()})
                groups += [cases] * bool(usable)
            # Rows from an earlier calibration that can no longer be used must not vanish without an error.
            if groups or any(not row.place for row in own if row in unusable and row in new):
                _check_count(name, kind, [row for cases in groups for row in cases.rows])
                predictor, report = _calibrate_device(kind, start, predictor, groups, stored)
                reports.append(report)
    kept = _union(stored, [row for row in new if row not in unusable or not row.place])
    return Calibrated(replace(predictor, calibration_rows=rows_text(kept)), reports, left_out)


def _calibrate_device(
    kind: _Kind, start: Predictor, predictor: Predictor, groups: list[Any], stored: list[Measurement]
) -> tuple[Predictor, Report]:
    """Each group has terms of its own: the device's steps, or its runs under one engine."""
    rows = [row for cases in groups for row in cases.rows]
    name, parts = rows[0].device.name, []
    for cases in groups:
        bare, as_it_was = kind.forget(predictor, cases.rows), kind.forget(start, cases.rows)
        # The cases of generation hold the network's times, which a calibration to steps has moved.
        has_moved = kind is _GENERATION and start.ensemble is not predictor.ensemble
        before_ms = kind.times_ms(as_it_was, generation_cases(start, cases.rows) if has_moved else cases)
        check_ratios(cases.rows, before_ms)
        measured_ms, after_ms = measured_times_ms(cases.rows), _held_out_ms(kind, bare, cases)
        predictor = _with_intervals(kind, kind.fit(bare, cases), cases.rows, np.abs(np.log(after_ms / measured_ms)))
        parts.append((measured_ms, before_ms, after_ms))
    measured_ms, *predicted_ms = np.concatenate(parts, axis=2)

    scored = _scored(rows)
    before, after = (mape(times_ms[scored], measured_ms[scored]) for times_ms in predicted_ms)
    if kind is _STEPS:
        counted = [row for row in stored if row.device.name == name and not row.generation]
        predictor = with_steps_in_scope(predictor, rows, counted)
        details: dict[str, Any] = {"host": host_speed(predictor, name)}
    else:
        details = {"engines": sorted({row.generation.engine for row in rows})}
        first = _FIRST_TOKEN, np.isfinite(measured_ms[_FIRST_TOKEN])
        for when, times_ms in zip(("before", "after"), predicted_ms, strict=True):
            details[f"first_token_mape_{when}"] = mape(times_ms[first], measured_ms[first]) if first[1].any() else None
    return predictor, Report(gpu=name, rows=len(rows), mape_before=before, mape_after=after, details=details)


def _held_out_ms(kind: _Kind, predictor: Predictor, cases: Any) -> np.ndarray:
    times_ms, folds = np.empty((len(TIMES), len(cases))), _folds(cases.rows)
    for fold in np.unique(folds):
        held, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        fitted = kind.fit(predictor, cases.take(others)) if others.size else predictor
        times_ms[:, held] = kind.times_ms(fitted, cases.take(held))
    return times_ms


def _with_intervals(kind: _Kind, predictor: Predictor, rows: list[Measurement], log_errors: np.ndarray) -> Predictor:
    """An output that no row measured takes the errors of the scored times."""
    name, generation, intervals = rows[0].device.name, rows[0].generation, predictor.intervals
    origin = calibration_origin(name, generation.engine) if generation else step_calibration_origin(name)
    for output, errors in zip(kind.outputs, log_errors, strict=True):
        if output:
            errors = errors[known] if (known := np.isfinite(errors)).any() else log_errors[_scored(rows)]
            intervals = no_narrower_than(intervals, np.quantile(errors, COVERAGE, method="higher"), output, origin)
    return replace(predictor, intervals=intervals)


def _scored(rows: list[Measurement]) -> tuple[list[int], np.ndarray]:
    """Index each row's scored time in an array of shape [TIMES, rows]."""
    times = [_TOKEN if row.token_ms else _WHOLE if row.latency_ms else _FIRST_TOKEN for row in rows]
    return times, np.arange(len(rows))


def _folds(rows: list[Measurement]) -> np.ndarray:
    """A row's fold is that of its model if there are enough models. Otherwise the folds are dealt in turn."""
    models = np.unique([row.recipe.model for row in rows], return_inverse=True)[1]
    alone = np.array([row.workload.gpus == 1 for row in rows])
    if len(set(models[alone] % _FOLDS)) == _FOLDS:
        return models % _FOLDS
    return np.where(alone, np.cumsum(alone), alone.sum() + np.cumsum(~alone)) % _FOLDS


def _check_count(name: str, kind: _Kind, rows: list[Measurement]) -> None:
    if kind is _GENERATION and not rows:
        raise GpucastError(f"Calibration needs a timed generation run on the {name}, and has 0.")
    if kind is _STEPS and (count := sum(row.workload.gpus == 1 for row in rows)) < MIN_ROWS:
        raise GpucastError(f"Calibration needs {MIN_ROWS} timed rows on one {name}, and the data has {count}.")


def _why_untimed(row: Measurement) -> str:
    if row.status != "ok":
        return f"its status is {row.status}"
    return "" if (row.scored_ms or row.first_token_ms) and not row.timing.ratios_only else "it has no time"


def _samples(rows: list[Measurement]) -> list[list[Measurement]]:
    """Draw at most MAX_ROWS for each engine, or for the steps. Rows from a file come before those that were kept."""
    by_engine = defaultdict(list)
    for row in sorted(rows, key=lambda row: digest(rows_text([_as_asked(row)]))):
        by_engine[row.generation.engine if row.generation else ""].append(row)
    return [
        own if len(own) <= MAX_ROWS else sorted(own, key=lambda row: not row.place)[:MAX_ROWS]
        for _, own in sorted(by_engine.items())
    ]


def _as_asked(row: Measurement) -> Measurement:
    """A prediction names no source and no version, so the device's terms must hold all that sets these rows apart."""
    return replace(row, source="", system="", generation=row.generation and replace(row.generation, engine_version=""))


def _union(first: Iterable[Measurement], second: Iterable[Measurement]) -> list[Measurement]:
    """Return the first rows, and those of the second that they lack. A file that is given again adds nothing."""
    rows = list(first)
    seen = {replace(row, source="", system="") for row in rows}
    return rows + [row for row in second if replace(row, source="", system="") not in seen]
