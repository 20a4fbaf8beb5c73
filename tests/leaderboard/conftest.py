from types import SimpleNamespace

import pytest

from gpucast.gnn.network import Network
from gpucast.leaderboard import dippm, linear
from gpucast.training import fit
from gpucast.training import schedule as schedule_fit
from gpucast.training.corpus import Corpus
from gpucast.weights import initial_weights


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """What reaches each training. A network is not trained, but its weights depend on every time it is given."""
    seen = SimpleNamespace(networks=[], heads=[], tables=[])

    def train_network(train, validation, vocabulary, config, *_, **__):
        seen.networks.append(Corpus(train.rows + validation.rows, train.graphs + validation.graphs))
        layout = {name: weight._replace(noise=0.1) for name, weight in Network.layout(config, vocabulary).items()}
        return initial_weights(layout, int(1000 * seen.networks[-1].latency_ms.sum()))

    def fit_schedule(cases, *rest):
        seen.heads.append([case.row for case in cases])
        return schedule_fit.fit_schedule(cases, *rest)

    def roofline(train, validation):
        seen.tables.append([row for part in (train, validation) for row in part.itertuples()])
        return lambda test: test["roofline_ms"]

    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path))
    monkeypatch.setattr(fit, "train_network", train_network)
    monkeypatch.setattr(fit, "fit_schedule", fit_schedule)
    monkeypatch.setattr(linear, "roofline", roofline)
    monkeypatch.setattr(schedule_fit, "ITERATIONS", 2)
    monkeypatch.setattr(dippm, "_EPOCHS", 2)
    return seen
