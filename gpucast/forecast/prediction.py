"""The answer to one question."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Prediction:
    model: str
    gpu: str
    batch: int  # per replica, and per pass when gradients are accumulated
    mode: str
    precision: str
    gpus: int

    latency_ms: float  # one step
    latency_range_ms: tuple[float, float]  # its 90% interval
    samples_per_s: float  # over all replicas
    limit: str  # what takes most of the step: compute, memory, launch, link or input
    scaling_efficiency: float  # throughput as a share of `gpus` times one GPU's
    exposed_communication_ms: float  # what the other GPUs add to the step
    epoch_s: float | None  # given `samples`

    flops: int  # the forward pass of one batch
    parameters: int

    peak_allocated_bytes: int  # per GPU, as torch.cuda.max_memory_allocated
    peak_device_bytes: int  # per GPU, as nvidia-smi
    memory_bytes: dict[str, int]  # the parts of peak_device_bytes
    fits: bool
    max_batch: int | None  # the largest batch that fits: 0 if none does, None if the model takes no other batch

    warnings: list[str]
