"""The machines that GPUs are rented in: the clouds' instance types, and each GPU's usual node."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpucast.hardware.device import Device
from gpucast.io.files import plain_rows

# For a card in a server, and for a GPU in a spec file whose links join the whole node, by its generation of PCIe.
_SERVER_NETWORK = "infiniband-100g"
_CONSUMER_NETWORK = "ethernet-10g"
_ADAPTER_GIGABITS_PER_S = {4: 200, 5: 400}
_SERVER_GPUS = 8


class NodeType(NamedTuple):
    """A machine as it is rented."""

    gpus: int
    network: str  # as `find_network` takes it
    link: str | None = None  # None is the GPU's usual one
    instance: str | None = None  # the cloud's name for it
    adapter_per_gpu: bool = False  # so that the network grows with the node
    # Where NVLink joins the machines of a rack: how many of its GPUs a job may take, the whole rack first.
    rack_gpus: tuple[int, ...] = ()

    @property
    def linked_gpus(self) -> int:
        """The most GPUs that reach each other without the network."""
        return max(self.rack_gpus, default=self.gpus)

    def with_gpus(self, gpus: int) -> "NodeType":
        """Return a node whose link joins exactly `gpus` GPUs."""
        if self.rack_gpus and gpus > self.gpus:
            return self._replace(rack_gpus=(gpus,))
        return self._resized(gpus)

    def for_job(self, gpus: int) -> "NodeType":
        """Return the node that a job of `gpus` GPUs sees, which is its part of a rack if there are racks.

        Schedulers give a job equal parts of its racks where they can, such as 64 of each 72 GPUs for a job of 256.
        """
        if not self.rack_gpus:
            return self
        equal_parts = (size for size in self.rack_gpus if gpus > self.linked_gpus and gpus % size == 0)
        return self._resized(next(equal_parts, self.linked_gpus))

    def _resized(self, gpus: int) -> "NodeType":
        network = self.network
        if self.adapter_per_gpu:
            kind, _, speed = network.removesuffix("g").partition("-")
            network = f"{kind}-{min(float(speed) / self.gpus * gpus, 999_999):g}g"
        return self._replace(gpus=gpus, network=network, rack_gpus=())


class Instance(NamedTuple):
    gpu: str  # its name in the catalogue
    node: NodeType
    source: str


@cache
def list_instances() -> dict[str, Instance]:
    instances = {}
    for row in plain_rows(Path(__file__).with_name("instances.csv")):
        racks = _listed_nodes()[row["gpu"]].rack_gpus if row["gpu"] in _listed_nodes() else ()
        node = NodeType(int(row["gpus"]), row["network"], row["link"] or None, row["name"], bool(racks), racks)
        instances[row["name"]] = Instance(row["gpu"], node, row["source"])
    return instances


def known_instance(name: object) -> Instance | None:
    """The instance type of that name, whatever its case and punctuation, and with or without `Standard_` or `ml.`."""
    return _by_key().get(_key(name)) if isinstance(name, str) else None


def usual_node(device: Device) -> NodeType:
    """The node that `device` is usually rented in. An edited spec file keeps that of the GPU whose name it has."""
    if device.given_name in _listed_nodes():
        return _listed_nodes()[device.given_name]
    if device.nvlink_gbps and not device.nvlink_bridge and device.pcie_gen >= min(_ADAPTER_GIGABITS_PER_S):
        adapter = _ADAPTER_GIGABITS_PER_S[min(device.pcie_gen, max(_ADAPTER_GIGABITS_PER_S))]
        return NodeType(_SERVER_GPUS, f"infiniband-{_SERVER_GPUS * adapter}g", adapter_per_gpu=True)
    return NodeType(_SERVER_GPUS, _CONSUMER_NETWORK if device.is_consumer else _SERVER_NETWORK)


@cache
def _listed_nodes() -> dict[str, NodeType]:
    nodes: dict[str, NodeType] = {}
    for row in plain_rows(Path(__file__).with_name("nodes.csv")):
        gpus, rack = int(row["gpus"]), int(row["rack_gpus"] or 0)
        racks = tuple(range(rack, rack // 2, -gpus))
        node = NodeType(gpus, row["network"], adapter_per_gpu=row["adapter_per_gpu"] == "yes", rack_gpus=racks)
        nodes |= dict.fromkeys(row["gpu"].split("|"), node)
    return nodes


def _key(name: str) -> str:
    return "".join(re.findall(r"[a-z0-9]+", re.sub(r"^\s*(standard|ml)[\W_]", "", name.lower())))


@cache
def _by_key() -> dict[str, Instance]:
    return {_key(name): instance for name, instance in list_instances().items()}
