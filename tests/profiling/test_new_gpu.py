"""The plan and the command for a new GPU, as far as they can be tried without one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpucast.models.build import build_graph
from gpucast.profiling.plan import make_plan

pytest.importorskip("transformers")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_every_model_of_the_plan_captures_with_the_size_that_it_is_named_for():
    cases = make_plan({}, BENCHMARKS / "gpu.toml").cases
    first_cases = {(case.recipe.model, case.recipe.config): case for case in reversed(cases)}
    billions = {round(build_graph(case.recipe, case.workload).parameters / 1e9, 2) for case in first_cases.values()}
    # Llama 3.2 1B, Llama 3.1 8B, Qwen2.5 0.5B and Gemma 2 2B, as their model cards give them.
    assert billions >= {1.24, 8.03, 0.49, 2.61}


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run the GPU's tests a second time")
def test_one_command_tests_crawls_and_scores(tmp_path, spec, read_rows):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = {"models": "transformers:llama", "config": sizes | {"num_hidden_layers": 1}, "seq_len": 32}
    cases = {"mode": "train", "precision": "bf16", "batch": [4, 8], "gpu": str(spec), "max_seconds": 0.01}
    (tmp_path / "plan.json").write_text(json.dumps(model | cases))
    command = [sys.executable, BENCHMARKS / "new_gpu.py", "--plan", "plan.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row["status"] for row in read_rows(tmp_path / "runs/gpu/runs.jsonl")] == ["ok", "ok"]
    assert (tmp_path / "runs/gpu/leaderboard.csv").exists()
    # The crawler's counter and the tracer's lifetimes are independent counts of one step's tensors.
    assert float(re.search(r"peak_allocated_bytes: ([\d.]+)% mean error", done.stdout)[1]) < 15
