from typing import Annotated, Any

import typer

from gpucast.cli.options import Checkpoint, Json, Prices, keyword_flags, several, split_values
from gpucast.cli.rows import Csv, Out, Plot, check_outputs, json_text, write_rows
from gpucast.errors import GpucastError
from gpucast.forecast.choice import GenerationChoice
from gpucast.forecast.request import GENERATION_KEYWORDS
from gpucast.schema import keywords_of

_FILTERS = keywords_of(GenerationChoice)


@keyword_flags(_FILTERS)
@keyword_flags(GENERATION_KEYWORDS, several=True)
def command(
    models: Annotated[list[str], typer.Argument(help="Names from `gpucast models`, hf:ID or hf:config.json.")],
    gpu: Annotated[list[str], several("Names from `gpucast hardware`, instance types, spec files, or all.")],
    prices: Prices = None,
    explain: Annotated[bool, typer.Option("--explain", help="Show where a token's time goes.")] = False,
    depth: Annotated[int | None, typer.Option(help="The levels that --explain lists. Default: 4.")] = None,
    plot: Plot = None,
    out: Out = None,
    as_csv: Csv = False,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Predict token generation: the time to the first token and per token, the throughput and the memory.

    Several values of any flag give one table, and so do the filters, --rank, --csv, --out and --plot.
    """
    from gpucast.forecast.predict_generation import DEPTH, ONE_TO_EXPLAIN, GenerationGrid

    check_outputs(as_csv, as_json, out, plot, prices)
    choice = GenerationChoice(**{each.name: options.pop(each.name) for each in _FILTERS if each.name in options})
    grid = GenerationGrid(split_values(models), split_values(gpu), checkpoint, prices, choice, options)
    explain, depth = explain or depth is not None, DEPTH if depth is None else depth
    if grid.is_one_question and not (as_csv or out or plot):
        prediction, tree = grid.answer_one(explain, depth)
        print(json_text(prediction.to_dict()) if as_json else prediction)
        if tree and not as_json:
            from gpucast.report.explanation import token_table

            print(f"\n{token_table(tree, depth)}")
        return
    if explain:
        raise GpucastError(ONE_TO_EXPLAIN)

    from gpucast.cli.progress import progress_bars
    from gpucast.report.decisions import of_generation

    with progress_bars() as show:
        found = grid.answer_all(show)
    write_rows(of_generation(found, choice), as_csv, as_json, out, plot)
