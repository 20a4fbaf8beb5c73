"""The times here are made up, so that the right answer is known."""

import functools

import numpy as np
import pytest
import torch
from parallel_models import A100, single_gpu_step, timer, transformer

from gpucast import arrays
from gpucast.dataset.load import load_collectives
from gpucast.dataset.measurement import Measurement
from gpucast.hardware.links import find_link, find_network
from gpucast.leaderboard.scaling_baselines import SCALING_BASELINES
from gpucast.models.recipe import Recipe
from gpucast.parallel.collectives import OPERATIONS, Ring, collective_ms
from gpucast.parallel.schedule import Schedule
from gpucast.parallel.work import step_works
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.training.corpus import build_corpus
from gpucast.training.schedule import Case, fit_schedule, schedule_cases
from gpucast.workload import Timing, Workload

GRADIENT_BYTES = 4 * 8 * 12_596_224


@functools.cache
def case(gpus, batch, harness_ms=0, source="mine", gigabytes_per_s=4, **settings):
    """A host whose PCIe is far slower than its figures, and hides nothing."""
    step = timer(transformer())(batch)
    single_ms = step.latency_ms + harness_ms
    row = Measurement(
        source=source,
        system="a",
        recipe=Recipe(model="test"),
        workload=Workload(**{"batch": batch, "mode": "train", "gpus": gpus, "link": "pcie4", **settings}),
        device=A100,
        timing=Timing(ratios_only=harness_ms > 0),
        latency_ms=single_ms + 2 * (gpus - 1) / gpus * GRADIENT_BYTES / (gigabytes_per_s * 1e6),
    )
    step = single_gpu_step(transformer(), row.workload, timing=row.timing)
    return Case(row, step, *step_works([step]), single_ms)


def grid(**settings):
    return [case(gpus, batch, **settings) for gpus in (2, 8) for batch in (4, 16, 64)]


def fitted(cases, tables=()):
    return fit_schedule(cases, tables, iterations=40)


def predicted_ms(schedule, case):
    return schedule.time([case.step])[0].latency_ms


def test_learns_a_slow_host():
    unseen, schedule = case(4, 32), fitted(grid())
    assert predicted_ms(Schedule(), unseen) < 0.7 * unseen.row.latency_ms
    assert predicted_ms(schedule, unseen) == pytest.approx(unseen.row.latency_ms, rel=0.15)
    assert schedule.measured == {"replication + PCIe": 8}


def test_a_harness_gets_a_term_of_its_own():
    schedule = fitted(grid(harness_ms=100))
    wrapped, plain = (predicted_ms(schedule, each) for each in (case(1, 32, harness_ms=100), case(1, 32)))
    assert plain == pytest.approx(case(1, 32).single_ms)
    assert wrapped == pytest.approx(plain + 100, rel=0.05)


def test_neusights_labels_teach_nothing():
    schedule = fitted(grid(source="neusight"))
    assert (schedule.factors.terms, schedule.measured) == ({}, {})


def test_a_fit_repeats_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    first, second = (fit_schedule(grid(), [], iterations=5) for _ in range(2))
    assert first.factors.terms == second.factors.terms != {}
    assert torch.equal(state, torch.get_rng_state())


def test_collectives_fit_tables_that_they_have_not_seen(mirror):
    rows = load_collectives(["all-reduce", "nccl"])
    schedule = fitted([], [row for row in rows if row.device.architecture != "Hopper"])
    for operation in ("all_reduce", "all_gather", "reduce_scatter"):
        held = [
            row for row in rows if (row.system, row.operation) == ("h100_sxm", operation) and row.size_bytes >= 2**24
        ]
        rings = [Ring.of(row.device, row.gpus, 8, find_link(row.link, row.device), find_network(None)) for row in held]
        size_bytes, measured_ms = np.array([(row.size_bytes, row.latency_ms) for row in held]).T
        values, cost = schedule.factors.value_of(), schedule.ring_cost(rings)
        times_ms = collective_ms(values, cost, OPERATIONS.index(operation), size_bytes, 1, arrays)
        assert np.abs(times_ms / measured_ms - 1).mean() < 0.2


def test_a_case_has_the_one_gpu_step_and_the_one_gpu_measurement():
    shared = {"source": "mine", "system": "a", "recipe": Recipe(model="torchvision:resnet18"), "device": A100}
    settings = [(1, 8, 40.0), (2, 8, 45.0), (16, 8, 60.0), (2, 4, 30.0)]
    corpus = build_corpus(
        [Measurement(**shared, workload=Workload(gpus=n, batch=b, mode="train"), latency_ms=t) for n, b, t in settings]
    )
    ensemble = load_checkpoint().ensemble
    two, sixteen, smaller = schedule_cases(ensemble, corpus, [1, 2, 3])
    assert (two.single_ms, sixteen.single_ms, smaller.single_ms) == (40, 40, None)
    alone_ms = ensemble.step_times(corpus.graphs[:1], corpus.settings[:1])[0].step_ms
    assert sixteen.step.time is two.step.time
    assert smaller.step.time.latency_ms < two.step.time.latency_ms == pytest.approx(alone_ms)
    assert schedule_cases(ensemble, corpus, []) == []


def test_baselines():
    cases, single_ms = [case(8, 16), case(16, 16, network="ethernet-10g")], np.array([1000.0, 100.0])
    ring_ms = np.array([14 * (0.005 + GRADIENT_BYTES / 8 / 31.5e6), 30 * (0.005 + GRADIENT_BYTES / 16 / 1.25e6)])
    times = {name: baseline([], cases, single_ms) for name, baseline in SCALING_BASELINES.items()}
    assert times["linear-scaling"].tolist() == [1000, 100]
    assert times["ring"] == pytest.approx(single_ms + ring_ms)
    assert times["ring-overlap"][0] == 1000
    assert ring_ms[1] < times["ring-overlap"][1] < times["ring"][1]


def test_convmeter_fits_the_update_to_the_gpu_count():
    asked = [case(2, 32), case(8, 32)]
    times_ms = SCALING_BASELINES["convmeter"](grid(), asked, np.array([each.single_ms for each in asked]))
    assert times_ms == pytest.approx([each.row.latency_ms for each in asked], rel=1e-3)
