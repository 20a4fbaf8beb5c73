from typing import Annotated, Any

import typer

from gpucast.cli.options import Checkpoint, Json, Model, Prices, keyword_flags, several, split_values
from gpucast.cli.rows import Csv, Out, Plot, check_outputs, write_rows
from gpucast.errors import GpucastError, check_count
from gpucast.forecast.choice import StepChoice
from gpucast.forecast.layouts import LISTED, find_layouts, layout_keywords
from gpucast.schema import keywords_of

_FLAGS = layout_keywords()


@keyword_flags([each for each in keywords_of(StepChoice) if each.name != "fits"])
@keyword_flags([each for each in _FLAGS if each.name not in LISTED])
@keyword_flags([each for each in _FLAGS if each.name in LISTED], several=True)
def command(
    model: Model,
    gpu: Annotated[list[str], several("Names from `gpucast hardware`, instance types or spec files.")],
    top: Annotated[int, typer.Option(help="How many layouts the table shows.")] = 10,
    prices: Prices = None,
    plot: Plot = None,
    out: Out = None,
    as_csv: Csv = False,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Find the best cluster and layout to train a model on: degrees, sharding, recomputation, micro-batch."""
    from gpucast.cli.progress import progress_bars
    from gpucast.report.decisions import of_layouts

    check_count("top", top, 10**6)
    check_outputs(as_csv, as_json, out, plot, prices)
    if "gpus" not in options:
        raise GpucastError("Give --gpus: the number of GPUs, or several numbers to compare.")
    question = {
        "gpu": split_values(gpu),
        "gpus": options.pop("gpus"),
        "prices": prices,
        "checkpoint": checkpoint,
        **options,
    }
    with progress_bars() as show:
        found = find_layouts(model, show=show, **question)
    write_rows(of_layouts(found, top, question), as_csv, as_json, out, plot)
