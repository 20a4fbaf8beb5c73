"""LitGPT's table of LoRA's peak memory on an A100 with 40 GB, with and without NF4 weights.

The first batch is made to hold the longest sample, which sets the peak. The times are over samples of any length, so
they are not kept.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.io.document_tables import markdown_rows
from gpucast.models.architectures import find_architecture
from gpucast.workload import Timing


class _Model(NamedTuple):
    model_type: str
    fields: dict[str, Any]
    longest_sample: int
    targets: tuple[str, ...] = ("q_proj", "v_proj")


def _sizes(layers: int, hidden: int, heads: int, vocabulary: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocabulary}
    return sizes | {"tie_word_embeddings": False} | others


_ONE_MATMUL = ("query_key_value",)  # an adapter on it has about as many weights as those on queries and values
_MODELS = {
    "1.3 B": _Model("phi", _sizes(24, 2048, 32, 51200, intermediate_size=8192), 1044),
    "3 B": _Model("gpt_neox", _sizes(16, 4096, 32, 50688, intermediate_size=16384), 1034, _ONE_MATMUL),
    "7 B": _Model("llama", find_architecture("llama-2-7b").fields, 1304),
    "13 B": _Model("llama", find_architecture("llama-2-13b").fields, 1304),
    "40 B": _Model(
        "falcon", _sizes(60, 8192, 128, 65024, new_decoder_architecture=True, num_kv_heads=8), 1079, _ONE_MATMUL
    ),
}
_QUANTISATIONS: dict[str, dict[str, Any]] = {
    "None": {},
    "bnb.nf4": {"quantization_config": {"load_in_4bit": True}},
    "bnb.nf4-dq": {"quantization_config": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}},
}
_GLOBAL_BATCH, _RANK = 128, 8


def read(files: list[PinnedFile]) -> Rows:
    (file,) = files
    first_table = file.path.read_text("utf-8").partition("## Finetuning with Adapter")[0]
    for _, row in markdown_rows(first_table):
        run, peak = _run(_MODELS[row["Size"]], row), row["Max GPU RAM"]
        if peak == "OOM":
            yield replace(run, status="oom")
        else:
            yield replace(run, peak_allocated_bytes=round(float(peak.removesuffix(" GB")) * 1e9))


def _run(model: _Model, row: dict[str, str]) -> Measurement:
    fields = model.fields | _QUANTISATIONS[row["Quantization"]]
    return Measurement(
        source=SOURCE.name,
        system="",
        recipe=decoder_recipe(model.model_type, model.longest_sample, **fields),
        workload=training_workload(
            micro_batch=int(row["Microbatch size"]),
            global_batch=_GLOBAL_BATCH,
            gpus=1,
            precision="mixed-bf16",  # for adapters in 16 bits, where peft would keep them in float32
            lora=_RANK,
            lora_targets=model.targets,
        ),
        device=find_device("A100-SXM4-40GB"),
        timing=Timing(torch_version="2.1"),
    )


SOURCE = Source(name="litgpt", repositories=("Lightning-AI/litgpt",), read=read, holds="language-training")
