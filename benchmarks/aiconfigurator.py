"""NVIDIA's aiconfigurator beside gpucast, on a seeded sample of the leaderboard's subset `aiconfigurator`.

    python -m venv ../aiconfigurator && ../aiconfigurator/bin/pip install aiconfigurator
    python benchmarks/aiconfigurator.py runs/aiconfigurator.jsonl --python ../aiconfigurator/bin/python

The file keeps aiconfigurator's answers, which take a few minutes; once it has them, `--python` can be left out.
gpucast's answers are the leaderboard's in `generation-model`, where no fit has seen the row's model. They come from the
cache after `gpucast evaluate`, and otherwise that split is run first. Speeds are processor time in a warm process.
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path

import numpy as np

import gpucast
from gpucast.dataset.fetch import fetch
from gpucast.dataset.language_splits import language_runs
from gpucast.dataset.load import load_generation
from gpucast.dataset.sources.aiconfigurator_serving import SOURCE
from gpucast.gnn.config import Config
from gpucast.leaderboard.language import load_language
from gpucast.leaderboard.methods import OURS, find_methods
from gpucast.leaderboard.runner import run_splits
from gpucast.metrics import mape, median_ape
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.training.runs import load_head_corpus

ROWS = 120
SPLIT = "generation-model"
TIMES = ("token_ms", "first_token_ms")
# By our key of the architecture: the names under which each tool has its config.
MODELS = {
    "32/4096/8": ("llama-3.1-8b", "meta-llama/Meta-Llama-3.1-8B"),
    "80/8192/8": ("llama-3.1-70b", "meta-llama/Meta-Llama-3.1-70B"),
    "64/5120/8": ("qwen3-32b", "Qwen/Qwen3-32B"),
}


def sample():
    rows = [row for row in load_generation([SOURCE.name]) if row.source == SOURCE.name]
    return random.Random(0).sample(rows, ROWS)


def questions(rows):
    """Both tools get the same lengths and cache. The names of formats are those of NVIDIA's own file."""
    (file,) = fetch(SOURCE.repositories)
    published = {(each["id"], float(each["silicon_tpot_ms"])): each for each in file.csv_rows()}
    for row in rows:
        own = published[row.table, row.token_ms]
        yield {
            "model_path": MODELS[row.architecture][1],
            "system_name": own["system"],
            "backend_name": own["backend"],
            "gemm_quant_mode": own["gemm_quant_mode"] or "bfloat16",
            "kvcache_quant_mode": row.generation.kv_cache or "bfloat16",
            "tp_size": row.workload.gpus,
            "isl": row.generation.prompt_tokens,
            "osl": row.generation.output_tokens,
            "batch_size": row.workload.batch,
        }


def their_answers(asked, python, cache):
    """The cache has a line for each answer, so a run that was stopped goes on where it was."""

    def cached():
        lines = cache.read_text().splitlines() if cache.exists() else []
        return {json.dumps(answer["question"]): answer for answer in map(json.loads, lines)}

    keys = list(map(json.dumps, asked))
    # In order, so that questions about one model and GPU follow each other, as in its own searches.
    if missing := sorted(set(keys) - set(cached())):
        if python is None:
            raise SystemExit(f"{cache} lacks {len(missing)} answers. Give aiconfigurator's --python.")
        cache.parent.mkdir(parents=True, exist_ok=True)
        with cache.open("a") as output:
            # -I keeps this file from hiding the package of its name.
            command = [python, "-I", Path(__file__).with_name("aiconfigurator_worker.py")]
            environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
            subprocess.run(command, input="\n".join(missing), stdout=output, text=True, env=environment, check=True)
    return list(map(cached().get, keys))


def held_out_ms(rows, config, method=OURS):
    """[rows, TIMES]."""
    language = load_language(config, [SPLIT])
    corpus, methods = load_head_corpus(config, power=False), find_methods([method])
    (outcome,) = run_splits(corpus, [SPLIT], methods, config, language=language, networks=load_checkpoint())
    tested = [language.generation[index] for run in language_runs(SPLIT, language.generation) for index in run.test]
    answers = dict(zip(tested, outcome.predicted(method)[["value", "first_token_ms"]].to_numpy(), strict=True))
    return np.array([answers[row] for row in rows])


def our_seconds(row):
    start = time.process_time()
    gpucast.predict_generation(
        MODELS[row.architecture][0],
        gpu=row.device.name,
        concurrency=row.workload.batch,
        **{name: getattr(row.workload, name) for name in ("gpus", "weights")},
        **{name: getattr(row.generation, name) for name in ("engine", "prompt_tokens", "output_tokens", "kv_cache")},
    )
    return time.process_time() - start


def report(rows, theirs, ours_ms):
    """Those rows that aiconfigurator answered."""
    measured_ms = np.array([[getattr(row, name) for name in TIMES] for row in rows])
    theirs_ms = np.array([[answer[name] for name in TIMES] for answer in theirs])
    print("| Tool | Per token: mean error | median | First token: mean error | median | Median time of a question |")
    print("| --- | --: | --: | --: | --: | --: |")
    for name, times_ms, seconds in (
        (f"aiconfigurator {theirs[0]['version']}", theirs_ms, [answer["seconds"] for answer in theirs]),
        ("gpucast", ours_ms, list(map(our_seconds, rows))),
    ):
        pairs = zip(times_ms.T, measured_ms.T, strict=True)
        errors = [f"{error(*pair):.1f}%" for pair in pairs for error in (mape, median_ape)]
        print(f"| {name} | {' | '.join(errors)} | {1000 * np.median(seconds):,.0f} ms |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("answers", type=Path, help="the file that keeps aiconfigurator's answers")
    parser.add_argument("--python", type=Path, help="the interpreter of aiconfigurator's environment")
    arguments = parser.parse_args()
    asked = sample()
    answers = their_answers(list(questions(asked)), arguments.python, arguments.answers)
    rows, theirs = zip(*(pair for pair in zip(asked, answers, strict=True) if "refusal" not in pair[1]), strict=True)
    print(f"aiconfigurator answers {len(rows)} of {len(asked)} rows.")
    for refusal in sorted({answer["refusal"] for answer in answers if "refusal" in answer}):
        print(f"It refuses: {refusal}")
    report(rows, theirs, held_out_ms(rows, Config()))


if __name__ == "__main__":
    main()
