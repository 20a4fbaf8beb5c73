"""Which rows each training step sees, so that the largest source does not drown the others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from gpucast.dataset.measurement import Measurement
from gpucast.gnn.batch import Batch, collate
from gpucast.gnn.config import Config
from gpucast.gnn.network import Network
from gpucast.gnn.vocabulary import Vocabulary
from gpucast.training.corpus import Corpus
from gpucast.workload import Timing

# Rows of one graph share its message passing, but too many in a step would leave few graphs in it.
_ROWS_PER_GRAPH = 4
_MIN_STEPS_PER_EPOCH = 8
_TYPICAL_NODES = 120


def row_weights(cases: Sequence[tuple[str, ...]], balance: float) -> np.ndarray:
    """Weights with a mean of 1, under which each source, mode and device counts as its rows to the power `balance`.

    The rows of one model and precision there count as their root, since they mostly repeat each other.

    Args:
        cases: Each row's source, mode, device, model and precision.
        balance: From 0, where all count the same, to 1.
    """
    repeats = Counter(cases)
    sizes: dict[tuple[str, ...], float] = defaultdict(float)
    for case, count in repeats.items():
        sizes[case[:3]] += count**0.5
    weights = np.array([repeats[case] ** -0.5 * sizes[case[:3]] ** (balance - 1) for case in cases])
    return weights * len(weights) / max(weights.sum(), 1e-9)


def _operator_chance(rows: Sequence[Measurement]) -> np.ndarray | None:
    """Each operator of each source counts as the root of its rows, so that no table of variants drowns the others."""
    groups = [(row.source, row.recipe.model, row.timing.kernel_library == Timing().kernel_library) for row in rows]
    sizes = Counter(groups)
    # Users run PyTorch's own kernels.
    weights = np.array([sizes[group] ** -0.5 * (1 + group[2]) for group in groups])
    return weights / weights.sum() if rows else None


class Epochs:
    """The batches of any epoch, the same for a given seed, so that a resumed run goes on as it would have."""

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, config: Config) -> None:
        self.graphs, self.settings, self.vocabulary, self.config = corpus.graphs, corpus.settings, vocabulary, config
        self.log_ms = np.log(corpus.latency_ms).astype(np.float32)
        is_operator = np.array([row.is_operator for row in corpus.rows])
        self.models, self.operators = np.flatnonzero(~is_operator), np.flatnonzero(is_operator)
        case_of = attrgetter("source", "workload.mode", "device.name", "recipe.model", "workload.precision")
        weights = row_weights([case_of(corpus.rows[i]) for i in self.models], config.balance)
        # A large graph is drawn less often and weighs more when it is, which gives more rows for the same work.
        nodes = np.array([len(self.graphs[i].nodes) for i in self.models])
        draws = weights / np.sqrt(np.maximum(nodes / _TYPICAL_NODES, 1))
        self.chance = draws / draws.sum()
        self.weights = np.full(len(corpus), config.operator_weight / max(config.operator_rows, 1), np.float32)
        self.weights[self.models] = weights / weights.sum() / self.chance / config.batch_rows
        self.operator_chance = _operator_chance([corpus.rows[i] for i in self.operators])
        number: dict[int, int] = {}
        self.graph_number = np.array([number.setdefault(id(graph), len(number)) for graph in self.graphs])
        self.steps = max(_MIN_STEPS_PER_EPOCH, len(self.models) // (config.batch_rows * config.devices))

    def batches(self, epoch: int, rank: int) -> Iterator[tuple[Batch, np.ndarray, np.ndarray]]:
        """Each batch with its rows' measured log times, and their weights."""
        random = np.random.default_rng([self.config.seed, epoch, rank])
        count = self.steps * self.config.batch_rows
        # Evenly spaced draws give each row nearly its expected number.
        points = (np.arange(count) + random.random()) / count
        drawn = self.models[np.searchsorted(self.chance.cumsum(), points).clip(max=len(self.models) - 1)]
        drawn = drawn[np.lexsort((random.random(count), self.graph_number[drawn]))]
        graph = self.graph_number[drawn]
        place = np.arange(count) - np.searchsorted(graph, graph)
        bundle = np.cumsum(place % _ROWS_PER_GRAPH == 0) - 1
        drawn = drawn[np.argsort(random.random(count)[bundle], kind="stable")]
        operators = random.choice(
            self.operators, (self.steps, self.config.operator_rows * bool(len(self.operators))), p=self.operator_chance
        )
        for step, rows in enumerate(drawn.reshape(self.steps, -1)):
            if len(self.operators):
                rows = np.concatenate([rows, operators[step]])
            graphs, settings = [self.graphs[i] for i in rows], [self.settings[i] for i in rows]
            batch = collate(graphs, settings, self.vocabulary, Network.describe, self.config.edges)
            yield _with_dropout(batch, self.config, random), self.log_ms[rows], self.weights[rows]


def _with_dropout(batch: Batch, config: Config, random: np.random.Generator) -> Batch:
    """Hide some operators' names, some nodes' neighbours and some devices' names, so that each can be done without."""
    named = random.random(len(batch.kernel_op)) >= config.op_dropout
    connected = random.random(len(batch.node_kernel)) >= config.context_dropout
    return batch._replace(
        kernel_op=batch.kernel_op * named,
        producers=batch.producers[:, connected[batch.producers[1]]],
        consumers=batch.consumers[:, connected[batch.consumers[1]]],
        devices=_with_hidden_devices(batch.devices, config, random),
    )


def _with_hidden_devices(
    devices: dict[str, np.ndarray], config: Config, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """A hidden device is like one never measured: it has no terms and bounds no other, and may lack achieved rates.

    The devices of a hidden design are hidden too, and are left with the terms of its ancestors.
    """
    number, ancestry, (count, measured) = devices["device"], devices["ancestry"], devices["no_worse"].shape
    # No spec sheet says how a CPU differs from the next one.
    is_gpu = devices["is_cpu"] == 0
    lost = devices["design"] & (random.random(ancestry.shape[1]) < config.design_dropout) & is_gpu[:, None]
    hidden = (random.random(measured + 1) < config.device_dropout)[number] & is_gpu | lost.any(1)
    unprobed = hidden & (random.random(measured + 1) < 0.5)[number] | lost.any(1)
    bounding = ~hidden[:measured] | np.eye(count, measured, dtype=bool)
    return devices | {
        "device": number * ~hidden,
        "ancestry": ancestry * ~lost,
        "figures": devices["figures"] + random.normal(0, config.spec_noise, devices["figures"].shape) * hidden[:, None],
        "has_achieved": devices["has_achieved"] * ~unprobed[:, None],
        "no_better": devices["no_better"] & bounding,
        "no_worse": devices["no_worse"] & bounding,
    }
