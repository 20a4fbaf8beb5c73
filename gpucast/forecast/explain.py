"""`gpucast.explain`: where a step's time goes, and how it would change with the batch and the GPUs."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucast.errors import GpucastError, check_count
from gpucast.forecast.predict import predict
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.remedy import remedied_forecast
from gpucast.forecast.request import Request
from gpucast.forecast.step_forecaster import StepForecaster, open_session
from gpucast.forecast.time_tree import part_rows, step_tree
from gpucast.forecast.traced_model import Model
from gpucast.io.settings import check_keys
from gpucast.recorder.tree import MAX_LEVELS
from gpucast.schema import plain

if TYPE_CHECKING:
    import pandas as pd

_MOST_BATCHES = 11
_MOST_GPUS = 64


def explain(model: Model, *, gpu: str | Path, depth: int | None = 3, **options: Any) -> "pd.DataFrame":
    """Where one step's time goes, down to `depth` levels below the step, or to the operators with None.

    `options` are the keywords of `predict`. Each row has its path, depth, latency_ms, share, flops, bytes and limit.
    The first is the step, with `predict`'s figure, and each row's children add up to it. `attrs["warnings"]` holds
    the prediction's warnings, and `attrs["prediction"]` all of its fields, with what was assumed. On several GPUs
    the rows are those of an average one.
    """
    import pandas as pd

    check_keys(options, [*inspect.signature(predict).parameters, "depth"], "explain")
    if depth is not None:
        depth = plain(depth)
        check_count("depth", depth, MAX_LEVELS)
    forecaster, request = open_session(model, gpu=gpu, **options)
    forecast = remedied_forecast(forecaster, request)
    table = pd.DataFrame(part_rows(step_tree(forecast, request.workload), depth))
    table.attrs["warnings"] = forecast.prediction.warnings
    table.attrs["prediction"] = forecast.prediction.to_dict()
    return table


def over_batches(forecaster: StepForecaster, request: Request) -> list[Prediction]:
    """Powers of two as far as they fit, and the batch that was asked for."""
    batch, most = request.workload.batch, forecaster.max_batch(request)
    if most is None:  # each batch then takes a capture of its own
        batches = [max(batch // 2, 1), batch * 2]
    else:
        batches = [2**power for power in range(min(most, max(64 * batch, 512)).bit_length())][-_MOST_BATCHES:]
    return _varied(forecaster, request, "batch", {*batches, batch})


def over_gpus(forecaster: StepForecaster, request: Request) -> list[Prediction]:
    workload = request.workload
    most = request.node.linked_gpus if workload.division.axis in ("threads", "tensor") else _MOST_GPUS
    counts = {2**power for power in range(max(most, workload.gpus).bit_length())}
    return _varied(forecaster, request, "gpus", {*counts, workload.gpus})


def _varied(forecaster: StepForecaster, request: Request, name: str, values: Iterable[int]) -> list[Prediction]:
    predictions = []
    for value in sorted(values):
        with suppress(GpucastError):  # such as more stages than the model has layers
            forecaster.check(varied := request.varied(**{name: value}))
            predictions += forecaster.predict([varied])
    return predictions
