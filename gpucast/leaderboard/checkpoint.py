"""A checkpoint's errors on given measurements. Every row is a test row, and nothing is trained."""

from collections.abc import Sequence

import numpy as np

from gpucast.dataset.language_splits import HeadRun
from gpucast.dataset.load import load_generation, load_language_training, load_measurements
from gpucast.dataset.measurement import Measurement
from gpucast.errors import GpucastError
from gpucast.leaderboard.details import detailed_cases, records_memory
from gpucast.leaderboard.language import LanguageRows, generation_answer, memory_answer
from gpucast.leaderboard.methods import OURS
from gpucast.leaderboard.scores import CHECKPOINT_SPLIT, SplitResult
from gpucast.leaderboard.store import merged
from gpucast.leaderboard.tasks import network_answer
from gpucast.predictor.predictor import Predictor
from gpucast.training.corpus import Corpus, Progress, corpus_with_failures
from gpucast.training.generation_head import generation_cases, generation_questions


def load_scored_rows(data: Sequence[str], workers: int = 1, progress: Progress | None = None) -> LanguageRows:
    """Load the steps of any model, and the generated tokens, in `data`."""
    steps = [*load_measurements(data), *load_language_training(data)]
    # A one-GPU row that is mostly its harness's overhead says nothing by itself.
    scored = [row for row in steps if not row.is_operator and not (row.timing.ratios_only and row.workload.gpus == 1)]
    corpus = corpus_with_failures(scored, workers, progress)
    generation, _, left_out = generation_questions(load_generation(data), progress)
    return LanguageRows(corpus, generation, left_out + corpus.left_out)


def score_checkpoint(predictor: Predictor, corpus: Corpus, generation: Sequence[Measurement] = ()) -> SplitResult:
    rows = [*corpus.rows, *generation]
    if not any(row.scored_ms or row.first_token_ms for row in rows):
        raise GpucastError("The data holds no timed step to score.")
    timed = np.flatnonzero(~np.isnan(corpus.latency_ms))
    sized = np.flatnonzero(list(map(records_memory, corpus.rows)))
    parts = [(sized, memory_answer(predictor, corpus.take(sized)))]
    if timed.size:
        parts.append(
            (timed, network_answer(predictor, Corpus([row.blinded() for row in corpus.rows], corpus.graphs), timed))
        )
    if generation:
        generated = generation_answer(predictor, generation_cases(predictor, generation))
        parts.append((np.arange(len(corpus), len(rows)), generated))
    run = HeadRun(name="all", train=np.arange(0), test=np.arange(len(rows)))
    answers = {OURS: {run.name: merged(len(rows), parts)}}
    return SplitResult(CHECKPOINT_SPLIT, detailed_cases(rows, [run], every_fit=False), answers, [OURS])
