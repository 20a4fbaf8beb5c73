from typing import Annotated, Any

import typer

from gpucast.cli.options import Checkpoint, Json, Prices, keyword_flags, several, split_values
from gpucast.cli.rows import Csv, Out, Plot, check_outputs, write_rows
from gpucast.forecast.choice import StepChoice
from gpucast.forecast.request import KEYWORDS
from gpucast.schema import keywords_of


@keyword_flags(keywords_of(StepChoice))
@keyword_flags(KEYWORDS, several=True)
def command(
    models: Annotated[list[str], typer.Argument(help="Models as `predict` takes them.")],
    gpu: Annotated[list[str], several("Names from `gpucast hardware`, instance types, spec files, or all.")],
    prices: Prices = None,
    plot: Plot = None,
    out: Out = None,
    as_csv: Csv = False,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Predict every combination of models, GPUs, batches and counts, and choose among them.

    --batch also takes max, for the most that fit.
    """
    check_outputs(as_csv, as_json, out, plot, prices)
    from gpucast.cli.progress import progress_bars
    from gpucast.forecast.sweep import run_sweep
    from gpucast.report.decisions import of_sweep

    options |= {"gpu": split_values(gpu), "prices": prices, "checkpoint": checkpoint}
    with progress_bars() as show:
        found = run_sweep(split_values(models), show=show, **options)
    write_rows(of_sweep(found), as_csv, as_json, out, plot)
