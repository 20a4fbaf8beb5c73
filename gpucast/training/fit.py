"""From measurements to a predictor: first the one-device networks, then what stands on them."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpucast.dataset.load import load_collectives
from gpucast.dataset.splits import Run
from gpucast.errors import GpucastError
from gpucast.gnn.config import Config
from gpucast.gnn.ensemble import Ensemble
from gpucast.gnn.intervals import STEP, origins_of
from gpucast.gnn.network import Network
from gpucast.gnn.predictor import Predictor
from gpucast.gnn.scope import Scope
from gpucast.gnn.vocabulary import Vocabulary
from gpucast.training.cases import scaling_cases
from gpucast.training.corpus import Corpus
from gpucast.training.intervals import fit_intervals
from gpucast.training.network import train_network
from gpucast.training.pool import run_all
from gpucast.training.sampling import row_weights
from gpucast.training.scaling import fit_scaling
from gpucast.training.scoring import answer_rows

# Sources count alike towards the intervals, since a user's case is no likelier to resemble the largest.
_INTERVAL_BALANCE = 0.0


def fit_networks(corpus: Corpus, runs: dict[str, tuple[Run, Config]], folder: Path) -> dict[str, Predictor]:
    """The one-device part of a predictor for each name. All their members share the workers."""
    jobs, owners, trains, vocabularies = [], [], {}, {}
    for name, (run, config) in runs.items():
        train = trains[name] = corpus.take(run.train)
        if all(row.is_operator for row in train.rows):
            raise GpucastError("The data holds no timed step on one device to train on.")
        vocabularies[name] = Vocabulary.of(train.graphs, train.settings)
        for member in range(config.members):
            seeded = replace(config, seed=(config.seed * 1000 + member) % 2**32)
            jobs.append((train, corpus.take(run.validation), vocabularies[name], seeded, folder / f"{name}-{member}"))
            owners.append(name)
    members = defaultdict(list)
    for name, weights in zip(owners, run_all(train_network, jobs, config.workers // config.devices), strict=True):
        members[name].append(Network(weights))
    return {
        name: Predictor(
            config=config,
            ensemble=Ensemble(members[name], vocabularies[name], config.edges),
            scope=Scope.of(trains[name].rows, trains[name].graphs),
        )
        for name, (_, config) in runs.items()
    }


def with_scaling(predictor: Predictor, corpus: Corpus, run: Run) -> Predictor:
    cases, held = (scaling_cases(corpus, part, predictor.ensemble) for part in (run.head_train, run.head_validation))
    tables = load_collectives(predictor.config.data)
    head = fit_scaling(cases, held, [row for row in tables if not run.holds_out(row.device)], predictor.config.seed)
    return replace(predictor, scaling=head)


def with_intervals(predictor: Predictor, corpus: Corpus, indices: np.ndarray) -> Predictor:
    """Calibrate on these held-out rows: once as they are, and once as a user's, whose host is unknown."""
    held = corpus.take(indices).where(lambda row: not row.timing.ratios_only)
    if not held.rows:
        return predictor
    strangers = [replace(row, system="") for row in held.rows]
    both = Corpus(held.rows + strangers, held.graphs * 2)
    answers = answer_rows(predictor, both)
    errors = np.log(answers.step_ms / both.latency_ms)
    weights = row_weights(both.rows, _INTERVAL_BALANCE)
    intervals = fit_intervals(predictor.intervals, answers.uncertainty, errors, weights, origins_of(STEP))
    return replace(predictor, intervals=intervals)
