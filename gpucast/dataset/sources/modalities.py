"""Modalities' scaling runs: four models under full and hybrid sharding, on up to 2,048 GPUs of two supercomputers.

The run configs are not published. The tables' utilisation implies 12 * layers * hidden^2 parameters within 0.1%, which
gives the sizes and a GELU block: the code's SwiGLU would have 0.5 to 0.8% more. The rest is taken from a later config.
"""

from pathlib import PurePosixPath

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.io.document_tables import markdown_rows
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing

# Layers, hidden size and heads, by billions of parameters.
_MODELS = {2.7: (32, 2560, 32), 6.7: (32, 4096, 32), 13: (40, 5120, 40), 28: (52, 6656, 52)}
# The networks and the size of the nodes are recalled.
_CLUSTERS = {"leonardo": ("A100-SXM-64GB", "infiniband-400g"), "mn5": ("H100-SXM-64GB", "infiniband-800g")}
_GPUS_PER_NODE = 4
_STRATEGIES = {"FULL_SHARD": "fsdp", "HYBRID_SHARD": "hsdp"}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        cluster = PurePosixPath(file.name).stem.removeprefix("scaling_")
        gpu, network = _CLUSTERS[cluster]
        for _, row in markdown_rows(file.path.read_text("utf-8")):
            yield Measurement(
                source=SOURCE.name,
                system=cluster,
                recipe=_recipe(*_MODELS[float(row["No. Parameters (B)"])], int(row["Sequence Length"])),
                workload=training_workload(
                    micro_batch=int(row["MBS"]),
                    global_batch=int(row["GBS"]),
                    gpus=int(row["GPUs"]),
                    gpus_per_node=_GPUS_PER_NODE,
                    network=network,
                    precision="mixed-bf16",
                    strategy=_STRATEGIES[row["Sharding"]],
                    recompute="full" if row["AC"] == "True" else "none",
                ),
                device=find_device(gpu),
                timing=Timing(torch_version="2.3", loader=True),
                latency_ms=1000 * int(row["GBS"]) / float(row["Samples/s"]),
            )


def _recipe(layers: int, hidden: int, heads: int, seq_len: int) -> Recipe:
    """StarCoder2 is transformers' class with LayerNorm, rotary positions and a GELU block."""
    return decoder_recipe(
        "starcoder2",
        seq_len,
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        intermediate_size=4 * hidden,
        hidden_act="gelu",
        use_bias=False,
        sliding_window=None,
        vocab_size=50304,
        tie_word_embeddings=True,
    )


SOURCE = Source(name="modalities", repositories=("Modalities/modalities",), read=read, holds="language-training")
