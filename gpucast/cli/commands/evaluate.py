"""`gpucast evaluate`: the leaderboard, or a checkpoint's errors on measurements."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpucast.cli.options import Json, split_values
from gpucast.errors import GpucastError, check_choice, check_count
from gpucast.io.text import printable

_MOST_SEEDS = 20


def command(
    overrides: Annotated[list[str] | None, typer.Argument(help="Training settings as key=value.")] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(
            help="model, family, gpu, gpu-probed, kernel, source, neusight, cluster, scale, llm-model, llm-source, "
            "generation-model, generation-gpu or generation-source. Default: all."
        ),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="gnn, a baseline such as trees, or your file.py:factory. Default: all.")
    ] = None,
    salt: Annotated[str, typer.Option(help="Any text, which deals the folds anew.")] = "",
    seeds: Annotated[int, typer.Option(help="Train with this many seeds, and give their mean and spread.")] = 1,
    quick: Annotated[
        bool, typer.Option("--quick", help="For experiments: keep 30% of timm's rows, and none on a CPU.")
    ] = False,
    data: Annotated[
        list[str] | None, typer.Option(help="public, builtin, a source's name, or a file. Repeat for several.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Score this folder, or `packaged`, on --data, and train nothing.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file of training settings.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for scores and page. Default: results, or runs/ for other settings.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Only print the headline table of --out.")] = False,
    as_json: Json = False,
) -> None:
    """Score the network and the baselines on held-out rows, or a checkpoint on your measurements.

    --split and --method can be repeated or take commas. The same command resumes a run that was stopped.
    """
    from dataclasses import replace
    from functools import partial

    from gpucast.dataset.splits import ALL_SPLITS, SPLITS, quick_form
    from gpucast.gnn.config import read_config
    from gpucast.leaderboard.methods import OURS, find_methods

    splits = list(dict.fromkeys(name.lower() for name in split_values(split) or ALL_SPLITS))
    for name in splits:
        check_choice("split", name, ALL_SPLITS)
    check_count("--seeds", seeds, _MOST_SEEDS)
    if checkpoint is not None and (not data or split or method or salt or seeds > 1 or quick or config or overrides):
        raise GpucastError(
            "--checkpoint needs --data, and takes no --split, --method, --salt, --seeds, --quick or training settings."
        )
    methods = find_methods(split_values(method))
    settings, *grid = read_config(config, overrides or ()).values()
    if grid:
        raise GpucastError(f"{config} has a grid, and an evaluation takes one set of settings.")
    if data:
        settings = replace(settings, data=tuple(data))
    # The evaluation recipe trains for calibration_epochs, but whoever types epochs=2 here means these trainings.
    if any(override.startswith("epochs=") for override in overrides or ()):
        settings = replace(settings, calibration_epochs=settings.epochs)

    from gpucast.cli.progress import progress_bars
    from gpucast.leaderboard import results
    from gpucast.leaderboard.checkpoint import load_scored_rows, score_checkpoint
    from gpucast.leaderboard.language import ON_ANY_NETWORKS, load_language
    from gpucast.leaderboard.runner import run_splits
    from gpucast.predictor.checkpoint import load_checkpoint
    from gpucast.report.leaderboard import headline_markdown, scores_text, write_report
    from gpucast.training.corpus import Corpus, load_corpus
    from gpucast.training.runs import load_head_corpus

    changed = results.changed_settings(settings, salt, checkpoint, quick)
    folder = out or results.default_folder(changed, methods)
    if markdown:
        print(headline_markdown(folder))
        return
    results.check_folder(folder, changed)
    predictor = None if checkpoint is None else load_checkpoint(None if checkpoint == "packaged" else checkpoint)
    # The packaged networks were trained under the standard settings, so other settings need a network of their own.
    networks = None if changed else load_checkpoint()
    with progress_bars() as show:
        if predictor:
            corpus, rows = Corpus([], []), load_scored_rows(settings.data, settings.workers, show)
        else:
            # The baselines of language models see none of the network's rows.
            is_needed = set(splits) & set(SPLITS) or any(each.name == OURS for each in methods)
            only_heads = networks and set(splits) <= set(ON_ANY_NETWORKS)
            load = partial(load_head_corpus, power=False) if only_heads else load_corpus
            corpus = load(settings, show) if is_needed else Corpus([], [])
            rows = load_language(settings, splits, show)
    for line in Corpus([], [], corpus.left_out + rows.left_out).left_out_lines():
        print(printable(line), file=sys.stderr)
    if predictor:
        outcomes = [score_checkpoint(predictor, rows.training, rows.generation)]
    else:
        corpus, outcomes = corpus.take(quick_form(corpus.rows)) if quick else corpus, []
        for seed in range(settings.seed, settings.seed + seeds):
            with progress_bars() as show:
                outcomes += run_splits(
                    corpus, splits, methods, replace(settings, seed=seed), salt, show, rows, networks
                )
        if skipped := [name for name in splits if name not in {outcome.split for outcome in outcomes}]:
            print(f"The data has no rows for these splits: {', '.join(skipped)}", file=sys.stderr)
    with results.claimed(folder, changed):
        scores = results.store_outcomes(folder, outcomes)
        write_report(folder, results.first_seed(outcomes))
    print(json.dumps(results.records(scores), indent=2) if as_json else scores_text(scores))
    print(f"Wrote {folder / results.SCORES_FILE} and {folder / results.PAGE_FILE}", file=sys.stderr)
