"""Checks of a Hugging Face config before transformers sees it, since its constructors build lists of any length."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from gpucast.errors import GpucastError, check_count

MAX_DEPTH = 4096  # of layers, blocks, stages and whatever else repeats a module
MAX_EXPERTS = 2**14
MAX_LABELS = 2**20
MAX_SIZE = 2**25  # of any other whole number, such as a width, a vocabulary or a count of positions
MAX_NESTING = 16


def _words(words: str) -> re.Pattern[str]:
    """Return a pattern for a key that has one of `words` between its underscores."""
    return re.compile(rf"(^|_)({'|'.join(words.split())})(_|$)", re.IGNORECASE)


_DEPTH = _words("""layers? depths? blocks repeats stages levels? stacks convs flows codebooks quantizers branches
    upsamples resolutions networks attends cycles iters passes""")
_REPEATS = _words("hidden_groups inner_group code_groups group_detr altup_num_inputs merger_times pretraining_tp")
_EXPERTS, _LABELS = _words("experts"), _words("labels classes")
_SIZE = _words("""sizes? dims? d width channels heads? kv inner embd embeddings positions vocab tokens length len
    groups? num n frames""")
# They multiply nothing, and -1 often has a meaning.
_NO_COUNT = re.compile(r"(^|_)(ids?|idx|index|indexes|indices|seed|theta|base|freq|offset|value|feature_layers?)$")
_MAY_BE_OFF = _words("max(?!_position) window chunk top")
# No model works without these, whether or not its class declares them under this name.
_REQUIRED = re.compile(
    r"((num|n)_)?((hidden|encoder|decoder)_)?layers?|depths?|((num|n)_)?((encoder|decoder)_)?(attention_|key_value_)?"
    r"heads?|(hidden|intermediate|vocab|image|patch)_sizes?|(head|embed|encoder_ffn|decoder_ffn)_dim|"
    r"d_(model|ff|kv)|n_(embd|positions)|num_channels"
)
_SCALARS = ("num_hidden_layers", "hidden_size", "vocab_size")  # the others may be null, or a list by stage


def check_config(fields: Mapping[str, Any], config_class: Any, classes: Mapping[str, Any], path: str = "") -> None:
    """Raise a `GpucastError` that names the first key of `fields` whose value is impossible or past a limit.

    `config_class` gives the declared keys and their defaults, and may be None. `classes` holds the class of each
    `model_type`, for nested configs. `path` leads to `fields` from the outermost config.
    """
    if path.count(".") > MAX_NESTING:
        raise GpucastError(f"The config's {path[:-1]} is nested more than {MAX_NESTING} deep, which is the limit.")
    declared = inspect.signature(config_class.__init__).parameters if config_class else {}
    for key, value in fields.items():
        if key in ("id2label", "label2id"):
            continue
        name = f"The config's {path}{key}"
        parameter = declared.get(getattr(config_class, "attribute_map", {}).get(key, key))
        default = None if parameter is None else parameter.default
        bounds = _bounds(key, parameter is not None, default)
        if key == "architectures" and not isinstance(value, list | None):
            raise GpucastError(f"{name} must be a list of class names, not {value!r}.")
        if bounds and key in _SCALARS and type(default) is int:
            check_count(name, value, bounds[0])
        elif isinstance(value, dict):
            model_type = str(value.get("model_type"))
            inner = classes[model_type] if model_type in classes else getattr(config_class, "sub_configs", {}).get(key)
            check_config(value, inner, classes, f"{path}{key}.")
        elif bounds:
            _check(name, value, *bounds)


def _bounds(key: str, is_declared: bool, default: Any) -> tuple[int, int | None] | None:
    """Return the most and the least that a key may be. A key without a least need not be a whole number."""
    is_required = bool(_REQUIRED.fullmatch(key)) and not (type(default) is int and default < 1)
    if _NO_COUNT.search(key) or isinstance(default, float):
        return None
    if _LABELS.search(key):
        most = MAX_LABELS
    elif _EXPERTS.search(key):
        most = MAX_EXPERTS
    elif _REPEATS.search(key) or (_DEPTH.search(key) and not _SIZE.search(re.sub("(^|_)(num|n|head)_", "_", key))):
        most = MAX_DEPTH
    elif is_declared or is_required:
        most = MAX_SIZE
    else:
        return None  # a note that the model never reads
    is_count = type(default) is int and default >= 0 and (most < MAX_SIZE or _SIZE.search(key))
    return most, 1 if is_required else 0 if key == "num_labels" or (is_count and not _MAY_BE_OFF.search(key)) else None


def _check(name: str, value: Any, most: int, least: int | None) -> None:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif least is not None and item is not None:
            check_count(name, item, most, least)
        elif type(item) is int and item > most:
            raise GpucastError(f"{name} is {item:,}, and the limit is {most:,}.")
