"""A question's keywords, checked and resolved."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gpucast.errors import GpucastError
from gpucast.frameworks import FRAMEWORKS
from gpucast.generation import Generation
from gpucast.graph.quantisation import SIXTEEN_BITS
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.hardware.links import DEFAULT_NETWORK, is_network_name
from gpucast.hardware.nodes import NodeType, known_instance, usual_node
from gpucast.models.recipe import ATTENTION_CHOICES, Recipe
from gpucast.predictor.predictor import Predictor
from gpucast.schema import check_keywords, keyword, keywords_of, plain
from gpucast.workload import GLOBAL_BATCH, MAX_BATCH, PRECISIONS, Workload

MAX_BUDGET_TOKENS = 10**18
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def _token_count(tokens: object) -> int:
    """People write a budget as 15e12, 1.4T or 300B."""
    is_number = isinstance(tokens, numbers.Real) and not isinstance(tokens, bool)
    text = str(tokens).strip().lower().replace("_", "") if is_number or isinstance(tokens, str) else ""
    if match := re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?(?:e\+?\d\d?)?) ?([kmbgt]?)", text):
        count = math.ceil(Decimal(match[1]).scaleb(_POWERS[match[2]]))
        if 1 <= count <= MAX_BUDGET_TOKENS:
            return count
    raise GpucastError(f"tokens must be a number from 1 to 1e18, such as 50000000, 15e12 or 300B, not {tokens!r}.")


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Where the samples come from. The rates are for the whole job, not per GPU."""

    samples: int | None = keyword(None, "Samples per epoch, for the time per epoch.", affects="feed", most=10**15)
    tokens: int | None = keyword(
        None, "Tokens in the whole run, such as 300B, in place of samples.", affects="feed", read=_token_count
    )
    input_rate: float | None = keyword(None, "The most samples per second that the loaders deliver.", affects="feed")
    storage_mb_per_s: float | None = keyword(None, "The storage's read rate, with sample_kb.", affects="feed")
    sample_kb: float | None = keyword(None, "A stored sample's size.", affects="feed")

    def __post_init__(self) -> None:
        check_keywords(self)
        if (self.storage_mb_per_s is None) != (self.sample_kb is None):
            raise GpucastError("storage_mb_per_s and sample_kb go together: give both or neither.")
        if self.samples and self.tokens:
            raise GpucastError("Give samples or tokens, but not both.")

    @property
    def max_samples_per_s(self) -> float:
        from_storage = (
            self.storage_mb_per_s * 1000 / self.sample_kb if self.storage_mb_per_s and self.sample_kb else None
        )
        return min(self.input_rate or math.inf, from_storage or math.inf)


class Hardware(NamedTuple):
    """What `gpu` stands for."""

    device: Device
    node: NodeType


class Request(NamedTuple):
    """One question to a forecaster, with its keywords checked and resolved."""

    device: Device
    workload: Workload
    feed: Feed = Feed()
    node: NodeType = NodeType(Workload().gpus_per_node, DEFAULT_NETWORK)
    global_batch: int | None = None  # if one was given
    generation: Generation | None = None  # in a question about tokens, whose workload's batch counts the requests
    sought: str = ""  # the keyword whose largest value that fits, or whose smallest, is to be found

    @property
    def is_largest(self) -> bool:
        """Whether the batch is to be the largest that fits."""
        return self.sought == "batch"

    def varied(self, **changes: Any) -> "Request":
        """The request with other values for some keywords of its workload, on the same type of node."""
        return self._replace(workload=_placed(replace(self.workload, **changes), self.node))

    def in_micro_batches(self, global_batch: int) -> list["Request"]:
        """The request at each micro-batch that `global_batch` divides into, the smallest first."""
        per_replica, left = divmod(global_batch, self.workload.replicas)
        sizes = [] if left else [size for size in divisors(per_replica) if size <= MAX_BATCH]
        return [
            self._replace(workload=replace(self.workload, batch=size).with_passes_for(global_batch))
            for size in sizes
            if per_replica // size <= MAX_BATCH
        ]


# Those of `predict` that the commands take as flags, and `sweep` as axes. A user's defaults for the node are not
# those of a stored measurement, which has to keep its meaning.
_FOR_USERS: dict[str, dict[str, Any]] = {
    "attention": {"default": None, "help": f"{ATTENTION_CHOICES}. Default: fused if it can."},
    "gpus_per_node": {"default": None, "help": "GPUs in each node. Default: as this GPU is usually rented."},
    "network": {"help": "Between nodes: ethernet-10g, efa-3200g ... or a spec file. Default: the usual node's."},
}
KEYWORDS = tuple(
    replace(each, **_FOR_USERS.get(each.name, {}))
    for each in (*keywords_of(Recipe), *keywords_of(Workload), GLOBAL_BATCH, *keywords_of(Feed))
)
_OF_A_STEP = {each.name: each for each in KEYWORDS}
GENERATION_KEYWORDS = (
    *keywords_of(Generation),
    replace(_OF_A_STEP["batch"], default=None, help="Requests that start together, or max. Default: 1."),
    replace(_OF_A_STEP["batch"], default=None, name="concurrency", help="Requests that are kept running, or max."),
    replace(
        _OF_A_STEP["precision"],
        default=None,
        choices=SIXTEEN_BITS,
        help="The activations' format. Default: bf16, or fp16 on a GPU without bfloat16.",
    ),
    replace(
        _OF_A_STEP["weights"],
        help="The format of the linear layers' weights. Default: as the model's config, or else precision, says.",
    ),
    replace(_OF_A_STEP["gpus"], help="The GPUs of one replica. More than one are tensor-parallel."),
    replace(_OF_A_STEP["expert_parallel"], help="1, or all the GPUs, each of which then holds some experts whole."),
    *(_OF_A_STEP[name] for name in ("gpus_per_node", "link", "network", "host", "attention")),
)
_FEED_KEYWORDS = [each.name for each in keywords_of(Feed)]


def find_hardware(gpu: str | Path | Device, predictor: Predictor) -> Hardware:
    """The device, in the instance type that `gpu` names, or else in the node that `predictor` assumes for it."""
    device = predictor.as_calibrated(gpu if isinstance(gpu, Device) else find_device(plain(gpu)))
    if instance := known_instance(gpu):
        return Hardware(device, instance.node)
    node = usual_node(device)
    # Whoever calibrated on several nodes asks about those.
    measured = {route.rpartition("/")[2] for route in predictor.calibration(device).communication_factors}
    networks = list(filter(is_network_name, measured))
    if len(networks) == 1:
        node = node._replace(network=networks[0], adapter_per_gpu=False)
    return Hardware(device, node)


def make_request(
    hardware: Hardware,
    default_batch: int,
    batch: int | None = None,
    global_batch: int | None = None,
    gpus_per_node: int | None = None,
    **options: Any,
) -> Request:
    """`options` are the fields of Workload and of Feed."""
    options = {name: plain(value) for name, value in options.items()}
    batch, global_batch, node = plain(batch), plain(global_batch), hardware.node
    feed = Feed(**{name: options.pop(name) for name in _FEED_KEYWORDS if name in options})
    if "lora_targets" in options:
        options["lora_targets"] = layer_names(options["lora_targets"])
    if gpus_per_node is not None:
        options["gpus_per_node"] = plain(gpus_per_node)
    workload = Workload(batch=default_batch if batch is None else batch, **options)
    if gpus_per_node is not None:
        node = node.with_gpus(workload.gpus_per_node)
    workload = _placed(workload, node)
    if global_batch is not None:
        workload = workload.with_global_batch(global_batch) if batch is None else _in_passes(workload, global_batch)
    return Request(hardware.device, workload, feed, node, global_batch)


def make_generation_request(hardware: Hardware, **options: Any) -> Request:
    """`options` are checked values of `GENERATION_KEYWORDS`. Those that are None take their defaults."""
    given = {name: value for name, value in options.items() if value is not None}
    if "precision" not in given:
        sixteen_bits = given.get("weights") in SIXTEEN_BITS
        given["precision"] = "fp16" if not hardware.device.bf16_tflops else given["weights"] if sixteen_bits else "bf16"
        given |= {"weights": given["precision"]} if sixteen_bits else {}
    if given.get("expert_parallel", 1) not in (1, gpus := given.get("gpus", 1)):
        raise GpucastError(f"An engine's expert_parallel is 1 or all of its GPUs, and gpus is {gpus:,}.")
    own = {each.name: given.pop(each.name) for each in keywords_of(Generation) if each.name in given}
    generation, requests = Generation(steady="concurrency" in given, **own), given.pop("concurrency", 1)
    return make_request(hardware, requests, **given)._replace(generation=generation)


@lru_cache(maxsize=4096)  # a sweep asks about the same workloads on each GPU
def check_agreement(workload: Workload) -> None:
    """Raise a `GpucastError` if keywords contradict each other. A stored measurement is never asked this."""
    mesh, axis = workload.mesh, workload.division.axis
    if (given := getattr(workload, f"{axis}_parallel", 1)) not in (1, degree := getattr(mesh, axis)):
        raise GpucastError(
            f"The strategy {workload.strategy} gives its axis all {degree:,} GPUs that are left, but {axis}_parallel "
            f"is {given:,}. For that degree, choose a strategy for the other GPUs, such as ddp or fsdp."
        )
    room = workload.gpus_per_node // mesh.tensor
    if workload.division.within_node and mesh.replicate > 1 and (mesh.shard != room or room == 1):
        raise GpucastError(
            f"hsdp shards among the replicas of a node, but {mesh.replicas:,} replicas do not fill nodes of "
            f"{workload.gpus_per_node:,} GPUs with several each. Choose fsdp, or other gpus or gpus_per_node."
        )
    if workload.weights in SIXTEEN_BITS and PRECISIONS[workload.weights].weights != workload.numerics.weights:  # type: ignore[index]
        raise GpucastError(
            f"weights {workload.weights} contradicts precision {workload.precision}. Give precision {workload.weights}."
        )
    if workload.virtual_stages > 1 and mesh.pipeline == 1:
        raise GpucastError("virtual_stages interleaves a pipeline, so it needs pipeline_parallel.")
    if workload.framework_name not in workload.able_frameworks:
        raise GpucastError(_why_not_its_framework(workload))


def _why_not_its_framework(workload: Workload) -> str:
    lacking = {
        name: " or ".join(filter(each.lacks.__contains__, workload.features)) for name, each in FRAMEWORKS.items()
    }
    if able := workload.able_frameworks:
        name = workload.framework_name
        return f"The framework {name} cannot run {lacking[name]}. Give framework {' or '.join(able)}, which can."
    return f"No framework runs all of this: {'; '.join(f'{name} has no {what}' for name, what in lacking.items())}."


def layer_names(given: Any) -> tuple[str, ...]:
    """`lora_targets` in its one form, from a list or from text with commas. peft calls the default "all-linear"."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]
    if not all(isinstance(text, str) for text in texts):
        raise GpucastError(f"lora_targets must be the names of layers, such as 'q_proj,v_proj', not {given!r}.")
    names = {name for text in texts for name in text.replace(",", " ").split()}
    return () if names == {"all-linear"} else tuple(sorted(names))


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _placed(workload: Workload, node: NodeType) -> Workload:
    """What the step does not cross is left open, so that a sweep's GPUs share as many workloads as they can."""
    if workload.gpus == 1:
        return workload
    node = node.for_job(workload.gpus)
    link = node.link if workload.link is None else workload.link
    network = node.network if workload.network is None and workload.gpus > node.gpus else workload.network
    if (node.gpus, link, network) == (workload.gpus_per_node, workload.link, workload.network):
        return workload
    return replace(workload, gpus_per_node=node.gpus, link=link, network=network)


def _in_passes(workload: Workload, global_batch: int) -> Workload:
    derived = workload.with_passes_for(global_batch)
    for name, default in (("accumulate", 1), ("micro_batches", None)):
        if getattr(workload, name) not in (default, getattr(derived, name)):
            raise GpucastError(f"batch and global_batch together set the number of passes, so leave {name} out.")
    return derived
