"""`gpucast models`: the language models that are known by name."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from gpucast.models.architectures import Architecture, find_architecture, list_architectures, named_fields
from gpucast.report.text_table import aligned

_NUMBER_COLUMNS = {
    "layers": ("num_hidden_layers",),
    "hidden": ("hidden_size",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
}
_LEGEND = """
Case, an owner and endings such as -Instruct are ignored, as in meta-llama/Llama-3.1-8B-Instruct.
An ending such as -FP8, -AWQ or -GPTQ-Int4 gives the format of the weights.
`gpucast models NAME` prints a model's config, which you can edit and give as hf:config.json.
Every model of timm and torchvision is known by name too, and any other of transformers as hf:ID."""


def command(
    name: Annotated[str | None, typer.Argument(help="A model to show in full, as a config.json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """List the language models that gpucast knows offline, or show one's config."""
    if name is not None:
        found = find_architecture(name)
        print(json.dumps({"model_type": found.model_type} | named_fields(name), indent=2))
    elif as_json:
        print(json.dumps([asdict(each) for each in list_architectures()], indent=2))
    else:
        lines = [["name", *_NUMBER_COLUMNS, "aliases"], *map(_cells, list_architectures())]
        print(aligned(lines, right=_NUMBER_COLUMNS), _LEGEND, sep="\n")


def _cells(architecture: Architecture) -> list[str]:
    fields = architecture.fields
    numbers = [next((str(fields[key]) for key in keys if key in fields), "-") for keys in _NUMBER_COLUMNS.values()]
    return [architecture.name, *numbers, ", ".join(architecture.aliases)]
