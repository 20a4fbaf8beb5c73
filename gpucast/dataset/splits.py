"""Which rows each run of the leaderboard trains on, tunes on and is scored on."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpucast.dataset.folds import CHIP_FOLDS, SOURCE_FOLDS, TRAINING_CHIPS, TRAINING_SOURCES, chip_of, deal
from gpucast.dataset.measurement import Measurement
from gpucast.errors import check_choice
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network

SPLITS = ("model", "family", "gpu", "gpu-probed", "kernel", "source", "neusight", "cluster", "scale")
GPU_SPLITS = ("gpu", "gpu-probed", "kernel")  # these have a run for each fold of chips
# Their test rows are in `language_splits`. Here each has the one run that trains the network under them.
LLM_SPLITS = ("llm-model", "llm-source")
GENERATION_SPLITS = ("generation-model", "generation-gpu", "generation-source")
ALL_SPLITS = (*SPLITS, *LLM_SPLITS, *GENERATION_SPLITS)
FOLDS = 5
# Four generations, with host-bound and device-bound rows. Each leaves its sources other GPUs to be learned from,
# which none of the GPUs with thousands of rows would.
VALIDATION_GPUS = ("V100S-PCIe-32GB", "Titan-RTX", "RTX-A5000", "L40S")
MOST_GPUS_SEEN_IN_SCALE = 8
# The fields of a device that were measured on it, with the values that say that nothing was.
UNPROBED = {each.name: each.default for each in fields(Device) if each.name.startswith("achieved_")}
# The fields of a row that say who measured it, and what is put before them where no method may know that.
ORIGIN, UNSEEN = ("source", "system"), "unseen/"

_NEUSIGHT_TEST_GPUS = ("H100-SXM", "L4", "A100-PCIe-80GB")
_GENERATION_TEST_GPUS = ("L4", "RTX-5090", "RTX-6000-Ada", "V100S-PCIe-32GB")
_VALIDATION_SHARE = 0.1
_MOST_OF_A_SOURCE = 0.25
_RARE_GPU_SHARE = 0.03
_QUICK_SHARE_OF_TIMM = 0.3

Indices = NDArray[np.intp]
_Key = Callable[[Measurement], str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """Indices into the rows. The network learns from one-GPU rows, and the scaling head from multi-GPU rows."""

    name: str
    train: Indices
    validation: Indices
    head_train: Indices
    head_validation: Indices
    test: Indices
    holds_out: Callable[[Device], bool]  # for data that is not among the rows, such as all-reduce times
    # Rows whose device counts as never measured. No method may see its achieved rates: see `as_shown`.
    unprobed: Indices = field(default_factory=lambda: _indices([]))
    # Rows that are asked as a user would ask them, so their source and system get names that training never saw.
    anonymous: Indices = field(default_factory=lambda: _indices([]))


def fold(key: str, salt: str = "") -> int:
    return _hash(salt + key) % FOLDS


def cluster_key(row: Measurement) -> str:
    link = find_link(row.workload.link, row.device).name
    network = find_network(row.workload.network).name if row.workload.nodes > 1 else "none"
    return f"{row.source}/{row.device.given_name}/{link}/{network}".lower()


def is_generation_test_gpu(device: Device) -> bool:
    return device.given_name in _GENERATION_TEST_GPUS


@lru_cache(maxsize=1024)
def spec_sheet_only(device: Device) -> Device:
    return replace(device, **UNPROBED)  # type: ignore[arg-type]


def as_shown(rows: Sequence[Measurement], run: Run) -> list[Measurement]:
    """The rows as a method gets them, without the achieved rates and the names that the run withholds."""
    shown = list(rows)
    for index in run.unprobed:
        shown[index] = replace(rows[index], device=spec_sheet_only(rows[index].device))
    for index in run.anonymous:
        shown[index] = replace(shown[index], **{name: UNSEEN + getattr(rows[index], name) for name in ORIGIN})
    return shown


def quick_form(rows: Sequence[Measurement]) -> Indices:
    """The rows for experiments. They lack the CPUs and most of timm, which are most of the work and on few GPUs."""
    drawn = iter(np.random.default_rng(0).random(len(rows)) < _QUICK_SHARE_OF_TIMM)
    return np.flatnonzero([not row.device.is_cpu and (row.source != "timm" or next(drawn)) for row in rows])


def split_runs(
    split: str, rows: Sequence[Measurement], salt: str = "", graph_ids: Sequence[Hashable] | None = None
) -> list[Run]:
    """The runs of one of `SPLITS`, less those with nothing to test or train on; or the one run of any other split.

    Rows with equal `graph_ids` have identical graphs. The runs of `cluster`, `scale`, `LLM_SPLITS`, `generation-model`
    and `generation-source` all have the same `train` and `validation`, so one network serves them all. So do the runs
    of `gpu` and `kernel` for one fold of chips.
    """
    check_choice("split", split, (*ALL_SPLITS, "packaged"))
    splitter = _Splitter(rows, salt, [row.recipe for row in rows] if graph_ids is None else graph_ids)
    if split == "packaged":
        return [splitter.packaged()]
    if split == "generation-gpu":
        return [splitter.by_gpu(split, [], is_generation_test_gpu, lambda row: True)]
    if split not in SPLITS:
        return [splitter.by_cluster(split, [])]
    return [run for run in splitter.runs(split) if run.test.size and run.train.size]


class _Splitter:
    def __init__(self, rows: Sequence[Measurement], salt: str, graph_ids: Sequence[Hashable]) -> None:
        self.rows, self.salt, self.graph_ids = rows, salt, graph_ids
        timed = [index for index, row in enumerate(rows) if row.status == "ok" and row.latency_ms is not None]
        self.operators = self.where(timed, lambda row: row.is_operator)
        self.multi = self.where(timed, lambda row: row.workload.gpus > 1)
        # A one-GPU row that is mostly its harness's overhead serves only as the base of a speed-up.
        self.single = self.where(
            timed, lambda row: row.workload.gpus == 1 and not row.is_operator and not row.timing.ratios_only
        )

    def where(self, indices: list[int], wanted: Callable[[Measurement], bool]) -> list[int]:
        return [index for index in indices if wanted(self.rows[index])]

    def runs(self, split: str) -> Iterator[Run]:
        if split == "model":
            yield self.by_model(1, _architecture, self.operators)
        elif split == "family":
            operators = self.where(self.operators, lambda row: not _is_test_table(row))
            yield from (self.by_model(number, _family, operators) for number in range(FOLDS))
        elif split in GPU_SPLITS:
            yield from self.chip_folds(split)
        elif split == "source":
            yield from self.source_folds()
        elif split == "neusight":
            test = self.where(self.single + self.multi, _is_neusight_test)
            yield self.by_gpu(
                "neusight", test, _is_neusight_chip, lambda row: not _is_label(row) and not _is_test_table(row)
            )
        elif split == "cluster":
            yield from self.cluster_folds()
        else:
            yield self.by_cluster(
                "scale", self.where(self.multi, lambda row: row.workload.gpus > MOST_GPUS_SEEN_IN_SCALE)
            )

    def by_model(self, number: int, key: _Key, operators: list[int]) -> Run:
        def is_test(row: Measurement) -> bool:
            return fold(key(row), self.salt) == number

        test = self.where(self.single, is_test)
        single, multi = (
            self.without_graphs_of(self.where(indices, lambda row: not is_test(row)), test)
            for indices in (self.single, self.multi)
        )
        train, validation = self.hold_out(single, key)
        train, operators = self.without_graphs_of(train, validation), self.without_graphs_of(operators, test)
        return self.run(f"fold{number}", train + operators, validation, multi, test)

    def chip_folds(self, split: str) -> Iterator[Run]:
        # Chips with steps are dealt first, so that their folds do not depend on whether kernels were loaded.
        names = [name for part in (self.single, self.operators) for name in self.shuffled(part, _chip)]
        for number, chips in enumerate(deal((name for name in names if name not in TRAINING_CHIPS), CHIP_FOLDS)):
            yield self.by_chips(split, f"fold{number}", chips)

    def by_chips(self, split: str, name: str, chips: set[str]) -> Run:
        steps, kernels = (self.where(part, lambda row: _chip(row) in chips) for part in (self.single, self.operators))
        test = kernels if split == "kernel" else steps
        run = self.by_gpu(name, test, lambda device: chip_of(device) in chips, lambda row: True)
        if split == "gpu-probed" and run.train.size:
            return replace(run, train=_indices([*run.train, *kernels]), unprobed=_indices([]))
        return run

    def source_folds(self) -> Iterator[Run]:
        tested = self.where(self.single, lambda row: row.source not in TRAINING_SOURCES and not row.device.is_cpu)
        for number, sources in enumerate(deal(self.shuffled(tested, lambda row: row.source), SOURCE_FOLDS)):
            test = [index for index in tested if self.rows[index].source in sources]
            multi = [index for index in self.multi if self.rows[index].source not in sources]
            train, validation = self.hold_out(sorted(set(self.single) - set(test)), _architecture)
            if train:
                run = self.run(f"fold{number}", train + self.operators, validation, multi, test)
                # A source's single kernels always train, and would otherwise lend it their terms.
                yield replace(run, anonymous=_indices(validation + test))

    def shuffled(self, indices: list[int], key: _Key) -> list[str]:
        return sorted({key(self.rows[index]) for index in indices}, key=lambda name: _hash(self.salt + name))

    def by_gpu(
        self, name: str, test: list[int], holds_out: Callable[[Device], bool], allowed: Callable[[Measurement], bool]
    ) -> Run:
        single, operators, multi = (
            self.where(indices, lambda row: allowed(row) and not holds_out(row.device))
            for indices in (self.single, self.operators, self.multi)
        )
        validation = self.where(single, lambda row: row.device.given_name in VALIDATION_GPUS)
        if not 0 < len(validation) < len(single):  # a user's own data
            validation = self.hold_out(single, lambda row: row.device.given_name)[1]
        unseen = {self.rows[index].device.given_name for index in validation}
        train = self.where(single + operators, lambda row: row.device.given_name not in unseen)
        unprobed = self.where(
            self.single + self.operators + self.multi,
            lambda row: holds_out(row.device) or row.device.given_name in unseen,
        )
        return replace(self.run(name, train, validation, multi, test, holds_out), unprobed=_indices(unprobed))

    def packaged(self) -> Run:
        """Validation calibrates users' intervals, so it has both unseen families and, among many, unseen GPUs."""
        counts = Counter(self.rows[index].device.given_name for index in self.single)
        unseen = {
            name
            for name, count in counts.items()
            if (name in VALIDATION_GPUS or fold(name, self.salt) == 0) and count < _RARE_GPU_SHARE * len(self.single)
        }
        single, operators = (
            self.where(indices, lambda row: row.device.given_name not in unseen)
            for indices in (self.single, self.operators)
        )
        train, _ = self.hold_out(single, _family)
        validation = list(set(self.single) - set(train))
        return self.run("packaged", train + operators, validation, self.multi, [])

    def cluster_folds(self) -> Iterator[Run]:
        """Clusters are dealt in turn, since a hash alone can put all those with one kind of network in one fold."""
        keys = {index: cluster_key(self.rows[index]) for index in self.multi}
        by_kind = defaultdict(set)
        for index, key in keys.items():
            by_kind[_network_kind(self.rows[index])].add(key)
        folds = {
            key: place % FOLDS
            for clusters in by_kind.values()
            for place, key in enumerate(sorted(clusters, key=lambda key: _hash(self.salt + key)))
        }
        for number in range(FOLDS):
            yield self.by_cluster(f"fold{number}", [index for index, key in keys.items() if folds[key] == number])

    def by_cluster(self, name: str, test: list[int]) -> Run:
        train, validation = self.hold_out(self.single, _architecture)
        return self.run(name, train + self.operators, validation, sorted(set(self.multi) - set(test)), test)

    def run(
        self,
        name: str,
        train: list[int],
        validation: list[int],
        multi: list[int],
        test: list[int],
        holds_out: Callable[[Device], bool] = lambda device: False,
    ) -> Run:
        head_train, head_validation = self.hold_out(self.where(multi, lambda row: not _is_label(row)), cluster_key)
        return Run(
            name=name,
            train=_indices(train),
            validation=_indices(validation),
            head_train=_indices(head_train),
            head_validation=_indices(head_validation),
            test=_indices(test),
            holds_out=holds_out,
        )

    def without_graphs_of(self, indices: list[int], others: list[int]) -> list[int]:
        graphs = {self.graph_ids[index] for index in others} - {None}
        return [index for index in indices if self.graph_ids[index] not in graphs]

    def hold_out(self, indices: list[int], key: _Key) -> tuple[list[int], list[int]]:
        """Training and validation rows. Whole groups go to validation, in hashed order, until it has its share.

        A group is passed over if it would make up most of validation, or take much of a source with it: ResNet-50
        and BERT are all that many GPUs were measured with.
        """
        groups = defaultdict(list)
        for index in indices:
            groups[key(self.rows[index])].append(index)
        budget = _VALIDATION_SHARE * len(indices)
        sizes = Counter(self.rows[index].source for index in indices)
        taken: Counter[str] = Counter()
        chosen: set[int] = set()
        for name in sorted(groups, key=lambda name: _hash(f"validation/{self.salt}{name}")):
            after = taken + Counter(self.rows[index].source for index in groups[name])
            spares_sources = all(count <= _MOST_OF_A_SOURCE * sizes[source] for source, count in after.items())
            if len(groups[name]) <= budget / 2 and after.total() <= budget and spares_sources:
                taken = after
                chosen.update(groups[name])
        if not chosen and len(groups) > 1:
            chosen.update(groups[min(groups, key=lambda name: (len(groups[name]), name))])
        return [index for index in indices if index not in chosen], list(chosen)


def _hash(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest(), 16)


def _indices(indices: list[int]) -> Indices:
    return np.array(sorted(indices), dtype=np.intp)


def _network_kind(row: Measurement) -> str:
    return find_network(row.workload.network).kind if row.workload.nodes > 1 else "none"


def _architecture(row: Measurement) -> str:
    return row.architecture


def _chip(row: Measurement) -> str:
    return chip_of(row.device)


def _family(row: Measurement) -> str:
    return row.family


def _is_test_table(row: Measurement) -> bool:
    return row.is_operator and row.table.startswith("test/")


def _is_label(row: Measurement) -> bool:
    return row.source == "neusight" and not row.is_operator


def _is_neusight_test(row: Measurement) -> bool:
    is_plain = not row.workload.compile and row.device.given_name in _NEUSIGHT_TEST_GPUS
    return _is_label(row) and (is_plain or row.workload.gpus > 1)


def _is_neusight_chip(device: Device) -> bool:
    return device.architecture == "Hopper" or device.given_name in ("L4", "A100-PCIe-80GB", "A100-SXM4-80GB")
