"""What is run: mode, precision, batch, layout, optimizer and parallelism."""

from dataclasses import dataclass
from typing import Literal, get_args

from gpucast.errors import GpucastError, check_choice, check_count

Mode = Literal["infer", "train"]
Precision = Literal["fp32", "fp32-strict", "tf32", "fp16", "bf16", "amp-fp16", "amp-bf16"]
Optimizer = Literal["adamw", "adam", "sgd", "sgd-plain", "none"]
Strategy = Literal["ddp", "dp", "fsdp", "tensor", "pipeline"]

MAX_BATCH = 2**24
MAX_GPUS = 2**17


@dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    """One step. `batch` is per replica, and per pass when gradients are accumulated."""

    batch: int = 1
    mode: Mode = "infer"
    precision: Precision = "fp32"
    optimizer: Optimizer = "adamw"  # "sgd" has momentum, "sgd-plain" has none
    channels_last: bool = False
    compile: bool = False
    gpus: int = 1
    gpus_per_node: int = 8
    link: str | None = None  # None is the GPU's usual link
    network: str | None = None  # None is 100 Gb/s InfiniBand, where there are several nodes
    strategy: Strategy = "ddp"
    micro_batches: int | None = None  # under "pipeline"; None lets gpucast choose
    accumulate: int = 1  # forward and backward passes per optimizer step

    def __post_init__(self) -> None:
        check_count("batch", self.batch, MAX_BATCH)
        check_count("gpus", self.gpus, MAX_GPUS)
        check_count("gpus_per_node", self.gpus_per_node, MAX_GPUS)
        check_count("accumulate", self.accumulate, MAX_BATCH)
        if self.micro_batches is not None:
            check_count("micro_batches", self.micro_batches, MAX_BATCH)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in ("channels_last", "compile"):
            if not isinstance(getattr(self, name), bool):
                raise GpucastError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    @property
    def replicas(self) -> int:
        """Copies of the model that each take a batch of their own."""
        return 1 if self.strategy in ("tensor", "pipeline") else self.gpus

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)


_CHOICES = {
    "mode": get_args(Mode),
    "precision": get_args(Precision),
    "optimizer": get_args(Optimizer),
    "strategy": get_args(Strategy),
}
