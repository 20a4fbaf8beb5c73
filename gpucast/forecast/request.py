"""A question's keywords, checked and resolved."""

import math
import numbers
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, check_count
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Where the samples come from. The rates are for the whole job, not per GPU."""

    samples: int | None = None  # per epoch
    input_rate: float | None = None  # samples per second
    storage_mb_per_s: float | None = None
    sample_kb: float | None = None

    def __post_init__(self) -> None:
        if self.samples is not None:
            check_count("samples", self.samples, 10**15)
        for name in ("input_rate", "storage_mb_per_s", "sample_kb"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise GpucastError(f"{name} must be a number above 0, not {value!r}.")
        if (self.storage_mb_per_s is None) != (self.sample_kb is None):
            raise GpucastError("storage_mb_per_s and sample_kb go together: give both or neither.")

    @property
    def max_samples_per_s(self) -> float:
        from_storage = (
            self.storage_mb_per_s * 1000 / self.sample_kb if self.storage_mb_per_s and self.sample_kb else None
        )
        return min(self.input_rate or math.inf, from_storage or math.inf)


@dataclass(frozen=True)
class Request:
    device: Device
    workload: Workload
    feed: Feed = Feed()


_FEED_KEYWORDS = [item.name for item in fields(Feed)]


def make_request(
    gpu: str | Path | Device,
    default_batch: int,
    batch: int | None = None,
    global_batch: int | None = None,
    **options: Any,
) -> Request:
    """`options` are the fields of Workload and of Feed."""
    # Counts often come out of numpy or pandas, and link files out of pathlib.
    options = {name: _plain(value) for name, value in options.items()}
    batch, global_batch = _plain(batch), _plain(global_batch)
    feed = Feed(**{name: options.pop(name) for name in _FEED_KEYWORDS if name in options})
    if global_batch is not None:
        if batch is not None:
            raise GpucastError("Give batch, which is per replica, or global_batch, but not both.")
        check_count("global_batch", global_batch, 2**40)
        shape = Workload(**options)
        passes = shape.replicas * shape.accumulate
        if global_batch % passes:
            raise GpucastError(
                f"global_batch {global_batch} does not divide among {shape.replicas} replicas"
                + (f" with {shape.accumulate} passes each." if shape.accumulate > 1 else ".")
            )
        batch = global_batch // passes
    workload = Workload(batch=default_batch if batch is None else batch, **options)
    if not isinstance(gpu, str | Path | Device):
        raise GpucastError(f"gpu must be a name or a spec file, not {gpu!r}.")
    return Request(gpu if isinstance(gpu, Device) else find_device(str(gpu)), workload, feed)


def _plain(value: Any) -> Any:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    return str(value) if isinstance(value, Path) else value
