"""`gpucast hardware`: the catalogue of devices."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from gpucast.hardware.catalogue import find_device, list_devices
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, shown_name
from gpucast.hardware.nodes import list_instances
from gpucast.hardware.spec import spec_text
from gpucast.report.text_table import aligned

_TEXT_COLUMNS = ("name", "architecture")
_NUMBER_COLUMNS = (
    *("memory_gb", "memory_gbps", "fp32_tflops", "fp16_tflops", "achieved_fp16_tflops", "fp8_tflops", "fp4_tflops"),
    "nvlink_gbps",
)
_LEGEND = """
Rates are nominal, dense peaks, except the achieved one, which is the best that a large matmul was measured at.
Bandwidth is in gigabytes per second, links one way. On AMD the link is Infinity Fabric. * needs a bridge.
Where checked is no, some figures were recalled or derived; the device's source says which.
`gpucast hardware NAME` prints all of a device's figures, as a spec file that --gpu accepts.
--gpu also accepts the instance types that `gpucast hardware --instances` lists."""


def command(
    gpu: Annotated[str | None, typer.Argument(help="A device's name, or a spec file, to show in full.")] = None,
    instances: Annotated[bool, typer.Option("--instances", help="List the clouds' instance types.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """List the GPUs that gpucast knows, or show one as a spec file."""
    if instances:
        rows = _instance_rows()
        cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
        print(json.dumps(rows, indent=2) if as_json else aligned(cells, right=["gpus", "linked_gpus"]))
    elif gpu is not None:
        device = find_device(gpu)
        print(json.dumps(asdict(device), indent=2) if as_json else spec_text(device).rstrip())
    elif as_json:
        print(json.dumps([asdict(device) for device in list_devices()], indent=2))
    else:
        print(_table(list_devices()), _LEGEND, sep="\n")


def _instance_rows() -> list[dict[str, Any]]:
    rows = []
    for name, (gpu, node, source) in list_instances().items():
        device = find_device(gpu)
        link = shown_name(find_link(node.link, device), device)
        row = {"name": name, "gpu": gpu, "gpus": node.gpus, "link": link, "network": node.network}
        rows.append(row | {"linked_gpus": node.linked_gpus, "source": source})
    return rows


def _table(devices: tuple[Device, ...]) -> str:
    return aligned([[*_TEXT_COLUMNS, *_NUMBER_COLUMNS, "checked"], *map(_cells, devices)], right=_NUMBER_COLUMNS)


def _cells(device: Device) -> list[str]:
    numbers = [
        f"{value:.{int(column.endswith('tflops'))}f}" if (value := getattr(device, column)) else "-"
        for column in _NUMBER_COLUMNS
    ]
    numbers[-1] += "*" if device.nvlink_bridge else " "
    return [*(getattr(device, column) for column in _TEXT_COLUMNS), *numbers, "yes" if device.checked else "no"]
