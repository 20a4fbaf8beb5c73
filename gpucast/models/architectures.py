"""Well-known language models by name, since their configs on the hub are often gated. Imports no model library.

`architectures.csv` gives each as the fields of its transformers config. Its column `read_in` says where the sizes were
read, and docs/models.md names those places. An alias has the same layers, and after `=` a context of its own.
"""

import csv
import json
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, suggest
from gpucast.models.recipe import Recipe

# Parts of a name on the hub that say who published the weights or how they were tuned.
_NO_PART_OF_THE_SHAPE = frozenset(("meta", "nvidia", "base", "pt", "instruct", "it", "chat", "thinking", "hf"))

_INT4, _INT8 = ({"num_bits": bits, "type": "int"} for bits in (4, 8))
# The endings of quantised checkpoints, each with the quantisation that such a config names.
_ENDINGS: dict[str, dict[str, Any] | None] = {
    "bf16|fp16": None,
    "(awq|int4-awq|awq-(int4|4bit))": {"quant_method": "awq", "bits": 4},
    "(gptq|gptq-(int4|4bit))": {"quant_method": "gptq", "bits": 4},
    "gptq-(int8|8bit)": {"quant_method": "gptq", "bits": 8},
    "(quantized.)?w4a16|int4": {"config_groups": {"all": {"weights": _INT4 | {"group_size": 128}}}},
    "(quantized.)?w8a16": {"config_groups": {"all": {"weights": _INT8}}},
    "(quantized.)?w8a8": {"config_groups": {"all": {"weights": _INT8, "input_activations": _INT8}}},
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "fp8": {"quant_method": "fp8"},
    "fp8-dynamic": {"quant_method": "fp8", "weight_block_size": None},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "(nv)?fp4": {"quant_method": "nvfp4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "gguf|exl[23]|mlx(-.*)?": {},
}
_QUANTISED_NAME = re.compile(rf"(.+?)-({'|'.join(_ENDINGS)})")
_FP8_IN_BLOCKS = ("qwen3", "deepseek", "minimax", "glm")  # the model types whose makers publish FP8 in blocks of 128
_QWEN2_PADDING = {29568: 29696}  # Qwen pads the 72B's MLP before it packs the integers, so that GPUs can share it


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's shape. `fields` are those that differ from the defaults of `model_type`'s config class, or may."""

    name: str
    aliases: tuple[str, ...]
    model_type: str
    fields: dict[str, Any]
    read_in: str
    contexts: dict[str, int]  # of the aliases that have their own

    def recipe(self, **keywords: Any) -> Recipe:
        """The recipe that spells the model out, and so is equal for all its names. `keywords` are its other fields."""
        config = json.dumps(self.fields, sort_keys=True)
        return Recipe(model=f"transformers:{self.model_type}", config=config, **keywords)


@cache
def list_architectures() -> tuple[Architecture, ...]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as stream:
        return tuple(map(_from_row, csv.DictReader(stream)))


def architecture_names() -> list[str]:
    """Every name and alias."""
    return [name for each in list_architectures() for name in (each.name, *each.aliases)]


def match_architecture(name: str) -> Architecture | None:
    """The architecture of a name such as `llama-3.1-8b` or `Qwen/Qwen3-32B-FP8`; None if it is none."""
    return None if ":" in name else _by_spelling().get(_without_tuning(_parts_of(name)[0]))


def find_architecture(name: str) -> Architecture:
    """As `match_architecture`, but an unknown name is an error."""
    if found := match_architecture(name):
        return found
    raise GpucastError(f"Unknown language model {name!r}.{suggest(name.rpartition('/')[2], architecture_names())}")


def named_fields(name: str) -> dict[str, Any]:
    """The config of a built-in name, with the context of its alias and the quantisation of its ending."""
    found, (base, ending) = find_architecture(name), _parts_of(name)
    contexts = {_parts_of(alias)[0]: tokens for alias, tokens in found.contexts.items()}
    context = contexts.get(base) or contexts.get(_without_tuning(base))
    fields = found.fields | ({"max_position_embeddings": context} if context else {})
    if not ending:
        return fields
    settings = next(each for pattern, each in _ENDINGS.items() if re.fullmatch(pattern, ending))
    settings = None if settings is None else settings or {"quant_method": ending}
    if name.lower().startswith("nvidia/") and ending in ("fp8", "fp4", "nvfp4"):
        settings = {"quant_algo": "FP8" if ending == "fp8" else "NVFP4", "kv_cache_quant_algo": "FP8"}
    elif ending == "fp8" and found.model_type.startswith(_FP8_IN_BLOCKS):
        settings = _ENDINGS["fp8-block"]
    elif ending == "mxfp4" and found.model_type == "gpt_oss":
        return fields
    elif re.search("awq|gptq", ending) and fields.get("intermediate_size") in _QWEN2_PADDING:
        fields["intermediate_size"] = _QWEN2_PADDING[fields["intermediate_size"]]
    return fields | {"quantization_config": settings}


def spelt_out(recipe: Recipe) -> Recipe:
    """The recipe with a built-in name replaced by its config, which `recipe.config` may change. Others are kept."""
    if not (found := match_architecture(recipe.model)):
        return recipe
    config = json.dumps(named_fields(recipe.model) | json.loads(recipe.config), sort_keys=True)
    return replace(recipe, model=f"transformers:{found.model_type}", config=config)


def _from_row(row: dict[str, str]) -> Architecture:
    name, aliases, model_type, read_in = (row.pop(key) for key in ("name", "aliases", "model_type", "read_in"))
    others = dict(pair.split("=") for pair in row.pop("other_fields").split())
    contexts = dict(alias.partition("=")[::2] for alias in aliases.split())
    return Architecture(
        name=name,
        aliases=tuple(contexts),
        model_type=model_type,
        fields={key: json.loads(text) for key, text in (row | others).items() if text},
        read_in=read_in,
        contexts={alias: int(tokens) for alias, tokens in contexts.items() if tokens},
    )


@cache
def _by_spelling() -> dict[str, Architecture]:
    named = ((name, each) for each in list_architectures() for name in (each.name, *each.aliases))
    return {_without_tuning(_parts_of(name)[0]): each for name, each in named}


def _parts_of(name: str) -> tuple[str, str]:
    """The name in its one spelling and without its owner, and the ending that says how it is quantised."""
    plain = re.sub(r"[-_ ]+", "-", name.rpartition("/")[2].strip().lower())
    quantised = _QUANTISED_NAME.fullmatch(plain)
    base, ending = quantised.group(1, 2) if quantised else (plain, "")
    return re.sub(r"^((?:meta-|nvidia-)?[a-z]+)-(?=\d)", r"\1", base), ending  # Llama-3 and Qwen3 are spelt both ways


def _without_tuning(name: str) -> str:
    return "-".join(word for word in name.split("-") if word not in _NO_PART_OF_THE_SHAPE)
