"""transformers models from a config alone. No weights are downloaded, and no remote code runs."""

import json
import re
from typing import Any

from torch import nn

from gpucast.capture.prepare.flash import fuse_attention
from gpucast.errors import GpucastError, suggest
from gpucast.models.hf_config import NEEDS_TRANSFORMERS, nested_configs
from gpucast.models.hf_limits import check_config
from gpucast.models.recipe import Recipe

try:
    import transformers
except ImportError as error:
    raise GpucastError(NEEDS_TRANSFORMERS) from error

# In the order in which a config without `architectures` is given a head.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "CTC",
)


def build(model_type: str, recipe: Recipe) -> nn.Module:
    """The model of the default config of `model_type`, changed by the fields in `recipe.config`."""
    fields = _under_known_types(json.loads(recipe.config) | {"model_type": model_type})
    if (model_type := fields.pop("model_type")) not in transformers.CONFIG_MAPPING:
        advice = (
            " It needs remote code, which gpucast never runs."
            if "auto_map" in fields
            else suggest(model_type, transformers.CONFIG_MAPPING.keys())
        )
        raise GpucastError(f"transformers {transformers.__version__} has no model type {model_type!r}.{advice}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    check_config(fields, config_class, transformers.CONFIG_MAPPING)
    config = config_class(**_plain(fields))
    for part in nested_configs(config):
        part.use_cache = False
    for part in (config, getattr(config, "vision_config", None), getattr(config, "encoder", None)):
        if recipe.size and part is not None and hasattr(part, "image_size"):
            part.image_size = (recipe.size,) * 2 if isinstance(part.image_size, list | tuple) else recipe.size
    head = _head(config, recipe.head)
    if "ForSequenceClassification" in head.__name__ and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # decoders refuse a batch without one
    fused = recipe.attention != "explicit" and head._supports_sdpa
    model = head._from_config(config, attn_implementation=None if fused else "eager")
    if recipe.attention != "explicit":
        fuse_attention(model)
    model.tie_weights()  # transformers 5.0 leaves them apart on the meta device
    return model


def _under_known_types(fields: dict[str, Any], levels: int = 2) -> dict[str, Any]:
    """A config that has a `model_type` of its own may still name one of transformers' classes, and so may its parts."""
    if levels:
        fields = {
            key: _under_known_types(each, levels - 1) if isinstance(each, dict) else each
            for key, each in fields.items()
        }
    names = fields.get("architectures")
    if str(fields.get("model_type")) in transformers.CONFIG_MAPPING or not isinstance(names, list):
        return fields
    known = next(filter(None, map(_model_class, names)), None)
    return fields | {"model_type": known.config_class.model_type} if known else fields


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """The workload decides the dtype and the recomputation. A named kernel or class could be code from the hub."""
    dropped: tuple[str, ...] = ("torch_dtype", "dtype", "quantization_config", "auto_map", "use_pretrained_backbone")
    dropped += ("gradient_checkpointing",)
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in dropped and "_implementation" not in key
    }


def _head(config: Any, wanted: str | None) -> Any:
    if wanted:
        tasks = _tasks(config.model_type)
        if head := _model_class(tasks.get(wanted.lower().replace("_", "-"), wanted)):
            return head
        raise GpucastError(f"transformers has no class {wanted!r}. This model's heads are {', '.join(tasks)}.")
    tables = transformers.models.auto.modeling_auto
    defaults = [getattr(tables, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS] + [tables.MODEL_MAPPING_NAMES]
    for name in (*(config.architectures or ()), *(table.get(config.model_type) for table in defaults)):
        if head := _model_class(name):
            return head
    raise GpucastError(f"transformers has no model class for {config.model_type!r}.")


def _tasks(model_type: str) -> dict[str, str]:
    """The class for each task that transformers has a head for, by the task's name in `AutoModelFor...`."""
    tasks = {}
    for key, table in vars(transformers.models.auto.modeling_auto).items():
        if (match := re.fullmatch(r"MODEL(?:_FOR_(\w+))?_MAPPING_NAMES", key)) and model_type in table:
            names = table[model_type]
            tasks[(match[1] or "none").lower().replace("_", "-")] = names if isinstance(names, str) else names[0]
    return tasks


def _model_class(name: object) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None
