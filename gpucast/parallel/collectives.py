"""The time of a collective over a ring of GPUs, from the figures of the links that the ring crosses."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpucast.arrays import Array
from gpucast.factors import Factor
from gpucast.hardware.device import Device
from gpucast.hardware.links import Link, find_link, find_network
from gpucast.workload import RANK_ORDER, Workload

ArrayColumns = dict[str, Array]
Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]

# The bytes that each operation moves over a link, as a share of an all-reduce's. Between two GPUs an all-reduce moves
# as many bytes each way as a send does.
MOVED_SHARES: dict[Operation, float] = {
    "all_reduce": 1,
    "all_gather": 0.5,
    "reduce_scatter": 0.5,
    "all_to_all": 0.5,
    "send_recv": 1,
}
OPERATIONS = tuple(MOVED_SHARES)
TUNED = "tuned"  # the origin of the runs whose `Timing` says so
_BYTES_PER_MS = 1e6  # at one gigabyte per second


def by_source(prior: float, spread: float, source_spread: float, tuned: float | None = None) -> Factor:
    """Return a factor that differs between sources, and by half as much between frameworks and a source's systems.

    A vendor's tuned runs may differ by much more. `tuned` is their prior.
    """
    spreads = {"source": source_spread, "system": source_spread / 2, "framework": source_spread / 2}
    return Factor(prior, spread, spreads | {TUNED: 4 * source_spread}, {TUNED: tuned} if tuned else {})


def _by_system(prior: float, spread: float, system_spread: float) -> Factor:
    return Factor(prior, spread, {"system": system_spread})


# Names that end in _s_per_gb are costs that no faster link removes. Those in _factor multiply the nominal time.
# "crowded" ones grow with each doubling of the GPUs in a node beyond two.
RING_FACTORS = {
    "launch_us": Factor(5, 1),
    "hop_us": Factor(1, 1),
    "pcie_hop_us": Factor(0.5, 1),
    "staged_hop_us": Factor(2, 1),
    "network_hop_us": by_source(5, 0.5, 0.7),
    "tcp_hop_us": _by_system(50, 0.7, 0.7),
    "ring_hop_us": by_source(3, 0.5, 0.7),  # for each GPU beyond the node, in a collective that has no tree
    "knee": Factor(0.3, 1),
    "network_knee": by_source(0.3, 0.7, 0.5),
    # NCCL reaches a little over 80% of a link's nominal speed. The tables have only fast links, and so cannot tell
    # this factor from the cost that follows. With a loose prior, a slow link would come out faster than nominal.
    "link_factor": Factor(1.2, 0.02),
    "few_gpus_factor": Factor(0.3, 1),  # NCCL opens fewer channels between fewer GPUs
    "link_s_per_gb": Factor(1e-4, 1),
    "pcie_factor": Factor(0.1, 1),
    "pcie_s_per_gb": _by_system(0.005, 1, 1),
    "crowded_pcie_s_per_gb": _by_system(0.005, 1, 1),
    "staged_s_per_gb": _by_system(0.05, 1, 0.5),
    "crowded_staged_s_per_gb": _by_system(0.05, 1, 0.5),
    "network_loss": by_source(0.15, 0.5, 1),
    "network_s_per_gb": by_source(2e-4, 0.5, 1.5),
    # The kernel's stack moves 10 to 20 Gb/s over the few sockets that NCCL opens.
    "tcp_s_per_gb": _by_system(0.5, 0.5, 0.5),
}
# Each other operation has a share of an all-reduce's latency. Within a node its bytes take longer than MOVED_SHARES
# says, by its excess over the number of GPUs.
OPERATION_FACTORS = {
    **{f"{name}_latency": Factor(0.7, 0.5) for name in OPERATIONS[1:]},
    **{f"{name}_excess": Factor(0.3, 1) for name in OPERATIONS[1:]},
}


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
    def along(cls, device: Device, workload: Workload, axis: str, pairs: bool = False) -> "Ring":
        """Return the slowest of the groups of GPUs that lie along one axis of `RANK_ORDER`."""
        stride = math.prod(getattr(workload.mesh, name) for name in RANK_ORDER[: RANK_ORDER.index(axis)])
        return cls.among(device, workload, getattr(workload.mesh, axis), stride, pairs)

    @classmethod
    def among(cls, device: Device, workload: Workload, gpus: int, stride: int, pairs: bool = False) -> "Ring":
        """Return the slowest of the job's groups of so many GPUs, whose ranks are `stride` apart.

        All of a node's groups use its network at once, so each has the share of the adapters that it has of the GPUs.
        With `pairs`, only neighbours in the group exchange anything.
        """
        per_node = min(workload.gpus_per_node, workload.gpus)
        local = min(gpus, -(-per_node // stride))
        nodes = -(-gpus // local)
        if workload.nodes > 1 and per_node % (gpus * stride):  # some group straddles two nodes
            local, nodes = min(local, max(gpus - 1, 1)), max(nodes, 2)
        link, network = find_link(workload.link, device), find_network(workload.network)
        if link.island_gpus:
            link = replace(link.among((local - 1) * stride + 1), island_gpus=None)
        share = local / per_node
        if pairs:
            gpus, local, share = 2, 1 if nodes > 1 else 2, 1 / min(stride, per_node)
        network = replace(network, gigabytes_per_s=network.gigabytes_per_s * share)
        slots = local * find_link("pcie", device).gigabytes_per_s
        return cls.of(device, gpus, local, link, network)._replace(
            network_gigabytes_per_s=min(network.gigabytes_per_s, slots)
        )

    def all_to_all(self) -> "Ring":
        """Return the ring on which an all-to-all takes as long as it does among these GPUs.

        A ring takes each byte across the network once for a node. Here every GPU sends its own to the other nodes.
        """
        leaving = max(self.gpus - self.local_gpus, 1) / (self.gpus - 1) * self.local_gpus
        return self._replace(network_gigabytes_per_s=self.network_gigabytes_per_s / leaving)


class RingCost(NamedTuple):
    """What one all-reduce costs on a ring. Each is [rings]."""

    latency_ms: Array
    ms_per_byte: Array
    knee: Array  # messages of middling size reach neither limit, and take this much of their geometric mean longer
    relay_ms: Array  # what an operation that has no tree adds to its latency, by going round the whole ring
    excess_share: Array  # the share of an operation's excess that applies


def to_columns(rows: Sequence[Sequence[float]], names: Sequence[str] = ()) -> ArrayColumns:
    """Return rows of numbers as one array for each of `names`, which by default are the rows' fields."""
    names = names or rows[0]._fields  # type: ignore[attr-defined]
    return dict(zip(names, np.array(rows, float).reshape(-1, len(names)).T, strict=True))


def ring_cost(c: ArrayColumns, ring: ArrayColumns, xp: Any) -> RingCost:
    """Return the latency and the time per byte of a ring all-reduce, under the `RING_FACTORS` in `c`.

    latency   = launch + hops inside nodes * hop + hops between nodes * network hop
    per byte  = 2 (n - 1) / n * the slowest of: the link, the network, and the TCP stack

    All factors are positive, and PCIe, staging and TCP each add to the cost of the better choice. So a link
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
    in_node = 1.0 * (ring["nodes"] == 1)
    return RingCost(
        latency_ms=latency_us / 1000,
        ms_per_byte=2 * (gpus - 1) / gpus * s_per_gb / _BYTES_PER_MS,
        knee=in_node * c["knee"] + (1 - in_node) * c["network_knee"],
        relay_ms=(gpus - local) * c["ring_hop_us"] / 1000,
        excess_share=in_node / gpus,
    )


def collective_ms(c: ArrayColumns, cost: RingCost, operation: Array, size_bytes: Array, calls: Array, xp: Any) -> Array:
    """Return the time of collectives on GPUs that do nothing else.

    Args:
        c: The `OPERATION_FACTORS`. This and every other argument but `xp` has a value for each collective.
        cost: That of an all-reduce on the collective's ring.
        operation: An index into `OPERATIONS`.
        size_bytes: The size of the whole tensors, which the calls share between them.
        calls: The number of calls.
        xp: The operations for these arrays.
    """
    latency = sum(
        (c[f"{name}_latency"] * (operation == OPERATIONS.index(name)) for name in OPERATIONS[1:]), operation == 0
    )
    excess = sum(c[f"{name}_excess"] * (operation == OPERATIONS.index(name)) for name in OPERATIONS[1:])
    moved = sum(share * (operation == OPERATIONS.index(name)) for name, share in MOVED_SHARES.items())
    # An all-reduce can take a tree, and a send has one hop and so no knee. The others go round the whole ring.
    fixed_ms = calls * (latency * cost.latency_ms + (moved < 1) * cost.relay_ms)
    moving_ms = size_bytes * moved * (1 + excess * cost.excess_share) * cost.ms_per_byte
    knee = cost.knee * (operation != OPERATIONS.index("send_recv"))
    return fixed_ms + moving_ms + knee * xp.sqrt(fixed_ms * moving_ms + 1e-12)
