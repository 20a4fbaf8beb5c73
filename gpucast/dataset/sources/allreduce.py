"""NCCL all-reduce times from aiconfigurator and Vidur. They time no model, so they are a record of their own."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass

from gpucast.dataset.fetch import PinnedFile, fetch
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link

_REPOSITORIES = ("ai-dynamo/aiconfigurator", "microsoft/vidur")
_GPUS = {
    "a100_sxm": "A100-SXM4-80GB",
    "h100_sxm": "H100-SXM",
    "h200_sxm": "H200",
    "b200_sxm": "B200",
    "b300_sxm": "B300",
    "gb200": "GB200",
    "rtx_pro_6000_server": "RTX-PRO-6000-Server",
    "l40s": "L40S",
    "a100_dgx": "A100-SXM4-80GB",
    "h100_dgx": "H100-SXM",
    "a100_pairwise_nvlink": "A100-PCIe-80GB",
    "h100_pairwise_nvlink": "H100-NVL",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class AllReduce:
    system: str
    device: Device
    link: str
    gpus: int
    nodes: int
    size_bytes: int
    latency_ms: float

    @property
    def is_typical(self) -> bool:
        """Whether the time can stand for its link.

        The network between Vidur's nodes is not identified, and the L40S host reaches a small fraction of what
        PCIe gives elsewhere once it has more than two GPUs.
        """
        return self.nodes == 1 and not (self.system == "l40s" and self.gpus > 2)


def load_allreduce() -> list[AllReduce]:
    rows: list[AllReduce] = []
    for file in fetch(list(_REPOSITORIES)):
        if file.name.endswith("nccl_perf.parquet"):
            rows += _read_aiconfigurator(file)
        elif file.name.endswith("all_reduce.csv"):
            rows += _read_vidur(file)
    return rows


def _system(file: PinnedFile) -> tuple[str, Device, str]:
    system = next(part for part in file.name.split("/") if part in _GPUS)
    device = find_device(_GPUS[system])
    return system, device, find_link("nvlink-bridge" if "pairwise" in system else None, device).name


def _read_aiconfigurator(file: PinnedFile) -> Iterator[AllReduce]:
    import pyarrow.parquet  # slow to import, and the loader imports every module of this package

    system, device, link = _system(file)
    for row in pyarrow.parquet.ParquetFile(file.path).read().to_pylist():
        if (row["op_name"], row["nccl_dtype"]) == ("all_reduce", "half"):
            yield AllReduce(
                system=system,
                device=device,
                link=link,
                gpus=row["num_gpus"],
                nodes=1,
                size_bytes=2 * row["message_size"],  # it counts elements
                latency_ms=row["latency"],
            )


def _read_vidur(file: PinnedFile) -> Iterator[AllReduce]:
    system, device, link = _system(file)
    for row in csv.DictReader(file.path.read_text("utf-8").splitlines()):
        yield AllReduce(
            system=system,
            device=device,
            link=link,
            gpus=int(row["num_workers"]),
            nodes=int(row["num_workers"]) // int(row["devices_per_node"]),
            size_bytes=int(row["size"]),
            latency_ms=float(row["time_stats.all_reduce.median"]),
        )
