"""What a training tells Weights & Biases: a name for its run, its errors by source, and a plot of them."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure

from gpucast.gnn.config import Config
from gpucast.io.digest import digest
from gpucast.io.text import printable
from gpucast.metrics import mape
from gpucast.training.corpus import Corpus

_LONGEST_NAME = 100
_NOT_IN_NAME = ("workers", "wandb")


def wandb_logger(config: Config, folder: Path) -> WandbLogger:
    import wandb

    # A sweep's agent has asked for the server by starting this process.
    online = config.wandb == "online" or "WANDB_SWEEP_ID" in os.environ
    if not online:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return WandbLogger(
        name=run_name(config, folder),
        project="gpucast",
        save_dir=folder,
        offline=not online,
        config=asdict(config),
        settings=wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True),
    )


def run_name(config: Config, folder: Path) -> str:
    """The network's folder, the settings that are not the defaults, and a hash for what those leave the same."""
    usual = asdict(Config())
    changed = [
        f"{name}={'+'.join(Path(each).name for each in value) if name == 'data' else value}"
        for name, value in asdict(config).items()
        if value != usual[name] and name not in _NOT_IN_NAME
    ]
    words = " ".join([f"{folder.parent.name}/{folder.name}", *changed])
    return f"{words[:_LONGEST_NAME]} {digest(str(folder.resolve()), changed, config.data)[:6]}"


def errors_by_source(corpus: Corpus, step_ms: np.ndarray) -> dict[str, float]:
    """The mean error in % of each source's rows, given the predicted times of all rows."""
    return {source: mape(step_ms[rows], corpus.latency_ms[rows]) for source, rows in _by_source(corpus).items()}


def log_fit(logger: WandbLogger, part: str, corpus: Corpus, step_ms: np.ndarray) -> None:
    """Log the errors on one `part` of the data. The plot is pixels, since the rows are not ours to upload."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="measured (ms)", ylabel="predicted (ms)", title=part)
    for source, rows in _by_source(corpus).items():
        label = printable(source).replace("$", r"\$")  # or it would start a formula
        axes.scatter(corpus.latency_ms[rows], step_ms[rows], 8, alpha=0.5, linewidths=0, label=label)
    ends = corpus.latency_ms.min(), corpus.latency_ms.max()
    axes.plot(ends, ends, color="#333", linewidth=0.8)
    figure.legend(loc="outside right center", markerscale=2)
    errors = errors_by_source(corpus, step_ms)
    logger.log_metrics({f"{part}_mape_by_source/{source}": error for source, error in errors.items()})
    logger.log_image(f"{part}_predicted_against_measured", [figure])


def _by_source(corpus: Corpus) -> dict[str, np.ndarray]:
    sources = np.array([row.source for row in corpus.rows])
    return {str(name): sources == name for name in np.unique(sources)}
