"""The graphs and the measured steps as PyTorch Geometric's `Data` and `Dataset`."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset
from tqdm.auto import tqdm

from gpucast.dataset.load import load_measurements
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.splits import SPLITS
from gpucast.errors import GpucastError, check_choice
from gpucast.forecast.step_forecaster import open_session
from gpucast.forecast.traced_model import Model
from gpucast.gnn.encode import DTYPES, KERNEL_COLUMNS, KINDS, NODE_COLUMNS, PHASES, EncodedGraph, encode
from gpucast.leaderboard.features import MEASURED, feature_table, scored_part, training_parts, weighted
from gpucast.training.corpus import Corpus, build_corpus
from gpucast.workload import PrecisionName

_ONE_HOT = {"kind": KINDS, "phase": PHASES, "dtype": DTYPES}
_SIZES = [name for name in KERNEL_COLUMNS if name not in ("op", *_ONE_HOT)]
_HARDWARE_SIZES = (
    *("sm_count", "boost_mhz", "fp32_tflops", "tf32_tflops", "fp16_tflops", "bf16_tflops"),
    *("memory_gbps", "l2_mb", "tdp_w"),
)
_WORKLOAD_SIZES = ("batch", "gpus", "accumulate", "parameters", "kernels", "flops", "bytes", "input_bytes")
_WORKLOAD_FLAGS = ("channels_last", "compile", "cudnn_benchmark", "loader", "autograd")
_WORKLOAD_CHOICES = {"mode": ("train",), "upload": ("pageable", "pinned"), "precision": get_args(PrecisionName)}
_GRAPHS_KEPT = 256


class StepData(Data):
    """One step. The names of its columns are attributes of the class, and so of a batch too."""

    node_columns = (
        *(f"{name}_{value}" for name, values in _ONE_HOT.items() for value in values),
        *(f"log1p_{name}" for name in _SIZES),
    )
    hardware_columns = (*(f"log1p_{name}" for name in _HARDWARE_SIZES), "clock_share", "is_cpu", "is_amd")
    workload_columns = (
        *(f"log1p_{name}" for name in _WORKLOAD_SIZES),
        *("log_compute_ms", "log_memory_ms", "log_roofline_ms", *_WORKLOAD_FLAGS),
        *(f"{name}_{value}" for name, values in _WORKLOAD_CHOICES.items() for value in values),
    )


class Fold(NamedTuple):
    train: "LatencyDataset"
    validation: "LatencyDataset"
    test: "LatencyDataset"


def to_pyg(model: Model, *, gpu: str | Path, merge: bool = False, **options: Any) -> Data:
    """Return one step of `model` on `gpu` as an item of `LatencyDataset` has it, without `y`.

    Args:
        model: As in `predict`.
        gpu: As in `predict`.
        merge: Whether nodes with equal kernels and neighbours become one, whose `repeats` says how many they were.
        options: The other keywords of `predict`.
    """
    forecaster, request = open_session(model, gpu, **options)
    recipe, graph = forecaster.traced.recipe, encode(forecaster.graph(request))
    row = Measurement(source="", system="", recipe=recipe, workload=request.workload, device=request.device)
    table = feature_table(Corpus([row], [graph])).drop(columns=list(MEASURED))
    return LatencyDataset.of_table(table, merge)[0]


class LatencyDataset(Dataset):
    """Measured steps with their graphs. `y` is a step's time in ms, and `table` has a row for each item.

    Args:
        root: A folder in whose `processed/` the graphs are kept. By default they are in gpucast's cache, where `train`
            and `evaluate` find them too. Downloads always go to that cache.
        data: "public", "builtin", a source's name or a file of measurements, or a list of those.
        transform: A function that changes each item as it is read.
        merge: As in `to_pyg`.
        workers: The processes that capture the graphs which are missing. A script that asks for more than one must
            guard its code with `if __name__ == "__main__"`.
        log: Whether to show progress.
    """

    node_columns, hardware_columns = StepData.node_columns, StepData.hardware_columns
    workload_columns = StepData.workload_columns

    def __init__(
        self,
        root: str | Path | None = None,
        data: str | Path | Sequence[str | Path] = "public",
        transform: Any = None,
        *,
        merge: bool = False,
        workers: int = 1,
        log: bool = True,
    ) -> None:
        super().__init__(root and str(root), transform, log=log)
        names = [data] if isinstance(data, str | Path) else data
        with tqdm(desc="Reading measurements", disable=not log) as bar:

            def show(what: str, done: int, total: int) -> None:
                bar.desc, bar.total = what, total
                bar.update(done - bar.n)

            rows = [row for row in load_measurements(list(map(str, names))) if row.latency_ms]
            corpus = build_corpus(rows, workers, show, Path(self.processed_dir) if root else None)
        if not corpus.rows:
            raise GpucastError(" ".join(["The data holds no timed step.", *corpus.left_out_lines()]))
        self._set(weighted(feature_table(corpus)), merge, corpus)
        self.left_out = corpus.left_out_lines()

    @classmethod
    def of_table(cls, table: pd.DataFrame, merge: bool = False) -> "LatencyDataset":
        """Return the rows of a leaderboard's table as a dataset."""
        dataset = cls.__new__(cls)
        Dataset.__init__(dataset)
        dataset._set(table, merge, None)
        return dataset

    def _set(self, table: pd.DataFrame, merge: bool, corpus: Corpus | None) -> None:
        self._table, self._merge, self._corpus = table, merge, corpus
        self._graphs = table["graph"].tolist()
        self._names = {name: table[name].tolist() for name in ("source", "system", "gpu", "model")}
        self._features = {"hardware": _hardware(table), "workload": _workload(table)}
        for field, column in (("y", "latency_ms"), ("energy_j", "energy_j")):
            if column in table:
                self._features[field] = torch.tensor(table[column].to_numpy(np.float32))

    @property
    def table(self) -> pd.DataFrame:
        """The items as rows, with the columns that a method on the leaderboard gets."""
        return self._table.iloc[list(self.indices())].reset_index(drop=True)

    @property
    def hardware(self) -> Tensor:
        """That of every item, of shape [items, hardware_columns]."""
        return self._features["hardware"][list(self.indices())]

    @property
    def workload(self) -> Tensor:
        """That of every item, of shape [items, workload_columns]."""
        return self._features["workload"][list(self.indices())]

    def merged(self) -> "LatencyDataset":
        """Return the same items with `merge` on."""
        dataset = copy.copy(self)
        dataset._merge = True
        return dataset

    def len(self) -> int:
        return len(self._table)

    def get(self, idx: int) -> Data:
        features = {name: values[idx, None] for name, values in self._features.items()}
        names = {name: values[idx] for name, values in self._names.items()}
        return StepData(**_tensors(self._graphs[idx], self._merge), **features, **names)

    def split(self, name: str = "model", salt: str = "") -> list[Fold]:
        """Return the folds of one of the leaderboard's splits, each as (train, validation, test).

        Args:
            name: "model", "family", "gpu", "source", "neusight", "cluster" or "scale".
            salt: Any text, which deals the folds anew.
        """
        # The other two need single kernels, which are no steps.
        check_choice("split", name, [each for each in SPLITS if each not in ("kernel", "gpu-probed")])
        if self._corpus is None or self._indices is not None:
            raise GpucastError("Only a whole dataset has the leaderboard's folds. Split it before you take a part.")
        folds = []
        for run in self._corpus.runs(name, salt):
            tables = *training_parts(self._table, run), scored_part(self._table, run, measured=True)
            folds.append(Fold(*(self.of_table(table, self._merge) for table in tables)))
            for part in folds[-1]:
                part.transform = self.transform
        if not folds:
            raise GpucastError(f"The data has no rows to train on and rows to test on for the split {name}.")
        return folds


@lru_cache(maxsize=_GRAPHS_KEPT)
def _tensors(graph: EncodedGraph, merge: bool) -> dict[str, Tensor]:
    """A graph is kept as its few distinct kernels, and its nodes' rows are made only when it is read."""
    kernels = graph.kernels
    one_hots = [kernels[:, [KERNEL_COLUMNS.index(name)]] == np.arange(len(own)) for name, own in _ONE_HOT.items()]
    sizes = np.log1p(kernels[:, list(map(KERNEL_COLUMNS.index, _SIZES))].clip(min=0))
    kernel, count = (graph.nodes[:, NODE_COLUMNS.index(name)] for name in ("kernel", "count"))
    edges = graph.edges
    if merge:
        edges = np.stack(np.divmod(np.unique([len(kernel), 1] @ graph.merged[edges]), len(kernel)))
    else:
        kernel, count = kernel[graph.merged], np.ones(len(graph.merged))
    rows = kernel.astype(np.intp)
    return {
        "x": torch.from_numpy(np.column_stack([*one_hots, sizes]).astype(np.float32)[rows]),
        "edge_index": torch.from_numpy(edges.astype(np.int64)),
        "op": torch.from_numpy(kernels[rows, KERNEL_COLUMNS.index("op")].astype(np.int64)),
        "repeats": torch.from_numpy(count.astype(np.float32)),
    }


def _hardware(table: pd.DataFrame) -> Tensor:
    sizes = np.log1p(table[list(_HARDWARE_SIZES)].to_numpy(float))
    return _joined(sizes, table["clock_share"], table["is_cpu"], table["vendor"] == "AMD")


def _workload(table: pd.DataFrame) -> Tensor:
    sizes = np.log1p(table[list(_WORKLOAD_SIZES)].to_numpy(float))
    roofs = np.log(table[["compute_ms", "memory_ms", "roofline_ms"]].to_numpy(float) + 1e-6)
    choices = [table[name] == value for name, values in _WORKLOAD_CHOICES.items() for value in values]
    return _joined(sizes, roofs, table[list(_WORKLOAD_FLAGS)], *choices)


def _joined(*columns: Any) -> Tensor:
    return torch.from_numpy(np.column_stack(columns).astype(np.float32))
