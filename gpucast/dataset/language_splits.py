"""The splits of language-model runs. The one-GPU network sees none of their rows: only what stands on it is fitted."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpucast.dataset.language_models import has_experts
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.splits import FOLDS, GENERATION_SPLITS, LLM_SPLITS, Indices, fold, is_generation_test_gpu
from gpucast.errors import check_choice

# A busy cluster slowed these runs. They are scored as any others, but say little about a typical one.
BUSY_SUBSETS = ("playbook-large",)
_MOST_PLAYBOOK_NODES = _MOST_PLAYBOOK_TENSOR_DEGREE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadRun:
    """Indices into the rows of language-model training, or into those of generation."""

    name: str
    train: Indices
    test: Indices  # with the runs that ran out of memory, and those that give only their memory


def language_runs(split: str, rows: Sequence[Measurement], salt: str = "") -> list[HeadRun]:
    """Return the runs of one of `LLM_SPLITS` or `GENERATION_SPLITS`, less those with nothing to test or to fit."""
    check_choice("split", split, (*LLM_SPLITS, *GENERATION_SPLITS))
    names = [f"fold{number}" for number in range(FOLDS)]
    run_of: Callable[[Measurement], str] = lambda row: f"fold{model_fold(row, salt)}"  # noqa: E731
    if split == "llm-source":
        names, run_of = sorted({row.source for row in rows}), lambda row: row.source
    elif split == "generation-source":
        names, run_of = sorted(set(map(publisher_of, rows))), publisher_of
    elif split == "generation-gpu":
        names, run_of = ["unseen-gpus"], lambda row: "unseen-gpus" if is_generation_test_gpu(row.device) else ""
    owners, fitted = np.array([run_of(row) for row in rows], str), np.array([may_be_fitted(row) for row in rows], bool)
    runs = [
        HeadRun(name=name, train=np.flatnonzero(fitted & (owners != name)), test=np.flatnonzero(owners == name))
        for name in names
    ]
    return [run for run in runs if run.train.size and run.test.size]


def publisher_of(row: Measurement) -> str:
    """Return the source that a row of generated tokens came from, of which its own `source` may name a part."""
    return {"argonne-amd": "argonne", "aiconfigurator-experts": "aiconfigurator-serving"}.get(row.source, row.source)


def model_fold(row: Measurement, salt: str = "") -> int:
    """Return the row's fold in `llm-model` or `generation-model`."""
    if row.generation:
        return fold(row.architecture, salt)
    fields = json.loads(row.recipe.config)
    return fold(f"{row.source}/{fields['num_hidden_layers']}/{fields['hidden_size']}", salt)


def may_be_fitted(row: Measurement) -> bool:
    """vTrain's runs on several nodes are only ever tested, as its authors did with them."""
    return row.status == "ok" and row.scored_ms is not None and subset_of(row) != "vtrain-cluster"


def subset_of(row: Measurement) -> str:
    """Return the first kind of training that the row is of, or else its source or the part of that scored by itself."""
    workload = row.workload
    if not row.generation and (kind := _kind_of_training(row)):
        return kind
    if row.source == "vtrain":
        return "vtrain-cluster" if workload.nodes > 1 else "vtrain-node"
    if row.source == "playbook":
        is_large = workload.nodes > _MOST_PLAYBOOK_NODES or workload.tensor_parallel > _MOST_PLAYBOOK_TENSOR_DEGREE
        return "playbook-large" if is_large else "playbook"
    # Its kernel tables have the source's plain name, and terms of their own in the network.
    return "aiconfigurator" if row.source == "aiconfigurator-serving" else row.source


def _kind_of_training(row: Measurement) -> str | None:
    workload = row.workload
    if workload.lora and (workload.weights or "quantization_config" in json.loads(row.recipe.config)):
        return "qlora"
    if has_experts(row.recipe):
        return "experts"
    if workload.context_parallel > 1:
        return "context"
    return "fp8" if workload.precision == "mixed-fp8" else None
