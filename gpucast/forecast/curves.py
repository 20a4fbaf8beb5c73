"""How one prediction would change with the batch, and with the number of GPUs."""

from collections.abc import Iterable
from contextlib import suppress

from gpucast.errors import GpucastError
from gpucast.forecast.prediction import Prediction
from gpucast.forecast.request import Request
from gpucast.forecast.session import StepForecaster

_MOST_BATCHES = 11
_MOST_GPUS = 64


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
            predictions.append(forecaster.forecast([request.varied(**{name: value})])[0].prediction)
    return predictions
