"""`gpucast.explain`: a predicted step as a tree, from its passes through its modules down to their operators."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucast.errors import check_count
from gpucast.forecast.predict import predict
from gpucast.forecast.remedy import remedied_forecast
from gpucast.forecast.session import open_session
from gpucast.forecast.subject import Model
from gpucast.forecast.time_tree import step_tree, tree_rows
from gpucast.io.settings import check_keys
from gpucast.recorder.tree import MAX_LEVELS
from gpucast.schema import plain

if TYPE_CHECKING:
    import pandas as pd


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
    table = pd.DataFrame(tree_rows(step_tree(forecast, request.workload), depth))
    table.attrs["warnings"] = forecast.prediction.warnings
    table.attrs["prediction"] = forecast.prediction.to_dict()
    return table
