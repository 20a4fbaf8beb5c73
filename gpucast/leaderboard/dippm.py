"""A DIPPM-style network: GraphSAGE over the operators, pooled, joined to a few static figures, then a perceptron.

DIPPM serves one GPU. To serve many, the read-out here also gets the spec sheet, the set-up and the machine's name.
It is written as a user's method would be, against `gpucast.LatencyDataset` alone.
"""

import copy
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import SAGEConv, global_add_pool

from gpucast import LatencyDataset

_WIDTH = 64
_READOUT_WIDTH = 192
_LAYERS = 3
_EPOCHS = 16
_LEAST_STEPS_PER_EPOCH = 10
_GRAPHS_PER_STEP = 24
_GRAPHS_PER_PASS = 128
_LEARNING_RATE = 0.004
_HUBER_LOG_ERROR = 0.05
_NAME_DROPOUT = 0.05


class _Network(nn.Module):
    def __init__(self, static_width: int, systems: int) -> None:
        super().__init__()
        self.read = nn.Linear(len(LatencyDataset.node_columns), _WIDTH)
        self.layers = nn.ModuleList(SAGEConv(_WIDTH, _WIDTH) for _ in range(_LAYERS))
        self.system = nn.Embedding.from_pretrained(torch.zeros(systems + 1, 16), freeze=False, padding_idx=0)
        self.readout = nn.Sequential(
            nn.Linear(_WIDTH + static_width + 16, _READOUT_WIDTH),
            nn.SiLU(),
            nn.Linear(_READOUT_WIDTH, _READOUT_WIDTH),
            nn.SiLU(),
            nn.Linear(_READOUT_WIDTH, 1),
        )
        self.direct = nn.Linear(static_width, 1)

    def forward(self, graphs: Batch, graph: Tensor, static: Tensor, system: Tensor) -> Tensor:
        """`graph` numbers the one of `graphs` that each row has."""
        nodes = F.silu(self.read(torch.minimum(graphs.x, 0.6 + graphs.x / 8)))
        for layer in self.layers:
            nodes = nodes + F.silu(layer(nodes, graphs.edge_index))
        # A sum, since times add up; its log, since graphs differ in size a thousandfold.
        pooled = global_add_pool(nodes.square() * graphs.repeats[:, None], graphs.batch).log1p() / 2 - 2
        joined = torch.cat([pooled[graph], static, self.system(system)], dim=1)
        return (self.readout(joined) + self.direct(static))[:, 0]


class _Rows:
    """A dataset's items by graph, since the items of one graph share its message passing."""

    def __init__(self, dataset: LatencyDataset, taught: "_Rows | None" = None) -> None:
        """The figures are scaled, and the machines numbered, as those of `taught`."""
        self.dataset, self.table = dataset.merged(), dataset.table
        self.members = list(self.table.groupby("graph_id").indices.values())
        figures, names = torch.cat([dataset.hardware, dataset.workload], 1), self.table[["source", "system"]]
        self.centre: Tensor = taught.centre if taught else figures.mean(0)
        self.spread: Tensor = taught.spread if taught else figures.std(0, correction=0) + 0.1
        self.systems: pd.Index = taught.systems if taught else pd.MultiIndex.from_frame(names).unique()
        self.static = (figures - self.centre) / self.spread
        self.system = torch.from_numpy(self.systems.get_indexer(pd.MultiIndex.from_frame(names)) + 1)

    @property
    def weights(self) -> np.ndarray:
        return self.table["weight"].to_numpy(copy=True)

    def log_ms(self, network: _Network, chosen: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """The rows of these graphs, and their predictions."""
        rows = np.concatenate([self.members[index] for index in chosen])
        graphs = Batch.from_data_list([self.dataset[int(self.members[index][0])] for index in chosen])
        graph = torch.from_numpy(np.repeat(np.arange(len(chosen)), [len(self.members[index]) for index in chosen]))
        system = self.system[rows] * (torch.rand(len(rows)) >= _NAME_DROPOUT if network.training else 1)
        return rows, network(graphs, graph, self.static[rows], system)

    def all_log_ms(self, network: _Network) -> np.ndarray:
        answers = np.empty(len(self.static))
        with torch.no_grad():
            for start in range(0, len(self.members), _GRAPHS_PER_PASS):
                chosen = np.arange(start, min(start + _GRAPHS_PER_PASS, len(self.members)))
                rows, log_ms = self.log_ms(network.eval(), chosen)
                answers[rows] = log_ms.numpy()
        return answers


def dippm(train: LatencyDataset, validation: LatencyDataset) -> Callable[[LatencyDataset], np.ndarray]:
    taught = _Rows(train[~train.table["is_operator"].to_numpy()])
    held = _Rows(validation, taught)
    mean_log_ms = np.log(taught.table["latency_ms"]).mean()
    targets, held_targets = (np.log(rows.table["latency_ms"].to_numpy()) - mean_log_ms for rows in (taught, held))

    # A graph is drawn by the root of its rows' weight, and the rest of that weight goes into the loss.
    weights = taught.weights
    chance = np.sqrt([weights[rows].sum() for rows in taught.members])
    for rows, draws in zip(taught.members, chance, strict=True):
        weights[rows] /= draws
    steps = max(_LEAST_STEPS_PER_EPOCH, len(chance) // _GRAPHS_PER_STEP)
    random = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        best = network = _Network(taught.static.shape[1], len(taught.systems))
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, steps * _EPOCHS, pct_start=0.1)
        least_error = math.inf
        for epoch in range(_EPOCHS):
            for drawn in random.choice(len(chance), (steps, _GRAPHS_PER_STEP), p=chance / chance.sum()):
                rows, log_ms = taught.log_ms(network.train(), np.unique(drawn))
                target = torch.from_numpy(targets[rows]).float()
                errors = F.smooth_l1_loss(log_ms, target, reduction="none", beta=_HUBER_LOG_ERROR)
                optimizer.zero_grad()
                (errors @ torch.from_numpy(weights[rows] / _GRAPHS_PER_STEP).float()).backward()
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                schedule.step()
            if len(validation) and epoch >= _EPOCHS // 2:
                error = held.weights @ np.abs(held.all_log_ms(network) - held_targets)
                if error < least_error:
                    least_error, best = error, copy.deepcopy(network)
    return lambda test: np.exp(_Rows(test, taught).all_log_ms(best) + mean_log_ms)
