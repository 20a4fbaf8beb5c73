"""Pipeline parallelism: each GPU runs a stage of consecutive layers, on one micro-batch after another."""

from typing import ClassVar

import numpy as np

from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph
from gpucast.hardware.device import Device
from gpucast.parallel.axis import Axis, Exchanges
from gpucast.parallel.collectives import Ring, by_source
from gpucast.parallel.partition import layers, most_stages, outline, stages_of
from gpucast.parallel.rank import Overhead, Stage, Transfer
from gpucast.workload import Workload


class Pipeline(Axis):
    """It needs no transform and no buffers, since time and memory are always worked out for a stage."""

    name = "pipeline"
    factors: ClassVar = {"pipeline_slowdown": by_source(1.1, 0.2, 0.4), "pipeline_call_ms": by_source(0.3, 0.4, 1)}
    growth_spreads = (0.15, 0.2)

    def share_text(self, workload: Workload) -> str:
        return f"each module averaged over the {self.degree(workload)} stages"

    def check(self, graph: Graph, workload: Workload) -> None:
        """Each stage needs a layer. In training it also needs a micro-batch, as PyTorch's 1F1B schedule insists.

        The strategy `pipeline` takes whatever GPUs and batch there are, so too few micro-batches only warn there.
        """
        stages_of(graph, self.degree(workload), False)
        if (fault := _too_few_micro_batches(workload)) and workload.pipeline_parallel > 1:
            raise GpucastError(fault)
        if workload.virtual_stages > 1:
            _check_interleaving(graph, workload)

    def warnings(self, graph: Graph, workload: Workload) -> list[str]:
        found, (count, size) = [], workload.pipeline_batches
        if workload.micro_batches is None and workload.batch > 1:
            samples = f"{size - 1} or {size}" if workload.batch % count else size
            found.append(f"The pipeline runs {count} micro-batches of {samples}; another micro_batches may be faster.")
        if fault := _too_few_micro_batches(workload):
            found.append(f"{fault} It is priced under the GPipe schedule, in which most stages wait.")
        return found

    def ring(self, device: Device, workload: Workload) -> Ring:
        return Ring.along(device, workload, self.name, pairs=True)

    def exchanges(self, stage: Stage) -> Exchanges:
        """A stage hands on its activations, and takes back their gradients, for each of its runs of layers."""
        graph, workload = stage.step.graph, stage.step.workload
        calls = (1 + stage.trains) * workload.virtual_stages
        units = layers(graph)
        cuts = np.flatnonzero(np.diff(stage.stages.of_layer)) + 1
        size_bytes = max(
            stage.size_bytes(units.entering_bytes[cut]) for cut in cuts[max(stage.number - 1, 0) : stage.number + 1]
        )
        if not workload.sequence_parallel:
            # The GPUs that share each matmul hold equal copies, so each sends its share of one, as in Megatron.
            size_bytes /= workload.mesh.tensor
        yield Transfer("send_recv", "between_passes", size_bytes * calls, calls, "pipeline_slowdown")
        yield Overhead("pipeline_call_ms", calls, "host", "between_passes")
        if stage.trains and units.repeats > 1:
            # The first and last stages each have a copy of a tied embedding.
            tied_bytes = min(units.repeats - 1, 1) * outline(graph).gradient_bytes * stage.widening
            yield Transfer("all_reduce", "after_passes", tied_bytes, 1, "pipeline_slowdown")


def _check_interleaving(graph: Graph, workload: Workload) -> None:
    stages, runs, blocks = workload.mesh.pipeline, workload.virtual_stages, most_stages(graph)
    if stages * runs > blocks + 2:  # the embedding and the head may each be a run of their own
        raise GpucastError(
            f"{stages:,} stages with {runs:,} virtual_stages each need {stages * runs:,} layers, and this model has "
            f"{blocks + 2:,}, with its embedding and its head."
        )
    if (total := workload.pipeline_batches[0] * workload.accumulate) % stages:
        raise GpucastError(
            f"An interleaved pipeline takes its micro-batches {stages:,} at a time, and this step has {total:,}."
        )


def _too_few_micro_batches(workload: Workload) -> str | None:
    stages, total = workload.mesh.pipeline, workload.pipeline_batches[0] * workload.accumulate
    if workload.mode != "train" or total >= stages:
        return None
    fewer = f", or at most {total:,} stages" if total > 1 else ""
    return (
        f"Training on a 1F1B pipeline of {stages:,} stages needs at least {stages:,} micro-batches in a step, and this "
        f"has {total:,}. Use a batch and micro_batches of at least {-(-stages // workload.accumulate):,}, a "
        f"global_batch of at least {stages * workload.replicas:,} micro-batches{fewer}."
    )


AXIS = Pipeline()
