"""A small graph network for the leaderboard: gpucast evaluate --split model --method my_gnn.py:fit"""

import lightning
import torch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GraphSAGE, global_mean_pool

from gpucast import LatencyDataset


class Model(lightning.LightningModule):
    """It predicts the log of a step's time over its roofline."""

    def __init__(self):
        super().__init__()
        self.gnn = GraphSAGE(len(LatencyDataset.node_columns), 32, num_layers=2)
        widths = len(LatencyDataset.hardware_columns) + len(LatencyDataset.workload_columns)
        self.head = MLP([32 + widths, 64, 1], norm=None)

    def forward(self, batch):
        graph = global_mean_pool(self.gnn(batch.x / 10, batch.edge_index), batch.batch)
        slowdown = self.head(torch.cat([graph, batch.hardware / 10, batch.workload / 10], 1))[:, 0]
        return (batch.workload[:, batch.workload_columns.index("log_roofline_ms")] + slowdown).exp()

    def training_step(self, batch):
        return (self(batch) / batch.y).log().abs().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


def fit(train: LatencyDataset, validation: LatencyDataset):
    lightning.seed_everything(0)
    model, trainer = Model(), lightning.Trainer(max_epochs=10, accelerator="cpu", barebones=True)
    steps = train[~train.table["is_operator"].to_numpy()]
    trainer.fit(model, DataLoader(steps.merged(), batch_size=16, shuffle=True))
    return lambda test: torch.cat(trainer.predict(model, DataLoader(test.merged(), batch_size=64)))
