import pytest

from gpucast.profiling import processor


@pytest.fixture
def two_sockets(tmp_path):
    """Two sockets of four cores with two threads each. Every pair of cores has an L3 of its own."""
    for cpu in range(16):
        core = cpu % 8
        files = {
            "topology/physical_package_id": core // 4,
            "topology/thread_siblings_list": f"{core},{core + 8}",
            "cache/index2/level": 2,
            "cache/index2/size": "512K",
            "cache/index2/shared_cpu_list": f"{core},{core + 8}",
            "cache/index3/level": 3,
            "cache/index3/size": "32768K",
            "cache/index3/shared_cpu_list": f"{core // 2 * 2}-{core // 2 * 2 + 1}",
        }
        for name, value in files.items():
            path = tmp_path / f"cpu{cpu}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    return tmp_path


def test_each_physical_core_counts_once_in_its_socket(two_sockets):
    assert processor.sockets(list(range(16)), two_sockets) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert processor.sockets([1, 9, 10, 15], two_sockets) == [[1, 10], [15]]


@pytest.mark.parametrize(("cpus", "megabytes"), [([0], 32), ([0, 1], 32), ([0, 1, 2, 3], 64), (range(8), 128)])
def test_the_cache_is_what_those_cores_reach(two_sockets, cpus, megabytes):
    assert processor.last_level_cache_bytes(list(cpus), two_sockets) == megabytes * 2**20


@pytest.mark.parametrize(
    ("name", "brand"),
    [
        ("Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz", "Intel Xeon Gold 6248"),
        ("AMD EPYC 7763 64-Core Processor", "AMD EPYC 7763"),
    ],
)
def test_the_brand_names_no_core_count_or_clock(monkeypatch, name, brand):
    monkeypatch.setattr(processor, "_read", lambda path: f"processor\t: 0\nmodel name\t: {name}\nstepping\t: 1")
    assert processor.brand() == brand
