import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpucast.cli.options import Json
from gpucast.errors import GpucastError, check_count
from gpucast.io.files import write_atomically
from gpucast.io.text import printable
from gpucast.recorder.tree import MAX_LEVELS


def command(
    recordings: Annotated[list[Path], typer.Argument(help="A recording, or one from each machine of a job.")],
    path: Annotated[str | None, typer.Option(help="Only phases that match, such as load or 'epoch/val*'.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Merge phases that match, such as 'epoch-*'.")] = None,
    depth: Annotated[int | None, typer.Option(help="Levels of phases to list. Default: all.")] = None,
    rank: Annotated[int | None, typer.Option(help="Only this rank.")] = None,
    run: Annotated[int | None, typer.Option(help="Which of the file's runs, from 1. Default: the last.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a page with a timeline.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace, for Perfetto.")] = None,
    as_json: Json = False,
) -> None:
    """Show each phase of a recorded run: its time, what it used, and what limits it."""
    from gpucast.recorder.analysis import filter_tree, group_phases, phase_rows, phase_tree
    from gpucast.recorder.reader import read_run
    from gpucast.report.phases import chrome_trace, phases_table

    if depth is not None:
        check_count("depth", depth, MAX_LEVELS)
    for out in filter(None, (html, trace)):
        if out.resolve() in [recording.resolve() for recording in recordings]:
            raise GpucastError(f"{out} is the recording. Write to another file.")
    recorded = read_run(recordings, run)
    if group:
        recorded = group_phases(recorded, group)
    root = phase_tree(recorded, rank)
    if path is not None:
        root = filter_tree(root, path)
    if html:
        from gpucast.report.phases_page import phases_page

        write_atomically(html, phases_page(recorded, root, depth, rank))
    if trace:
        write_atomically(trace, chrome_trace(recorded, root, rank))
    print(json.dumps(phase_rows(root, depth), indent=2) if as_json else phases_table(root, depth))
    for warning in recorded.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
