"""The `gpucast` command: it finds the commands and turns errors into one message."""

import atexit
import gc
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from gpucast.cli import commands
from gpucast.errors import GpucastError
from gpucast.io.text import printable


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(f"gpucast {version('gpucast')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None: ...


def build_app(wanted: str = "") -> typer.Typer:
    """The commands. If `wanted` names one, the others are left out, since importing them takes time."""
    app = typer.Typer(
        help="Predict a PyTorch model's step time, memory and throughput on GPUs you don't have.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # A callback also keeps the commands as sub-commands, however few there are.
    app.callback()(_options)
    names = [found.name for found in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:
        module = import_module(f"{commands.__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    if arguments is None:
        # The process is ours. Importing torch makes a million objects, which the collector would walk again and again.
        gc.set_threshold(200_000, 20, 100)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        # Users' names may hold characters that the terminal's encoding lacks.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            build_app(given[0] if given else "")(args=arguments, prog_name="gpucast")
        finally:
            # Otherwise a short answer meets a full disk only as Python exits, which reports it in its own way.
            print(end="", flush=True)
    except GpucastError as error:
        _stop(str(error))
    except OSError as error:
        _abandon_unwritten_output()
        if isinstance(error, BrokenPipeError):  # the reader has seen enough, as `head` does
            sys.exit(1)
        _stop(f"Cannot go on: {error.strerror or error}{f' ({error.filename})' * bool(error.filename)}.")
    except KeyboardInterrupt:
        sys.exit(130)


def _stop(message: str) -> NoReturn:
    with suppress(OSError):
        print(printable(message), file=sys.stderr)
    sys.exit(2)


def _abandon_unwritten_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
