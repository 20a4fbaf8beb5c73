import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.options import Json, check_picture
from gpucast.errors import GpucastError
from gpucast.io.files import write_atomically
from gpucast.io.text import printable

if TYPE_CHECKING:
    from gpucast.profiling.roofs import MeasuredDevice, Roof


def command(
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N or rocm. Default: a GPU if there is one.")] = "auto",
    threads: Annotated[int | None, typer.Option(help="The most CPU cores to use. Default: all.")] = None,
    out: Annotated[Path, typer.Option(help="The spec file to write, for --gpu.")] = Path("roofs.toml"),
    plot: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file. Default: a .png beside --out.")] = None,
    as_json: Json = False,
) -> None:
    """Measure this machine's roofline, plot common layers under it, and write its spec file."""
    from gpucast.hardware.spec import spec_text
    from gpucast.profiling.roofs import ROOFS_VERSION, measure_roofs
    from gpucast.profiling.target import parse_target

    if out.suffix.lower() != ".toml":
        raise GpucastError(f"The spec file's name must end in .toml, not {out}.")
    plot = plot or out.with_suffix(".png")
    check_picture(plot)
    found = measure_roofs(parse_target(device, threads), lambda scope: print(f"Measuring {scope}", file=sys.stderr))
    warnings = [
        f"{kernel.name} ({kernel.layout}, {roof.scope}) reached {kernel.share_of_roof:.0%} of the roof, "
        "so the roof is too low. Run again on an idle machine."
        for roof in _distinct(found)
        for kernel in roof.kernels
        if kernel.above_roof
    ]
    # The figures are shown first, so that a file that cannot be written does not lose them.
    if as_json:
        print(json.dumps({"version": ROOFS_VERSION, **asdict(found), "warnings": warnings}, indent=2))
    else:
        _print_tables(found)
    write_atomically(out, spec_text(found.device))
    write_atomically(plot, _plot(found, plot.suffix))
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(printable(f"Wrote {plot} and {out}. Use it as --gpu {out}"), file=sys.stderr)


def _distinct(found: "MeasuredDevice") -> list["Roof"]:
    """With one socket, or one core, several scopes are one measurement. It goes by the widest one's name."""
    return list({roof.threads: roof for roof in found.roofs}.values())


def _title(roof: "Roof") -> str:
    return roof.scope + (f" ({roof.threads} threads)" if (roof.threads or 1) > 1 else "")


def _print_tables(found: "MeasuredDevice") -> None:
    print(printable(found.device.name))
    for roof in _distinct(found):
        peaks = ", ".join(f"{name} {tflops:.3g}" for name, tflops in roof.compute_tflops.items())
        print(f"\n{_title(roof)}: {roof.memory_gbps:,.1f} GB/s; TFLOP/s {peaks}")
        print(f"  {'kernel':<13}{'layout':<8}{'FLOPs/byte':>11}{'GFLOP/s':>11}{'of roof':>9}{'noise':>7}")
        for one in sorted(roof.kernels, key=lambda one: -one.flops_per_byte):
            print(
                f"  {one.name:<13}{one.layout:<8}{one.flops_per_byte:>11.2f}{one.tflops * 1e3:>11,.1f}"
                f"{one.share_of_roof:>9.0%}{one.noise:>7.0%}"
            )


def _plot(found: "MeasuredDevice", suffix: str) -> bytes:
    from gpucast.report.page import figure_bytes
    from gpucast.report.roofline import Point, Roofline, roofline_figure

    rooflines = [
        Roofline(
            title=f"{found.device.name}: {_title(roof)}",
            # An emulated precision lies far below the kernels, and would only stretch the axes.
            compute_tflops={
                name: tflops for name, tflops in roof.compute_tflops.items() if tflops >= roof.compute_tflops["fp32"]
            },
            memory_gbps=roof.memory_gbps,
            points=[
                Point(label=one.name, flops_per_byte=one.flops_per_byte, tflops=one.tflops, group=one.layout)
                for one in roof.kernels
            ],
        )
        for roof in _distinct(found)
    ]
    return figure_bytes(roofline_figure(rooflines), suffix)
