from dataclasses import replace
from typing import Annotated, Any

import typer

from gpucast.cli.options import Checkpoint, Json, Model, Prices, keyword_flags, several, split_values
from gpucast.cli.rows import Csv, Out, Plot, check_outputs, write_rows
from gpucast.errors import GpucastError, check_count
from gpucast.forecast.choice import StepChoice
from gpucast.forecast.layouts import DERIVED, SAMPLES_PER_GPU, SEARCHED, find_layouts
from gpucast.forecast.request import KEYWORDS
from gpucast.io.files import write_atomically
from gpucast.schema import keywords_of

_OWN_HELP = {
    "gpus": "GPUs in all, which must be given. Default: none.",
    "mode": "A whole training step, or a forward pass. Default: train.",
    "precision": "The number formats. Default: mixed-bf16, or mixed-fp16 on a GPU without bfloat16.",
    "global_batch": f"Samples per step, in every layout. Default: {SAMPLES_PER_GPU} for each GPU.",
    "batch": "The micro-batches to try. Default: all that divide the global batch.",
    "strategy": "The strategies to try. Default: ddp, zero1, zero2, fsdp and hsdp.",
    "recompute": "What to recompute. Default: as little as fits.",
    "tensor_parallel": "The tensor degrees to try. Default: all within a node.",
    "pipeline_parallel": "The numbers of stages to try. Default: all.",
    "expert_parallel": "The expert degrees to try. Default: 1, the GPUs of a node, and as many as can be.",
    "context_parallel": "The context degrees to try. Default: those that leave each GPU 4,096 tokens or more.",
    "virtual_stages": "The runs of layers on each GPU of a pipeline to try. Default: 1, and 4 or else 2.",
    "sequence_parallel": "Try tensor parallelism only with sequence parallelism.",
}
_FLAGS = [replace(each, help=_OWN_HELP.get(each.name, each.help)) for each in KEYWORDS if each.name not in DERIVED]


@keyword_flags([each for each in keywords_of(StepChoice) if each.name != "fits"])
@keyword_flags([each for each in _FLAGS if each.name not in (*SEARCHED, "gpus")])
@keyword_flags([each for each in _FLAGS if each.name in (*SEARCHED, "gpus")], several=True)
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
    from gpucast.report.layouts import layouts_table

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
    write_rows(found, lambda: layouts_table(found, top, question), as_csv, as_json, out)
    if plot:
        from gpucast.report.layouts_plot import layouts_picture

        write_atomically(plot, layouts_picture(found, top, plot.suffix))
