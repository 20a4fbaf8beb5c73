"""EnergAIzer's sustained inference at locked clocks, on the A10, A100 and H100. One set steps through eleven clocks."""

import json
import re
from dataclasses import replace
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import BERT_LARGE
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

_GPUS = {"a10": "A10", "a100": "A100-PCIe-40GB", "dvfs": "A100-PCIe-40GB", "h100": "H100-SXM"}
_WORKLOAD = re.compile(
    r"(?P<model>[^_]+)_.*_p(?P<dtype>bf16|fp32)_b(?P<batch>\d+)(_s(?P<length>\d+))?.*_iter(?P<passes>\d+)"
)
_WHOLE_RUN_S = (28, 35)  # 30 were aimed at


def _base_model(model_type: str, head: str, **config: Any) -> Recipe:
    fields = json.dumps(config, sort_keys=True)
    return Recipe(model=f"transformers:{model_type}", head=head, config=fields, attention="explicit")


# The repository lacks the configs, so these are those of the usual checkpoints with the names that it gives.
_MODELS = {
    "bertmodel": _base_model("bert", "BertModel", **BERT_LARGE),
    "gpt2model": _base_model("gpt2", "GPT2Model"),
    "optmodel": _base_model(
        "opt",
        "OPTModel",
        hidden_size=2048,
        word_embed_proj_dim=2048,
        ffn_dim=8192,
        num_attention_heads=32,
        num_hidden_layers=24,
    ),
    "qwen2model": _base_model(
        "qwen2",
        "Qwen2Model",
        hidden_size=1536,
        intermediate_size=8960,
        num_attention_heads=12,
        num_key_value_heads=2,
        num_hidden_layers=28,
    ),
    "vitmodel": _base_model("vit", "ViTModel", **BERT_LARGE),
    "mobilevitmodel": _base_model("mobilevit", "MobileViTModel"),
    "resnet101": Recipe(model="torchvision:resnet101", size=224),
}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        name = file.name.split("/")[-3]
        device = find_device(_GPUS[name])
        for row in file.csv_rows():
            run, latency_ms = _WORKLOAD.match(row["workload"]), float(row["time"])
            assert run, row["workload"]
            if not _WHOLE_RUN_S[0] <= int(run["passes"]) * latency_ms / 1000 <= _WHOLE_RUN_S[1]:
                yield LeftOut("the run did not last as long as was planned, so its time per pass is wrong")
                continue
            yield Measurement(
                source=SOURCE.name,
                system=device.name,
                recipe=replace(_MODELS[run["model"]], seq_len=int(run["length"]) if run["length"] else None),
                workload=Workload(batch=int(run["batch"]), precision="bf16" if run["dtype"] == "bf16" else "fp32"),
                device=device,
                # The clock observed, since under load the card often fell short of the one that was asked for.
                timing=Timing(
                    torch_version="2.7.1", cudnn_benchmark=False, locked_mhz=round(float(row["avg_freq"]), 1)
                ),
                table=name,
                latency_ms=latency_ms,
                power_w=1000 * float(row["energy"]) / latency_ms,
                energy_j=float(row["energy"]),
            )


SOURCE = Source(name="energaizer", repositories=("yifueve/energaizer-ispass26-artifact",), read=read)
