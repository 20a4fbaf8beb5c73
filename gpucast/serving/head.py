"""The generation head: from the network's times for a plan's steps to the times that a client sees.

device  = each class of kernel's time x its factor + collectives
step    = overlap(device, launching + host work that runs meanwhile) + host work between steps
first   = prefill steps x (1 + prompts ahead in the queue) + the front end
token   = decode step + the other requests' prefills, shared among a request's tokens
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gpucast import arrays
from gpucast.arrays import Array
from gpucast.factors import Factor, Factors, Origins, kind_of
from gpucast.generation import Generation
from gpucast.graph.times import overlap
from gpucast.hardware.device import Device
from gpucast.serving.engines import VLLM_V1, is_before

TIMES = "first_token_ms", "token_ms", "latency_ms"

# The parts of a step's kernels that have a factor each. `weights` is the time to read the dense layers' weights at the
# nominal bandwidth, `few_rows` what their matmuls take beyond that for one token, and `latency` what the kernels
# without weights take for one token. The rest is what more tokens add.
KERNEL_CLASSES = (
    *("weights", "few_rows", "latency", "products", "experts"),
    *("decode_attention", "prefill_attention", "copies", "other_kernels"),
)

# Each row gives the spreads of one kind of origin's terms on the groups of factors. With 0 it leaves a group alone.
_GROUPS = "matmuls", "experts", "attention", "small", "exchange", "cpu", "launch", "host", "front", "stalls", "copies"
_SPREADS = {
    "family": (0.2, 0.3, 0.3, 0.5, 0.5, 0, 0.5, 0.7, 0.7, 0.1, 0.5),
    "engine": (0.03, 0.2, 0.15, 0.2, 0.3, 0.3, 0.3, 0.7, 0.5, 0.1, 0),
    "release": (0.01, 0.15, 0.1, 0.1, 0.2, 0.2, 0.15, 0.5, 0.3, 0, 0.3),
    "format": (0.2, 0.2, 0, 0.3, 0, 0, 0.3, 0, 0, 0, 0),
    "option": (0, 0.2, 0, 0, 0.2, 0, 0.3, 0, 0, 0, 0),
    # Only a measurement has the next four.
    "library": (0.3, 0.3, 0, 0, 0, 0, 0.3, 0, 0, 0, 0),
    "source": (0, 0, 0, 0, 0, 0.15, 0, 0.15, 0.3, 0, 0),
    "system": (0.02, 0.1, 0.1, 0.05, 0.2, 0.6, 0.15, 0.15, 0.3, 0.2, 0),
    "stack": (0.5, 0.5, 0.7, 0.7, 1, 0.5, 0.5, 1, 2, 0, 0),
    "calibration": (0.15, 0.2, 0.2, 0.3, 0.4, 0.5, 0.3, 0.5, 0.7, 0.3, 0),
}


def _factor(serving: float, transformers: float, group: str) -> Factor:
    """The first two arguments are the priors under a serving engine and under transformers."""
    spreads = {kind: row[_GROUPS.index(group)] for kind, row in _SPREADS.items()}
    return Factor(serving, origins=spreads, priors={"family/transformers": transformers})


FACTORS = {
    # Factors on the network's times.
    "weights": _factor(1, 1, "matmuls"),
    "few_rows": _factor(1, 1, "small"),
    "latency": _factor(0.6, 1, "small"),
    "products": _factor(1, 1, "matmuls"),
    "experts": _factor(1, 1, "experts"),
    "decode_attention": _factor(1, 1, "attention"),
    "prefill_attention": _factor(1, 1, "attention"),
    "copies": _factor(1, 2, "copies"),
    "other_kernels": _factor(1, 1, "small"),
    "gap_us": _factor(0.3, 0.3, "small"),  # between one kernel and the next
    "rereads": _factor(0.3, 1.5, "attention"),  # of the cache for each query head, against the nominal bandwidth
    # Factors on NCCL's all-reduce. Serving engines have a quicker one of their own for small tensors.
    "exchange_latency": _factor(0.5, 1, "exchange"),
    "exchange_bytes": _factor(1, 1, "exchange"),
    "host": _factor(1, 1, "cpu"),  # a factor on all that follows, but for the queue
    # The host's work while the GPU runs: launching without a CUDA graph, against PyTorch's operators, and the rest.
    "launch": _factor(1.5, 1, "launch"),
    "expert_us": _factor(80, 80, "launch"),  # for each expert in a Python loop
    "hidden_step_ms": _factor(0.5, 0.1, "host"),
    "hidden_request_us": _factor(10, 1, "host"),
    # The host's work while the GPU waits: scheduling, sampling's bookkeeping, and handing the step to the workers.
    "step_ms": _factor(0.5, 0.5, "host"),
    "request_us": _factor(10, 2, "host"),
    "context_ns": _factor(1, 0.01, "host"),  # for each token in a request's cache, whose pages it lists
    "workers_ms": _factor(0.3, 0.2, "host"),
    # Before the first token.
    "front_ms": _factor(5, 1, "front"),
    "prompt_us": _factor(1, 0.01, "front"),  # for each token of the prompts
    "steps_waited": _factor(1, 1, "front"),  # decode steps, by a request that joins running ones
    "queue": _factor(1.5, 1.5, "front"),  # the prompts ahead of a request, at a high concurrency
    "queue_share": _factor(0.03, 0.03, "front"),  # and this share of the concurrency besides
    "stalls": _factor(1, 1, "stalls"),  # a factor on the wait for other requests' prefills
}


@dataclass(frozen=True, kw_only=True)
class GenerationHead:
    """What measured generation has taught. The defaults are for a checkpoint that has seen none."""

    factors: Factors = field(default_factory=lambda: Factors(FACTORS))
    measured: dict[str, list[str]] = field(default_factory=dict)  # the engines that each device has rows of

    def origins(self, generation: Generation) -> Origins:
        """Return the origins that follow from the engine, its release and its options."""
        engine, own = generation.engine, generation.release
        names = [f"family/{family_of(generation)}", f"engine/{engine}"]
        names += [f"option/{name}" for name in ("layers_spread", "expert_parallel") if getattr(generation, name)]
        # The engine was rewritten there, so a later release that was never measured must not inherit the old costs.
        names += ["engine/vllm-v0"] * (engine == "vllm" and is_before(generation, VLLM_V1))
        # A release's term is its change from the one before, so all earlier ones apply too.
        return (*names, *(name for release, name in self._releases.get(engine, ()) if not own or release <= own))

    def newest_release(self, engine: str) -> str:
        """Return the newest version of the engine that was measured, or nothing if none was."""
        return self._releases[engine][-1][1].rpartition("/")[2] if engine in self._releases else ""

    def is_calibrated(self, device: Device, engine: str) -> bool:
        return calibration_origin(device.name, engine) in self.factors.terms

    @cached_property
    def _releases(self) -> dict[str, list[tuple[tuple[int, ...], str]]]:
        """Each engine's measured releases, the oldest first, with their origins."""
        found: dict[str, list[tuple[tuple[int, ...], str]]] = {}
        for name in (name for name in self.factors.terms if kind_of(name) == "release"):
            _, engine, version = name.split("/")
            found.setdefault(engine, []).append((tuple(map(int, version.split("."))), name))
        return {engine: sorted(releases) for engine, releases in found.items()}


def family_of(generation: Generation) -> str:
    return "serving" if generation.serves else "transformers"


def release_origin(generation: Generation) -> str:
    return f"release/{generation.engine}/{'.'.join(map(str, generation.release))}"


def calibration_origin(device_name: str, engine: str) -> str:
    return f"calibration/{device_name}/{engine}"


class HeadColumns(NamedTuple):
    """Q questions, as arrays."""

    steps: Mapping[str, Array]  # [3, Q] each: a plan's `decode`, `prefill` and `other`
    plans: Mapping[str, Array]  # [Q] each


class GenerationTimes(NamedTuple):
    """[Q] each. The last four are the parts of `token_ms`."""

    first_token_ms: Array
    token_ms: Array
    latency_ms: Array
    kernels_ms: Array
    communication_ms: Array
    host_ms: Array
    prefills_ms: Array


def generation_times(c: Mapping[str, Array], columns: HeadColumns, xp: Any = arrays) -> GenerationTimes:
    """`c` holds each of `FACTORS` for each question, and `xp` is `gpucast.arrays` or its twin for torch."""
    step, plan = columns
    host = c["host"] / plan["host_speed"]
    kernels_ms = sum(c[name] * step[name] for name in KERNEL_CLASSES)
    kernels_ms = kernels_ms + c["rereads"] * step["reread_ms"] + c["gap_us"] * step["kernels"] / 1000
    kernels_ms = xp.maximum(kernels_ms, step["floor_ms"])
    waiting_ms = c["exchange_latency"] * step["exchange_latency_ms"]
    moving_ms = c["exchange_bytes"] * step["exchange_ms"]
    communication_ms = waiting_ms + moving_ms + plan["knee"] * xp.sqrt(waiting_ms * moving_ms + 1e-20)
    device_ms = kernels_ms + communication_ms

    launching_ms = c["launch"] * (step["launching_ms"] + c["expert_us"] * step["looped_experts"] / 1000)
    meanwhile_ms = (
        step["is_eager"] * launching_ms + c["hidden_step_ms"] + c["hidden_request_us"] * step["requests"] / 1000
    )
    request_us = c["request_us"] + c["context_ns"] * plan["context"] / 1000
    between_ms = c["step_ms"] + request_us * step["requests"] / 1000 + c["workers_ms"] * plan["has_workers"]
    busy_ms, _ = overlap(device_ms, host * meanwhile_ms, plan["overlap_power"])
    decode_ms, chunk_ms, other_ms = busy_ms + host * between_ms

    prefill_ms = plan["first_prefills"] * chunk_ms
    # Requests of one length tend to arrive together. A prefill that one waits for does not come between its tokens.
    bunch = c["queue"] + c["queue_share"].clip(max=0.5) * plan["peers"]
    queued = bunch * (1 - xp.exp(-plan["peers"] / (2 * bunch)))
    beside_ms = plan["first_prefills"] * (other_ms - decode_ms).clip(min=0)
    stall_ms = c["stalls"] * (plan["mixes"] * beside_ms + (1 - plan["mixes"]) * prefill_ms)
    prefills_ms = (plan["peers"] - queued) * stall_ms / plan["output_tokens"] * plan["counts_prefills"]
    token_ms = decode_ms + prefills_ms
    front_ms = host * (c["front_ms"] + c["prompt_us"] * plan["prompt_tokens"] / 1000)
    first_ms = prefill_ms * (1 + queued) + c["steps_waited"] * decode_ms * (plan["peers"] > 0) + front_ms

    tokens_ms = (plan["output_tokens"] - 1) * (
        plan["in_waves"] * plan["rounds"] * other_ms + (1 - plan["in_waves"]) * token_ms
    )
    running_ms = first_ms + tokens_ms + plan["later_prefills"] * chunk_ms
    room_ms = plan["waiting"] * running_ms
    host_ms = decode_ms - device_ms[0]
    return GenerationTimes(
        first_ms + room_ms, token_ms, running_ms + room_ms, kernels_ms[0], communication_ms[0], host_ms, prefills_ms
    )
