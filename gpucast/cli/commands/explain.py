import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gpucast.cli.options import Checkpoint, Gpu, Json, Model, Prices, keyword_flags
from gpucast.errors import GpucastError, check_count
from gpucast.forecast.request import KEYWORDS
from gpucast.io.files import write_atomically
from gpucast.recorder.tree import MAX_LEVELS


@keyword_flags(KEYWORDS)
def command(
    model: Model,
    gpu: Gpu,
    depth: Annotated[int, typer.Option(help="Levels to list: 1 is the passes, 2 the top modules, and so on.")] = 3,
    html: Annotated[Path | None, typer.Option(help="Write a page with the whole tree and with plots.")] = None,
    recording: Annotated[list[Path] | None, typer.Option(help="Forecast this recorded job on the GPU.")] = None,
    step_phase: Annotated[str | None, typer.Option(help="The recording's step phases. Default: step.")] = None,
    recorded_batch: Annotated[
        int | None, typer.Option(help="Samples in a recorded step, per rank. Default: the batch.")
    ] = None,
    run: Annotated[int | None, typer.Option(help="Which of the recording's runs. Default: the last.")] = None,
    prices: Prices = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show where a predicted step's time goes, or forecast a whole recorded job."""
    from gpucast.forecast.job import find_steps, forecast_job
    from gpucast.io.text import printable
    from gpucast.recorder.reader import read_run
    from gpucast.report.explanation import job_table, step_table

    check_count("depth", depth, MAX_LEVELS)
    if not recording and (step_phase, recorded_batch, run) != (None, None, None):
        raise GpucastError("--step-phase, --recorded-batch and --run go with --recording.")
    if html and html.resolve() in [path.resolve() for path in recording or ()]:
        raise GpucastError(f"{html} is the recording. Write to another file.")
    steps = find_steps(read_run(recording, run), step_phase or "step") if recording else None

    # Only now, since torch takes seconds to import and a bad recording need not wait for it.
    from gpucast.forecast.remedy import remedied_forecast
    from gpucast.forecast.step_forecaster import open_session
    from gpucast.forecast.time_tree import part_rows, step_tree

    forecaster, request = open_session(model, gpu=gpu, prices=prices, checkpoint=checkpoint, **options)
    forecast = remedied_forecast(forecaster, request)
    root = step_tree(forecast, request.workload)
    job = forecast_job(steps, forecast.prediction, recorded_batch) if steps else None
    if html:
        from gpucast.forecast.explain import over_batches, over_gpus
        from gpucast.report.explanation_page import explanation_page

        curves = over_batches(forecaster, request), over_gpus(forecaster, request)
        write_atomically(html, explanation_page(request, forecast, root, *curves, job))

    if as_json:
        rows, stated = part_rows(root, depth), {"prediction": forecast.prediction.to_dict()}
        print(json.dumps(job.as_dict() | stated if job else [rows[0] | stated, *rows[1:]], indent=2))
    else:
        print(forecast.prediction, end="\n\n")
        print(job_table(job, depth) if job else step_table(root, depth, request.workload))
    # The summary has the prediction's own warnings.
    for warning in (*(forecast.prediction.warnings if as_json else ()), *(job.warnings if job else ())):
        print(f"Warning: {printable(warning)}", file=sys.stderr)
