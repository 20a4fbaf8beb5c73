"""Where the time of a step or of a token goes, as a tree whose parts have their FLOPs and bytes, and as rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpucast.forecast.generation_prediction import GenerationPrediction
from gpucast.forecast.step_forecaster import Forecast, node_repeats
from gpucast.graph.ir import Kernel
from gpucast.graph.times import LIMITS
from gpucast.predictor.predictor import Predictor
from gpucast.predictor.tokens import GenerationQuestion, decode_nodes
from gpucast.recorder.tree import Part, parent_of
from gpucast.workload import Workload

_PASSES = ("forward", "recompute", "backward", "optimizer")
_FIGURES = ("flops", "bytes")


def step_tree(forecast: Forecast, workload: Workload) -> Part:
    parallel, prediction = forecast.parallel, forecast.prediction
    computing_ms = parallel.latency_ms - parallel.exposed_communication_ms
    parts = _passes(forecast, workload, parallel.kernels_ms)

    by_axis = waits(prediction.latency_ms, **{axis: (ms, "link") for axis, ms in parallel.transfers_ms.items()})
    transfers = [sum_of("transfers", by_axis)] if by_axis else []
    if communication := transfers + waits(
        prediction.latency_ms,
        bubble=(parallel.bubble_ms, "link"),
        coordination=(computing_ms - parallel.kernels_ms - parallel.bubble_ms, "launch"),
    ):
        parts.append(sum_of("communication", communication))
    parts += waits(prediction.latency_ms, input=(prediction.latency_ms - parallel.latency_ms, "input"))
    return replace(sum_of("step", parts), seconds=prediction.latency_ms / 1000, limit=prediction.limit)


def _passes(forecast: Forecast, workload: Workload, total_ms: float) -> list[Part]:
    graph, step = forecast.graph, forecast.step
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    node_ms = step.node_ms * node_repeats(graph, workload, forecast.parallel)
    node_s = node_ms * (total_ms / node_ms.sum() / 1000)

    calls, figures = [], [_figures(kernel, forecast, workload) for kernel in graph.kernels]
    for node, kernel, seconds, limit in zip(graph.nodes, kernels, node_s.tolist(), step.node_limit, strict=True):
        path = "recompute" if node.recomputed else kernel.phase, *filter(None, node.module.split("."))
        calls.append((path, Part(name=kernel.op, seconds=seconds, limit=LIMITS[limit], figures=figures[node.kernel])))
    return sorted(branches(calls), key=lambda part: _PASSES.index(part.name))


def _figures(kernel: Kernel, forecast: Forecast, workload: Workload) -> dict[str, Any]:
    """What one call of the kernel in each pass adds to an average rank's step."""
    if kernel.phase == "optimizer":
        calls = {workload.batch: forecast.parallel.optimizer_share}
    else:
        count = 1 if forecast.graph.only_batch else workload.pipeline_batches[0]
        size, larger = divmod(workload.batch, count)
        calls = {size: (count - larger) * workload.accumulate, size + 1: larger * workload.accumulate}
    flops = sum(times * kernel.flops.at(size) for size, times in calls.items())
    moved = sum(times * (kernel.read_bytes_at(size) + kernel.written_bytes.at(size)) for size, times in calls.items())
    return {"flops": int(flops // workload.mesh.pipeline), "bytes": int(moved // workload.mesh.pipeline)}


def token_tree(predictor: Predictor, question: GenerationQuestion, prediction: GenerationPrediction) -> Part:
    """Of one GPU, at the mean context. The blocks are alike, so each of their layers is one row for all of them."""
    graph, step, batches = decode_nodes(predictor, question)
    calls = []
    for node, ms, limit, batch in zip(graph.nodes, step.node_ms.tolist(), step.node_limit, batches, strict=True):
        kernel = graph.kernels[node.kernel]
        path = (name for name in node.module.split(".") if name and not name.isdecimal())
        figures = {
            "flops": kernel.flops.at(batch),
            "bytes": kernel.read_bytes_at(batch) + kernel.written_bytes.at(batch),
        }
        calls.append(
            (("kernels", *path), Part(name=kernel.op, seconds=ms / 1000, limit=LIMITS[limit], figures=figures))
        )
    parts_ms = prediction.token_parts_ms
    others = waits(
        prediction.token_ms,
        communication=(parts_ms["communication"], "link"),
        host=(parts_ms["host"], "launch"),
        prefills=(parts_ms["prefills"], "prefills"),
    )
    return replace(
        sum_of("token", branches(calls) + others), seconds=prediction.token_ms / 1000, limit=prediction.limit
    )


def branches(calls: Iterable[tuple[Sequence[str], Part]]) -> list[Part]:
    """The trees of kernels' calls, each of which comes with its path. Calls of one operator at a path are one leaf."""
    root = _Branch()
    for path, call in calls:
        branch = root
        for name in (*path, call.name):
            branch = branch.branches.setdefault(name, _Branch())
        branch.calls.append(call)
    return [branch.to_part(name) for name, branch in root.branches.items()]


def waits(whole_ms: float, **parts_ms: tuple[float, str]) -> list[Part]:
    """Parts in which no kernel runs, each from its time and its limit. One that is next to nothing is left out."""
    return [
        Part(name=name, seconds=ms / 1000, limit=limit, figures=dict.fromkeys(_FIGURES, 0))
        for name, (ms, limit) in parts_ms.items()
        if ms > 1e-9 * whole_ms
    ]


def sum_of(name: str, children: list[Part]) -> Part:
    return parent_of(name, children, **{key: sum(child.figures[key] for child in children) for key in _FIGURES})


def part_rows(root: Part, depth: int | None) -> list[dict[str, Any]]:
    return [
        {
            "path": path,
            "depth": level,
            "latency_ms": part.seconds * 1000,
            "share": part.seconds / root.seconds,
            **part.figures,
            "limit": part.limit,
        }
        for path, part, level in [(root.name, root, 0), *root.levels(depth, f"{root.name}/")]
    ]


@dataclass
class _Branch:
    branches: dict[str, "_Branch"] = field(default_factory=dict)
    calls: list[Part] = field(default_factory=list)

    def to_part(self, name: str) -> Part:
        if self.branches:
            return sum_of(name, [branch.to_part(name) for name, branch in self.branches.items()])
        return replace(sum_of(name, self.calls), children=())
