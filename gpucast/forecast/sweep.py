"""`gpucast.sweep`."""

import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gpucast.errors import GpucastError
from gpucast.forecast.choice import Row, StepChoice
from gpucast.forecast.grid import Grid, Progress, Table, columns_of, find_all_hardware, listed
from gpucast.forecast.predict import predict
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.prices import read_prices
from gpucast.forecast.request import KEYWORDS
from gpucast.forecast.step_forecaster import StepForecaster
from gpucast.forecast.traced_model import MODEL_KEYWORDS, Model, TracedModel, is_module
from gpucast.io.settings import check_keys
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.schema import keywords_of, plain

if TYPE_CHECKING:
    import pandas as pd

Models: TypeAlias = "Model | Iterable[Model] | Mapping[str, Model]"


def sweep(
    model: Models,
    *,
    gpu: str | Path | Iterable[str | Path],
    fits: bool = False,
    max_latency_ms: float | None = None,
    deadline_hours: float | None = None,
    prices: str | Path | Mapping[str, float] | None = None,
    rank: str | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """A row for every combination of the models, GPUs and `options`, which are `predict`'s keywords or lists of them.

    `gpu` may be "all", and `batch` "max". `model` may be a dict of named modules, or a generator, whose modules are
    let go one by one. `fits`, `max_latency_ms` and `deadline_hours` (for `samples` or `tokens`) filter the rows, and
    if they leave none, `attrs["warnings"]` says why. `rank` orders the rows by "throughput", "latency", "energy"
    or, with `prices`, "cost". A combination that fails is a row with its `error`; if all of them fail, the first error
    is raised.
    """
    filters: dict[str, Any] = {"fits": fits, "max_latency_ms": max_latency_ms, "deadline_hours": deadline_hours}
    return run_sweep(model, gpu=gpu, prices=prices, rank=rank, **filters, **options).to_frame()


def run_sweep(
    model: Models,
    *,
    gpu: Any,
    prices: Any = None,
    checkpoint: Any = None,
    show: Progress = lambda what, done, total: None,
    **options: Any,
) -> Table:
    """`show` is told how many points are done."""
    choice = step_choice(options, prices, "sweep")
    inputs = {name: options.pop(name) for name in ("args", "kwargs", "input") if name in options}
    sizes = {name: listed(name, options.pop(name)) for name in MODEL_KEYWORDS if name in options}
    predictor, variants = load_checkpoint(checkpoint), math.prod(map(len, sizes.values()))
    grid = Grid(find_all_hardware(gpu, predictor), options, KEYWORDS, _count(model) * variants)
    read = {} if prices is None else read_prices(prices, [each.device for each in grid.hardware])
    columns = columns_of(Prediction, (name for name, values in (sizes | grid.axes).items() if len(values) > 1))

    def forecasters() -> Iterator[tuple[Row, StepForecaster | GpucastError]]:
        for name, one in _named(model):
            for values in itertools.product(*sizes.values()):
                size = dict(zip(sizes, values, strict=True))
                labels = {axis: value for axis, value in size.items() if axis in columns and value is not None}
                try:
                    yield labels | {"model": name}, StepForecaster(TracedModel(one, **inputs, **size), predictor, read)
                except GpucastError as error:
                    yield labels | {"model": name}, error

    return grid.table(forecasters(), columns, choice, bool(read), show)


def step_choice(options: dict[str, Any], prices: object, caller: str) -> StepChoice:
    """Take the keywords of a choice out of `options`, whose others must be those of `predict`."""
    names = [each.name for each in keywords_of(StepChoice)]
    check_keys(options, [*inspect.signature(predict).parameters, *names], caller)
    choice = StepChoice(**{name: plain(value) for name in names if (value := options.pop(name, None)) is not None})
    choice.check_prices(prices)
    if choice.deadline_hours and options.get("samples") is None and options.get("tokens") is None:
        raise GpucastError("deadline_hours needs samples or tokens: how many the job has to get through.")
    return choice


def _count(models: Models) -> int:
    """A generator's models cannot be counted ahead, so each has the limit to itself."""
    return len(models) if isinstance(models, Sized) and not isinstance(models, str) and not is_module(models) else 1


def _named(models: Models) -> Iterator[tuple[str, Model]]:
    if isinstance(models, str) or is_module(models) or not isinstance(models, Iterable):
        yield (models if isinstance(models, str) else type(models).__name__), models
    elif isinstance(models, Mapping):
        yield from ((str(name), model) for name, model in models.items())
    else:
        for index, model in enumerate(models):
            yield (model if isinstance(model, str) else f"{type(model).__name__}[{index}]"), model
