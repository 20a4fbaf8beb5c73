"""transformers models from a config alone. No weights are downloaded, and no remote code runs."""

import inspect
import json
from typing import Any

import torch
from torch import nn

from gpucast.errors import GpucastError, suggest
from gpucast.graph.recipe import Recipe

try:
    import transformers
except ImportError as error:
    raise GpucastError("Hugging Face models need transformers: pip install 'gpucast[transformers]'.") from error

DEFAULT_SEQ_LEN = 512
_WHISPER_DECODER_TOKENS = 128
_AUDIO_SAMPLES = 160_000  # ten seconds

# In the order in which a config without `architectures` is given a head.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC")


def build(model_type: str, recipe: Recipe) -> nn.Module:
    fields = json.loads(recipe.config)
    if model_type not in transformers.CONFIG_MAPPING:
        advice = (
            " It needs remote code, which gpucast never runs."
            if "auto_map" in fields
            else suggest(model_type, transformers.CONFIG_MAPPING.keys())
        )
        raise GpucastError(f"transformers {transformers.__version__} has no model type {model_type!r}.{advice}")
    # The workload decides the dtype. A named kernel could be code from the hub.
    dropped = ("model_type", "torch_dtype", "dtype", "quantization_config", "auto_map")
    fields = {key: value for key, value in fields.items() if key not in dropped and "_implementation" not in key}
    config = transformers.CONFIG_MAPPING[model_type](**fields)
    config.use_cache = False
    if recipe.size and hasattr(config, "image_size"):
        config.image_size = recipe.size
    head = _head(config, recipe.head)
    if "ForSequenceClassification" in head.__name__ and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # decoders refuse a batch without one
    fused = recipe.attention == "fused" and head._supports_sdpa
    return head._from_config(config, attn_implementation=None if fused else "eager")


def _head(config: Any, wanted: str | None) -> Any:
    if wanted and not hasattr(transformers, wanted):
        raise GpucastError(f"transformers has no class {wanted!r}.")
    tables = transformers.models.auto.modeling_auto
    defaults = [getattr(tables, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS] + [tables.MODEL_MAPPING_NAMES]
    for name in (wanted, *(config.architectures or ()), *(table.get(config.model_type) for table in defaults)):
        head = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
            return head
    raise GpucastError(f"transformers has no model class for {config.model_type!r}.")


def inputs(model: Any, recipe: Recipe, batch: int, device: str, training: bool) -> dict[str, Any]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    tokens = recipe.seq_len or min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
    if config.model_type == "reformer" and config.axial_pos_embds and not recipe.seq_len:
        tokens = limit  # its positions are factorised for this length

    def ids(*shape: int) -> torch.Tensor:
        return torch.ones(batch, *shape, dtype=torch.long, device=device)

    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    given = {}
    if main == "input_ids":
        learned = any(
            isinstance(each, nn.Embedding) and ("position" in path or "wpe" in path)
            for path, each in model.named_modules()
        )
        if limit and tokens > limit and learned:
            raise GpucastError(f"seq_len {tokens} is more than the model's {limit} positions.")
        given[main] = ids(tokens)
    if main == "pixel_values" or (type(model).__name__.endswith("Model") and "return_loss" in accepted):
        vision = getattr(config, "vision_config", config)
        side = recipe.size or getattr(vision, "image_size", 224)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        sides = [side, side] if isinstance(side, int) else side
        given["pixel_values"] = torch.rand(batch, *frames, getattr(vision, "num_channels", 3), *sides, device=device)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        given[main] = torch.rand(batch, config.num_mel_bins, 2 * config.max_source_positions, device=device)
        tokens = recipe.seq_len or _WHISPER_DECODER_TOKENS
    elif main == "input_values":
        given[main] = torch.rand(batch, recipe.seq_len or _AUDIO_SAMPLES, device=device)
        tokens = 16
    if not given:
        raise GpucastError(
            f"gpucast cannot make up {main} for {type(model).__name__}. Pass the module with its inputs."
        )
    if "decoder_input_ids" in accepted:
        given["decoder_input_ids"] = ids(tokens)
    if training:
        name = type(model).__name__
        per_sample = name.endswith("Classification") and "Token" not in name
        labels = {"labels": ids() if per_sample else ids(tokens)}
        labels |= {key: ids() for key in ("start_positions", "end_positions", "next_sentence_label")}
        if main != "pixel_values" or per_sample:
            given |= {key: value for key, value in labels.items() if key in accepted}
    return given
