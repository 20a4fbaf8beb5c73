"""`gpucast train`: a folder for each run, with its logs, its state to resume from and its checkpoint."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
from filelock import FileLock, Timeout

from gpucast.dataset.language_splits import may_be_fitted
from gpucast.dataset.load import load_generation, load_language_training
from gpucast.dataset.rows import rows_text
from gpucast.dataset.splits import Run
from gpucast.errors import GpucastError
from gpucast.gnn.checkpoint import INDEX, load_checkpoint, save_checkpoint
from gpucast.gnn.config import Config
from gpucast.gnn.predictor import Predictor
from gpucast.io.files import write_atomically
from gpucast.training.corpus import Corpus, build_corpus
from gpucast.training.fit import fit_networks, with_intervals, with_scaling
from gpucast.training.generation import generation_cases, with_generation
from gpucast.training.overhead import fit_overhead, memory_cases
from gpucast.training.schedule import schedule_cases, with_schedule
from gpucast.training.scoring import answer_rows
from gpucast.training.tracking import errors_by_source

_SETTINGS = "settings.json"
# These change how a run is carried out, not what it learns.
_MAY_CHANGE = ("workers", "wandb")


def run_folder(out: Path, name: str) -> Path:
    """A grid's values can be paths, which must not lead out of `out`."""
    return out / quote(name, safe="=,")


def train(corpus: Corpus, config: Config, folder: Path) -> Predictor:
    """Train into `folder`, going on from wherever an earlier run with the same settings and data stopped."""
    _claim(folder, corpus, config)
    try:
        with FileLock(folder / ".lock", timeout=0):
            if not (folder / INDEX).exists():
                save_checkpoint(_fit(corpus, config, folder), folder)
    except Timeout:
        raise GpucastError(f"Another process is training into {folder}.") from None
    return load_checkpoint(folder)


def _claim(folder: Path, corpus: Corpus, config: Config) -> None:
    settings = {name: value for name, value in asdict(config).items() if name not in _MAY_CHANGE}
    settings["rows_sha256"] = hashlib.sha256(corpus.latency_ms.tobytes()).hexdigest()
    text = json.dumps(settings, indent=1) + "\n"
    path = folder / _SETTINGS
    if not path.exists() and not (folder / INDEX).exists():
        write_atomically(path, text)
    elif not path.exists() or path.read_text() != text:
        raise GpucastError(f"{folder} holds a run with other settings or data. Choose another --out, or remove it.")


def _fit(corpus: Corpus, config: Config, folder: Path) -> Predictor:
    (held_out,) = corpus.runs("packaged")
    runs = {"held-out": (held_out, config)}
    if config.refit:
        runs = {
            "member": (_on_everything(corpus, held_out), config),
            "held-out": (held_out, replace(config, members=1, epochs=config.calibration_epochs)),
        }
    fitted = {name: with_scaling(p, corpus, runs[name][0]) for name, p in fit_networks(corpus, runs, folder).items()}
    probe = with_intervals(fitted["held-out"], corpus, np.concatenate([held_out.validation, held_out.head_validation]))
    summary = {"validation_mape": _validation_errors(probe, corpus, held_out.validation)}
    final = fitted.get("member", probe)
    return _with_later_parts(replace(final, intervals=probe.intervals, summary=summary), corpus)


def _with_later_parts(predictor: Predictor, corpus: Corpus) -> Predictor:
    """The memory overhead, and the two heads for language models, on whose rows no network trains."""
    config = predictor.config
    predictor = replace(predictor, overhead=fit_overhead(memory_cases(corpus)))
    runs = build_corpus([row for row in load_language_training(config.data) if may_be_fitted(row)], config.workers)
    if runs.rows:
        predictor = with_schedule(predictor, schedule_cases(predictor, runs))
    generated = generation_cases(predictor, load_generation(config.data, config.gpu or None))
    left_out = sorted((corpus.left_out + runs.left_out + generated.left_out).items())
    rows = [*corpus.rows, *runs.rows, *generated.rows]
    counts = {
        "rows": dict(Counter("operators" if row.is_operator else row.source for row in rows)),
        "left_out": [[source, reason, count] for (source, reason), count in left_out],
    }
    own_rows = rows_text(row for row in rows if row.place)
    return replace(with_generation(predictor, generated), summary=predictor.summary | counts, training_rows=own_rows)


def _on_everything(corpus: Corpus, run: Run) -> Run:
    operators = [index for index, row in enumerate(corpus.rows) if row.is_operator]
    return replace(
        run,
        train=np.unique(np.concatenate([run.train, run.validation, np.array(operators, np.intp)])),
        validation=run.validation[:0],
        head_train=np.union1d(run.head_train, run.head_validation),
        head_validation=run.validation[:0],
    )


def _validation_errors(predictor: Predictor, corpus: Corpus, indices: np.ndarray) -> dict[str, float]:
    """For each source, and their mean."""
    errors = errors_by_source(corpus.take(indices), answer_rows(predictor, corpus, indices).step_ms)
    means = {"all": sum(errors.values()) / len(errors)} if errors else {}
    return {name: round(error, 2) for name, error in (means | errors).items()}
