import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucast.graph.times import overlap

times_ms = st.floats(1e-3, 1e7)


def test_overlap_is_the_norm_of_the_two_times():
    assert overlap(3, 4, 2) == pytest.approx((5, 16 / 25))
    assert overlap(3, 4, 1) == pytest.approx((7, 4 / 7))
    assert overlap(np.float32(1e30), np.float32(0), 5) == pytest.approx((1e30, 0))


@given(device_ms=times_ms, host_ms=times_ms, power=st.floats(1, 8))
def test_the_hosts_share_is_how_much_of_a_change_in_its_time_shows(device_ms, host_ms, power):
    time_ms, share = overlap(device_ms, host_ms, power)
    slower_ms, _ = overlap(device_ms, host_ms * 1.0001, power)
    assert np.log(slower_ms / time_ms) / np.log(1.0001) == pytest.approx(share, abs=1e-3)
