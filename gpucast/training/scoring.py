"""A predictor's answers for measured rows, on one GPU or several."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpucast.predictor.intervals import Uncertainty
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.steps import TimedStep, output_columns, time_steps
from gpucast.training.corpus import Corpus


class Answers(NamedTuple):
    outputs: dict[str, np.ndarray]
    single_ms: np.ndarray  # the same batch per replica on one GPU
    exposed_ms: np.ndarray
    uncertainty: list[Uncertainty]

    @property
    def step_ms(self) -> np.ndarray:
        return self.outputs["latency_ms"]


def answer_rows(predictor: Predictor, corpus: Corpus, indices: Iterable[int] | None = None) -> Answers:
    """Return the answers for the rows at `indices`, or for all of them. No measured time is read."""
    steps = timed_rows(predictor, corpus if indices is None else corpus.take(indices))
    return Answers(
        outputs=output_columns(steps),
        single_ms=np.array([step.whole.single_gpu_ms for step in steps]),
        exposed_ms=np.array([step.whole.exposed_communication_ms for step in steps]),
        uncertainty=[step.uncertainty for step in steps],
    )


def timed_rows(predictor: Predictor, corpus: Corpus) -> list[TimedStep]:
    questions = [
        each._replace(graph=corpus.full_graph(index))
        if predictor.schedule.adjusts_kernels(each.setting.source)
        else each
        for index, each in enumerate(corpus.questions)
    ]
    return time_steps(predictor, questions)
