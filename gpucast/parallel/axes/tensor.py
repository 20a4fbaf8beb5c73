"""Tensor parallelism: each GPU multiplies by a share of each weight, and waits for the others' shares of the result."""

from typing import ClassVar

from gpucast.graph.ir import Graph
from gpucast.graph.transforms.tensor import check_tensor_degree, split_tensors, tensor_warnings
from gpucast.parallel.axis import Axis
from gpucast.parallel.collectives import by_source
from gpucast.workload import Workload


class Tensor(Axis):
    name = "tensor"
    factors: ClassVar = {"tensor_slowdown": by_source(1, 0.1, 0.2), "tensor_call_ms": by_source(0.08, 0.4, 0.6)}
    growth_spreads = (0.1, 0.1)

    def share_text(self, workload: Workload) -> str:
        return f"1/{self.degree(workload)} of each split layer"

    def check(self, graph: Graph, workload: Workload) -> None:
        check_tensor_degree(graph, workload)

    def warnings(self, graph: Graph, workload: Workload) -> list[str]:
        return tensor_warnings(graph, self.degree(workload))

    def transform(self, graph: Graph, workload: Workload) -> Graph:
        return split_tensors(graph, self.degree(workload), workload.sequence_parallel)


AXIS = Tensor()
