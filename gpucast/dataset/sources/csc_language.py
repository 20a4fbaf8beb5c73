"""CSC's benchmark of its supercomputers again: GPT-Neo 125M under transformers' Trainer, on V100, A100 and MI250X."""

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Rows, Source
from gpucast.dataset.sources import csc
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Timing

_BATCH, _PASSES_IN_ALL = 2, 64
_GPT_NEO = {"num_hidden_layers": 12, "hidden_size": 768, "num_heads": 12, "attention_types": [[["global", "local"], 6]]}
_WHOLE_CONTEXT_SINCE = "2026"  # the script's default length was 1,024 tokens before, which is inferred


def read(files: list[PinnedFile]) -> Rows:
    for benchmark, framework, cluster, gpus, date, rate in csc.results(files):
        if not benchmark.startswith("run_clm"):
            continue  # the source of ResNet-50 counts the other rows
        gpu, gpus_per_node, network = csc.CLUSTERS[cluster]
        yield Measurement(
            source=SOURCE.name,
            system=f"{cluster} {date}",
            recipe=decoder_recipe("gpt_neo", 2048 if date >= _WHOLE_CONTEXT_SINCE else 1024, "explicit", **_GPT_NEO),
            workload=training_workload(
                micro_batch=_BATCH,
                global_batch=_BATCH * _PASSES_IN_ALL,
                gpus=int(gpus),
                gpus_per_node=gpus_per_node,
                link=None,
                network=network,
                framework="transformers",
                precision="amp-fp16",
            ),
            device=find_device(gpu),
            timing=Timing(
                torch_version=framework.removeprefix("PyTorch ").partition("+")[0], loader=True, grad_scaler=True
            ),
            latency_ms=1000 * _BATCH * _PASSES_IN_ALL / float(rate),
        )


SOURCE = Source(name="csc", repositories=csc.SOURCE.repositories, read=read, holds="language-training")
