"""Fit the generation head and its intervals to measured generation, with the one-GPU network frozen."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from gpucast.dataset.measurement import OUTPUTS, Measurement
from gpucast.errors import GpucastError
from gpucast.factors import Factors, Origins, kind_of
from gpucast.generation import Generation
from gpucast.gnn.setting import Setting
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.predictor.intervals import Uncertainty, origins_of
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.tokens import (
    HEAD_OUTPUTS,
    GenerationQuestion,
    HeadInputs,
    TimedGeneration,
    generation_pieces,
    head_answers,
    head_inputs,
    head_origins,
    head_times,
    scheduled,
    uncertainties,
)
from gpucast.serving.head import (
    FACTORS,
    TIMES,
    GenerationHead,
    HeadColumns,
    calibration_origin,
    generation_times,
    release_origin,
)
from gpucast.serving.model import GenerativeModel
from gpucast.training import tensors
from gpucast.training.corpus import Progress
from gpucast.training.factors import fit
from gpucast.training.intervals import fit_intervals
from gpucast.training.power import with_generation_power
from gpucast.workload import Workload

# At a rate the schedule follows the steps' times, so the fit runs the scheduler again before each of these rounds.
_ITERATIONS = (40, 110)
_FOLD_ITERATIONS = (50,)
_HUBER = 0.03
# A source's rows share their faults, so together they count as this many independent ones, each with this error.
_ROWS_PER_SOURCE = 100
_TYPICAL_ERROR = 0.08
_FIRST_TOKEN_WEIGHT = 0.3
_UNTUNED_WEIGHT = 0.2  # of a source whose software has terms of its own throughout
_INTERVAL_FOLDS = 3
_INTERVAL_ROWS = 1700  # what all the held-out rows count as, against the priors of the intervals
_MEASURED_KINDS = "source", "system", "stack"

_models: dict[Recipe, GenerativeModel] = {}  # so that each is divided once, however often its rows are asked about


@dataclass(frozen=True)
class GenerationCases:
    """Measured rows with the network's part of their times, which every fit on some of them shares."""

    rows: list[Measurement]
    inputs: HeadInputs
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # by source and reason

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Iterable[int]) -> "GenerationCases":
        chosen = [int(index) for index in indices]
        return GenerationCases([self.rows[index] for index in chosen], self.inputs.take(chosen))


def generation_questions(
    rows: Sequence[Measurement], progress: Progress | None = None
) -> tuple[list[Measurement], list[GenerationQuestion], Counter[tuple[str, str]]]:
    """Return the rows that can be asked about, their questions, and the count of the others by source and reason."""
    models = {row.recipe: _model(row.recipe) for row in rows}
    kept, questions, left_out, seen = [], [], Counter[tuple[str, str]](), set()
    for row in rows:
        try:
            if row.generation is None or row.status != "ok":
                raise GpucastError(f"its status is {row.status}" if row.generation else "it generated no tokens")
            questions.append(GenerationQuestion.of(models[row.recipe], Setting.of(row), row.generation))
            kept.append(row)
        except GpucastError as error:
            left_out[row.source, str(error).partition("\n")[0]] += 1
        if progress and row.recipe not in seen:
            seen.add(row.recipe)
            progress("Capturing language models", len(seen), len(models))
    return kept, questions, left_out


def why_it_cannot_run(row: Measurement) -> str:
    """Say why the row's model cannot generate as the row says. Nothing is said of a model that cannot be built."""
    model, reasons = _model(row.recipe), []
    plain = Setting(find_device("B200"), Workload(precision="bf16")), Generation(prompt_tokens=1, output_tokens=1)
    for setting, generation in ((Setting.of(row), row.generation or Generation()), plain):
        try:
            GenerationQuestion.of(model, setting, generation)
            break
        except GpucastError as error:
            reasons.append(str(error))
    return reasons[0] if len(reasons) == 1 else ""


def _model(recipe: Recipe) -> GenerativeModel:
    if recipe.model.startswith("hf:"):  # its file may have changed
        return GenerativeModel(recipe)
    return _models.setdefault(recipe, GenerativeModel(recipe))


def generation_cases(
    predictor: Predictor, rows: Sequence[Measurement], progress: Progress | None = None
) -> GenerationCases:
    """Run the network on the rows. The cases serve any predictor with these networks, collectives and overhead."""
    kept, questions, left_out = generation_questions(rows, progress)
    inputs = head_inputs(predictor, questions) if questions else HeadInputs([], [], [], HeadColumns({}, {}))
    return GenerationCases(kept, inputs, left_out)


def answer_generations(predictor: Predictor, cases: GenerationCases) -> list[TimedGeneration]:
    """Answer the cases, without reading any measured time."""
    return head_answers(predictor, cases.inputs) if cases.rows else []


def with_generation(predictor: Predictor, cases: GenerationCases) -> Predictor:
    """Return the predictor with a generation head, its power and its intervals, fitted to these cases alone."""
    cases = cases.take(index for index, row in enumerate(cases.rows) if row.scored_ms or row.first_token_ms)
    head = _fit_head(cases) if cases.rows else GenerationHead()
    powered, pieces = cases.take(index for index, row in enumerate(cases.rows) if row.mean_power_w), []
    if powered.rows:
        origins = [head_origins(head, question) for question in powered.inputs.questions]
        pieces = generation_pieces(powered.inputs, scheduled(head, powered.inputs, origins))
    power = with_generation_power(predictor.power, powered.rows, pieces)
    return replace(predictor, generation=head, power=power, intervals=_fit_intervals(predictor.intervals, cases))


def with_engine_terms(predictor: Predictor, cases: GenerationCases) -> Predictor:
    """Return the predictor calibrated to these runs, which are of one device and engine and name no source."""
    head = predictor.generation
    origins = [head_origins(head, question) for question in cases.inputs.questions]
    row_weights = np.full(len(cases), min(1, _ROWS_PER_SOURCE / len(cases)))
    factors = _fit_terms(head, cases, origins, row_weights, _ITERATIONS, _calibrations(cases.rows))
    return replace(predictor, generation=replace(head, factors=factors))


def without_engine_terms(predictor: Predictor, rows: Sequence[Measurement]) -> Predictor:
    """Return the predictor as it was before any calibration of these runs' devices and engines."""
    factors = predictor.generation.factors.without(_calibrations(rows).__contains__)
    return replace(predictor, generation=replace(predictor.generation, factors=factors))


def _calibrations(rows: Sequence[Measurement]) -> set[str]:
    return {calibration_origin(row.device.name, row.generation.engine) for row in rows if row.generation}


def measured_times_ms(rows: Sequence[Measurement]) -> np.ndarray:
    """Return an array of shape [TIMES, rows], with NaN where a time was not measured."""
    return np.array([[getattr(row, name) for row in rows] for name in TIMES], float)


def _fit_head(cases: GenerationCases, iterations: Sequence[int] = _ITERATIONS) -> GenerationHead:
    questions = cases.inputs.questions
    releases = {release_origin(each.generation) for each in questions if each.generation.release}
    head = GenerationHead(factors=Factors(FACTORS, {name: {} for name in releases}))
    # Engines tune some models and formats more than others. These terms keep that out of the others, and go.
    origins = [
        (
            *head_origins(head, question),
            f"tuning/{row.architecture}/{question.generation.engine}/{row.workload.weights}",
        )
        for row, question in zip(cases.rows, questions, strict=True)
    ]
    free = {name for own in set(origins) for name in own if kind_of(name) != "calibration"}
    measured = defaultdict(set)
    for question in questions:
        if not _is_untuned(question):
            measured[question.setting.device.name].add(question.generation.engine)
    factors = _fit_terms(head, cases, origins, _row_weights(cases), iterations, free)
    return GenerationHead(
        factors=factors.without(lambda name: kind_of(name) == "tuning"),
        measured={name: sorted(engines) for name, engines in sorted(measured.items())},
    )


def _is_untuned(question: GenerationQuestion) -> bool:
    return any(kind_of(name) == "stack" for name in head_origins(GenerationHead(), question))


def _row_weights(cases: GenerationCases) -> np.ndarray:
    """Sources count alike, since a user's case is no likelier to resemble the largest."""
    sizes = Counter(row.source for row in cases.rows)
    weights = np.array([min(1, _ROWS_PER_SOURCE / sizes[row.source]) for row in cases.rows])
    return weights * np.where(list(map(_is_untuned, cases.inputs.questions)), _UNTUNED_WEIGHT, 1)


def _fit_terms(
    head: GenerationHead,
    cases: GenerationCases,
    origins: Sequence[Origins],
    row_weights: np.ndarray,
    iterations: Sequence[int],
    free: set[str],
) -> Factors:
    measured_ms = measured_times_ms(cases.rows)
    first, token, whole = np.isfinite(measured_ms)
    # A whole time adds nothing to its two parts.
    counted = np.array([first * np.where(token | whole, _FIRST_TOKEN_WEIGHT, 1), token, whole & ~token])
    weights = torch.tensor(counted * row_weights / _TYPICAL_ERROR)
    log_measured = torch.tensor(np.log(np.nan_to_num(measured_ms, nan=1)))

    def loss(columns: HeadColumns, values: dict[str, torch.Tensor]) -> torch.Tensor:
        log_times = torch.stack(generation_times(values, columns, tensors)[: len(TIMES)]).log()
        return (weights * F.smooth_l1_loss(log_times, log_measured, reduction="none", beta=_HUBER)).sum()

    for count in iterations:
        columns = _tensors(scheduled(head, cases.inputs, origins).columns)
        fitted = fit(head.factors, origins, partial(loss, columns), free=free, iterations=count)
        head = replace(head, factors=fitted.factors)
    return head.factors


def _tensors(columns: HeadColumns) -> HeadColumns:
    """A rate reaches few of the steps that were priced for it, and the others would only slow the fit."""
    used = np.flatnonzero(sum(abs(values) for name, values in columns.steps.items() if name.startswith("in_")))
    steps = {name: torch.tensor(values[used]) for name, values in columns.steps.items()}
    return HeadColumns(steps, {name: torch.tensor(values) for name, values in columns.questions.items()})


def _fit_intervals(intervals: Factors, cases: GenerationCases) -> Factors:
    """The errors are those on models that a fit has not seen: once as they are, and once as a user's would be."""
    folds = np.array([zlib.crc32((row.architecture or repr(row.recipe)).encode()) for row in cases.rows], int)
    folds = np.unique(folds, return_inverse=True)[1] % _INTERVAL_FOLDS
    outputs = [name for name in HEAD_OUTPUTS if OUTPUTS[name].has_interval]
    held_out: dict[str, list[tuple[Uncertainty, float, float]]] = {name: [] for name in outputs}
    row_weights, is_tuned = _row_weights(cases), np.array([not _is_untuned(each) for each in cases.inputs.questions])
    for fold in np.unique(folds) if folds.any() else ():
        if not (held := np.flatnonzero((folds == fold) & is_tuned)).size:
            continue
        head, part = _fit_head(cases.take(np.flatnonzero(folds != fold)), _FOLD_ITERATIONS), cases.take(held)
        measured = [head_origins(head, question) for question in part.inputs.questions]
        asked = [tuple(name for name in own if kind_of(name) not in _MEASURED_KINDS) for own in measured]
        for origins in (measured, asked):
            times = head_times(head, run := scheduled(head, part.inputs, origins), origins)
            found = uncertainties(head, part.inputs, run, origins, times)
            for name in outputs:
                errors = np.log(getattr(times, name) / np.array([getattr(row, name) for row in part.rows], float))
                rows = zip(found, errors, row_weights[held], strict=True)
                held_out[name] += [row for row in rows if np.isfinite(row[1])]
    for name, own_rows in held_out.items():
        errors, weights = np.reshape([row[1:] for row in own_rows], (-1, 2)).T
        found = [row[0] for row in own_rows]
        intervals = fit_intervals(intervals, found, errors, weights, origins_of(name), name, _INTERVAL_ROWS)
    return intervals
