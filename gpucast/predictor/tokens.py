"""The times of token generation. Predicting, scoring and calibrating all ask here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpucast.dataset.measurement import OUTPUTS
from gpucast.errors import GpucastError
from gpucast.factors import Factors, Origins, kind_of
from gpucast.generation import Generation
from gpucast.gnn.encode import encode
from gpucast.gnn.setting import Setting
from gpucast.graph.generation.engine import joined
from gpucast.graph.ir import Graph
from gpucast.graph.times import StepTime
from gpucast.hardware.device import Device
from gpucast.parallel.collectives import Ring
from gpucast.predictor.intervals import Reasons, Uncertainty, agreeing_with_parts, by_answer, ranges
from gpucast.predictor.part_times import COLUMNS, call_times, node_setting
from gpucast.predictor.predictor import Predictor
from gpucast.serving.caveats import check_lengths, generation_warnings
from gpucast.serving.head import (
    GenerationHead,
    GenerationTimes,
    HeadColumns,
    calibration_origin,
    family_of,
    generation_times,
)
from gpucast.serving.memory import GenerationMemory, Room, generation_memory
from gpucast.serving.model import GenerativeModel
from gpucast.serving.plan import EngineSteps, Step, plan_generation
from gpucast.serving.rank import Rank
from gpucast.workload import Timing, Workload

HEAD_OUTPUTS = tuple(name for name in GenerationTimes._fields if name in OUTPUTS)
_TOKEN_PARTS = "kernels", "communication", "host", "prefills"


class GenerationQuestion(NamedTuple):
    rank: Rank
    setting: Setting  # its workload gives the batch or the concurrency, the formats, the GPUs and the host
    generation: Generation

    @classmethod
    def of(cls, model: GenerativeModel, setting: Setting, generation: Generation) -> "GenerationQuestion":
        """Capture the model if need be, and raise a `GpucastError` if it cannot be run this way."""
        if setting.device.is_cpu and generation.serves:
            raise GpucastError(f"{setting.device.name} is a CPU, on which only the engine transformers is predicted.")
        rank = model.rank(setting.device, setting.workload, generation, setting.timing)
        check_lengths(model.name, rank.step, generation)
        return cls(rank, setting, generation)


class TimedGeneration(NamedTuple):
    first_token_ms: float  # in waves, that of the first
    token_ms: float
    latency_ms: float  # of the whole batch, or of one request at a steady concurrency
    outputs: dict[str, Any]  # these three and any other that the head gives, with their intervals, by field name
    tokens_per_s: float  # output tokens, of all requests and GPUs
    token_parts_ms: dict[str, float]  # kernels, communication, host and prefills
    limit: str  # memory, compute, host, communication or prefills
    memory: GenerationMemory
    running: int  # requests at once
    waves: int
    warnings: list[str]


class HeadInputs(NamedTuple):
    """Questions with their memory, their plans and the network's times. No factor of the head changes these."""

    questions: Sequence[GenerationQuestion]
    memories: Sequence[GenerationMemory]
    plans: Sequence[EngineSteps]
    columns: HeadColumns

    def take(self, indices: Sequence[int]) -> "HeadInputs":
        columns = HeadColumns(*({name: values[..., indices] for name, values in part.items()} for part in self.columns))
        questions, memories, plans = ([part[index] for index in indices] for part in self[:3])
        return HeadInputs(questions, memories, plans, columns)  # type: ignore[arg-type]


def time_generations(predictor: Predictor, questions: Sequence[GenerationQuestion]) -> list[TimedGeneration]:
    """Answer each question. The questions share batched passes of the network and of the head."""
    return head_answers(predictor, head_inputs(predictor, questions)) if questions else []


def head_inputs(predictor: Predictor, questions: Sequence[GenerationQuestion]) -> HeadInputs:
    """This is the first half of `time_generations`, on which the head is fitted."""
    memories, plans = [], []
    for rank, (device, workload, *_), generation in questions:
        overhead = predictor.overhead
        context_bytes = overhead.context_bytes_on(device)
        room = Room(device.usable_memory_bytes, context_bytes, min(overhead.gap_share, overhead.spare_share))
        memories.append(generation_memory(rank, generation, workload.batch, workload.gpus, room))
        plans.append(plan_generation(rank, generation, workload.batch, device, memories[-1]))
    devices = [each.setting.device for each in questions]
    steps = _step_columns(predictor, [plan[kind] for kind in range(3) for plan in plans], devices * 3)  # type: ignore[misc]
    rings = [_ring(each.setting.device, each.rank.config.tensor, *_links(each.setting.workload)) for each in questions]
    cost = predictor.schedule.ring_cost(rings)
    steps["exchange_latency_ms"] = steps.pop("exchanges") * cost.latency_ms
    steps["exchange_ms"] = steps.pop("exchanged_bytes") * cost.ms_per_byte
    steps["reread_ms"] = steps.pop("reread_bytes") / [device.memory_gbps * 1e6 for device in devices]
    rows = list(map(_plan_row, questions, plans))
    columns = dict(zip(rows[0], np.array([list(row.values()) for row in rows], float).T, strict=True))
    power = np.mean([member.overlap_power for member in predictor.ensemble.members], dtype=float)
    columns |= {"knee": cost.knee, "overlap_power": np.full(len(rows), power)}
    return HeadInputs(questions, memories, plans, HeadColumns(steps, columns))


def _step_columns(predictor: Predictor, steps: list[Step], devices: list[Device]) -> dict[str, np.ndarray]:
    calls = [call for step in steps for call in step.calls]
    owner = np.repeat(np.arange(len(steps)), [len(step.calls) for step in steps])
    times = call_times(predictor.ensemble, calls, [devices[index] for index in owner])
    of_calls: dict[str, ArrayLike] = dict(zip(COLUMNS, times.T, strict=True)) | {
        "kernels": [len(call.part.graph.nodes) for call in calls],
        "exchanges": [len(call.part.graph.collectives) for call in calls],
        "exchanged_bytes": [call.exchanged_bytes for call in calls],
    }
    columns = {name: np.bincount(owner, values) for name, values in of_calls.items()}
    columns |= {name: np.array([getattr(step, name) for step in steps], float) for name in Step._fields[1:]}
    return {name: values.reshape(3, -1) for name, values in columns.items()}


def _links(workload: Workload) -> tuple[int, str | None, str | None]:
    return workload.gpus_per_node, workload.link, workload.network


def _ring(device: Device, gpus: int, gpus_per_node: int, link: str | None, network: str | None) -> Ring:
    return Ring.along(device, _tensor_workload(gpus, gpus_per_node, link, network), "tensor")


@lru_cache(maxsize=256)
def _tensor_workload(gpus: int, gpus_per_node: int, link: str | None, network: str | None) -> Workload:
    return Workload(gpus=gpus, tensor_parallel=gpus, gpus_per_node=gpus_per_node, link=link, network=network)


def _plan_row(question: GenerationQuestion, plan: EngineSteps) -> dict[str, float]:
    generation, workload = question.generation, question.setting.workload
    return {
        **{name: getattr(plan, name) for name in ("first_prefills", "later_prefills", "rounds", "waiting", "mixes")},
        "context": question.rank.step.context(generation.prompt_tokens, generation.output_tokens / 2),
        "in_waves": plan.waves > 1,
        "peers": (plan.running - 1) * generation.steady,
        "counts_prefills": not generation.median_gap,
        "prompt_tokens": question.rank.step.prompt_tokens(generation) * (1 if generation.steady else plan.running),
        "output_tokens": generation.output_tokens,
        "has_workers": workload.gpus > 1,
        "host_speed": workload.host_speed,
    }


def head_origins(head: GenerationHead, question: GenerationQuestion) -> Origins:
    """A user's question has no source, and gets the terms of a calibration in their place."""
    rank, setting, generation = question
    family, names = family_of(generation), []
    if rank.schemes:
        names.append(f"format/{family}/{rank.schemes[0].format}/{rank.method}")
    if setting.timing.kernel_library != Timing().kernel_library:
        names.append(f"library/{family}/{setting.timing.kernel_library}")
    if setting.source:
        names += [f"source/{setting.source}", f"system/{setting.source}/{setting.system}"]
        names += [f"stack/{setting.source}/{setting.device.name}"] * (setting.device.vendor == "AMD")
    else:
        names.append(calibration_origin(setting.device.name, generation.engine))
    return (*head.origins(generation), *names)


def head_times(head: GenerationHead, inputs: HeadInputs, origins: Sequence[Origins]) -> GenerationTimes:
    return generation_times(head.factors.values(origins), inputs.columns)


def uncertainties(
    head: GenerationHead, inputs: HeadInputs, origins: Sequence[Origins], times: GenerationTimes
) -> list[Uncertainty]:
    """Return what decides the intervals of each question."""
    steps, plans = inputs.columns
    systems = {name for name in head.factors.terms if kind_of(name) in ("system", "calibration")}
    crowded = np.maximum(plans["peers"] / (plans["peers"] + 8), plans["in_waves"] + plans["waiting"] > 0)
    shares = np.sqrt([times.host_ms / times.token_ms, times.communication_ms / times.token_ms, crowded]).T.tolist()
    found = []
    for index, ((rank, setting, generation), own) in enumerate(zip(inputs.questions, origins, strict=True)):
        (host_bound, communication, crowded), unknown = shares[index], systems.isdisjoint(own)
        reasons = Reasons(
            host_bound=host_bound,
            communication=communication,
            experts=steps["experts"][0, index] > 0,
            quantised=bool(rank.schemes),
            crowded=crowded,
            unknown_system=unknown,
            unknown_host_bound=host_bound * (unknown and not setting.workload.host_is_given),
            unmeasured_device=unknown and setting.device.name not in head.measured,
        )
        found.append(Uncertainty(reasons, calibration_origin(setting.device.name, generation.engine)))
    return found


def _outputs(intervals: Factors, times: GenerationTimes, found: list[Uncertainty]) -> list[dict[str, Any]]:
    values = {name: getattr(times, name) for name in HEAD_OUTPUTS}
    ends = {name: ranges(intervals, values[name], found, name) for name in values if OUTPUTS[name].has_interval}
    # What follows the first token is as uncertain as the time per token.
    rest = ends["token_ms"] * ((times.latency_ms - times.first_token_ms) / times.token_ms)[:, None]
    ends["latency_ms"] = agreeing_with_parts(ends["latency_ms"], ends["first_token_ms"], rest)
    return by_answer(values, ends)


def head_answers(predictor: Predictor, inputs: HeadInputs) -> list[TimedGeneration]:
    """This is the second half of `time_generations`."""
    head = predictor.generation
    origins = [head_origins(head, each) for each in inputs.questions]
    times = head_times(head, inputs, origins)
    outputs = _outputs(predictor.intervals, times, uncertainties(head, inputs, origins, times))
    is_compute_bound = (inputs.columns.steps["products"][0] > 0.5 * times.kernels_ms).tolist()
    parts_ms = np.array([getattr(times, f"{part}_ms") for part in _TOKEN_PARTS]).T.tolist()
    answers = []
    for index, own in enumerate(outputs):
        (rank, setting, generation), memory, plan = inputs.questions[index], inputs.memories[index], inputs.plans[index]
        parts = dict(zip(_TOKEN_PARTS, parts_ms[index], strict=True))
        largest = max(parts, key=parts.__getitem__)
        answers.append(
            TimedGeneration(
                first_token_ms=own["first_token_ms"],
                token_ms=own["token_ms"],
                latency_ms=own["latency_ms"],
                outputs=own,
                tokens_per_s=1000 * setting.workload.batch * generation.output_tokens / own["latency_ms"],
                token_parts_ms=parts,
                limit=largest if largest != "kernels" else "compute" if is_compute_bound[index] else "memory",
                memory=memory,
                running=plan.running,
                waves=plan.waves,
                warnings=generation_warnings(head, rank, setting.device, setting.workload, generation, memory, plan),
            )
        )
    return answers


def decode_nodes(predictor: Predictor, question: GenerationQuestion) -> tuple[Graph, StepTime, int]:
    """Return one rank's decode step at the mean context, its nodes' shares of the kernels' time, and its batch."""
    inputs = head_inputs(predictor, [question])
    (answer,), (plan,) = head_answers(predictor, inputs), inputs.plans
    device, calls = question.setting.device, plan.decode.calls
    graphs = [call.part.at(plan.running, round(call.length)) for call in calls]
    # A serving engine's kernels wait for no launch from Python, and the host's time is a part of its own anyway.
    settings = [node_setting(device, plan.running, call.library) for call in calls]
    settings = [each._replace(timing=replace(each.timing, launch="none")) for each in settings]
    times = predictor.ensemble.step_times(list(map(encode, graphs)), settings)
    node_ms, kernels_ms = np.concatenate([each.node_ms for each in times]), answer.token_parts_ms["kernels"]
    node_ms *= kernels_ms / node_ms.sum()
    time = StepTime(
        latency_ms=kernels_ms,
        device_ms=kernels_ms,
        host_ms=0.0,
        merged=np.arange(len(node_ms)),
        merged_ms=node_ms,
        merged_limit=np.concatenate([each.node_limit for each in times]),
        merged_device_ms=node_ms,
        merged_host_ms=np.zeros_like(node_ms),
    )
    return joined(graphs), time, plan.running
