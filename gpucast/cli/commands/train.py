import sys
from pathlib import Path
from typing import Annotated

import typer

from gpucast.io.text import printable

# A Weights & Biases sweep passes each setting as --key=value.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def command(
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value, such as epochs=10.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file of settings, or of a grid.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="public, builtin, a source's name, or a file. Repeat for several.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="The device's name or spec file, if your data lacks it.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint and the logs.")] = Path("runs/default"),
    networks: Annotated[
        Path | None,
        typer.Option(help="Keep this checkpoint's networks, and fit the schedule, generation and power anew."),
    ] = None,
) -> None:
    """Train a checkpoint, or a grid of them. The same command resumes a run that was stopped."""
    import os
    from dataclasses import replace

    from gpucast.errors import GpucastError
    from gpucast.gnn.config import read_config
    from gpucast.predictor.checkpoint import load_checkpoint

    kept = load_checkpoint(networks) if networks else None
    if kept and (kept.calibrations or kept.calibration_rows):
        raise GpucastError(f"{networks} is calibrated. Give the one that it came from, and calibrate the result.")
    runs = read_config(config, [*(overrides or ()), *([f"gpu={gpu}"] if gpu else [])])
    if data:
        runs = {name: replace(settings, data=tuple(data)) for name, settings in runs.items()}
    # Each run of a sweep is the same command with other settings, so it needs a folder of its own.
    if "WANDB_SWEEP_ID" in os.environ:
        out /= os.environ.get("WANDB_RUN_ID", "sweep")

    from gpucast.cli.progress import progress_bars
    from gpucast.io.files import write_atomically
    from gpucast.io.tables import csv_text
    from gpucast.report.comparison import comparison_rows, comparison_table
    from gpucast.training.corpus import Corpus, load_corpus
    from gpucast.training.runs import load_head_corpus, run_folder, train

    corpora: dict[object, Corpus] = {}
    errors = {}
    for name, settings in runs.items():
        key = settings.data, settings.gpu, bool(settings.operator_rows), settings.operators_per_table
        if key not in corpora:
            with progress_bars() as show:
                corpora[key] = (load_head_corpus if kept else load_corpus)(settings, show)
            for line in corpora[key].left_out_lines():
                print(printable(line), file=sys.stderr)
        folder = run_folder(out, name)
        print(f"Training on {len(corpora[key]):,} rows, with logs in {folder}", file=sys.stderr)
        errors[name] = train(corpora[key], settings, folder, kept).summary["validation_mape"]
    rows_compared = comparison_rows(errors)
    write_atomically(out / "comparison.csv", csv_text(rows_compared))
    print("Mean error on validation rows, in %:", comparison_table(rows_compared), sep="\n")
    print(f"Use it with --checkpoint {run_folder(out, min(errors, key=lambda name: errors[name].get('all', 0)))}")
