"""The generation head: from the network's times for a plan's steps to the times that a client sees.

device  = each class of kernel's time x its factor + collectives
step    = overlap(device, launching + host work that runs meanwhile) + host work between steps
first   = the steps from a request's arrival to its first token + the steps that were already queued + the front end
token   = the steps from its first token to its last, over their number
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
# without weights take for one token. The rest is what more tokens add. The experts have the same three parts,
# of which `expert_weights` follows how many a batch reaches.
KERNEL_CLASSES = (
    *("weights", "few_rows", "latency", "products", "expert_weights", "few_experts", "experts"),
    *("decode_attention", "prefill_attention", "copies", "other_kernels"),
)

# Each row gives the spreads of one kind of origin's terms on the groups of factors. With 0 it leaves a group alone.
_GROUPS = "matmuls", "experts", "attention", "small", "exchange", "cpu", "launch", "host", "front", "stalls", "copies"
_SPREADS = {
    "family": (0.2, 0.3, 0.3, 0.5, 0.5, 0, 0.5, 0.7, 0.7, 0.1, 0.5),
    "engine": (0.03, 0.1, 0.1, 0.1, 0.2, 0.2, 0.2, 0.4, 0.5, 0.1, 0),
    "release": (0.005, 0.05, 0.03, 0.03, 0.06, 0.06, 0.05, 0.15, 0.1, 0, 0.1),
    "format": (0.08, 0.08, 0, 0.12, 0, 0, 0.12, 0, 0, 0, 0),
    "option": (0, 0.2, 0, 0, 0.2, 0, 0.3, 0, 0, 0, 0),
    "vendor": (0.15, 0.3, 0.3, 0.3, 0.3, 0, 0.3, 0, 0, 0.2, 0),
    # Only a measurement has the next four.
    "library": (0.3, 0.3, 0, 0, 0, 0, 0.3, 0, 0, 0, 0),
    "source": (0, 0.1, 0, 0, 0.1, 0.4, 0.1, 0.5, 0.5, 0.1, 0),
    "system": (0.02, 0.1, 0.1, 0.1, 0.2, 0.6, 0.15, 0.15, 0.6, 0.2, 0),
    "stack": (0.5, 0.5, 0.7, 0.7, 1, 0.5, 0.5, 1, 2, 0, 0),
    "tuning": (0.02, 0.3, 0.2, 0.3, 0.2, 0.1, 0.2, 0.1, 0.2, 0.1, 0),  # only the fit has this one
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
    "expert_weights": _factor(1, 1, "experts"),
    "few_experts": _factor(1, 1, "experts"),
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
    # Between nodes that one does not run, and each collective waits for a thread on the CPU. No row has fitted this.
    "network_latency": _factor(3, 3, "exchange"),
    "host": _factor(1, 1, "cpu"),  # a factor on the times that follow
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
    # An engine schedules ahead of the GPU, so a request that joins running ones misses some steps.
    "steps_waited": _factor(1, 1, "front"),  # decode steps
    "queue": _factor(0.5, 0.5, "front"),  # steps like the one with prompts that it finds under way
    "queue_share": _factor(0.02, 0.02, "front"),  # of the front end's time, for each request whose tokens it streams
    "stalls": _factor(1, 1, "stalls"),  # a factor on the kernels of a step with prompts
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
        options = "layers_spread", "data_parallel_attention"
        names += [f"option/{name}" for name in options if getattr(generation, name)]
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
    """Q questions with their S steps, as arrays."""

    steps: Mapping[str, Array]  # [S] each. `owner` numbers a step's question
    questions: Mapping[str, Array]  # [Q] each


class StepTimes(NamedTuple):
    """[S] each."""

    step_ms: Array
    kernels_ms: Array
    communication_ms: Array


class GenerationTimes(NamedTuple):
    """[Q] each. `kernels_ms` to `prefills_ms` are the parts of `token_ms`."""

    first_token_ms: Array
    token_ms: Array
    latency_ms: Array
    kernels_ms: Array
    communication_ms: Array
    host_ms: Array
    prefills_ms: Array
    delay_ms: Array  # what a first token takes beyond the scheduler's steps


def step_times(c: Mapping[str, Array], columns: HeadColumns, xp: Any = arrays) -> StepTimes:
    """`c` holds each of `FACTORS` for each question, and `xp` is `gpucast.arrays` or its twin for torch."""
    step, question = columns

    def of(values: Array) -> Array:
        return xp.take(values, step["owner"], 0)

    kernels_ms = sum(of(c[name]) * step[name] for name in KERNEL_CLASSES)
    kernels_ms = kernels_ms + of(c["rereads"]) * step["reread_ms"] + of(c["gap_us"] / 1000) * step["kernels"]
    kernels_ms = xp.maximum(kernels_ms * (1 + of(c["stalls"] - 1) * step["has_prompts"]), step["floor_ms"])
    latency = c["exchange_latency"] + question["crosses_nodes"] * c["network_latency"]
    waiting_ms, moving_ms = of(latency) * step["exchange_latency_ms"], of(c["exchange_bytes"]) * step["exchange_ms"]
    communication_ms = waiting_ms + moving_ms + of(question["knee"]) * xp.sqrt(waiting_ms * moving_ms + 1e-20)

    host = c["host"] / question["host_speed"]
    launching_ms = step["launching_ms"] + of(c["expert_us"] / 1000) * step["looped_experts"]
    meanwhile_ms = step["eager_share"] * of(host * c["launch"]) * launching_ms + of(host * c["hidden_step_ms"])
    meanwhile_ms = meanwhile_ms + of(host * c["hidden_request_us"] / 1000) * step["requests"]
    request_ms = host * (c["request_us"] + c["context_ns"] * question["context"] / 1000) / 1000
    between_ms = (
        of(host * (c["step_ms"] + c["workers_ms"] * question["has_workers"])) + of(request_ms) * step["requests"]
    )
    busy_ms, _ = overlap(kernels_ms + communication_ms, meanwhile_ms, of(question["overlap_power"]))
    return StepTimes(busy_ms + between_ms, kernels_ms, communication_ms)


def generation_times(c: Mapping[str, Array], columns: HeadColumns, xp: Any = arrays) -> GenerationTimes:
    """Like `step_times`, but the columns must also hold the weights of each `Timeline`, as `in_NAME`."""
    (step, question), times = columns, step_times(c, columns, xp)

    def total(weights: str, values: Array = times.step_ms) -> Array:
        return xp.sum_by(step[f"in_{weights}"] * values, step["owner"], len(question["context"]))

    decode_ms, token_ms = total("decode"), total("token")
    kernels_ms, communication_ms = total("decode", times.kernels_ms), total("decode", times.communication_ms)
    front_ms = c["front_ms"] * (1 + c["queue_share"] * question["joining"] * question["running"])
    front_ms = c["host"] / question["host_speed"] * (front_ms + c["prompt_us"] * question["prompt_tokens"] / 1000)
    delay_ms = front_ms + c["steps_waited"] * question["joining"] * decode_ms + c["queue"] * total("ahead")
    return GenerationTimes(
        first_token_ms=total("first_token") + delay_ms,
        token_ms=token_ms,
        latency_ms=total("latency") + delay_ms,
        kernels_ms=kernels_ms,
        communication_ms=communication_ms,
        host_ms=decode_ms - kernels_ms - communication_ms,
        prefills_ms=(token_ms - decode_ms).clip(min=0),
        delay_ms=delay_ms,
    )
