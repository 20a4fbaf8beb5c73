"""NeuSight's whole-model labels: large float32 transformers on twelve GPUs, a few of them on four at once."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpucast.dataset.fetch import PinnedFile, fetch
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

ROOT = "scripts/asplos/"

# By model type: the class for inference, and for training. The configs' own `architectures` are not what ran.
_HEADS = {
    "bert": ("BertForSequenceClassification", "BertForPreTraining"),
    "gpt2": ("GPT2LMHeadModel", "GPT2LMHeadModel"),
    "opt": ("OPTForCausalLM", "OPTForCausalLM"),
    "switch_transformers": ("SwitchTransformersForConditionalGeneration",) * 2,
}
# The dtype among them: Switch's config says bfloat16, but it ran in float32.
_IGNORED_FIELDS = frozenset(
    ("_name_or_path", "architectures", "model_type", "task_specific_params", "torch_dtype", "transformers_version")
)
_OPTIONS: dict[str, dict[str, Any]] = {
    "": {},
    "fusion": {"compile": True},
    "dp4": {"gpus": 4, "link": "nvlink"},
    "tp4": {"gpus": 4, "link": "nvlink", "strategy": "tensor"},
    "pp4_1": {"gpus": 4, "link": "nvlink", "strategy": "pipeline", "micro_batches": 1},
}


def timing(device: Device) -> Timing:
    """The operator tables record these versions; for the labels they are presumed."""
    return Timing(torch_version="2.4.1" if device.vendor == "AMD" else "2.1.0")


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    by_name = {file.name.removeprefix(ROOT): file for file in files}
    for name, file in by_name.items():
        if not name.startswith("label/"):
            continue
        table = name.removesuffix(".json")
        _, gpu, case = table.split("/")
        model, mode, seq_len, batch, option = [*case.split("-"), ""][:5]
        label = json.loads(file.path.read_bytes())
        config_file = by_name.get(f"data/DLmodel_configs/{model}.json")
        if config_file is None or label["num_layer"] is None:
            yield LeftOut("the label has no config or no layer count, and its authors leave it out too")
            continue
        config = json.loads(config_file.path.read_bytes())
        device, training = find_device(gpu), mode == "train"
        yield Measurement(
            source=SOURCE.name,
            system=device.name,
            recipe=Recipe(
                model=f"transformers:{config['model_type']}",
                head=_HEADS[config["model_type"]][training],
                config=json.dumps({key: config[key] for key in sorted(config.keys() - _IGNORED_FIELDS)}),
                seq_len=int(seq_len),
                attention="explicit",
            ),
            workload=Workload(
                batch=int(batch) // 4 if option == "dp4" else int(batch),  # the name has the global batch
                mode="train" if training else "infer",
                precision="fp32-strict",
                optimizer="none" if training else "adamw",
                **_OPTIONS[option],
            ),
            device=device,
            # The four-GPU labels come from another script, of which this is not known.
            timing=replace(timing(device), resident_gradients=training and not option),
            table=table,
            latency_ms=label["e2e_latency"],
            forward_ms=label["fw_latency"] or None,
            backward_ms=label["bwall_latency"] or None,
        )


SOURCE = Source(name="neusight", repositories=("sitar-lab/NeuSight",), read=read)


# The last three are those authors' own implementations of other people's methods.
_PUBLISHED_COLUMNS = {"neusight": "neusight", "habitat": "habitat", "li-et-al": "micro", "roofline": "roofline"}


def load_published() -> dict[str, dict[str, float]]:
    """Return the authors' own predictions in milliseconds, by method then by the measurement's `table`."""
    (summary,) = (file for file in fetch(SOURCE.repositories) if file.name == f"{ROOT}summary/summary.csv")
    predictions: dict[str, dict[str, float]] = {method: {} for method in _PUBLISHED_COLUMNS}
    for row in summary.csv_rows():
        case = "-".join(filter(None, (row[key] for key in ("model_name", "mode", "seqlen", "batch", "option"))))
        for method, prefix in _PUBLISHED_COLUMNS.items():
            if cell := row[f"{prefix}_all_e2e_latency"]:
                predictions[method][f"label/{row['device']}/{case}"] = float(cell)
    return predictions
