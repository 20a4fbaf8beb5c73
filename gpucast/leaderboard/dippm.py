"""A DIPPM-style network: GraphSAGE over the operators, pooled, joined to a few static figures, then a perceptron.

DIPPM serves one GPU. To serve many, the read-out here also gets the spec sheet, the set-up and the machine's name.
"""

import copy
import math

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import scatter

from gpucast.gnn.encode import DTYPES, KERNEL_COLUMNS, KINDS, NODE_COLUMNS, PHASES, EncodedGraph
from gpucast.leaderboard.features import Predict, balanced_weights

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

_ONE_HOT = {"kind": len(KINDS), "phase": len(PHASES), "dtype": len(DTYPES)}
_ATTRIBUTES = [index for index, name in enumerate(KERNEL_COLUMNS) if name not in ("op", *_ONE_HOT)]
_STATIC = ["batch", "flops", "parameters", "kernels", "layers", "input_bytes"]
_SPEC = ["sm_count", "fp32_tflops", "tf32_tflops", "fp16_tflops", "memory_gbps", "l2_mb"]
_FLAGS = ["is_cpu", "channels_last", "compile", "loader", "autograd"]


class _Network(nn.Module):
    def __init__(self, static_width: int, systems: int) -> None:
        super().__init__()
        self.read = nn.Linear(sum(_ONE_HOT.values()) + len(_ATTRIBUTES), _WIDTH)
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

    def pooled(self, graphs: list[EncodedGraph]) -> Tensor:
        """[graphs, width]. Edges run from distinct kernels to merged nodes, so a kernel speaks for its nodes."""
        features, kernel, count, edges, graph = _collate(graphs)
        kernels = F.silu(self.read(features))
        nodes = kernels[kernel]
        for index, layer in enumerate(self.layers):
            if index:
                kernels = scatter(nodes, kernel, dim_size=len(features), reduce="mean")
            nodes = nodes + F.silu(layer((kernels, nodes), edges))
        # A sum, since times add up; its log, since graphs differ in size a thousandfold.
        return scatter(nodes.square() * count[:, None], graph, dim_size=len(graphs)).log1p() / 2 - 2

    def forward(self, graphs: list[EncodedGraph], graph: Tensor, static: Tensor, system: Tensor) -> Tensor:
        joined = torch.cat([self.pooled(graphs)[graph], static, self.system(system)], dim=1)
        return (self.readout(joined) + self.direct(static))[:, 0]


class _Rows:
    """A table's rows by graph, since the rows of one graph share its message passing."""

    def __init__(self, table: pd.DataFrame, centre: np.ndarray, spread: np.ndarray, systems: pd.Index) -> None:
        self.members = list(table.groupby("graph_id").indices.values())
        self.graphs = table["graph"].iloc[[rows[0] for rows in self.members]].tolist()
        self.static = torch.from_numpy((_static(table) - centre) / spread).float()
        self.system = torch.from_numpy(systems.get_indexer(_system(table)) + 1)

    def log_ms(self, network: _Network, chosen: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """The rows of these graphs, and their predictions."""
        rows = np.concatenate([self.members[index] for index in chosen])
        graph = torch.from_numpy(np.repeat(np.arange(len(chosen)), [len(self.members[index]) for index in chosen]))
        system = self.system[rows] * (torch.rand(len(rows)) >= _NAME_DROPOUT if network.training else 1)
        return rows, network([self.graphs[index] for index in chosen], graph, self.static[rows], system)

    def all_log_ms(self, network: _Network) -> np.ndarray:
        answers = np.empty(len(self.static))
        with torch.no_grad():
            for start in range(0, len(self.graphs), _GRAPHS_PER_PASS):
                chosen = np.arange(start, min(start + _GRAPHS_PER_PASS, len(self.graphs)))
                rows, log_ms = self.log_ms(network.eval(), chosen)
                answers[rows] = log_ms.numpy()
        return answers


def dippm(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    train = train[~train["is_operator"]]
    static = _static(train)
    scaling = static.mean(0), static.std(0) + 0.1, pd.Index(_system(train).unique())
    taught, held = _Rows(train, *scaling), _Rows(validation, *scaling)
    mean_log_ms = np.log(train["latency_ms"]).mean()
    targets, held_targets = (np.log(rows["latency_ms"].to_numpy()) - mean_log_ms for rows in (train, validation))

    # A graph is drawn by the root of its rows' weight, and the rest of that weight goes into the loss.
    weights = balanced_weights(train)
    chance = np.sqrt([weights[rows].sum() for rows in taught.members])
    for rows, draws in zip(taught.members, chance, strict=True):
        weights[rows] /= draws
    steps = max(_LEAST_STEPS_PER_EPOCH, len(chance) // _GRAPHS_PER_STEP)
    random = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        best = network = _Network(static.shape[1], len(scaling[2]))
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
                error = balanced_weights(validation) @ np.abs(held.all_log_ms(network) - held_targets)
                if error < least_error:
                    least_error, best = error, copy.deepcopy(network)
    return lambda test: np.exp(_Rows(test, *scaling).all_log_ms(best) + mean_log_ms)


def _system(table: pd.DataFrame) -> pd.Series:
    return table["source"] + "/" + table["system"]


def _static(table: pd.DataFrame) -> np.ndarray:
    flags = [table["mode"] == "train", table["upload"] == "pageable", table["precision"] == "tf32"]
    figures = np.log1p(table[_STATIC + _SPEC].to_numpy(float))
    return np.column_stack([figures, np.log(table["compute_ms"] + 1e-3), table[_FLAGS], *flags]).astype(float)


def _collate(graphs: list[EncodedGraph]) -> tuple[Tensor, ...]:
    """Kernel features; each node's kernel and count; the edges; and each node's graph."""
    sizes = np.array([(len(graph.kernels), len(graph.nodes)) for graph in graphs])
    starts = np.cumsum(sizes, axis=0) - sizes
    kernels, nodes = np.concatenate([g.kernels for g in graphs]), np.concatenate([g.nodes for g in graphs])
    one_hots = [np.eye(size)[kernels[:, KERNEL_COLUMNS.index(name)].astype(int)] for name, size in _ONE_HOT.items()]
    attributes = np.log1p(np.abs(kernels[:, _ATTRIBUTES]))
    graph = np.repeat(np.arange(len(graphs)), sizes[:, 1])
    parts = (
        np.concatenate([*one_hots, np.minimum(attributes, 0.6 + attributes / 8)], axis=1, dtype=np.float32),
        nodes[:, NODE_COLUMNS.index("kernel")].astype(np.int64) + starts[graph, 0],
        nodes[:, NODE_COLUMNS.index("count")],
        np.concatenate([each.producers + start[:, None] for each, start in zip(graphs, starts, strict=True)], axis=1),
        graph,
    )
    return tuple(map(torch.from_numpy, parts))
