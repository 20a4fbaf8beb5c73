"""Settings files: TOML, JSON and YAML."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, suggest
from gpucast.io.text import column_name, read_text

MAX_SETTINGS_BYTES = 2**20
_MAX_REPEATED_VALUES = 100_000  # that the aliases of a YAML file may stand for
SETTINGS_SUFFIXES = (".toml", ".json", ".yaml", ".yml")


def read_settings(path: Path | str) -> dict[str, Any]:
    """The keys and values of a TOML, JSON or YAML file."""
    import tomllib

    suffix = Path(path).suffix.lower()
    if suffix not in SETTINGS_SUFFIXES:
        raise GpucastError(f"The name of {path} must end in {', '.join(SETTINGS_SUFFIXES)}.")
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        if suffix == ".toml":
            settings = tomllib.loads(text)
        elif suffix == ".json":
            settings = json.loads(text, object_pairs_hook=_unique_keys)
        else:
            settings = _parse_yaml(text)
    # PyYAML lets the second and third out for a tag that its value does not suit, as in `!!bool maybe`.
    except (ValueError, LookupError, AttributeError, RecursionError) as error:
        raise GpucastError(f"{path} is not valid {suffix[1:].upper()}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise GpucastError(f"{path} must hold keys with their values.")
    return settings


def with_plain_keys(settings: dict[Any, Any], where: object) -> dict[str, Any]:
    """Return the settings under keys in lower case with underscores, without those whose value is None."""
    plain = {column_name(str(key)): value for key, value in settings.items()}
    if len(plain) < len(settings):
        raise GpucastError(f"{where}: a key is given twice, in two spellings.")
    return {key: value for key, value in plain.items() if value is not None}


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times.")
    return dict(pairs)


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_document(self, node: Any) -> Any:
            _check_yaml(node, len(text) + _MAX_REPEATED_VALUES)
            return super().construct_document(node)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _unique_keys([(str(key.value), None) for key, _ in node.value])
            return super().construct_mapping(node, deep)

    # YAML 1.1 takes 1e-3 for text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[+-]?\d+\.?\d*[eE][+-]?\d+$"), "+-0123456789")
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _check_yaml(root: Any, most_values: int) -> None:
    """Refuse what PyYAML would misread or never finish, before it builds anything. Text counts by its length."""
    waiting = [("the file", root)]
    while waiting:
        key, node = waiting.pop()
        most_values -= len(node.value)
        if most_values < 0:
            raise ValueError(f"{key} contains itself, or its aliases repeat over {_MAX_REPEATED_VALUES:,} values.")
        if node.id == "sequence":
            waiting += [(key, item) for item in node.value]
        elif node.id == "mapping":
            for name, value in node.value:
                waiting += [(key, name), (name.value if node is root and name.id == "scalar" else key, value)]
        elif node.style is None and re.fullmatch(r"0\d+", node.value):
            # YAML 1.1 reads [1,024] as 1 and the octal number 20.
            raise ValueError(f"{key} has {node.value}. Write numbers without leading zeros or thousands separators.")


def check_keys(mapping: Iterable[Any], allowed: Iterable[str], where: object) -> None:
    """Refuse a key that is not allowed, and name the one that was probably meant."""
    known = list(allowed)
    for key in mapping:
        if key not in known:
            hint = suggest(str(key), known) or f" The keys are {', '.join(known)}."
            raise GpucastError(f"{where}: unknown key {key!r}.{hint}")


def names_a_file(what: str, value: object) -> bool:
    """Return whether the keyword `what` was given a spec file, and not a name."""
    if not isinstance(value, str | Path):
        raise GpucastError(f"{what} must be a name or the path of a spec file, not {value!r}.")
    return isinstance(value, Path) or value.lower().endswith(SETTINGS_SUFFIXES)
