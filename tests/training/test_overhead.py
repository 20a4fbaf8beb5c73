"""The memory figures here are made up, so that the right answer is known."""

from dataclasses import replace

import pytest
import torch

import gpucast
from gpucast.dataset.measurement import Measurement
from gpucast.graph.lifetimes import Peak
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.predictor.overhead import Overhead
from gpucast.training.overhead import MemoryCase, fit_overhead, with_margins
from gpucast.workload import Workload

GIB = 2**30


def case(allocated_gib):
    row = Measurement(
        source="mine",
        system="a",
        recipe=Recipe(model=f"model{allocated_gib}"),
        workload=Workload(),
        device=find_device("h100"),
        peak_device_bytes=round((0.6 + 3 + 1.25 * allocated_gib) * GIB),
    )
    return MemoryCase(row, Peak((allocated_gib + 3) * GIB, {"weight": GIB, "optimizer": 2 * GIB}, 0, True), True)


def test_a_fit_finds_context_and_factor_and_leaves_the_other_vendor_alone():
    overhead = fit_overhead([case(size) for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)])
    assert (overhead.context_bytes / GIB, overhead.spare_share) == pytest.approx((0.6, 0.25), rel=0.05)
    assert overhead.amd_cache_factor == pytest.approx(Overhead().amd_cache_factor, rel=0.05)


def test_amds_cache_shows_in_device_memory_and_costs_no_batch():
    question = {"model": "resnet50", "gpu": "mi325x", "mode": "train"}
    roomy = gpucast.predict(batch=512, **question)
    assert roomy.peak_device_bytes > 1.5 * roomy.peak_allocated_bytes
    full = gpucast.predict(batch=roomy.max_batch, **question)
    assert full.fits
    assert full.peak_allocated_bytes > 0.8 * full.peak_device_bytes


def test_the_spare_room_does_not_grow_with_the_weights():
    """A 70-billion-parameter model in float16 has about 130 GiB of weights, and an H200 holds it."""
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2**15, 2**15, bias=False) for _ in range(65)))
    p = gpucast.predict(model, args=(torch.zeros(1, 2**15),), gpu="h200", precision="fp16")
    assert p.memory_bytes["weights"] == 130 * GIB
    assert p.fits
    assert p.memory_bytes["overhead"] < 2 * GIB


def test_the_allocators_cache_shows_where_there_is_room_and_does_not_stop_a_step_that_fills_the_card():
    overhead, device = Overhead(context_bytes=GIB, spare_share=0.2, gap_share=0.05), find_device("h100")
    roomy, full, too_large = (Peak(size * GIB, {"weight": 0, "optimizer": 0}, 0) for size in (40, 72, 76))
    assert overhead.device_bytes(roomy, device, False) == 49 * GIB
    assert overhead.device_bytes(full, device, False) == device.usable_memory_bytes
    assert overhead.device_bytes(too_large, device, False) == pytest.approx(80.8 * GIB)


def test_a_large_cache_widens_the_interval_and_makes_no_step_tight():
    def fitted(reserved_factor):
        cases = [case(size) for size in range(1, 21)]
        figures = [
            {
                "peak_allocated_bytes": each.peak.allocated_bytes,
                "peak_device_bytes": reserved_factor * each.peak.allocated_bytes,
            }
            for each in cases
        ]
        rows = [each._replace(row=replace(each.row, **own)) for each, own in zip(cases, figures, strict=True)]
        return with_margins(Overhead(), rows)

    lean, cached, asked = fitted(1), fitted(3), (case(16).peak, find_device("h100"))
    assert cached.most_needed_bytes(*asked) == lean.most_needed_bytes(*asked) < 1.3 * 19 * GIB
    assert cached.most_device_bytes(*asked, False) > 0.95 * 3 * 19 * GIB
