"""The `gpucast` command: it finds the commands and turns errors into one message."""

import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from gpucast.cli import commands
from gpucast.errors import GpucastError


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Predict a PyTorch model's step time, memory and throughput on GPUs you don't have.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # A callback keeps the commands as sub-commands, however few there are.
    app.callback()(lambda: None)
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        # Users' names may hold characters that the terminal's encoding lacks.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        build_app()(args=arguments, prog_name="gpucast")
    except GpucastError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
