"""A folder of results. It holds scores under one set of settings, and each run replaces only its own rows."""

import io
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from gpucast.dataset.splits import ALL_SPLITS, GPU_SPLITS
from gpucast.errors import GpucastError, check_version
from gpucast.gnn.config import Config, evaluation_recipe
from gpucast.io.files import write_atomically
from gpucast.io.settings import read_settings
from gpucast.io.tables import csv_text
from gpucast.io.text import read_text
from gpucast.leaderboard.details import DETAILS, detail_of
from gpucast.leaderboard.methods import NAMES, Method
from gpucast.leaderboard.scores import CHECKPOINT_SPLIT, COLUMNS, WORST_COLUMNS, SplitResult, mean_scores, worst_groups
from gpucast.leaderboard.store import digest, entry_path

RESULTS_VERSION = 2
# In version 1 these splits held out four groups of GPUs, so their scores cannot stand beside today's.
VERSION_1_SPLITS = {split: f"{split}-v1" for split in GPU_SPLITS}
SCORES_FILE, WORST_FILE, SETTINGS_FILE, PAGE_FILE = "leaderboard.csv", "worst.csv", "evaluation.json", "index.html"
_SPLIT_ORDER = (*(name for split in ALL_SPLITS for name in (split, f"{split}-v1")), CHECKPOINT_SPLIT)
_TABLES = {SCORES_FILE: COLUMNS, WORST_FILE: WORST_COLUMNS}
_TEXT_COLUMNS = ("split", "subset", "method", "by", "name")
_DECIMALS = {"kendall_tau": 3, "bias": 1}


def changed_settings(config: Config, salt: str, checkpoint: str | None, quick: bool) -> dict[str, Any]:
    """Return the settings that make the scores incomparable with the committed leaderboard's."""
    usual, used = (asdict(evaluation_recipe(each)) for each in (Config(), config))
    changed = {name: value for name, value in used.items() if value != usual[name] and name != "workers"}
    changed.pop("calibration_epochs", None)  # the recipe's epochs
    given = {name: value for name, value in {"salt": salt, "checkpoint": checkpoint, "quick": quick}.items() if value}
    return json.loads(json.dumps(changed | given))


def default_folder(settings: dict[str, Any], methods: Sequence[Method]) -> Path:
    if not settings and all(method.kind != "own" for method in methods):
        return Path("results")
    return Path("runs") / f"evaluation-{digest(sorted(settings.items()))[:8]}"


def check_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder whose files would be lost, or mixed with scores that they cannot be compared with."""
    if folder.exists() and not folder.is_dir():
        raise GpucastError(f"{folder} is a file, and --out takes a folder.")
    if (folder / SETTINGS_FILE).exists():
        if (stored := read_folder_settings(folder)) != settings:
            theirs = json.dumps(stored) if stored else "the standard ones"
            raise GpucastError(f"{folder} holds scores under other settings: {theirs}. Choose another --out.")
        read_scores(folder), read_worst(folder)
    elif taken := [name for name in (SCORES_FILE, WORST_FILE, PAGE_FILE) if (folder / name).exists()]:
        raise GpucastError(f"{folder} has a {taken[0]} that is not an evaluation's. Choose another --out.")


@contextmanager
def claimed(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Lock the folder, so that two evaluations that end together do not lose each other's rows."""
    with FileLock(entry_path(f"{digest(str(folder.resolve()))}.lock")):
        check_folder(folder, settings)
        for name, columns in _TABLES.items():
            # An older version's tables are migrated before the folder says that they are today's.
            if (folder / name).exists():
                _write(folder / name, _read(folder / name, columns))
        text = json.dumps({"version": RESULTS_VERSION, "settings": settings}, indent=1) + "\n"
        write_atomically(folder / SETTINGS_FILE, text)
        yield


def read_folder_settings(folder: Path) -> dict[str, Any]:
    return _read_index(folder)["settings"]


def _read_index(folder: Path) -> dict[str, Any]:
    stored = read_settings(folder / SETTINGS_FILE)
    version = check_version(stored.get("version"), RESULTS_VERSION, folder / SETTINGS_FILE)
    if "version" not in stored or not isinstance(stored.get("settings"), dict):
        raise GpucastError(f"{folder / SETTINGS_FILE} is damaged: it needs a version and settings.")
    return {**stored, "version": version}


def read_scores(folder: Path) -> pd.DataFrame:
    return _read(folder / SCORES_FILE, COLUMNS)


def read_worst(folder: Path) -> pd.DataFrame:
    return _read(folder / WORST_FILE, WORST_COLUMNS)


def examined_methods(outcome: SplitResult) -> list[str]:
    """Return the methods that get plots and a list of their worst cases: ours, and the user's."""
    return [name for name in outcome.methods if name in outcome.answers and name not in NAMES[1:]]


def first_seed(outcomes: Sequence[SplitResult]) -> list[SplitResult]:
    """Return one outcome of each split, from which the plots and the worst cases are taken."""
    return list({outcome.split: outcome for outcome in reversed(outcomes)}.values())


def store_outcomes(folder: Path, outcomes: Sequence[SplitResult]) -> pd.DataFrame:
    """Replace the rows of these splits and methods, and return the new scores. Each seed has its own outcomes."""
    replaced = {(outcome.split, method) for outcome in outcomes for method in outcome.methods}
    scores = _in_order(mean_scores(outcomes)).round(_decimals(COLUMNS))
    worst = [worst_groups(outcome, method) for outcome in first_seed(outcomes) for method in examined_methods(outcome)]
    for (name, columns), new in zip(_TABLES.items(), ([scores], worst), strict=True):
        old = _read(folder / name, columns)
        kept = old.loc[[pair not in replaced for pair in zip(old["split"], old["method"], strict=True)]]
        rows = [row for part in (kept, *new) for row in part.to_dict("records")]
        _write(folder / name, pd.DataFrame(rows, columns=columns))
    return scores


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows, with None for a missing score."""
    return [
        {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
        for row in table.to_dict("records")
    ]


def _decimals(columns: Sequence[str]) -> dict[str, int]:
    return {name: _DECIMALS.get(name, 2) for name in columns}


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    def place(subset: str) -> str:
        """The time comes before the details, and each mean over rows follows its mean over sources."""
        detail = ["", *DETAILS].index(detail_of(subset))
        return f"{detail}{subset.replace('all-rows', 'all')}" + " " * subset.startswith("all-rows")

    def rank(column: pd.Series) -> pd.Series:
        if column.name == "subset":
            return column.map(place)
        known = _SPLIT_ORDER if column.name == "split" else NAMES
        return column.map(lambda name: f"{known.index(name):03}" if name in known else f"z{name}")

    keys = [name for name in ("split", "subset", "method") if name in table]
    return table.sort_values(keys, key=rank, kind="stable", ignore_index=True)


def _write(path: Path, table: pd.DataFrame) -> None:
    columns = list(table.columns)
    write_atomically(path, csv_text(records(_in_order(table).round(_decimals(columns)))) or ",".join(columns) + "\n")


def _read(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    types = {name: str if name in _TEXT_COLUMNS else int if name in ("rows", "seeds") else float for name in columns}
    text = read_text(path) if path.exists() else ",".join(columns)
    blanks = {name: [""] for name in columns if name not in _TEXT_COLUMNS}
    try:
        table = pd.read_csv(io.StringIO(text), dtype=types, keep_default_na=False, na_values=blanks)
        if path.exists() and _read_index(path.parent)["version"] == 1:
            table = table.assign(split=table["split"].replace(VERSION_1_SPLITS), seeds=1, mape_spread=math.nan)
        return table[list(columns)]
    except (KeyError, ValueError) as error:
        raise GpucastError(f"{path} is damaged: it must have the columns {', '.join(columns)}, as written.") from error
