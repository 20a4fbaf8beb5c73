"""Inputs for one pass of a transformers model over a whole sequence, made up from its config and its arguments."""

import inspect
import json
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.trace.batch_dims import MAX_LISTED_IMAGES
from gpucast.capture.trace.example import Example, diagonal_boxes
from gpucast.errors import GpucastError, check_count
from gpucast.models.hf_config import nested_configs
from gpucast.models.hf_images import Image, find_image
from gpucast.models.recipe import Recipe

DEFAULT_SEQ_LEN = 512  # for a model without a limit
MAX_OWN_SEQ_LEN = 4096
# Without a mask, decoders search their positions for packed sequences. Past this length that is too much to compute
# for a trace that serves every batch.
_MOST_UNMASKED_TOKENS = 1024
_DEFAULT_SIZE = 224
_AUDIO_SAMPLES = 160_000  # ten seconds

_images: weakref.WeakKeyDictionary[nn.Module, Image | None] = weakref.WeakKeyDictionary()  # finding one takes traces


def example(model: Any, recipe: Recipe, batch: int, device: str, training: bool) -> Example:
    """Return `model` with inputs of `batch` samples on `device`. `training` adds the labels of its own loss."""
    inputs = _Inputs(model, recipe, batch, device)
    inputs.add_text()
    inputs.add_signal()
    if training:
        inputs.add_labels()
    inputs.note_unused(training)
    return Example(
        model,
        (),
        inputs.given,
        recipe.model,
        stand_in=True,
        warnings=tuple(inputs.warnings),
        fixed_batch=inputs.fixed_batch,
        eval_mode=recipe.eval_mode,
        size=inputs.side,
    )


class _Inputs:
    def __init__(self, model: Any, recipe: Recipe, batch: int, device: str) -> None:
        self._model, self._config, self._recipe = model, model.config, recipe
        self._batch, self._device = batch, device
        self._accepted = inspect.signature(model.forward).parameters
        self._main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
        # An image is the main input, or is paired with a text as in CLIP.
        self._sees_image = self._main == "pixel_values" or "return_loss" in self._accepted
        self._is_detector = self._main == "pixel_values" and type(model).__name__.endswith("ForObjectDetection")
        self._tokens = 0
        self.given: dict[str, Any] = {}
        self.warnings: list[str] = []  # on what was assumed
        self.fixed_batch = False
        self.side: int | None = None  # of an image in the prompt

    def add_text(self) -> None:
        if self._main != "input_ids" and "decoder_input_ids" not in self._accepted:
            return
        tokens, is_own = _seq_len(self._model, self._recipe.seq_len)
        image = self._prompt_image()
        if image and tokens < image.least_seq_len:
            tokens = image.least_seq_len
            self.warnings.append(f"The sequence was lengthened to {tokens:,} tokens, to hold the image.")
        elif not is_own:
            self.warnings.append(f"The step is one pass over {tokens:,} tokens. Set seq_len for another length.")
        self._tokens = tokens
        if self._main == "input_ids":
            self.given["input_ids"] = self._text(self._batch, self._device)
            is_long = tokens > _MOST_UNMASKED_TOKENS and self._recipe.attention != "explicit"
            if is_long and "attention_mask" in self._accepted:
                self.given["attention_mask"] = self._ones(tokens).bool()
        if "decoder_input_ids" in self._accepted:
            self.given["decoder_input_ids"] = self._text(self._batch, self._device)
        if image:
            self.given |= image.prompt(self._model, self._text(1, "cpu"), self._batch, self._device)
            self.fixed_batch = len(image.arguments) > 1  # the model goes through the images one by one
            self.side = image.side
            share = f", which takes {image.tokens:,} of its {tokens:,} tokens" if image.tokens else ""
            self.warnings.append(f"Each sample has one image of {image.side} pixels a side{share}.")

    def _prompt_image(self) -> Image | None:
        has_tower = "pixel_values" in self._accepted or getattr(self._config, "vision_config", None) is not None
        if self._main != "input_ids" or self._sees_image or not has_tower:
            return None
        if self._model not in _images:
            _images[self._model] = find_image(self._model, self._recipe.size)
        if _images[self._model] is None:
            size = f" of {self._recipe.size} pixels" if self._recipe.size else ""
            self.warnings.append(
                f"The step is text alone, and no vision tower ran: gpucast cannot make up an image{size} for "
                f"{type(self._model).__name__}. Pass the module with its processor's inputs."
            )
        return _images[self._model]

    def add_signal(self) -> None:
        """The image or the sound of a model that is about one."""
        config, main = self._config, self._main
        if self._sees_image:
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            side = self._recipe.size or getattr(vision, "image_size", None) or _DEFAULT_SIZE
            if self._is_detector and not self._recipe.size and not getattr(vision, "image_size", None):
                self.warnings.append(f"The images have {side} pixels a side. Set size for another, such as 800.")
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            sides = [side, side] if isinstance(side, int) else side
            self.given["pixel_values"] = self._noise(*frames, getattr(vision, "num_channels", 3), *sides)
        elif main == "input_features" and hasattr(config, "num_mel_bins"):
            self.given[main] = self._noise(config.num_mel_bins, 2 * config.max_source_positions)
        elif main == "input_values" and hasattr(config, "num_mel_bins"):
            self.given[main] = self._noise(config.max_length, config.num_mel_bins)
        elif main == "input_values":
            self.given[main] = self._noise(self._recipe.seq_len or _AUDIO_SAMPLES)
        elif main != "input_ids":
            name = type(self._model).__name__
            raise GpucastError(f"gpucast cannot make up {main} for {name}. Pass the module with its inputs.")

    def add_labels(self) -> None:
        name = type(self._model).__name__
        labels: dict[str, Any] = {
            key: self._ones() for key in ("start_positions", "end_positions", "next_sentence_label")
        }
        if name.endswith("Classification") and "Token" not in name:
            labels["labels"] = self._ones() if self._config.num_labels > 1 else self._ones().float()
        elif self._is_detector:
            check_count("A detector's batch", self._batch, MAX_LISTED_IMAGES)
            labels["labels"], self.fixed_batch = [self._objects() for _ in range(self._batch)], True
        elif self._tokens:
            is_text = not name.endswith("Classification")
            labels["labels"] = self._text(self._batch, self._device) if is_text else self._ones(self._tokens)
        self.given |= {key: value for key, value in labels.items() if key in self._accepted}

    def note_unused(self, training: bool) -> None:
        recipe = self._recipe
        if getattr(self._config, "audio_config", None) is not None and self._main == "input_ids":
            self.warnings.append("The step has no sound, so the model's audio tower did not run.")
        if training and json.loads(recipe.config).get("gradient_checkpointing"):
            self.warnings.append("The config's gradient_checkpointing has no effect here: recompute decides.")
        if recipe.size and "pixel_values" not in self.given and self._model not in _images:
            self.warnings.append(f"{recipe.model} takes no images here, so size has no effect.")
        if recipe.seq_len and not self._tokens and self._main != "input_values":
            self.warnings.append(f"{recipe.model} takes no tokens, so seq_len has no effect.")

    def _text(self, rows: int, device: str) -> Tensor:
        """A real run needs varied tokens, or a mixture of experts would send them all one way."""
        sizes = [size for part in nested_configs(self._config) if (size := getattr(part, "vocab_size", None))]
        if self._device == "meta" or min(sizes, default=0) < 10:
            return torch.ones(rows, self._tokens, dtype=torch.long, device=device)
        # Special tokens lie at the two ends of a vocabulary.
        return torch.randint(min(sizes) // 5, min(sizes) // 2, (rows, self._tokens), device=device)

    def _objects(self) -> dict[str, Tensor]:
        """Each box is its centre and its sides, as shares of the image."""
        first, last = diagonal_boxes(1, self._device).split(2, dim=1)
        boxes = torch.cat([(first + last) / 2, last - first], 1)
        return {"boxes": boxes, "class_labels": boxes.new_zeros(len(boxes)).long()}

    def _ones(self, *shape: int) -> Tensor:
        return torch.ones(self._batch, *shape, dtype=torch.long, device=self._device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.rand(self._batch, *shape, dtype=torch.float32, device=self._device)


def _seq_len(model: Any, wanted: int | None) -> tuple[int, bool]:
    """The sequence length, and whether it is the user's or the model's own."""
    text = model.config.get_text_config()
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 0
    tables = [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and ("position" in path or "wpe" in path)
        and len(module.weight) >= limit > 0
    ]
    if tables and tables[0].padding_idx is not None:  # RoBERTa counts positions from after the padding token
        limit = len(tables[0].weight) - tables[0].padding_idx - 1
    if wanted:
        if tables and wanted > limit:
            raise GpucastError(f"seq_len {wanted:,} is more than the model's {limit:,} positions.")
        return wanted, True
    if 0 < limit <= MAX_OWN_SEQ_LEN:
        return limit, True
    return MAX_OWN_SEQ_LEN if limit > 0 else DEFAULT_SEQ_LEN, False
