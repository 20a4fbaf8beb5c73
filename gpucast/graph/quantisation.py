"""The narrow formats of weights: which module has which, and which kernels multiply by each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpucast.errors import GpucastError
from gpucast.hardware.device import Device
from gpucast.workload import WeightFormat

Format = Literal["fp8", "int8", "int4", "nf4", "fp4"]
Method = Literal[
    "narrow",  # one kernel casts the rows to a narrow format, and the matmul's arithmetic is in that format
    "weight-only",  # the matmul reads narrow weights and widens them as it goes
    "dequantise",  # as in bitsandbytes: one kernel widens the weights into a temporary, which a plain matmul reads
]
SIXTEEN_BITS = ("bf16", "fp16")


class Scheme(NamedTuple):
    """How one layer's weights are stored."""

    format: Format
    bits: float  # for each weight, with its share of the scales and zero points
    activations: Format | None = None  # what the rows are cast to, on a GPU that has units for it
    library: str = ""  # awq, gptq, bitsandbytes, modelopt or mxfp4, each of which runs only in some places
    # The inputs and the outputs that share a scale, which tensor parallelism must not cut.
    group_inputs: int = 1
    group_outputs: int = 1


class ModuleRule:
    """The modules that `patterns` name have `scheme`, or stay 16-bit if that is None.

    A pattern is a regular expression after "re:", and otherwise whole parts of a path, with `*` for any text.
    """

    def __init__(self, patterns: Iterable[str], scheme: Scheme | None) -> None:
        self.scheme, self._paths, globs, expressions = scheme, set[str](), [], []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern:
                globs.append(re.escape(pattern.strip(".")).replace(r"\*", ".*"))
            else:  # a checkpoint can list every expert of every layer, so these are looked up in a set
                self._paths.add(pattern.strip("."))
        expressions += [rf"(.*\.)?({'|'.join(globs)})(\.|$)"] * bool(globs)
        self._expressions = list(map(re.compile, expressions))

    def matches(self, path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        return any(each.match(path) for each in self._expressions) or not self._paths.isdisjoint(runs)


@dataclass(frozen=True, eq=False)
class Quantisation:
    """The formats of a whole model."""

    rules: tuple[ModuleRule, ...] = ()  # the first that matches a module holds for it
    default: Scheme | None = None  # of the blocks' layers that no rule matches. The head needs a rule
    cache: str | None = None  # the format of the keys and values, which a serving engine follows
    unknown: str = ""  # what the config names, if gpucast cannot price it

    @cached_property
    def formats(self) -> set[Format]:
        return {scheme.format for scheme in (self.default, *(rule.scheme for rule in self.rules)) if scheme}

    def scheme_of(self, paths: Sequence[str], is_head: bool = False) -> Scheme | None:
        """The scheme of a layer that a checkpoint may know by any of these paths."""
        found = (rule.scheme for rule in self.rules if any(map(rule.matches, paths)))
        return next(found, None if is_head else self.default)


def grouped_integers(bits: int, group: int, has_zeros: bool, library: str = "") -> Scheme:
    """Each `group` of weights shares a 16-bit scale, and perhaps a zero point. A `group` below 1 is a whole row."""
    formats: dict[int, Format] = {4: "int4", 8: "int8"}
    if bits not in formats:
        raise LookupError(f"{bits}-bit integers")
    extra_bits = (16 + bits * has_zeros) / group if group > 0 else 0
    return Scheme(formats[bits], bits + extra_bits, None, library, max(group, 1))


FP8 = Scheme("fp8", 8, "fp8")  # a scale for each row or block is next to nothing
NVFP4 = Scheme("fp4", 4 + 8 / 16, "fp4", group_inputs=16)
MXFP4 = Scheme("fp4", 4 + 8 / 32, library="mxfp4")  # engines pad a share that cuts its groups
NF4 = Scheme("nf4", 4 + 8 / 64 + 32 / 64 / 256, library="bitsandbytes")  # an 8-bit scale for each 64, and their scales
_BY_KEYWORD = {
    name: Quantisation(default=scheme)
    for name, scheme in {
        "fp8": FP8,
        "int8": Scheme("int8", 8),
        "int4": grouped_integers(4, 128, True)._replace(group_inputs=1),  # smaller groups are taken to suit any split
        "awq": grouped_integers(4, 128, True, "awq"),
        "gptq": grouped_integers(4, 128, True, "gptq"),
        "nf4": NF4,
        "fp4": NVFP4,
    }.items()
}


def chosen_quantisation(own: Quantisation | None, weights: WeightFormat | None) -> Quantisation | None:
    """The checkpoint's `own` formats, unless `weights` asks for another. None leaves all as `precision` says."""
    if weights:
        asked = _BY_KEYWORD.get(weights)
        return own if own and asked and own.formats == asked.formats else asked
    if own and own.unknown:
        raise GpucastError(
            f"gpucast does not know the quantisation that the model's config names: {own.unknown}. "
            "Give weights, the format that is nearest to it."
        )
    return own


class Runtime(NamedTuple):
    """What decides the kernels of a quantised layer, besides its scheme."""

    units: frozenset[Format] = frozenset()  # the narrow formats that the GPU multiplies as they are
    trains: bool = False
    serves: bool = False  # a serving engine runs it
    few_rows: bool = False  # so few that bitsandbytes multiplies them without a widened copy of the weights

    def method(self, scheme: Scheme) -> Method:
        if self.trains or (scheme.format == "nf4" and not self.few_rows):
            return "dequantise"
        return "narrow" if scheme.activations in self.units else "weight-only"

    def converts_stacks(self, scheme: Scheme) -> bool:
        """Under transformers, bitsandbytes replaces only `nn.Linear`, and a stack of experts is none."""
        is_bitsandbytes = scheme.library == "bitsandbytes" or (self.trains and scheme == _BY_KEYWORD["int8"].default)
        return self.serves or not is_bitsandbytes


def units_of(device: Device | None) -> frozenset[Format]:
    """The narrow formats that a GPU multiplies as they are. An unknown one is taken to have units for all."""
    rates = (device.fp8_tflops, device.int8_tops, device.fp4_tflops) if device else (1, 1, 1)
    names: tuple[Format, ...] = ("fp8", "int8", "fp4")
    return frozenset(name for name, rate in zip(names, rates, strict=True) if rate)
