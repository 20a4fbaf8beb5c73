"""The runs of language models on the leaderboard: their rows, our answers for them, and the baselines'."""

import pkgutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpucast.dataset.language_splits import HeadRun, may_be_fitted
from gpucast.dataset.load import load_generation, load_language_training
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.splits import GENERATION_SPLITS, LLM_SPLITS, is_generation_test_gpu, spec_sheet_only
from gpucast.forecast.footprint import Footprints
from gpucast.gnn.config import Config
from gpucast.leaderboard.features import MEASURED, weighted
from gpucast.leaderboard.methods import Method, table_fit
from gpucast.leaderboard.store import Answer, save_answer
from gpucast.leaderboard.tasks import Task, blinded, checked_answer, network_answer, trained_network
from gpucast.leaderboard.training_baselines import training_table
from gpucast.predictor.predictor import Predictor
from gpucast.serving.head import TIMES
from gpucast.training.corpus import Corpus, Progress, corpus_with_failures
from gpucast.training.fit import with_first_schedule, with_held_out_schedule, with_schedule, without_heads
from gpucast.training.generation_head import (
    GenerationCases,
    answer_generations,
    generation_cases,
    generation_questions,
    with_generation,
)
from gpucast.training.overhead import fit_overhead, margin_cases, memory_cases, with_margins
from gpucast.training.power import with_power
from gpucast.training.schedule import schedule_cases

# No network sees the rows of these splits, and they hold no GPU out. So the packaged networks can serve them.
ON_ANY_NETWORKS = tuple(split for split in (*LLM_SPLITS, *GENERATION_SPLITS) if split != "generation-gpu")
_MEMORY = "peak_allocated_bytes", "fits"


@dataclass(frozen=True)
class LanguageRows:
    training: Corpus = field(default_factory=lambda: Corpus([], []))  # with the runs that ran out of memory
    generation: list[Measurement] = field(default_factory=list)
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # by source and reason

    def of(self, split: str) -> list[Measurement]:
        """Return the rows that a split tests. Its unseen GPUs are known by their spec sheets alone."""
        if split == "generation-gpu":
            return [_unprobed(row) if is_generation_test_gpu(row.device) else row for row in self.generation]
        return self.training.rows if split in LLM_SPLITS else self.generation

    @cached_property
    def table(self) -> pd.DataFrame:
        return training_table(self.training)


def load_language(config: Config, splits: Sequence[str], progress: Progress | None = None) -> LanguageRows:
    """Load the rows of `config.data` that these splits need."""
    generates = any(split in GENERATION_SPLITS for split in splits)
    generation, _, left_out = generation_questions(
        load_generation(config.data, config.gpu or None) if generates else [], progress
    )
    # Generation on several GPUs has the collectives of the schedule, which is fitted to the training runs.
    trains = generation or any(split in LLM_SPLITS for split in splits)
    training = corpus_with_failures(load_language_training(config.data) if trains else [], config.workers, progress)
    return LanguageRows(training, generation, left_out + training.left_out)


def run_head_tasks(
    corpus: Corpus,
    language: LanguageRows,
    task: Task,
    config: Config,
    keys: dict[HeadRun, str],
    networks: Predictor | None,
) -> None:
    """Answer these runs of one split, and cache the answers under their keys. Without `networks`, `task` trains one."""
    training = language.training
    if networks:
        predictor, others = with_first_schedule(without_heads(networks, config), corpus)
    else:
        corpus = blinded(corpus, task.run)
        predictor, others = with_held_out_schedule(trained_network(corpus, task, config), corpus, task.run)
        measured = corpus.take([*task.run.train, *task.run.validation])
        predictor = with_power(replace(predictor, overhead=fit_overhead(memory_cases(measured))), measured)
    if task.split in LLM_SPLITS:
        cases, memory = schedule_cases(predictor.ensemble, training), margin_cases(training)
        for run, key in keys.items():
            fitted = with_schedule(predictor, others + [cases[index] for index in run.train], task.run)
            tested = {id(training.rows[index]) for index in run.test}
            overhead = with_margins(fitted.overhead, [case for case in memory if id(case.row) not in tested])
            sizes = memory_answer(replace(fitted, overhead=overhead), training.take(run.test))
            save_answer(key, network_answer(fitted, training, run.test) | sizes)
        return
    known = training.where(lambda row: may_be_fitted(row) and not task.run.holds_out(row.device))
    predictor = with_schedule(predictor, others + schedule_cases(predictor.ensemble, known), task.run)
    requests = generation_cases(predictor, language.of(task.split))
    for run, key in keys.items():
        save_answer(
            key, generation_answer(with_generation(predictor, requests.take(run.train)), requests.take(run.test))
        )


def memory_answer(predictor: Predictor, corpus: Corpus) -> Answer:
    footprints, found = {}, []
    for index, (row, graph) in enumerate(zip(corpus.rows, corpus.graphs, strict=True)):
        if (graph, row.timing) not in footprints:
            footprints[graph, row.timing] = Footprints(corpus.full_graph(index), predictor, row.timing)
        found.append(footprints[graph, row.timing].at(row.device, row.workload))
    table = np.reshape([(each.allocated_bytes, each.fits, each.tight) for each in found], (-1, 3))
    return dict(zip((*_MEMORY, "tight"), table.T, strict=True))


def generation_answer(predictor: Predictor, cases: GenerationCases) -> Answer:
    timed = answer_generations(predictor, cases)
    answer = {name: np.array([each.outputs[name] for each in timed], float) for name in timed[0].outputs}
    return answer | {name: np.array([getattr(each.memory, name) for each in timed], float) for name in _MEMORY}


def baseline_answer(method: Method, language: LanguageRows, split: str, run: HeadRun) -> Answer:
    """Return the answer of a baseline, or of a user's method. These are quick, and so are not cached."""
    if split in GENERATION_SPLITS:
        rows = language.of(split)
        predict = pkgutil.resolve_name(method.code)([rows[index] for index in run.train])
        return dict(zip((*TIMES, "energy_j"), predict([rows[index].blinded() for index in run.test]), strict=False))
    train, test = (weighted(language.table.iloc[part].reset_index(drop=True)) for part in (run.train, run.test))
    return checked_answer(method, table_fit(method)(train, train[:0]), test.drop(columns=list(MEASURED)))


def _unprobed(row: Measurement) -> Measurement:
    return replace(row, device=spec_sheet_only(row.device))
