"""What the operating system says about this machine's processor."""

import os
import platform
import re
from collections import defaultdict
from pathlib import Path

import psutil

SYSTEM = Path("/sys/devices/system/cpu")
ASSUMED_CACHE_BYTES = 32 * 2**20  # where the system does not tell


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(psutil.cpu_count(logical=False) or 1))


def sockets(cpus: list[int], system: Path = SYSTEM) -> list[list[int]]:
    """List one logical CPU of each physical core, by socket. A core's second thread adds no arithmetic units."""
    cores: dict[str, dict[str, int]] = defaultdict(dict)
    for cpu in cpus:
        topology = system / f"cpu{cpu}" / "topology"
        siblings = _read(topology / "thread_siblings_list") or str(cpu)
        cores[_read(topology / "physical_package_id")].setdefault(siblings, cpu)
    return [list(socket.values()) for socket in cores.values()]


def usable_cores() -> list[int]:
    """The cores that this process can keep busy, socket by socket, within a container's quota."""
    cores = [cpu for socket in sockets(usable_cpus()) for cpu in socket]
    quota, _, period = _read(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    return cores[: max(1, int(quota) // int(period))] if quota.isdigit() else cores


def last_level_cache_bytes(cpus: list[int], system: Path = SYSTEM) -> int:
    """The sum of the last-level caches that `cpus` reach. A chiplet design has several in a socket."""
    caches = {
        (int(level), _read(cache / "shared_cpu_list")): int(size[:-1]) * 1024
        for cpu in cpus
        for cache in (system / f"cpu{cpu}" / "cache").glob("index*")
        if (level := _read(cache / "level")) and (size := _read(cache / "size")).endswith("K")
    }
    if not caches:
        return ASSUMED_CACHE_BYTES
    last = max(level for level, _ in caches)
    return sum(size for (level, _), size in caches.items() if level == last)


def brand() -> str:
    """The processor's name, without trademarks, clock rate and core count."""
    found = re.search(r"^model name\s*:\s*(.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    name = found[1] if found else platform.processor() or platform.machine()
    return " ".join(re.sub(r"\((R|TM)\)|@.*|\d+-Core|\b(CPU|Processor)\b|,", " ", name).split())


def clock_mhz() -> float | None:
    """The highest clock rate, or the present one in a virtual machine."""
    rates = psutil.cpu_freq() if hasattr(psutil, "cpu_freq") else None
    mhz = round(rates.max or rates.current) if rates else 0
    return float(mhz) if mhz >= 100 else None  # some systems report gigahertz, or nothing


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
