"""The one reader of a checkpoint's quantisation, in the forms that the quantisers write."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from gpucast.errors import GpucastError
from gpucast.graph.quantisation import FP8, MXFP4, NF4, NVFP4, ModuleRule, Quantisation, Scheme, grouped_integers

Settings = Mapping[str, Any]
Rules = tuple[list[ModuleRule], Scheme | None]  # with the scheme of all other layers

_LISTS_OF_SKIPPED = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "exclude_modules")
_MXFP8 = Scheme("fp8", 8 + 8 / 32, "fp8", group_inputs=32)
_BLOCK_FP8 = FP8._replace(group_inputs=128, group_outputs=128)


def quantisation_of(config: Mapping[str, Any]) -> Quantisation | None:
    """What the fields of a transformers config say. A format that is unknown is refused only where it is needed."""
    text_config = config.get("text_config")
    for part in (config, text_config if isinstance(text_config, dict) else {}):
        if settings := part.get("quantization_config") or part.get("compression_config"):
            return _read(json.dumps(settings, default=str))
    return None


@lru_cache(maxsize=64)  # the transforms remember their results by the identity of this one
def _read(text: str) -> Quantisation:
    settings, method = json.loads(text), None
    try:
        settings = settings.get("quantization", settings)  # as ModelOpt's own file nests them
        method = _method(settings)
        rules, default = _READERS[method](settings)
        skipped = [name for key in _LISTS_OF_SKIPPED for name in settings.get(key) or ()]
        return Quantisation((ModuleRule(skipped, None), *rules), default, _cache(settings))
    except re.error as error:
        raise GpucastError(f"The config's quantisation has the invalid pattern {error.pattern!r}: {error}.") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        part = f" with {error}" * (method in _READERS and isinstance(error, LookupError))
        return Quantisation(unknown=f"{method or text[:60]!r}{part}"[:120])


def _method(settings: Settings) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in settings:
        return "compressed-tensors"
    return str(settings["quant_method"]).lower().removesuffix("_marlin").replace("_", "-")


def _cache(settings: Settings) -> str | None:
    named = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(named, dict):
        return f"{'fp' if named['type'] == 'float' else named['type']}{named['num_bits']}"
    return None if str(named).lower() == "none" else str(named).lower()


def _fp8(settings: Settings) -> Rules:
    outputs, inputs = settings.get("weight_block_size") or (1, 1)
    return [], FP8._replace(group_inputs=max(inputs, 1), group_outputs=max(outputs, 1))


def _bitsandbytes(settings: Settings) -> Rules:
    if not settings.get("load_in_4bit"):
        return [], Scheme("int8", 8, library="bitsandbytes")
    return [], NF4 if settings.get("bnb_4bit_use_double_quant") else NF4._replace(bits=4 + 32 / 64)


def _packed_integers(settings: Settings) -> Rules:
    """AWQ, GPTQ and AutoRound. The last two can give single modules settings of their own."""
    library = "awq" if _method(settings) == "awq" else "gptq"

    def scheme(changes: Settings) -> Scheme | None:
        own = {**settings, **changes}
        bits, group = own.get("bits") or own["w_bit"], own.get("group_size", own.get("q_group_size", 128))
        return None if bits >= 16 else grouped_integers(bits, group, own.get("zero_point", True), library)

    rules = [
        ModuleRule(["re:" + re.sub("^[-+]:", "", pattern)], None if pattern.startswith("-:") else scheme(changes))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    rules += _by_name(settings.get("extra_config") or {}, scheme)
    rules += [ModuleRule(["lm_head"], scheme({}))] * bool(settings.get("lm_head"))
    if listed := settings.get("modules_in_block_to_quantize"):
        names = [name for each in listed for name in ([each] if isinstance(each, str) else each)]
        return [*rules, ModuleRule(names, scheme({}))], None
    return rules, scheme({})


def _compressed_tensors(settings: Settings) -> Rules:
    """A target is a path, a pattern or the name of a class, and the first two go before the last."""
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise LookupError(sparsity)
    rules, default = [], None
    for group in (settings.get("config_groups") or {}).values():
        scheme, targets = _group_scheme(group), group.get("targets") or ["Linear"]
        rules.append(ModuleRule(targets, scheme))
        default = default or (scheme if "Linear" in targets else None)
    return rules, default


def _group_scheme(group: Settings) -> Scheme | None:
    if not (weights := group.get("weights")):
        return None
    bits, size, rows = weights["num_bits"], weights.get("group_size") or 0, group.get("input_activations")
    if weights.get("type", "int") == "int":
        scheme = grouped_integers(bits, size, not weights.get("symmetric", True))
    elif bits == 4:
        scheme = MXFP4 if size == 32 else NVFP4
    elif bits == 8:
        scheme = _MXFP8 if size == 32 else _fp8({"weight_block_size": weights.get("block_structure")})[1] or FP8
    else:
        raise LookupError(f"{bits}-bit floats")
    narrow: dict[object, Any] = {(8, "float"): "fp8", (8, "int"): "int8", (4, "float"): "fp4"}
    return scheme._replace(
        activations=narrow[rows["num_bits"], rows["type"]] if rows and rows["num_bits"] < 16 else None
    )


def _modelopt(settings: Settings) -> Rules:
    if "quantized_layers" in settings:
        return _by_name(settings["quantized_layers"], _modelopt_scheme), None
    if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
        return _compressed_tensors({"config_groups": settings["config_groups"]})
    return [], _modelopt_scheme(settings)


def _modelopt_scheme(settings: Settings) -> Scheme | None:
    int4 = grouped_integers(4, int(settings.get("group_size") or 128), bool(settings.get("has_zero_point")))
    schemes = {
        "NONE": None,  # only the cache is quantised
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), FP8._replace(library="modelopt")),
        **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _BLOCK_FP8._replace(library="modelopt")),
        **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), NVFP4),
        **dict.fromkeys(("W4A16_AWQ", "W4A16_GPTQ"), int4),
        "W4A8_AWQ": int4._replace(activations="fp8"),
        "W4A16_NVFP4": NVFP4._replace(activations=None),
        "W8A16": Scheme("int8", 8),
        "W8A8_SQ_PER_CHANNEL": Scheme("int8", 8, "int8"),
        "MXFP8": _MXFP8,
    }
    return schemes[str(settings["quant_algo"]).upper()]


def _by_name(layers: Mapping[str, Settings], scheme_of: Callable[[Settings], Scheme | None]) -> list[ModuleRule]:
    """One rule for each scheme, from the settings of single modules."""
    names: dict[str, list[str]] = {}
    for name, settings in layers.items():
        names.setdefault(json.dumps(settings), []).append(f"re:{name}" if ".*" in name else name)
    return [ModuleRule(patterns, scheme_of(json.loads(text))) for text, patterns in names.items()]


_READERS: dict[str | None, Callable[[Settings], Rules]] = {
    **dict.fromkeys(("fp8", "fbgemm-fp8"), _fp8),
    **dict.fromkeys(("awq", "gptq", "auto-round"), _packed_integers),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp8": lambda _: ([], _MXFP8),
    "mxfp4": lambda _: ([], MXFP4),
    "nvfp4": lambda _: ([], NVFP4),
    "fp-quant": lambda _: ([], NVFP4),
    "eetq": lambda _: ([], Scheme("int8", 8)),
}
