"""Trained networks, asked together about steps on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpucast.gnn.batch import Batch, collate
from gpucast.gnn.encode import EncodedGraph
from gpucast.gnn.network import Network, Times
from gpucast.gnn.setting import Setting
from gpucast.gnn.vocabulary import Vocabulary, calibrated_system
from gpucast.graph.times import LIMITS, StepTime

# Enough (setting, node) pairs that a pass's fixed cost is small, and few enough to bound memory.
_PAIRS_PER_PASS = 40_000


@dataclass(frozen=True)
class Ensemble:
    members: list[Network]
    vocabulary: Vocabulary
    edges: bool = True  # whether the members were trained with the dataflow

    def step_times(self, graphs: Sequence[EncodedGraph], settings: Sequence[Setting]) -> list[StepTime]:
        """The members' mean for each setting and its graph. Equal questions share one answer."""
        places: dict[EncodedGraph, dict[Setting, list[int]]] = {}
        for index, (graph, setting) in enumerate(zip(graphs, settings, strict=True)):
            places.setdefault(graph, {}).setdefault(setting, []).append(index)
        # Those of one graph lie together, so that they share its message passing, and those of one batch its work.
        questions = [
            (graph, setting, indices)
            for graph, own in places.items()
            for setting, indices in sorted(own.items(), key=lambda item: item[0].workload.batch)
        ]
        passes = np.cumsum([len(graph.nodes) for graph, _, _ in questions]) // _PAIRS_PER_PASS
        starts = np.unique(passes, return_index=True)[1].tolist()
        steps: dict[int, StepTime] = {}
        for part in map(slice, starts, [*starts[1:], None]):
            its_graphs, its_settings, its_indices = zip(*questions[part], strict=True)
            for step, indices in zip(self._one_pass(its_graphs, its_settings), its_indices, strict=True):
                steps.update(dict.fromkeys(indices, step))
        return [steps[index] for index in range(len(graphs))]

    def collate(self, graphs: Sequence[EncodedGraph], settings: Sequence[Setting]) -> Batch:
        return collate(graphs, settings, self.vocabulary, self.members[0].describe, self.edges)

    def _one_pass(self, graphs: Sequence[EncodedGraph], settings: Sequence[Setting]) -> Iterator[StepTime]:
        batch = self.collate(graphs, settings)
        answers = [member(batch) for member in self.members]
        times = Times(*(sum(values) / len(answers) for values in zip(*answers, strict=True)))
        setting, latency_ms = batch.pair_setting, times.latency_ms.astype(float)

        def shared_out(total_ms: np.ndarray, pair_ms: np.ndarray) -> np.ndarray:
            pair_ms = pair_ms.astype(float) + 1e-12
            return pair_ms * (total_ms / np.bincount(setting, pair_ms * batch.pairs["count"], len(graphs)))[setting]

        on_host = shared_out(times.host_share * latency_ms, times.pair_host_ms)
        on_device = shared_out(latency_ms - times.host_share * latency_ms, times.pair_device_ms)
        pair_ms = on_host + on_device
        device_ms = shared_out(times.device_ms, times.pair_device_ms)
        host_ms = shared_out(times.host_ms, times.pair_host_ms)
        usage = (self.members[0].usage_ms(batch) / device_ms[:, None]).clip(max=1).astype(np.float32)
        in_optimizer = batch.pairs["optimizer"] > 0
        roof_limits = np.array([LIMITS.index(name) for name in self.members[0].roof_limits], np.int8)
        limit = np.where(on_host > on_device, LIMITS.index("launch"), roof_limits[times.pair_roofs_ms.argmax(0)])
        totals = {name: values.tolist() for name, values in times._asdict().items() if not name.startswith("pair_")}
        totals["earlier_passes_ms"] = times.earlier_passes_ms(batch).tolist()
        end = 0
        for graph, *values in zip(graphs, *totals.values(), strict=True):
            start, end = end, end + len(graph.nodes)
            yield StepTime(
                **dict(zip(totals, values, strict=True)),
                merged=graph.merged,
                merged_ms=pair_ms[start:end],
                merged_device_ms=device_ms[start:end],
                merged_host_ms=host_ms[start:end],
                merged_limit=limit[start:end],
                merged_usage=usage[start:end],
                merged_in_optimizer=in_optimizer[start:end],
            )

    def with_own_terms(self, device_name: str) -> tuple["Ensemble", dict[str, int]]:
        """A copy in which the device has terms of its own and a host of its own, which can be changed in place.

        They are one row in each of two tables, which the second result names: the device's first.
        """
        vocabulary, rows = self.vocabulary, {}
        for kind, name in ((self.members[0].own_terms, device_name), ("system", calibrated_system(device_name))):
            names: Any = list(dict.fromkeys([*getattr(vocabulary, f"{kind}s"), name]))
            vocabulary = replace(vocabulary, **{f"{kind}s": names})
            rows[f"{kind}_terms.weight"] = names.index(name) + 1

        def grown(member: Network) -> Network:
            tables = {name: member.weights[name] for name in rows}
            tables = {
                name: np.pad(table, ((0, int(rows[name] == len(table))), (0, 0))) for name, table in tables.items()
            }
            return replace(member, weights={**member.weights, **tables})

        return replace(self, members=list(map(grown, self.members)), vocabulary=vocabulary), rows
