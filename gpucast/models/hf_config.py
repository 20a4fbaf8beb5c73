"""Finding and reading a Hugging Face `config.json`, without importing transformers."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError
from gpucast.io.text import read_text

NEEDS_TRANSFORMERS = "Hugging Face models need transformers: pip install 'gpucast[transformers]'."
# Where a model keeps its config, and where a pipeline of diffusers keeps its denoiser's.
_PLACES = ("config.json", "unet/config.json", "transformer/config.json")
_MODELOPT_FILE = "hf_quant_config.json"
_NAMES_A_FORMAT = re.compile(r"fp[48]|int[48]|w[48]a|awq|modelopt|quant", re.IGNORECASE)


def config_path(name: str) -> Path:
    """`name` is a file, a folder that holds config.json, or an id on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return next((path / place for place in _PLACES if (path / place).is_file()), path / _PLACES[0])
    return path if path.exists() or path.suffix == ".json" else _from_hub(name)


def read_config(name: str) -> dict[str, Any]:
    """The fields at `config_path(name)`. Those of transformers have a `model_type`, and diffusers' a `_class_name`.

    ModelOpt writes its quantisation into a file of its own, which counts as the config's `quantization_config`.
    """
    path = config_path(name)
    fields = _read_json(path)
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type", fields.get("_class_name")), str):
        raise GpucastError(f"{path} is not a transformers config: it has no model_type.")
    prefix = path.name.removesuffix("config.json") if path.name.endswith("config.json") else ""
    if not fields.get("quantization_config") and (beside := path.with_name(prefix + _MODELOPT_FILE)).is_file():
        fields["quantization_config"] = _read_json(beside)
    return fields


def module_config(module: Any) -> dict[str, Any]:
    """The fields of a loaded transformers model's config. Any other module has none."""
    config = getattr(module, "config", None)
    return config.to_dict() if config is not None and hasattr(config, "sub_configs") else {}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise GpucastError(f"{path} is not valid JSON: {error}.") from error


def nested_configs(config: Any) -> Iterator[Any]:
    """A config object of transformers, and all those within it."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from nested_configs(value)


def _from_hub(model_id: str) -> Path:
    try:
        import huggingface_hub.constants
    except ImportError as error:
        raise GpucastError(NEEDS_TRANSFORMERS) from error

    # The library's own look-up imports its whole client, which would slow a cached prediction.
    folder = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{model_id.replace('/', '--')}")
    with contextlib.suppress(OSError, ValueError):
        revision = (folder / "refs" / "main").read_text()
        snapshot, absent = folder / "snapshots" / revision, folder / ".no_exist" / revision
        cached = next((snapshot / place for place in _PLACES if (snapshot / place).is_file()), None)
        # Another library may have fetched the config alone. Asking for ModelOpt's file is a long wait when offline, so
        # it is left to the ids that speak of a format.
        was_asked = any((each / _MODELOPT_FILE).is_file() for each in (snapshot, absent))
        if cached and (was_asked or not _NAMES_A_FORMAT.search(model_id)):
            return cached
    import huggingface_hub.errors

    try:
        path = _download(model_id, *_PLACES)
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            _download(model_id, _MODELOPT_FILE)
        return path
    except Exception as error:
        raise GpucastError(
            f"Cannot get the config of {model_id!r} from the Hugging Face hub ({type(error).__name__}). Check the id, "
            "your connection and, for a gated model, your login; or give a local file as hf:path/config.json."
        ) from error


def _download(model_id: str, place: str, *others: str) -> Path:
    """The first of these files that the hub has."""
    import huggingface_hub.errors

    try:
        return Path(huggingface_hub.hf_hub_download(model_id, place))
    except huggingface_hub.errors.EntryNotFoundError as error:
        if not others or isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):  # which means no connection
            raise
        return _download(model_id, *others)
