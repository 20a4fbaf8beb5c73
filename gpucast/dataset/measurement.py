"""The measurement record, which imported and crawled timings share, and the table of the outputs in it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from gpucast.generation import Generation
from gpucast.hardware.device import Device
from gpucast.models.recipe import Recipe
from gpucast.workload import Timing, Workload

MEASUREMENT_VERSION = 3


class Output(NamedTuple):
    """A quantity that is both measured and predicted, under one name."""

    title: str
    unit: str  # in which it is shown
    has_interval: bool = False
    score: str = ""  # the ending of its subsets on the leaderboard; the time that a split ranks by has none
    scale: float = 1  # the size of that unit in the field's own


def _output(title: str, unit: str, **others: Any) -> Any:
    return field(default=None, metadata={"measured": Output(title, unit, **others)})


def _measured() -> Any:
    """Declare a result that is kept but not scored."""
    return field(default=None, metadata={"measured": None})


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
    # One step, or all the tokens of a batch or a request. It is None where only the memory is usable.
    latency_ms: float | None = _output("time", "ms", has_interval=True)
    # At a steady concurrency, this includes the wait behind other prompts.
    first_token_ms: float | None = _output("time to the first token", "ms", has_interval=True, score="first-token")
    token_ms: float | None = _output("time per token", "ms", has_interval=True)
    # By the GPUs' own sensors: the mean power of each, and the energy of all for one step or one request.
    power_w: float | None = _output("power", "W", has_interval=True)
    energy_j: float | None = _output("energy", "J", has_interval=True, score="energy")
    spread_ms: float | None = _measured()
    forward_ms: float | None = _measured()
    backward_ms: float | None = _measured()
    optimizer_ms: float | None = _measured()
    peak_allocated_bytes: int | None = _output("peak allocated memory", "GiB", score="memory", scale=2**30)
    peak_reserved_bytes: int | None = _measured()  # the allocator's pool
    peak_device_bytes: int | None = _measured()
    max_batch: int | None = _measured()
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

    @property
    def mean_power_w(self) -> float | None:
        """The power that a fit can learn from. A step's energy and time tell it too."""
        if self.device.is_cpu or self.is_operator or self.status != "ok":
            return None
        if self.energy_j and self.latency_ms and not self.power_w and not self.generation:
            return 1000 * self.energy_j / self.latency_ms / self.workload.gpus
        return self.power_w

    def blinded(self) -> "Measurement":
        """Return the row without anything that was measured, as a method under test may see it."""
        return replace(self, **dict.fromkeys(_MEASURED))  # type: ignore[arg-type]


_MEASURED = {each.name: each.metadata["measured"] for each in fields(Measurement) if "measured" in each.metadata}
OUTPUTS: dict[str, Output] = {name: output for name, output in _MEASURED.items() if output}


def range_name(output: str) -> str:
    """Name an output's interval: that of `latency_ms` is `latency_range_ms`."""
    stem, _, unit = output.rpartition("_")
    return f"{stem}_range_{unit}"
