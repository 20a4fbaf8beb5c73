"""The README of the first Qwen: LoRA on 16-bit and on GPTQ weights, for four sizes at 256 to 8,192 tokens on the A100.

Its memory figures are not kept, since it states neither their kind nor their unit.
"""

import re
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.architectures import find_architecture
from gpucast.workload import Timing

_LENGTHS, _PASSES, _RANK = (256, 512, 1024, 2048, 4096, 8192), 8, 64
# The project's scripts run float16, which GPTQ needs, through DeepSpeed even on one GPU.
_METHODS: dict[str, dict[str, Any] | LeftOut] = {
    "LoRA": {"framework": "transformers", "precision": "bf16"},
    "Q-LoRA": {"framework": "deepspeed", "precision": "mixed-fp16", "weights": "gptq"},
    "LoRA + Deepspeed Zero3": {"framework": "deepspeed", "precision": "mixed-bf16", "strategy": "zero3"},
    "LoRA (emb)": LeftOut("the embedding and the head were trained beside the adapters"),
    "LoRA (multinode)": LeftOut("the network between the nodes is not stated"),
    "Full-parameter": LeftOut("how the optimizer was sharded or offloaded is not stated"),
}


def read(files: list[PinnedFile]) -> Rows:
    (file,) = files
    table = file.path.read_text("utf-8").partition("### Profiling of Memory and Speed")[2].partition("</table>")[0]
    size = ""
    for row in table.split("<tr>")[3:]:  # below the two rows of headings
        size = next(iter(re.findall(r"<th[^>]*>(.*?)</th>", row)), size)
        method, _, gpus, *cells = re.findall(r"<td[^>]*>(.*?)</td>", row)
        keywords = _METHODS[method]
        for seq_len, cell in zip(_LENGTHS, cells, strict=True):
            for seconds in re.findall(r"([\d.]+)s/it", cell):
                yield keywords if isinstance(keywords, LeftOut) else _run(size, seq_len, int(gpus), seconds, keywords)


def _run(size: str, seq_len: int, gpus: int, seconds: str, keywords: dict[str, Any]) -> Measurement:
    return Measurement(
        source=SOURCE.name,
        system="",
        recipe=find_architecture(f"qwen1.5-{size}").recipe(seq_len=seq_len, attention="flash2"),  # the same sizes
        workload=training_workload(
            micro_batch=1, global_batch=_PASSES * gpus, gpus=gpus, recompute="full", lora=_RANK, **keywords
        ),
        device=find_device("A100-SXM4-80GB"),
        timing=Timing(torch_version="2.0", loader=True),
        latency_ms=1000 * float(seconds),
    )


SOURCE = Source(name="qwen-tuning", repositories=("QwenLM/Qwen",), read=read, holds="language-training")
