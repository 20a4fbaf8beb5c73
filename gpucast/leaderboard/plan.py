"""What each answer of the leaderboard depends on, and the jobs that make those that the cache lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gpucast.dataset.language_splits import HeadRun
from gpucast.dataset.load import load_collectives
from gpucast.dataset.splits import GENERATION_SPLITS, Run
from gpucast.errors import GpucastError
from gpucast.gnn.config import Config
from gpucast.io.digest import NO_EFFECT_ON_ANSWERS, NO_EFFECT_ON_NETWORKS, code_digest, digest
from gpucast.leaderboard.features import feature_table
from gpucast.leaderboard.language import LanguageRows, run_head_tasks
from gpucast.leaderboard.methods import Method
from gpucast.leaderboard.store import load_answer, row_digests
from gpucast.leaderboard.tasks import (
    Task,
    needs_head,
    run_network_tasks,
    run_table_tasks,
)
from gpucast.predictor.predictor import Predictor
from gpucast.training.corpus import Corpus
from gpucast.training.fit import networks_digest

_LIBRARIES = ("torch", "torch-geometric", "pytorch-optimizer", "lightgbm")
_NO_SETTING = ("data", "workers", "wandb", "operators_per_table")


Job = tuple[Any, ...]  # a function and its arguments


class TaskPlanner:
    """This gives each task the hash of all that its answer depends on, and gathers tasks into jobs."""

    def __init__(self, corpus: Corpus, recipe: Config) -> None:
        self.corpus, self.recipe = corpus, recipe
        self.rows = row_digests(corpus)
        self.code, self.network_code = (
            code_digest(".", without=unused, libraries=_LIBRARIES, ignore_comments=True)
            for unused in (NO_EFFECT_ON_ANSWERS, NO_EFFECT_ON_NETWORKS)
        )

    @cached_property
    def table(self) -> pd.DataFrame:
        return feature_table(self.corpus)

    @cached_property
    def table_rows(self) -> np.ndarray:
        return pd.util.hash_pandas_object(self.table.drop(columns="graph"), index=False).to_numpy()

    @cached_property
    def all_reduce_times(self) -> str:
        rows = load_collectives(self.recipe.data)
        return digest([(row.operation, row.system, row.link, row.gpus, row.size_bytes, row.latency_ms) for row in rows])

    def config(self, method: Method) -> Config:
        return replace(self.recipe, edges=False) if method.name == "gnn-no-edges" else self.recipe

    def task(self, method: Method, split: str, run: Run) -> Task:
        if method.kind == "table":
            known = self.table_rows[run.train], self.table_rows[run.validation]
            model = digest(method.code, self.code, *known, run.unprobed, run.anonymous)
            return Task(method, split, run, digest(model, self.table_rows[run.test]), model)
        if method.kind not in ("network", "scaling"):
            return Task(method, split, run)

        settings = {name: value for name, value in asdict(self.config(method)).items() if name not in _NO_SETTING}
        network = digest(self.network_code, settings, self.rows[run.train])
        parts = [network, self.code]
        if needs_head(self.corpus, run):
            # A row's one-GPU partner may be in no part of the run, so every row counts.
            parts += [self.all_reduce_times, digest(self.rows, run.head_train, run.head_validation)]
        key = digest(method.name, parts, self.rows[run.validation], self.rows[run.test], run.unprobed, run.anonymous)
        return Task(method, split, run, key, network)

    def head_tasks(
        self, task: Task, language: LanguageRows, runs: Sequence[HeadRun], networks: Predictor | None = None
    ) -> tuple[list[str], list[Job]]:
        """The keys of our answers in these runs of a split of language models, and a job if the cache lacks any."""
        if not task.run.train.size:
            raise GpucastError(
                f"{task.split} needs timed steps on one GPU too, to train the network on. Add --data builtin."
            )
        parts = [task.key, self.all_reduce_times, self.rows, networks and networks_digest(networks)]
        shared = digest(*parts, row_digests(language.training), language.generation * (task.split in GENERATION_SPLITS))
        keys = {run: digest(task.split, shared, run.train, run.test) for run in runs}
        missing = {run: key for run, key in keys.items() if load_answer(key) is None}
        # The baselines' table is of no use to a worker.
        job = run_head_tasks, self.corpus, replace(language), task, self.recipe, missing, networks
        return list(keys.values()), [job] * bool(missing)

    def jobs(self, tasks: Sequence[Task], head_jobs: Sequence[Job] = ()) -> list[Job]:
        """One for each network, and one for each other method and split, so that the data is seldom copied.

        `head_jobs` follow our networks, so that they seldom wait for the one that they share with `cluster`.
        """
        groups: dict[object, list[Task]] = defaultdict(list)
        for task in tasks:
            # `kernel` asks other questions of what `gpu` has fitted.
            split = "gpu" if task.split == "kernel" else task.split
            groups[(task.method.name, split) if task.method.kind == "table" else task.model].append(task)
        jobs: list[Job] = []
        for group in sorted(groups.values(), key=self._priority, reverse=True):
            method = group[0].method
            if method.kind != "table":
                jobs.append((run_network_tasks, self.corpus, group, self.config(method)))
            else:
                jobs.append((run_table_tasks, self.table if method.costly else self.table.drop(columns="graph"), group))
        ours = sum(function is run_network_tasks and not group[0].method.costly for function, _, group, *_ in jobs)
        # The split with a network of its own goes first, beside the training of the one that the others share.
        return [*jobs[:ours], *sorted(head_jobs, key=lambda job: job[3].split != "generation-gpu"), *jobs[ours:]]

    def _priority(self, tasks: list[Task]) -> tuple[bool, ...]:
        """A run that is cut short has our own answers, and then the quick baselines'. Long jobs go first in each."""
        method = tasks[0].method
        is_network = method.kind != "table"
        has_head = is_network and needs_head(self.corpus, tasks[0].run)
        return not method.costly, is_network, has_head, method.name == "trees"
