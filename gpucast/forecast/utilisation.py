"""Model FLOPs utilisation: the arithmetic that a step needs, as a share of what the GPUs could do in its time."""

from collections import Counter

from gpucast.graph.ir import Affine, Graph, Kernel, per_graph, total
from gpucast.hardware.device import Device
from gpucast.workload import Precision


def peak_ms(graph: Graph, device: Device, precision: Precision, batch: int) -> float:
    """The time of one pass through the whole model, with each kernel at the dense peak of its own arithmetic."""
    rates = {
        "float16": device.fp16_tflops,
        "bfloat16": device.bf16_tflops,
        "float8": device.fp8_tflops or device.int8_tops,
        "float4": device.fp4_tflops,
        "float32": device.tf32_tflops * precision.tf32_matmuls,
        "float32 conv": device.tf32_tflops * precision.tf32_convolutions,
    }
    flops = _model_flops(graph).items()
    return sum(each.at(batch) / max(rates.get(name, 0), device.fp32_tflops) for name, each in flops) / 1e9


@per_graph
def _model_flops(graph: Graph) -> dict[str, Affine]:
    """The FLOPs of one forward and backward pass, by their arithmetic. Nothing that is computed again counts.

    A frozen layer has no gradient of its weights, so it counts twice its forward pass, where a trained one counts
    three times.
    """
    found: dict[str, Affine] = {}
    for index, count in Counter(node.kernel for node in graph.nodes if not node.recomputed).items():
        kernel = graph.kernels[index]
        name = kernel.dtype.partition("_")[0]
        name += " conv" * (name == "float32" and kernel.kind in ("conv", "recurrent"))
        found[name] = total(
            [found.get(name, Affine(0)), kernel.flops.times(count * _passes(kernel, bool(graph.gradients)))]
        )
    return found


def _passes(kernel: Kernel, trains: bool) -> float:
    """Fused attention skips what a causal mask hides. Its backward pass counts as two forward ones."""
    if kernel.kind == "attention":
        return (0 if kernel.phase == "backward" else 3 if trains else 1) / (1 + kernel.causal)
    return kernel.phase != "optimizer"
