"""How far 20 measurements bring a checkpoint that has never seen a device.

    python benchmarks/calibration.py gpu runs/calibration
    python benchmarks/calibration.py cpu runs/calibration

Each trains the evaluation recipe without the device first. `gpu` then calibrates to five random draws of the RTX 5090's
rows, and scores its other rows. `cpu` measures this machine's roofs, crawls the suggested cases, and scores two crawls
of the other models in builtin.toml, one against the other too. Run `cpu` on an idle machine. Both resume.
"""

import argparse
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpucast.dataset.load import load_measurements
from gpucast.gnn.config import Config, evaluation_recipe
from gpucast.metrics import mape
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.training.calibrate import calibrate
from gpucast.training.corpus import Corpus, build_corpus, load_corpus
from gpucast.training.runs import train
from gpucast.training.scoring import answer_rows
from gpucast.training.suggest import SUGGESTED_CASES

DRAWS = 5
CONFIG = evaluation_recipe(Config(data=("public",)))


def error(predictor, corpus):
    """As a user asks: with no source or host of the training data's."""
    asked = Corpus([replace(row, source="", system="") for row in corpus.rows], corpus.graphs)
    return mape(answer_rows(predictor, asked, range(len(asked))).step_ms, asked.latency_ms)


def gpu(folder):
    corpus = load_corpus(CONFIG)
    predictor = train(corpus.where(lambda row: row.device.name != "RTX-5090"), CONFIG, folder / "unseen")
    own = corpus.where(lambda row: row.device.name == "RTX-5090" and row.source == "timm")
    print(f"Before: {error(predictor, own):.1f}% on {len(own):,} rows")
    for seed in range(DRAWS):
        order = np.random.default_rng(seed).permutation(len(own))
        start = time.perf_counter()
        calibrated = calibrate(predictor, own.take(order[:SUGGESTED_CASES]).rows).predictor
        seconds = time.perf_counter() - start
        print(f"Draw {seed}: {error(calibrated, own.take(order[SUGGESTED_CASES:])):.1f}% after {seconds:.0f} s")


def cpu(folder):
    def gpucast(*arguments):
        subprocess.run([sys.executable, "-m", "gpucast", *map(str, arguments)], check=True, stdout=sys.stderr)

    start, spec, plan, few = folder / "unseen", folder / "cpu.toml", folder / "plan.toml", folder / "few.jsonl"
    if not (start / "checkpoint.json").exists():
        train(load_corpus(CONFIG).where(lambda row: row.device.name != "RTX-5090"), CONFIG, start)
    if not plan.exists():
        gpucast("roofs", "--device", "cpu", "--out", spec)
        gpucast("calibrate", "--gpu", spec, "--checkpoint", start, "--suggest", plan)
    gpucast("crawl", "--plan", plan, "--device", "cpu", "--out", few)
    gpucast("calibrate", few, "--gpu", spec, "--checkpoint", start, "--out", folder / "calibrated")
    seen = {row.architecture for row in load_measurements([str(few)])}
    models = tomllib.loads(Path(__file__).with_name("builtin.toml").read_text())["models"]
    cases = (*models, "--device", "cpu", "--batch", 4, "--mode", "infer,train", "--max-seconds", 0.6)
    crawls = []
    for name in ("first.jsonl", "second.jsonl"):
        gpucast("crawl", *cases, "--out", folder / name)
        rows = load_measurements([str(folder / name)], str(spec))
        crawls.append(build_corpus([row for row in rows if row.architecture not in seen]))
        before, after = (error(load_checkpoint(path), crawls[-1]) for path in (start, folder / "calibrated"))
        print(f"{name}: {before:.1f}% before and {after:.1f}% after, on {len(crawls[-1])} rows of other models")
    first, second = ({(row.recipe, row.workload): row.latency_ms for row in crawl.rows} for crawl in crawls)
    print(
        f"Repeat noise: {100 * np.mean([abs(first[case] / second[case] - 1) for case in first if case in second]):.1f}%"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["gpu", "cpu"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    {"gpu": gpu, "cpu": cpu}[options.part](options.folder)
