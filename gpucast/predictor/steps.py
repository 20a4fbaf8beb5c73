"""The time of whole steps, on one GPU or several. Predicting, scoring and calibrating all ask here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpucast.errors import GpucastError
from gpucast.factors import TYPICAL
from gpucast.gnn.encode import EncodedGraph, encode
from gpucast.gnn.ensemble import Ensemble
from gpucast.gnn.setting import Setting
from gpucast.graph.ir import Graph, per_graph
from gpucast.graph.times import StepTime
from gpucast.graph.transforms.experts import trains_experts
from gpucast.graph.transforms.quantise import check_groups, step_quantisation
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.axes import check_axes, rank_graph
from gpucast.parallel.rank import ParallelStep, RankStep
from gpucast.parallel.schedule import has_framework_terms, origins_of
from gpucast.predictor.intervals import Uncertainty
from gpucast.predictor.power import powers_w, step_pieces
from gpucast.predictor.predictor import Predictor
from gpucast.workload import Workload

_encoded = per_graph(encode)


class Question(NamedTuple):
    """A step of a whole model, as it was traced."""

    setting: Setting
    encoded: EncodedGraph
    graph: Graph | None = None  # it may be left out unless `needs_graph`

    def on_one_gpu(self) -> "Question":
        return self._replace(setting=self.setting.on_one_gpu())


class TimedStep(NamedTuple):
    single: StepTime  # one micro-batch and the optimizer, node by node, on a GPU that runs nothing else
    whole: ParallelStep
    uncertainty: Uncertainty
    graph: Graph  # whose nodes those are: what one rank runs, with all the stages of a pipeline
    outputs: dict[str, float]  # the step's values of those `OUTPUTS` that the checkpoint predicts, by name


def output_columns(steps: Sequence[TimedStep]) -> dict[str, np.ndarray]:
    rows = [step.outputs for step in steps]
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ["latency_ms"])}


def needs_graph(setting: Setting) -> bool:
    """Return whether the step's time needs more than the network's encoding of the graph."""
    workload, timing = setting.workload, setting.timing
    return (
        workload.gpus > 1
        or has_framework_terms(workload)
        or workload.fused_kernels
        or workload.numerics.fp8_linears
        or workload.offload != "none"
        or bool(workload.weights)
        or timing.early_attention
        or timing.ratios_only
    )


def check_step(graph: Graph, device: Device, workload: Workload) -> None:
    """Raise if the step cannot run, so that one impossible step need not take the others with it."""
    # A link that cannot exist is an error even where it would be idle.
    if workload.link is not None or workload.network is not None:
        find_link(workload.link, device)
        find_network(workload.network)
    if workload.numerics.fp8_linears and not device.fp8_tflops:
        raise GpucastError(f"The {device.name} has no FP8 matrix units. Give precision mixed-bf16.")
    check_axes(graph, workload)
    rank_graph(graph, workload, device)
    if workload.mesh.tensor > 1:
        quantisation, runtime = step_quantisation(graph, workload, device)
        if quantisation:
            check_groups(graph, quantisation, runtime, workload.mesh.tensor)


def time_steps(predictor: Predictor, questions: Sequence[Question]) -> list[TimedStep]:
    """Return an answer for each question. They share batched passes of the network and of the schedule."""
    # Scaling efficiency compares a step with its replica on one GPU, which is a question of its own.
    asked = {(each.setting, each.encoded): each for each in questions}
    alone = [(each.setting.on_one_gpu(), each.encoded) for each in questions]
    for key, each in zip(alone, questions, strict=True):
        if key not in asked:
            asked[key] = each._replace(setting=key[0])
    steps = dict(zip(asked, rank_steps(predictor.ensemble, list(asked.values())), strict=True))
    wholes = dict(zip(asked, predictor.schedule.time(list(steps.values())), strict=True))
    answers = []
    for (setting, encoded, _), single in zip(questions, alone, strict=True):
        whole = wholes[setting, encoded]
        if setting.workload.gpus > 1:
            whole = replace(whole, single_gpu_ms=wholes[single].latency_ms)
        answers.append(finished_step(predictor, setting, steps[setting, encoded], whole))
    if TYPICAL in predictor.power.terms:
        runs = [
            step_pieces(each.setting, step.single, step.whole) for each, step in zip(questions, answers, strict=True)
        ]
        for run, step, power_w in zip(runs, answers, powers_w(predictor.power, runs).tolist(), strict=True):
            energy_j = power_w * run.setting.workload.gpus * step.whole.latency_ms / 1000
            step.outputs.update(power_w=power_w, energy_j=energy_j)
    return answers


def finished_step(predictor: Predictor, setting: Setting, step: RankStep, whole: ParallelStep) -> TimedStep:
    """Return the step with the calibration of its communication, and with what decides its interval."""
    exposed_ms = whole.exposed_communication_ms
    if extra_ms := predictor.calibration(step.device).extra_communication_ms(step.device, step.workload, exposed_ms):
        transfers_ms = {axis: ms * (1 + extra_ms / exposed_ms) for axis, ms in whole.transfers_ms.items()}
        whole = replace(whole, latency_ms=whole.latency_ms + extra_ms, transfers_ms=transfers_ms)
    share, known_source = (exposed_ms + extra_ms) / whole.latency_ms, predictor.schedule.knows(setting.source)
    uncertainty = predictor.uncertainty(setting, whole.host_share, share, known_source, trains_experts(step.graph))
    return TimedStep(step.time, whole, uncertainty, step.graph, {"latency_ms": whole.latency_ms})


def rank_steps(ensemble: Ensemble, questions: Sequence[Question]) -> list[RankStep]:
    """Return the network's part of `time_steps`: each rank's graph, with its times for one micro-batch."""
    graphs, asked = [], []
    for setting, encoded, graph in questions:
        graphs.append(own := graph and rank_graph(graph, setting.workload, setting.device))
        encoded, alone = encoded if own is graph else _encoded(own), setting.on_one_gpu()
        if setting.workload.mesh.pipeline == 1 or (graph and graph.only_batch):
            asked.append([(encoded, alone)])
        else:
            sized = (_with_batch(alone.workload, size) for size in _sizes(setting.workload))
            asked.append([(encoded, alone._replace(workload=workload)) for workload in sized])
    pairs = [pair for own_pairs in asked for pair in own_pairs]
    times = iter(ensemble.step_times([encoded for encoded, _ in pairs], [setting for _, setting in pairs]))

    steps = []
    for question, graph, own_pairs in zip(questions, graphs, asked, strict=True):
        device, workload, timing, source, system = question.setting
        time, (count, _) = next(times), workload.pipeline_batches
        if len(own_pairs) > 1:
            time = time.mixed(next(times), workload.batch % count / count)
        elif count > 1 and graph and graph.only_batch:
            time = time.part(1 / count)
        origins = origins_of(workload, timing, source, system, source in ensemble.vocabulary.sources)
        steps.append(RankStep(graph, device, workload, time, timing, origins))  # type: ignore[arg-type]
    return steps


def _sizes(workload: Workload) -> list[int]:
    """Return the sizes of a pipeline's micro-batches, the smaller first."""
    count, size = workload.pipeline_batches
    return [size - 1, size] if workload.batch % count else [size]


@lru_cache(maxsize=4096)
def _with_batch(workload: Workload, batch: int) -> Workload:
    return replace(workload, batch=batch)
