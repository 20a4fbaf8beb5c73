"""Lists of keywords as every combination of their values, and a table with a row for each."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpucast.errors import GpucastError
from gpucast.forecast.choice import Choice, Rank, Row
from gpucast.forecast.request import Hardware, Request, find_hardware, layer_names
from gpucast.hardware.catalogue import find_device, list_devices
from gpucast.hardware.links import find_link, find_network
from gpucast.predictor.predictor import Predictor
from gpucast.schema import Keyword, plain

if TYPE_CHECKING:
    import pandas as pd

MAX_POINTS = 200_000
LARGEST = "max"
COUNTS = ("batch", "concurrency")
SOUGHT = {**dict.fromkeys((*COUNTS, "request_rate"), LARGEST), "replicas": "min"}  # the word that asks for a search
_POINTS_PER_PASS = 2048  # a pass holds a time for every node, and a row does not
_ONLY_IN_ONE_ANSWER = ("fits_with", "breakdown")

Progress = Callable[[str, int, int], None]  # it is told what is being done, how much of it is, and how much there is


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]
    warnings: list[str]  # about the table as a whole
    rank: Rank | None = None  # by which the rows are ordered

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        table = pd.DataFrame(self.rows, columns=self.columns)
        table.attrs["warnings"] = self.warnings
        return table


class Forecaster(Protocol):
    """What a grid asks about one model, of its steps or of its generation."""

    def request(self, hardware: Hardware, options: Mapping[str, Any], is_largest: bool) -> Request:
        """The request for these keywords. With `is_largest` it has the smallest batch, which `largest` then raises."""

    def check(self, request: Request) -> object:
        """Raise a `GpucastError` if the model cannot be run this way."""

    def largest(self, requests: Sequence[Request], choice: Choice) -> list[Request]:
        """Each with the largest batch that fits. Where none does, the smallest shows by how much."""

    def predict(self, requests: Sequence[Request]) -> Sequence[Any]:
        """The prediction of each that has passed `check`, in one batched pass of the network."""


class Grid:
    """The points of a question. One without lists has one point for each model.

    Args:
        hardware: The GPUs.
        options: A value or a list for some of `keywords`.
        keywords: All that this kind of question takes.
        models: How many the caller will ask about.
    """

    def __init__(
        self, hardware: list[Hardware], options: Mapping[str, Any], keywords: Sequence[Keyword], models: int
    ) -> None:
        self.hardware = hardware
        self.axes = {name: listed(name, value) for name, value in options.items()}
        self.points = models * len(hardware) * math.prod(map(len, self.axes.values()))
        if self.points > MAX_POINTS:
            raise GpucastError(f"The table has {self.points:,} points; the limit is {MAX_POINTS:,}.")
        check_values(self.axes, keywords)
        self._defaults = {each.name: each.default for each in keywords if each.name not in COUNTS}

    def only_request(self, forecaster: Forecaster, choice: Choice) -> Request:
        """That of a grid with one point."""
        [hardware], [point] = self.hardware, self._combinations()
        forecaster.check(request := _request(forecaster, hardware, point))
        return forecaster.largest([request], choice)[0] if request.sought else request

    def table(
        self,
        forecasters: Iterable[tuple[Row, Forecaster | GpucastError]],
        columns: list[str],
        choice: Choice,
        has_prices: bool,
        show: Progress,
    ) -> Table:
        """The rows that `choice` keeps, in its order. If every point fails, the first error is raised.

        Args:
            forecasters: One for each model, or else its fault, with the cells that name that model.
            columns: Those of `columns_of`.
            choice: What to keep.
            has_prices: Whether the forecasters have any.
            show: Told how many points are done.
        """
        rows: list[Row] = []
        dropped: list[Row] | None = []  # they are needed only to say why none passes
        show("Predicting", done := 0, self.points)
        for labels, forecaster in forecasters:
            for chunk in self._chunks(forecaster, columns, choice):
                for row in chunk:
                    row.update(labels)
                    if choice.keeps(row):
                        rows.append(row)
                        dropped = dropped if row["error"] else None
                    elif dropped is not None:
                        dropped.append(row)
                show("Predicting", done := done + len(chunk), self.points)
        if dropped == []:
            raise GpucastError(rows[0]["error"] if rows else "There is no model to sweep.")
        return Table(
            columns,
            choice.ordered(rows, has_prices),
            [choice.why_none(dropped)] if dropped else [],
            choice.rank_of(has_prices),
        )

    def _combinations(self) -> list[dict[str, Any]]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def _chunks(self, forecaster: Forecaster | GpucastError, columns: list[str], choice: Choice) -> Iterator[list[Row]]:
        blank = {name: self._defaults.get(name) for name in columns} | dict.fromkeys(
            ("fits", "pareto", "calibrated"), False
        )
        blank |= {"tight": False} if "tight" in blank else {}
        resolved: dict[object, Request] = {}  # on some GPU in that type of node; only the GPU differs on the next
        points = itertools.product(self.hardware, enumerate(self._combinations()))
        while chunk := list(itertools.islice(points, _POINTS_PER_PASS)):
            rows, asked = [], {}
            for index, (hardware, (number, point)) in enumerate(chunk):
                rows.append(_asked_row(blank, hardware, point))
                try:
                    if isinstance(forecaster, GpucastError):
                        raise forecaster.with_traceback(None)
                    node = hardware.node if point.get("gpus", 1) != 1 else hardware.node.instance
                    if (key := (number, node, not hardware.device.bf16_tflops)) not in resolved:
                        resolved[key] = _request(forecaster, hardware, point)
                    forecaster.check(request := Request(hardware.device, *resolved[key][1:]))
                    asked[index] = request
                except GpucastError as error:
                    rows[-1]["error"] = str(error)
            if asked and not isinstance(forecaster, GpucastError):
                if unsized := [index for index, request in asked.items() if request.sought]:
                    asked.update(zip(unsized, forecaster.largest([asked[i] for i in unsized], choice), strict=True))
                for index, prediction in zip(asked, forecaster.predict(list(asked.values())), strict=True):
                    rows[index].update(row_of(prediction))
            yield rows


def listed(name: str, value: Any) -> list[Any]:
    """The values along one axis. A list of layers is one value of `lora_targets`, and a list of lists is several."""
    is_one = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    values = [value] if is_one else list(itertools.islice(value, MAX_POINTS + 1))
    if not values:
        raise GpucastError(f"{name} is an empty list.")
    if len(values) > MAX_POINTS:
        raise GpucastError(f"{name} has too many values; the limit is {MAX_POINTS:,}.")
    if name == "lora_targets":
        lists = [values] if all(isinstance(each, str) for each in values) else values
        return [",".join(layer_names(each)) for each in lists]
    return list(map(plain, values))


def find_all_hardware(gpu: Any, predictor: Predictor) -> list[Hardware]:
    """`gpu` is what `find_hardware` takes, or "all", or a list of those."""
    every = [device for device in list_devices() if not device.is_cpu]
    named = (every if isinstance(name, str) and name.lower() == "all" else [name] for name in listed("gpu", gpu))
    return list(dict.fromkeys(find_hardware(name, predictor) for name in itertools.chain(*named)))


def check_values(axes: Mapping[str, Sequence[Any]], keywords: Iterable[Keyword]) -> None:
    """A value that no model or GPU could use is a slip, and stops a search before it starts."""
    by_name = {each.name: each for each in keywords}
    for name, values in axes.items():
        for value in values:
            if name == "network":
                find_network(value)
            elif name == "link":
                find_link(value, find_device("H100"))  # which has every link
            elif name != "lora_targets" and not (name in COUNTS and value is None) and not _is_sought(name, value):
                by_name[name].check(value)


def columns_of(prediction: type, varied: Iterable[str] = ()) -> list[str]:
    """The fields of a class of prediction, with the `varied` keywords among those that say what was asked."""
    names = [item.name for item in fields(prediction) if item.name not in (*_ONLY_IN_ONE_ANSWER, "warnings")]
    after, others = names.index("settings"), [name for name in varied if name not in names]
    return [*names[:after], *others, *names[after:], "pareto", "warnings", "error"]


def row_of(prediction: Any) -> Row:
    return {name: value for name, value in vars(prediction).items() if name not in _ONLY_IN_ONE_ANSWER}


def _is_sought(name: str, value: object) -> bool:
    return isinstance(value, str) and value == SOUGHT.get(name)


def _request(forecaster: Forecaster, hardware: Hardware, point: dict[str, Any]) -> Request:
    unsized = {name: 1 for name, value in point.items() if _is_sought(name, value)}
    if len(unsized) > 1:
        raise GpucastError(f"One keyword is sought at a time. Give a number for {' or '.join(unsized)}.")
    return forecaster.request(hardware, point | unsized, bool(unsized))._replace(sought="".join(unsized))


def _asked_row(blank: Row, hardware: Hardware, point: dict[str, Any]) -> Row:
    """A row that has no answer yet."""
    asked = {name: value for name, value in point.items() if name in blank and not _is_sought(name, value)}
    return (
        blank
        | asked
        | {"gpu": hardware.device.name, "instance": hardware.node.instance, "settings": {}, "warnings": []}
    )
