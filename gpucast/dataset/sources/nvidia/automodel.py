"""NeMo Automodel's summary: experts, a long context and LoRA on H100 GPUs, under PyTorch's own FSDP2 and pipelines."""

from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.source import Rows
from gpucast.dataset.sources.nvidia.runs import UNKNOWN_MODEL, recipe_of, tuned_run
from gpucast.io.document_tables import markdown_rows

# What the tables do not say was read in the configs that they link to. Those train plain bfloat16 weights.
_EXPERTS = {"precision": "bf16", "optimizer": "adam", "recompute": "full"}
_COMPILED = {"fused_kernels": False, "compile": True, "recompute": "full", "sequence_parallel": False}
_LORA = {"precision": "mixed-bf16", "optimizer": "adamw", "fused_kernels": False, "lora": 16}  # 16-bit adapters
_PRETRAINING: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSeek V3 671B": ("deepseek-v3", _EXPERTS),
    "Kimi K2": ("kimi-k2.5", _EXPERTS),
    "Qwen3 MoE 30B": ("qwen3-30b-a3b", _EXPERTS),
    "GPT-OSS 20B": ("gpt-oss-20b", _EXPERTS | {"expert_parallel": 8, "recompute": "none"}),
    "GPT-OSS 120B": ("gpt-oss-120b", _EXPERTS | {"expert_parallel": 64}),
    "Llama3 70B": ("llama-3.1-70b", _COMPILED | {"precision": "bf16"}),
}
_TUNING: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama3 8B": ("llama-3.1-8b", _LORA),
    "Qwen2.5 7B": ("qwen2.5-7b", _LORA),
    "Llama3 70B": ("llama-3.1-70b", _LORA | _COMPILED | {"sequence_parallel": True}),
    "Qwen2.5 32B": ("qwen2.5-32b", _LORA | _COMPILED),
}


def read(file: PinnedFile) -> Rows:
    sections = file.path.read_text("utf-8").split("## Fine-Tuning")
    for models, section in zip((_PRETRAINING, _TUNING), sections, strict=True):
        for _, row in markdown_rows(section):
            if (name := row["Model"].removesuffix(" 2-node")) not in models:
                yield UNKNOWN_MODEL
                continue
            (model, keywords), gpus = models[name], int(row["#GPUs"])
            yield tuned_run(
                "automodel",
                recipe_of(model, int(row["Seq Length"])),
                "H100-SXM",
                gpus,
                row,
                1000 * float(row["Time per Global Step (s)"]),
                framework="torch",
                strategy="fsdp" if gpus > 1 else "ddp",
                **keywords,
            )
