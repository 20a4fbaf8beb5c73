import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpucast.errors import GpucastError
from gpucast.io.text import printable


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- python job.py --lr 0.1")],
    out: Annotated[Path, typer.Option("--out", "--output", "-o", help="The recording.")] = Path("run.jsonl"),
    interval: Annotated[float, typer.Option(help="Seconds between samples.")] = 0.1,
) -> None:
    """Run a command and record what it uses, with any phases that it marks. Exits as the command does."""
    from gpucast.recorder.session import current_writer, record

    if not shutil.which(job[0]):
        raise GpucastError(f"Cannot run {job[0]}: there is no such program, or it is not executable.")
    with record(out, interval=interval):
        writer = current_writer()
        code = _run(job)
    if writer and not writer.has_failed:
        print(printable(f"Recorded to {out}. See it with: gpucast phases {out}"), file=sys.stderr)
    raise typer.Exit(code if code >= 0 else 128 - code)


def _run(job: list[str]) -> int:
    try:
        process = subprocess.Popen(job, close_fds=False)
    except OSError as error:
        raise GpucastError(f"Cannot run {job[0]}: {error.strerror}.") from error

    def pass_on(number: int, frame: object) -> None:
        # A terminal's Ctrl-C has reached the job already, and a second one would cut its clean-up short.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    # Schedulers warn of the end with SIGUSR1 or SIGUSR2.
    numbers = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")]
    before = {number: signal.signal(number, pass_on) for number in numbers if number}
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
