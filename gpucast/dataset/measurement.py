"""The measurement record, which imported and crawled timings share."""

from dataclasses import dataclass, field

from gpucast.generation import Generation
from gpucast.graph.recipe import Recipe
from gpucast.hardware.device import Device
from gpucast.workload import Timing, Workload

MEASUREMENT_VERSION = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    source: str  # the leaderboard's subset, such as "timm"
    system: str  # rows with the same source and system share a host and software; never a host name
    recipe: Recipe
    workload: Workload
    device: Device
    timing: Timing = Timing()
    generation: Generation | None = None  # the requests, where tokens were generated in place of one step
    architecture: str = ""  # the key of the `model` split
    family: str = ""  # the key of the `family` split
    table: str = ""  # the file within the source, where a split or subset depends on it
    status: str = "ok"  # or why there is no time
    latency_ms: float | None = None  # one step, or all tokens of a batch or request; None where only memory is usable
    first_token_ms: float | None = None  # at a steady concurrency, with the wait behind other prompts
    token_ms: float | None = None  # from one of a request's tokens to the next
    spread_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None  # the allocator's pool
    peak_device_bytes: int | None = None
    max_batch: int | None = None
    parameters: int | None = None  # as the source reports it, to check the rebuilt model against
    environment: tuple[tuple[str, str], ...] = ()  # host and library versions, as sorted pairs
    # The file and line of a user's row, which start any message about it. They are no part of what is stored.
    place: str = field(default="", compare=False, repr=False)

    @property
    def is_operator(self) -> bool:
        return self.recipe.model.startswith("op:")

    @property
    def scored_ms(self) -> float | None:
        """The time that a prediction is scored on: the time per token where it was measured, and else the whole."""
        return self.token_ms or self.latency_ms
