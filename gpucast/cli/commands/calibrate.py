import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpucast.cli.options import Json
from gpucast.errors import GpucastError
from gpucast.io.text import printable


def command(
    data: Annotated[
        list[str] | None,
        typer.Argument(help="A crawl, a table, the output of timm's or vLLM's benchmark, or a calibration to refit."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The result's folder. A calibration in it is added to.")] = None,
    gpu: Annotated[str | None, typer.Option(help="The device's name or spec file, if the data lacks it.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="The checkpoint to start from. Default: the one in --out, or the packaged one.")
    ] = None,
    suggest: Annotated[
        Path | None, typer.Option(help="Write a crawl plan (TOML) of the 20 most informative cases for --gpu instead.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fit a checkpoint to a few measurements from your own hardware."""
    if suggest is not None:
        if gpu is None or data or out:
            raise GpucastError("--suggest takes --gpu, and neither measurements nor --out.")
        if suggest.suffix.lower() != ".toml":
            raise GpucastError(f"--suggest writes a TOML plan, so name it plan.toml or the like, not {suggest.name}.")
        _suggest(gpu, checkpoint, suggest, as_json)
    elif not data or out is None:
        raise GpucastError("Give measurements and a folder: gpucast calibrate runs.jsonl --out mine")
    else:
        _calibrate(data, out, gpu, checkpoint, as_json)


def _calibrate(data: list[str], out: Path, gpu: str | None, checkpoint: str | None, as_json: bool) -> None:
    from gpucast.dataset.load import load_generation, load_measurements
    from gpucast.predictor.checkpoint import INDEX

    folders = [Path(name) for name in data if (Path(name) / INDEX).is_file()]
    files = [name for name in data if Path(name) not in folders]
    rows = load_measurements(files, gpu) + load_generation(files, gpu)

    from gpucast.cli.progress import progress_bars
    from gpucast.training.calibrate import calibrate_into
    from gpucast.training.corpus import Corpus

    with progress_bars() as show:
        _, reports, left_out = calibrate_into(out.expanduser(), rows, folders, checkpoint, show)
    for line in Corpus([], [], left_out).left_out_lines():
        print(printable(line), file=sys.stderr)
    if as_json:
        print(json.dumps([report.as_dict() for report in reports], indent=2))
        return
    for report in reports:
        details = report.details
        errors = f"Mean error on held-out rows: {report.mape_before:.1f}% before, {report.mape_after:.1f}% after."
        if "host" in details:
            host = f"{details['host']:.2f}"
            print(f"{printable(report.gpu)}: {report.rows} rows. {errors}")
            print(f"Its host runs at {host} times the typical speed. On other GPUs, give --host {host}.")
        else:
            engines = " and ".join(details["engines"])
            if report.rows == 1:
                print(f"{printable(report.gpu)}: 1 generation run under {engines}, {report.mape_before:.1f}% off.")
                print("No run is left to test the fit on, so the intervals stay as wide as that error.")
                continue
            print(f"{printable(report.gpu)}: {report.rows} generation runs under {engines}. {errors}")
        if (before := details.get("first_token_mape_before")) is not None:
            after = details["first_token_mape_after"]
            print(f"Of the time to the first token: {before:.1f}% before, {after:.1f}% after.")
        if report.mape_after > report.mape_before:
            print("Warning: calibration did not help on these rows. Measure more cases, or more varied ones.")
    print(f"Use it with --checkpoint {out}")


def _suggest(gpu: str, checkpoint: str | None, plan: Path, as_json: bool) -> None:
    from gpucast.hardware.catalogue import find_device
    from gpucast.io.files import write_atomically
    from gpucast.predictor.checkpoint import load_checkpoint
    from gpucast.training.suggest import plan_text, suggest_cases

    device = find_device(gpu)
    cases = suggest_cases(load_checkpoint(checkpoint), device)
    write_atomically(plan, plan_text(cases))
    if as_json:
        print(json.dumps([case._asdict() for case in cases], indent=2))
        return
    for case in cases:
        print(f"{case.model:<30} {case.mode:<6} {case.precision:<9} batch {case.batch}")
    print(f"Measure them on the {printable(device.name)} with: gpucast crawl --plan {plan} --out runs.jsonl")
