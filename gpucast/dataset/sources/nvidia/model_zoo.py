"""The Megatron MoE Model Zoo: Qwen3-235B in several layouts, and at up to 128K tokens with real and with even routing.

Most rows give only the TFLOP/s that Megatron logs. Its formula turns them back into a time, and agrees within 1% with
the rows that give both.
"""

import json
import re

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows
from gpucast.dataset.sources.nvidia.runs import UNKNOWN_MODEL, recipe_of, step_ms_of, tuned_run
from gpucast.io.document_tables import markdown_rows
from gpucast.models.recipe import Recipe

_SYSTEM, _MODEL = "model-zoo", "qwen3-235b-a22b"
_GPUS = {"H100": ("H100-SXM", 8), "GB200": ("GB200", 4), "GB300": ("GB300", 4)}  # with how many a node has
_LONG_CONTEXT = {"PP": "8", "VPP": "4", "EP": "8", "MBS": "1", "Precision": "BF16"}  # from the command below the table


def read(file: PinnedFile) -> Rows:
    for _, row in markdown_rows(file.path.read_text("utf-8")):
        if "TFLOPS" in row:
            yield from _rated(_LONG_CONTEXT | row)
        elif row["Dispatcher"]:  # the others are headings within the table
            yield _timed(row)


def _timed(row: dict[str, str]) -> Measurement | LeftOut:
    if row["Model"] != "235B":
        return UNKNOWN_MODEL
    if row["Step time (sec)"] == "17.6":
        return LeftOut("two layouts show the same time, so one may be a copy")
    recipe, step_ms = recipe_of(_MODEL, int(row["SEQ LEN"])), 1000 * float(row["Step time (sec)"])
    layout = row | {"VP": row["VPP"]}
    return tuned_run(_SYSTEM, recipe, "H100-SXM", int(row["#GPUs"]), layout, step_ms, precision="mixed-bf16")


def _rated(row: dict[str, str]) -> Rows:
    if "offloading" in row.get("Notes", ""):
        yield LeftOut("activations were moved to the host")
        return
    (gpu, per_node), seq_len = _GPUS[row["GPU"]], int(row["SEQ_LEN"])
    recipe, gpus = recipe_of(_MODEL, seq_len), per_node * int(row["NNODES"])
    for tflops, is_dropless in re.findall(r"(\d+)( \(dropless)?", row["TFLOPS"]):
        yield tuned_run(
            _SYSTEM,
            recipe,
            gpu,
            gpus,
            row | {"VP": row["VPP"]},
            step_ms_of(float(tflops) * 1e12 / flops_per_token(recipe), int(row["GBS"]), seq_len, gpus),
            even_routing=not is_dropless,
            precision="mixed-bf16" if row["Precision"] == "BF16" else "mixed-fp8",
        )


def flops_per_token(recipe: Recipe) -> int:
    """Megatron's count: six for each weight that a token meets, and the half of attention that is not masked."""
    sizes = json.loads(recipe.config)
    hidden, queries = sizes["hidden_size"], sizes["num_attention_heads"] * sizes["head_dim"]
    attention = 2 * hidden * (queries + sizes["num_key_value_heads"] * sizes["head_dim"]) + queries * recipe.seq_len
    experts = 3 * hidden * sizes["moe_intermediate_size"] * sizes["num_experts_per_tok"]
    return int(6 * (sizes["num_hidden_layers"] * (attention + experts) + hidden * sizes["vocab_size"]))
