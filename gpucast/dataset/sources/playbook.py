"""Hugging Face's Ultra-Scale Playbook: four Llamas under nanotron, in many layouts on 1 to 64 nodes of H100 GPUs.

The only published form of these runs is the labels of a Plotly page, whose data is decoded and never run.
"""

import json
import re
from dataclasses import replace

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.language_splits import subset_of
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing

_SEQ_LEN, _GLOBAL_BATCH, _GPUS_PER_NODE = 4096, 256, 8
_NETWORK = "efa-3200g"  # the speed that AWS gives for its H100 nodes
_TIMING = Timing(torch_version="2.5", float32_gradients=True)  # the version is inferred from the date


def _llama(layers: int, hidden: int, heads: int, feed_forward: int, tied: bool) -> Recipe:
    return decoder_recipe(
        "llama",
        _SEQ_LEN,
        "flash2",
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        intermediate_size=feed_forward,
        vocab_size=131072,
        tie_word_embeddings=tied,
    )


# Each model has a plot of its own, which is known by its axis.
_MODELS = {
    "x": _llama(16, 2048, 32, 8192, tied=True),
    "x2": _llama(28, 3072, 32, 8192, tied=True),
    "x3": _llama(32, 4096, 32, 14336, tied=False),
    "x4": _llama(80, 8192, 64, 28672, tied=False),
}


def read(files: list[PinnedFile]) -> Rows:
    (file,) = files
    for axis, label in _labels(file.path.read_text("utf-8")):
        run = dict(re.findall(r"<br>([\w/ ]+):\s+([^<\s]+)", label.replace(",", "")))
        if run["tok/s"] == "nan":
            yield LeftOut("the run failed, and whether for want of memory is not known")
        elif int(run["DP"]) * int(run["MBS"]) * int(run["GradAcc"]) != _GLOBAL_BATCH:
            yield LeftOut("the micro-batches do not add up to the global batch")
        elif int(run["PP"]) > json.loads(_MODELS[axis].config)["num_hidden_layers"]:
            yield LeftOut("the pipeline has more stages than the model has layers")
        else:
            row = _measurement(_MODELS[axis], run)
            # The largest runs may show cold connections or a busy cluster, which the others should not answer for.
            yield replace(row, system=subset_of(row))


def _labels(page: str) -> list[tuple[str, str]]:
    """Each run's axis and label. A run is drawn in several traces."""
    traces, _ = json.JSONDecoder().raw_decode(page, page.index("[", page.index("Plotly.newPlot(")))
    labelled = (trace for trace in traces if isinstance(trace.get("text"), list))
    return list(dict.fromkeys((trace["xaxis"], label) for trace in labelled for label in trace["text"]))


def _measurement(recipe: Recipe, run: dict[str, str]) -> Measurement:
    return Measurement(
        source=SOURCE.name,
        system="",
        recipe=recipe,
        workload=training_workload(
            micro_batch=int(run["MBS"]),
            global_batch=_GLOBAL_BATCH,
            gpus=int(run["Nodes"]) * _GPUS_PER_NODE,
            network=_NETWORK,
            strategy={"0": "ddp", "1": "zero1"}[run["ZeRO"]],
            tensor_parallel=int(run["TP"]),
            pipeline_parallel=int(run["PP"]),
            sequence_parallel=int(run["TP"]) > 1,
            precision="mixed-bf16",
            optimizer="adamw-fused",
            fused_kernels=True,
        ),
        device=find_device("H100-SXM"),
        timing=_TIMING,
        latency_ms=1000 * _GLOBAL_BATCH * _SEQ_LEN / float(run["tok/s"]),
        # The harness logs both the allocated and the reserved peak of the first rank, and the page does not say which
        # it shows. It is kept as the looser of the two.
        peak_reserved_bytes=round(float(run["GPU memory"]) * 2**30),
    )


SOURCE = Source(
    name="playbook", repositories=("vinjn/nanotron-ultrascale-playbook",), read=read, holds="language-training"
)
