"""The time of whole steps, on one GPU or several. Predicting, scoring and calibrating all ask here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from gpucast.gnn.encode import EncodedGraph, encode
from gpucast.gnn.ensemble import Ensemble
from gpucast.gnn.intervals import Uncertainty
from gpucast.gnn.language import trains_language_model
from gpucast.gnn.predictor import Predictor
from gpucast.gnn.setting import Setting
from gpucast.graph.ir import Graph
from gpucast.graph.per_graph import per_graph
from gpucast.graph.times import StepTime
from gpucast.graph.transforms import rank_graph
from gpucast.graph.transforms.tensor import check_tensor_degree, tensor_warnings
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.axes import pipeline
from gpucast.parallel.backing import parallel_warnings
from gpucast.parallel.rank import ParallelStep, RankStep
from gpucast.parallel.step import is_scheduled, parallel_steps
from gpucast.workload import Workload

_encoded = per_graph(encode)


class Question(NamedTuple):
    """About a whole model, as it was traced."""

    setting: Setting
    encoded: EncodedGraph
    graph: Graph | None = None  # it may be left out unless `needs_graph`

    @property
    def language(self) -> bool:
        return trains_language_model(self.encoded, self.setting.workload)

    def on_one_gpu(self) -> "Question":
        return self._replace(setting=self.setting.on_one_gpu())


class TimedStep(NamedTuple):
    single: StepTime  # one micro-batch and the optimizer, node by node, on a GPU that runs nothing else
    whole: ParallelStep
    uncertainty: Uncertainty
    graph: Graph  # whose nodes those are: what one rank runs, with all the stages of a pipeline


def needs_graph(workload: Workload, encoded: EncodedGraph) -> bool:
    rewritten = workload.fused_kernels or workload.weights is not None
    return workload.gpus > 1 or rewritten or trains_language_model(encoded, workload)


def check_step(graph: Graph, device: Device, workload: Workload) -> None:
    """Raise if the step cannot run, so that one impossible step need not take the others with it."""
    # A link that cannot exist is an error even where it would be idle.
    if workload.link is not None or workload.network is not None:
        find_link(workload.link, device)
        find_network(workload.network)
    if workload.mesh.tensor > 1:
        check_tensor_degree(graph, workload)
    own = rank_graph(graph, workload, device)
    if workload.mesh.pipeline > 1:
        pipeline.check(own, workload)


def step_warnings(predictor: Predictor, question: Question) -> list[str]:
    """Where no measurement backs the way in which the GPUs share the step, and what a split leaves whole or idle."""
    device, workload, *_ = question.setting
    if workload.gpus == 1 or question.graph is None:
        return []
    warnings = parallel_warnings(predictor.scaling, predictor.schedule, device, workload, question.language)
    if workload.mesh.tensor > 1:
        warnings += tensor_warnings(question.graph, workload.mesh.tensor)
    return warnings + pipeline.warnings(workload)


def time_steps(predictor: Predictor, questions: Sequence[Question]) -> list[TimedStep]:
    """An answer for each question. They share batched passes of the network, the scaling head and the schedule."""
    steps, wholes = _divide(predictor, questions)
    return list(map(partial(finished_step, predictor), questions, steps, wholes))


def finished_step(predictor: Predictor, question: Question, step: RankStep, whole: ParallelStep) -> TimedStep:
    """With the calibration of its communication, and its reasons for doubt."""
    exposed_ms = whole.exposed_communication_ms
    if extra_ms := predictor.calibration(step.device).extra_communication_ms(step.device, step.workload, exposed_ms):
        transfers_ms = {axis: ms * (1 + extra_ms / exposed_ms) for axis, ms in whole.transfers_ms.items()}
        whole = replace(whole, latency_ms=whole.latency_ms + extra_ms, transfers_ms=transfers_ms)
    share, known_source = (exposed_ms + extra_ms) / whole.latency_ms, step.source in predictor.schedule.terms
    uncertainty = predictor.uncertainty(question.setting, whole.host_share, share, known_source)
    return TimedStep(step.time, whole, uncertainty, step.graph)


def rank_steps(ensemble: Ensemble, questions: Sequence[Question], scheduled: Sequence[bool]) -> list[RankStep]:
    """The network's part of `time_steps`, on which the scaling head and the schedule are fitted.

    The schedule repeats a micro-batch itself, so for a step that is `scheduled` the network is asked about one.
    """
    graphs, asked = [], []
    for (setting, encoded, graph), once in zip(questions, scheduled, strict=True):
        graphs.append(own := graph and rank_graph(graph, setting.workload, setting.device))
        encoded = encoded if own is graph else _encoded(own)
        if once:
            sizes = [setting.workload.batch] if graph and graph.only_batch else _sizes(setting.workload)
            asked.append([(encoded, setting._replace(workload=_one_pass(setting.workload, size))) for size in sizes])
        else:
            asked.append([(encoded, setting.on_one_gpu())])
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
        language = graph is not None and question.language
        steps.append(RankStep(graph, device, workload, time, timing, language, source, system))  # type: ignore[arg-type]
    return steps


def _divide(predictor: Predictor, questions: Sequence[Question]) -> tuple[list[RankStep], list[ParallelStep]]:
    def scheduled(question: Question) -> bool:
        language = question.graph is not None and question.language
        return is_scheduled(predictor.schedule, question.setting.workload, language)

    # Scaling efficiency compares a divided step with its replica on one GPU, which is a question of its own.
    alone = {
        index: each.on_one_gpu()
        for index, each in enumerate(questions)
        if each.setting.workload.gpus > 1 and scheduled(each)
    }
    distinct = {(each.setting, each.encoded): each for each in alone.values()}
    asked = [*questions, *distinct.values()]
    steps = rank_steps(predictor.ensemble, asked, list(map(scheduled, asked)))
    wholes = parallel_steps(predictor.scaling, predictor.schedule, steps)
    singles = dict(zip(distinct, wholes[len(questions) :], strict=True))
    for index, each in alone.items():
        wholes[index] = replace(wholes[index], single_gpu_ms=singles[each.setting, each.encoded].latency_ms)
    return steps[: len(questions)], wholes[: len(questions)]


def _sizes(workload: Workload) -> list[int]:
    """Those of the micro-batches, the smaller first."""
    count, size = workload.pipeline_batches
    return [size - 1, size] if workload.batch % count else [size]


@lru_cache(maxsize=4096)
def _one_pass(workload: Workload, batch: int) -> Workload:
    return replace(workload.on_one_gpu(), batch=batch, accumulate=1)
