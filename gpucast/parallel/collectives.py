"""The time of a collective over a ring of GPUs, from the figures of the links that the ring crosses."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpucast.arrays import Array
from gpucast.hardware.device import Device
from gpucast.hardware.links import Link, find_link, find_network
from gpucast.weights import Prior, constants
from gpucast.workload import RANK_ORDER, Workload

ArrayColumns = dict[str, Array]

_BYTES_PER_MS = 1e6  # at one gigabyte per second
# From NCCL's tables: against an all-reduce, a gather or a scatter has this share of the latency, and half of the time
# for its bytes, plus within a node this over the number of GPUs.
_ONE_WAY_LATENCY = 0.7
_ONE_WAY_EXCESS = 0.2


class Ring(NamedTuple):
    """The GPUs of one collective and what joins them. Flags are 0 or 1, and 0 for a link that is not crossed."""

    gpus: int
    local_gpus: int  # on the fullest node
    nodes: int
    link_gigabytes_per_s: float
    link_latency_us: float
    pcie: bool
    staged: bool  # in host memory: PCIe without peer-to-peer, or a network without GPUDirect
    network_gigabytes_per_s: float
    network_latency_us: float
    tcp: bool

    @classmethod
    def of(cls, device: Device, gpus: int, gpus_per_node: int, link: Link, network: Link) -> "Ring":
        local, nodes = min(gpus, gpus_per_node), -(-gpus // gpus_per_node)
        link = link.among(local)
        # Each GPU reaches the network through its own PCIe slot, so the emptiest node may not fill its adapters.
        slots = (gpus - (nodes - 1) * local) * find_link("pcie", device).gigabytes_per_s
        return cls(
            gpus=gpus,
            local_gpus=local,
            nodes=nodes,
            link_gigabytes_per_s=link.gigabytes_per_s,
            link_latency_us=link.extra_latency_us,
            pcie=local > 1 and link.kind == "pcie",
            staged=(local > 1 and not link.peer_to_peer) or (nodes > 1 and not network.peer_to_peer),
            network_gigabytes_per_s=min(network.gigabytes_per_s, slots),
            network_latency_us=network.extra_latency_us,
            tcp=nodes > 1 and network.kind == "ethernet",
        )

    @classmethod
    def along(cls, device: Device, workload: Workload, axis: str) -> "Ring":
        """The slowest of the groups of GPUs that lie along one axis of the mesh. For a pipeline that is a pair.

        All of a node's groups use its network at once, so each has the share of the adapters that it has of the GPUs.
        """
        mesh, per_node = workload.mesh, min(workload.gpus_per_node, workload.gpus)
        gpus = getattr(mesh, axis)
        stride = math.prod(getattr(mesh, name) for name in RANK_ORDER[: RANK_ORDER.index(axis)])
        local = min(gpus, -(-per_node // stride))
        nodes = -(-gpus // local)
        if workload.nodes > 1 and per_node % (gpus * stride):  # some group straddles two nodes
            local, nodes = min(local, max(gpus - 1, 1)), max(nodes, 2)
        link, network = find_link(workload.link, device), find_network(workload.network)
        if link.island_gpus:
            link = replace(link.among((local - 1) * stride + 1), island_gpus=None)
        share = local / per_node
        if axis == "pipeline":
            gpus, local, share = 2, 1 if nodes > 1 else 2, 1 / min(stride, per_node)
        network = replace(network, gigabytes_per_s=network.gigabytes_per_s * share)
        slots = local * find_link("pcie", device).gigabytes_per_s
        return cls.of(device, gpus, local, link, network)._replace(
            network_gigabytes_per_s=min(network.gigabytes_per_s, slots)
        )


class RingCost(NamedTuple):
    """What one all-reduce costs on a ring. Each is [rings]."""

    latency_ms: Array
    ms_per_byte: Array
    knee: Array

    def all_reduce_ms(self, size_bytes: Array, calls: Array = 1.0) -> Array:
        """The time of `calls` all-reduces that share `size_bytes` between them. Rings are the last dimension."""
        fixed, moving = calls * self.latency_ms, size_bytes * self.ms_per_byte
        # Messages of middling size reach neither limit.
        return fixed + moving + self.knee * (fixed * moving + 1e-12) ** 0.5


def to_columns(rows: Sequence[NamedTuple]) -> ArrayColumns:
    """Rows of numbers as one array per field."""
    return dict(zip(rows[0]._fields, np.array(rows, float).T, strict=True))


# Names that end in _s_per_gb are costs that no faster link removes. Those in _factor multiply the nominal time.
# "crowded" ones grow with each doubling of the GPUs in a node beyond two.
COLLECTIVE_CONSTANTS = constants(
    launch_us=Prior(5),
    hop_us=Prior(1),
    pcie_hop_us=Prior(0.5),
    staged_hop_us=Prior(2),
    network_hop_us=Prior(5),
    tcp_hop_us=Prior(50),
    knee=Prior(0.3),
    link_factor=Prior(1.1, 0.3),
    few_gpus_factor=Prior(0.3),  # NCCL opens fewer channels between fewer GPUs
    link_s_per_gb=Prior(1e-4),
    pcie_factor=Prior(0.1),
    pcie_s_per_gb=Prior(0.005),
    crowded_pcie_s_per_gb=Prior(0.005),
    staged_s_per_gb=Prior(0.05),
    crowded_staged_s_per_gb=Prior(0.05),
    network_loss=Prior(0.1, 0.5),
    network_s_per_gb=Prior(2e-4),
    tcp_s_per_gb=Prior(0.5),  # the kernel's stack moves 10 to 20 Gb/s over the few sockets that NCCL opens
)


def ring_cost(c: ArrayColumns, ring: ArrayColumns, xp: Any) -> RingCost:
    """Latency and bandwidth of a ring all-reduce, under the constants `c`.

    latency   = launch + hops inside nodes * hop + hops between nodes * network hop
    per byte  = 2 (n - 1) / n * the slowest of: the link, the network, and the TCP stack

    All constants are positive, and PCIe, staging and TCP each add to the cost of the better choice. So a link
    with worse figures is never faster.
    """
    gpus, local, pcie, staged, tcp = (ring[name] for name in ("gpus", "local_gpus", "pcie", "staged", "tcp"))
    crowding = (xp.log2(local) - 1).clip(min=0)
    factor = c["link_factor"] + c["few_gpus_factor"] / local + pcie * c["pcie_factor"]
    link = factor / ring["link_gigabytes_per_s"] + c["link_s_per_gb"]
    link = link + pcie * (c["pcie_s_per_gb"] + crowding * c["crowded_pcie_s_per_gb"])
    link = link + staged * (c["staged_s_per_gb"] + pcie * crowding * c["crowded_staged_s_per_gb"])
    network = (1 + c["network_loss"]) / ring["network_gigabytes_per_s"] + c["network_s_per_gb"]
    limits = xp.stack([link * (local + staged > 1), network * (ring["nodes"] > 1), tcp * c["tcp_s_per_gb"]])
    s_per_gb = (limits**4).sum(0) ** 0.25  # a maximum that passes gradients to all three

    hop_us = c["hop_us"] + pcie * c["pcie_hop_us"] + staged * c["staged_hop_us"] + ring["link_latency_us"]
    network_hop_us = c["network_hop_us"] + tcp * c["tcp_hop_us"] + ring["network_latency_us"]
    # Between nodes NCCL turns to a tree where latency matters.
    latency_us = c["launch_us"] + 2 * (local - 1) * hop_us + 2 * xp.log2(ring["nodes"]) * network_hop_us
    return RingCost(latency_us / 1000, 2 * (gpus - 1) / gpus * s_per_gb / _BYTES_PER_MS, c["knee"])


def collective_ms(c: ArrayColumns, traffic: ArrayColumns, ring: ArrayColumns, xp: Any) -> Array:
    """The time of any collective on GPUs that do nothing else, from that of an all-reduce.

    Args:
        c: The constants of `ring_cost`, with the schedule's `ring_hop_us` and `network_knee`.
        traffic: The `size_bytes` that `calls` share, and whether they are `one_way` (gathers or scatters) or a `send`.
            An all-reduce between two GPUs moves as many bytes each way as a send does.
        ring: For each of those.
        xp: The operations for these arrays.
    """
    cost, one_way, in_node = ring_cost(c, ring, xp), traffic["one_way"], ring["nodes"] == 1
    latency_ms = cost.latency_ms * _ONE_WAY_LATENCY ** (one_way + traffic["send"])
    # Between nodes an all-reduce can take a tree, but a gather goes round the whole ring.
    latency_ms = latency_ms + one_way * (ring["gpus"] - ring["local_gpus"]) * c["ring_hop_us"] / 1000
    size_bytes = traffic["size_bytes"] * (0.5 + in_node * _ONE_WAY_EXCESS / ring["gpus"]) ** one_way
    knee = in_node * cost.knee + ~in_node * c["network_knee"]
    return RingCost(latency_ms, cost.ms_per_byte, knee).all_reduce_ms(size_bytes, traffic["calls"])
