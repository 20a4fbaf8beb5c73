"""A GPU's mean power, from how much of each of its roofs the pieces of a run use. A piece is a node, or a whole step.

    piece = the die's watts x (idle + active + the sum over the roofs of their cost x their use)
    power = soft minimum of the pieces' mean over time, and of the board's limit

The limit applies to the mean, since a board lowers its clock over many kernels and lets a single one draw more.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpucast import arrays
from gpucast.arrays import Array
from gpucast.factors import Factor, Factors, Origins
from gpucast.gnn.setting import Setting
from gpucast.graph.times import USES, StepTime
from gpucast.hardware.designs import die_watts, lineage
from gpucast.parallel.rank import ParallelStep

# The origins that only generated tokens have. Their terms are fitted after those of steps, and leave those alone.
GENERATION_KINDS = "family", "generation-system"
_SPREADS = {"design": 0.15, "device": 0.05, "system": 0.05, "family": 0.4, "generation-system": 0.05}
POWER = {
    # Shares of the die's watts.
    "idle": Factor(0.13, 0.2, _SPREADS),
    "active": Factor(0.2, 0.7, _SPREADS),  # while any kernel runs
    "tensor_cores": Factor(0.8, 0.7, _SPREADS),  # at their peak
    "plain_arithmetic": Factor(0.6, 0.7, _SPREADS),
    "memory": Factor(0.4, 0.7, _SPREADS),
    "clock_power": Factor(1.5, 0.5),  # the voltage falls with a locked clock, so all but idle and memory fall faster
    "headroom": Factor(0.02, 0.5, {"system": 1.5, "generation-system": 1.0}),  # that a board keeps below its limit
}
_SHARPNESS = 12
_MOST_IDLE_SHARE = 0.5  # of the limit, which a spec file may set far below its die's watts


class Pieces(NamedTuple):
    """What one GPU does during a run. It is idle for the time that these leave."""

    setting: Setting
    time_shares: np.ndarray  # [pieces]
    usage: np.ndarray  # [pieces, USES]: the share of each roof's nominal rate
    origins: Origins


def origins_of(setting: Setting, family: str = "") -> Origins:
    """`family` is that of the engine, where tokens are generated."""
    device, system = setting.device, "generation-system" if family else "system"
    names = [f"design/{lineage(device)[0]}", f"device/{device.name}", *[f"family/{family}"] * bool(family)]
    return (*names, *[f"{system}/{setting.source}/{device.name}"] * bool(setting.source))


def step_pieces(setting: Setting, time: StepTime, whole: ParallelStep) -> Pieces:
    """The last piece is the exposed communication, during which a kernel runs but uses no roof."""
    passes = setting.workload.accumulate * setting.workload.pipeline_batches[0]
    node_ms = time.merged_device_ms * np.bincount(time.merged)
    node_ms = node_ms * np.where(time.merged_in_optimizer, whole.optimizer_share, passes)
    busy_ms = whole.kernels_ms * max(1 - whole.host_share, 0) ** (1 / time.overlap_power)
    piece_ms = np.append(node_ms * (busy_ms / node_ms.sum()), whole.exposed_communication_ms)
    usage = np.vstack([time.merged_usage, np.zeros(len(USES))])
    return Pieces(setting, piece_ms / max(whole.latency_ms, piece_ms.sum()), usage, origins_of(setting))


def power_columns(runs: Sequence[Pieces]) -> dict[str, np.ndarray]:
    """Return what `mean_power_w` reads. A piece's power is linear in its use, so each run needs only its means."""
    rows = [
        (
            run.time_shares.sum(),
            *(run.time_shares @ run.usage),
            die_watts(device := run.setting.device),
            device.tdp_w,
            (run.setting.timing.locked_mhz or device.boost_mhz) / device.boost_mhz,
        )
        for run in runs
    ]
    names = "active", *USES, "die_w", "limit_w", "clock_share"
    return dict(zip(names, np.reshape(rows, (-1, len(names))).T, strict=True))


def mean_power_w(c: Mapping[str, Array], run: Mapping[str, Array], xp: Any = arrays) -> Array:
    """`c` holds each of `POWER` for each run, and `xp` is `gpucast.arrays` or its twin for torch."""
    clocked = sum(c[name] * run[name] for name in ("active", "tensor_cores", "plain_arithmetic"))
    wanted_w = run["die_w"] * (clocked * run["clock_share"] ** c["clock_power"] + c["memory"] * run["memory"])
    idle_w = xp.minimum(run["die_w"] * c["idle"], run["limit_w"] * _MOST_IDLE_SHARE)
    room_w = (run["limit_w"] - idle_w) / (1 + c["headroom"])
    return idle_w + wanted_w / (1 + (wanted_w / room_w) ** _SHARPNESS) ** (1 / _SHARPNESS)


def powers_w(power: Factors, runs: Sequence[Pieces]) -> np.ndarray:
    """Return each run's mean power. It is NaN on a CPU, whose power no source has measured."""
    found = mean_power_w(power.values([run.origins for run in runs]), power_columns(runs))
    return np.where([run.setting.device.is_cpu for run in runs], np.nan, found)


def idle_power_w(power: Factors, setting: Setting) -> float:
    return powers_w(power, [Pieces(setting, np.zeros(0), np.zeros((0, len(USES))), origins_of(setting))]).item()
