"""LLMServingSim's profiles of the layers of Llama-3.1-8B, on an RTX 4090 under vLLM and on an RTX A6000."""

from typing import Any

import pandas as pd
import pyarrow as pa

from gpucast.dataset.columns import operator_columns
from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.source import LeftOut, Rows, Source

_HIDDEN, _KEYS, _INNER, _VOCABULARY = 4096, 1024, 14336, 128256
_HEADS = {"heads": 32, "kv_heads": 8, "head_dim": 128}
# The inputs and outputs of each.
_LINEARS = {
    "qkv_proj": (_HIDDEN, _HIDDEN + 2 * _KEYS),
    "q_proj": (_HIDDEN, _HIDDEN),
    "k_proj": (_HIDDEN, _KEYS),
    "v_proj": (_HIDDEN, _KEYS),
    "o_proj": (_HIDDEN, _HIDDEN),
    "gate_up_proj": (_HIDDEN, 2 * _INNER),
    "gate_proj": (_HIDDEN, _INNER),
    "up_proj": (_HIDDEN, _INNER),
    "down_proj": (_INNER, _HIDDEN),
    "lm_head": (_HIDDEN, _VOCABULARY),
}
# vLLM's last norm adds the residual, and its other norms take as long.
_VLLM_KERNELS = {
    "layernorm": ("add_rms_norm", {"width": _HIDDEN}),
    "final_layernorm": ("add_rms_norm", {"width": _HIDDEN}),
    "act_fn": ("silu_mul", {"width": _INNER}),
    "rotary_emb": ("rotary", {"width": _HIDDEN + _KEYS}),
    "embedding": ("embedding", {"width": _HIDDEN, "vocabulary": _VOCABULARY}),
}
_RTX_4090 = {"gpu": "RTX-4090", "system": "RTX-4090", "precision": "bf16"}
_RTX_A6000 = {"gpu": "RTX-A6000", "system": "RTX-A6000", "precision": "fp16"}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        table = pd.read_csv(file.path, engine="pyarrow")
        if file.name.endswith("attention.csv"):
            yield from _attention(table)
        elif file.name.endswith("layers.csv"):
            yield from _layers(table["layer_name"], table["input"], table["latency(ns)"] / 1e6, _RTX_A6000, {})
        else:
            tokens = table["tokens" if "tokens" in table else "sequences"]
            yield from _layers(table["layer"], tokens, table["time_us"] / 1e3, _RTX_4090, _VLLM_KERNELS)


def _layers(layers: pd.Series, tokens: pd.Series, ms: pd.Series, system: dict[str, str], fused: dict[str, Any]) -> Rows:
    for layer, rows in tokens.groupby(layers):
        if layer in _LINEARS:
            inputs, outputs = _LINEARS[layer]
            config = {"m": rows, "k": inputs, "n": outputs, "bias": False}
            yield _columns("linear", config, ms[rows.index], table="linear", **system)
        elif layer in fused:
            operator, sizes = fused[layer]
            library = "pytorch" if operator == "embedding" else "vllm"
            config = {"rows": rows, **sizes}
            yield _columns(operator, config, ms[rows.index], table=operator, kernel_library=library, **system)
        else:
            yield LeftOut("it is not known which kernels the layer ran", len(rows))


def _attention(table: pd.DataFrame) -> Rows:
    prefills, decodes = table[table["n_decode"] == 0], table[table["prefill_chunk"] == 0]
    yield LeftOut("one call mixes a prefill with decodes", len(table) - len(prefills) - len(decodes))
    chunk = prefills["prefill_chunk"]
    for name, rows, sizes in (
        ("prefill", prefills, {"batch": 1, "queries": chunk, "keys": prefills["kv_prefill"] + chunk}),
        ("decode", decodes, {"batch": decodes["n_decode"], "queries": 1, "keys": decodes["kv_decode"] + 1}),
    ):
        config = {**_HEADS, **sizes, "causal": True, "cache": "plain"}
        keys = {"table": name, "kernel_library": "flash-attention-2", **_RTX_4090}  # vLLM's choice on Ada
        yield _columns("attention", config, rows["time_us"] / 1e3, **keys)


def _columns(operator: str, config: dict[str, Any], latency_ms: pd.Series, **keys: str) -> pa.Table:
    return operator_columns(operator, config, latency_ms, source=SOURCE.name, launch="none", **keys)


SOURCE = Source(
    name="llmservingsim", repositories=("casys-kaist/LLMServingSim:profiler/*",), read=read, holds="operators"
)
