"""From a table's rows to a decision: the filters, the Pareto front and the ranking."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from gpucast.errors import GpucastError
from gpucast.forecast.phrases import figure_text, gpus_text, load_text
from gpucast.generation import PERCENTILES
from gpucast.schema import check_keywords, keyword

Row = dict[str, Any]
Rank = Literal["throughput", "latency", "cost", "energy"]


class Limit(NamedTuple):
    """A keyword that keeps only the rows with at most its value in a column."""

    keyword: str
    column: str
    what: str  # that the column times
    unit: str = "ms"
    column_per_unit: float = 1


@dataclass(frozen=True, kw_only=True)
class Choice(ABC):
    """What is asked of a table. Steps and generation each name their own columns and limits."""

    RANKED: ClassVar[dict[Rank, str]]
    LIMITS: ClassVar[tuple[Limit, ...]]

    fits: bool = keyword(False, "Keep only the rows that fit in memory, with all their requests.", affects="choice")
    rank: Rank | None = keyword(None, "The order of the rows. Default: by cost, given prices.", affects="choice")

    def __post_init__(self) -> None:
        check_keywords(self)

    @property
    def limits(self) -> dict[Limit, float]:
        """Those that were given, with their values."""
        return {limit: value for limit in self.LIMITS if (value := getattr(self, limit.keyword))}

    def check_prices(self, prices: object) -> None:
        if self.rank == "cost" and not prices:
            raise GpucastError("Ranking by cost needs prices: a file with the columns gpu and price_per_hour.")

    def rank_of(self, has_prices: bool) -> Rank | None:
        return self.rank or ("cost" if has_prices else None)

    def is_quick(self, row: Row) -> bool:
        return all(row[limit.column] <= value * limit.column_per_unit for limit, value in self.limits.items())

    def keeps(self, row: Row) -> bool:
        """A row that failed is always kept, so that no combination drops out unseen."""
        return row["error"] is not None or (self._has_room(row) and self.is_quick(row))

    def ordered(self, rows: list[Row], has_prices: bool) -> list[Row]:
        """The rows in their order, with their `pareto` marks. What cannot run is on no front, and comes last.

        A tight row comes just before those, and is on a front only where all its rivals are tight too.
        """
        rivals = defaultdict(list)
        for row in rows:
            if self.runs_at_once(row) and (row["price_per_hour"] or not has_prices):
                rivals[self._contest(row, has_prices)].append(row)
        for group in rivals.values():
            self._mark_front([row for row in group if not row.get("tight")] or group, has_prices)
        if not (rank := self.rank_of(has_prices)):
            return rows
        if rank == "energy" and any(row["fits"] for row in rows) and not any(row["energy_j"] for row in rows):
            raise GpucastError("Ranking by energy needs a GPU, and a checkpoint that has learned from measured power.")

        def place(row: Row) -> tuple[object, ...]:
            # Requests that have to wait keep a GPU full, and so would seem the cheapest.
            faults = row["error"] is not None, not row["fits"], not self.runs_at_once(row), bool(row.get("tight"))
            return *faults, self._badness(row, rank), not row["pareto"]

        return sorted(rows, key=place)

    def why_none(self, rows: list[Row]) -> str:
        """Which filter took the last of the rows, none of which has failed."""
        left, reason = list(filter(self._has_room, rows)), self._why_none_fits(rows)
        for limit, value in self.limits.items():
            if left:
                row = min(left, key=lambda row: row[limit.column])
                reason = (
                    f"the quickest {limit.what}{' that fits' * self.fits}, {self._where(row)}, takes "
                    f"{figure_text(row[limit.column] / limit.column_per_unit)} {limit.unit}, "
                    f"and {limit.keyword} is {value:g}"
                )
                left = [row for row in left if row[limit.column] <= value * limit.column_per_unit]
        return f"No combination passes the filters: {reason}."

    @staticmethod
    def runs_at_once(row: Row) -> bool:
        return bool(row["fits"])

    def _has_room(self, row: Row) -> bool:
        return self.runs_at_once(row) or not self.fits

    def _badness(self, row: Row, rank: Rank) -> float:
        value = row[self.RANKED[rank]]
        return math.inf if value is None else -value if rank == "throughput" else value

    def _mark_front(self, rows: list[Row], has_prices: bool) -> None:
        """A row is on the front unless another is no worse in both goals, and differs."""
        first, second = self._goals(has_prices)
        best = -math.inf, math.inf
        for point, index in sorted(
            ((self._badness(r, first), self._badness(r, second)), i) for i, r in enumerate(rows)
        ):
            if point[1] < best[1] or point == best:
                rows[index]["pareto"], best = True, point

    @abstractmethod
    def _goals(self, has_prices: bool) -> tuple[Rank, Rank]:
        """The two that the front trades against each other."""

    @abstractmethod
    def _contest(self, row: Row, has_prices: bool) -> object:
        """Equal for the rows that compete for one front."""

    @abstractmethod
    def _where(self, row: Row) -> str: ...

    @abstractmethod
    def _why_none_fits(self, rows: list[Row]) -> str: ...


@dataclass(frozen=True, kw_only=True)
class StepChoice(Choice):
    RANKED: ClassVar = {
        "throughput": "samples_per_s",
        "latency": "latency_ms",
        "cost": "cost_per_million_samples",
        "energy": "energy_per_sample_j",
    }
    LIMITS: ClassVar = (
        Limit("max_latency_ms", "latency_ms", "step"),
        Limit("deadline_hours", "epoch_s", "run", "hours", 3600),
    )

    max_latency_ms: float | None = keyword(None, "Keep only steps this short.", affects="choice")
    deadline_hours: float | None = keyword(None, "Keep only what gets through the epoch in time.", affects="choice")

    def _goals(self, has_prices: bool) -> tuple[Rank, Rank]:
        return "throughput", "cost" if has_prices else "latency"

    def _contest(self, row: Row, has_prices: bool) -> object:
        # Without prices nothing says what a further GPU is worth, so each count has a front of its own.
        return *map(row.get, ("model", "size", "seq_len", "head", "mode")), None if has_prices else row["gpus"]

    def _where(self, row: Row) -> str:
        return f"{row['model']} on {gpus_text(row)} at a batch of {row['batch']:,}"

    def _why_none_fits(self, rows: list[Row]) -> str:
        row = min(rows, key=lambda row: row["peak_device_bytes"])
        return (
            f"none fits in memory. The smallest, {self._where(row)}, needs {row['peak_device_bytes'] / 2**30:,.1f} GiB"
        )


@dataclass(frozen=True, kw_only=True)
class GenerationChoice(Choice):
    RANKED: ClassVar = {
        "throughput": "tokens_per_s_per_gpu",
        "latency": "token_ms",
        "cost": "cost_per_million_tokens",
        "energy": "energy_per_token_j",
    }
    LIMITS: ClassVar = (
        Limit("max_first_token_ms", "first_token_ms", "first token"),
        Limit("max_token_ms", "token_ms", "token"),
    )

    max_first_token_ms: float | None = keyword(None, "Keep only rows with a first token this soon.", affects="choice")
    max_token_ms: float | None = keyword(None, "Keep only rows with later tokens this quick.", affects="choice")
    percentile: int | None = keyword(
        None, "That of the requests to which both limits apply: 50, 90, 95 or 99. Default: the mean.", affects="choice"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.percentile not in (None, *PERCENTILES):
            raise GpucastError(f"percentile must be 50, 90, 95 or 99, not {self.percentile}.")
        if self.percentile and not self.limits:
            raise GpucastError(
                "percentile says which requests a limit is for. Give max_first_token_ms or max_token_ms."
            )

    @property
    def limits(self) -> dict[Limit, float]:
        if not (share := self.percentile):
            return super().limits
        return {
            limit._replace(column=limit.column.replace("_ms", f"_p{share}_ms"), what=f"{limit.what} at p{share}"): value
            for limit, value in super().limits.items()
        }

    @staticmethod
    def runs_at_once(row: Row) -> bool:
        return bool(row["fits"] and row["keeps_up"])

    def _has_room(self, row: Row) -> bool:
        """What cannot run meets no limit on its times."""
        is_swamped = row["request_rate"] and not row["keeps_up"]
        return super()._has_room(row) and ((row["fits"] and not is_swamped) or not self.limits)

    def _goals(self, has_prices: bool) -> tuple[Rank, Rank]:
        return "latency", "cost" if has_prices else "throughput"

    def _contest(self, row: Row, has_prices: bool) -> object:
        return row["model"], row["prompt_tokens"], row["output_tokens"]

    def _where(self, row: Row) -> str:
        return f"{row['model']} on {gpus_text(row)} at {load_text(row)}"

    def _why_none_fits(self, rows: list[Row]) -> str:
        row = max(rows, key=lambda row: (row["fits"], row["requests_per_s"], -row["peak_allocated_bytes"]))
        if row["fits"] and row["request_rate"]:
            return f"none keeps up. The nearest, {self._where(row)}, sustains {figure_text(row['max_request_rate'])}"
        if row["max_batch"]:
            room = min(row["max_batch"], row["max_running"] or row["max_batch"]) * row["replicas"]
            return f"none fits at once. The quickest, {self._where(row)}, has room for {room:,}"
        return f"none fits. The smallest, {self._where(row)}, needs {row['peak_allocated_bytes'] / 2**30:,.1f} GiB"
