import pytest

from gpucast import arrays
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.collectives import OPERATIONS, Ring, collective_ms
from gpucast.predictor.checkpoint import load_checkpoint


@pytest.mark.parametrize(("gpus", "measured_gigabytes_per_s"), [(2, 48), (8, 313)])
def test_the_bus_bandwidth_of_an_all_reduce_on_mi300x_is_near_the_measured_one(gpus, measured_gigabytes_per_s):
    device, size_bytes = find_device("MI300X"), 2**32
    ring = Ring.of(device, gpus, 8, find_link(None, device), find_network(None))
    schedule, operation = load_checkpoint().schedule, OPERATIONS.index("all_reduce")
    (latency_ms,) = collective_ms(
        schedule.factors.value_of(), schedule.ring_cost([ring]), operation, size_bytes, 1, arrays
    )
    assert 2 * (gpus - 1) / gpus * size_bytes / latency_ms / 1e6 == pytest.approx(measured_gigabytes_per_s, rel=0.12)
