"""The scheduler against queueing theory, conservation laws, and a slow twin that takes one step at a time."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucast.serving import timeline
from gpucast.serving.scheduler import Limits, Load, schedule

LOADS = st.builds(
    Load,
    requests=st.integers(1, 40),
    prompt_tokens=st.integers(1, 300),
    output_tokens=st.integers(1, 60),
    length_spread=st.sampled_from([0, 0.3, 0.99]),
    shared_tokens=st.just(0),
    concurrency=st.sampled_from([math.inf, 1, 3, 16]),
    gap_variation=st.sampled_from([0, 1, 2]),
    per_ms=st.sampled_from([0, 0.01, 1]),
)
LIMITS = st.builds(
    Limits,
    step_tokens=st.sampled_from([64, 1000]),
    max_running=st.sampled_from([1, 4, 60]),
    pool_tokens=st.sampled_from([math.inf, 750, 2000]),
    fixed_tokens=st.sampled_from([0, 8]),
    mixes=st.booleans(),
    chunks=st.booleans(),
    evicts=st.booleans(),
)


def request_steps(run):
    return np.array(run.ends) - run.arrivals


@given(LOADS, LIMITS)
def test_every_token_is_made_once_and_no_step_passes_a_limit(load, limits):
    run = schedule(load, limits)
    tokens, decoding, repeats = np.array(run.steps).T
    prefilled, decoded, prompts = tokens @ repeats, decoding @ repeats, load.requests * load.prompt_tokens
    later_tokens = sum(run.output_tokens) - load.requests
    if limits.evicts and limits.pool_tokens < math.inf:  # a preempted request gets its next token from its new prefill
        assert prefilled >= prompts - load.requests
        assert decoded <= later_tokens
    else:
        assert prefilled == pytest.approx(prompts, abs=load.requests if load.length_spread else 0)
        assert decoded == later_tokens
    assert decoding.max() <= min(limits.max_running, load.concurrency)
    assert not limits.chunks or (tokens + decoding).max() <= limits.step_tokens
    assert limits.mixes or not (tokens * decoding).any()
    assert (np.array(run.arrivals) < run.first_tokens).all()
    assert (np.array(run.ends) - run.first_tokens >= np.array(run.output_tokens) - 1).all()
    assert run == schedule(load, limits)


def step_by_step(batch, prompt, output, budget, pool):
    """The steps after which each request of a batch has its first and its last token, as vLLM's scheduler has them."""
    made, cached, first, last = [0] * batch, [0] * batch, {}, {}
    waiting, running, step = list(range(batch)), [], 0

    def unread(request):
        return prompt + made[request] - cached[request]

    def decoding():
        return [request for request in running if request in ready]

    def held():  # a prompt has its room from its admission on
        return sum(cached[each] if each in ready else prompt + made[each] for each in running)

    ready = set()
    while waiting or running:
        while held() + len(decoding()) > pool and len(running) > 1:
            waiting.insert(0, victim := running.pop())
            cached[victim] = 0
            ready.discard(victim)
        left, step = budget - len(decoding()), step + 1
        taken = dict.fromkeys(decoding(), 1)
        for request in [each for each in running if each not in ready] + waiting:
            if request in waiting:
                if not left or (running and held() + prompt + made[request] + len(running) > pool):
                    break
                running.append(waiting.pop(0))
            taken[request] = min(unread(request), left)
            left -= taken[request]
        for request, tokens in taken.items():
            cached[request] += tokens
            if not unread(request):
                made[request] += 1
                ready.add(request)
                first.setdefault(request, step)
                if made[request] == output:
                    last[request] = step
                    running.remove(request)
    return [[steps[request] for request in range(batch)] for steps in (first, last)]


@given(st.integers(1, 20), st.integers(1, 300), st.integers(1, 200), st.sampled_from([64, 512]), st.integers(500, 3000))
def test_jumping_between_events_gives_the_schedule_of_single_steps(batch, prompt, output, budget, pool):
    run = schedule(Load(batch, prompt, output), Limits(budget, 100, pool))
    assert [run.first_tokens, run.ends] == step_by_step(batch, prompt, output, budget, pool)


def test_a_full_cache_preempts_the_latest_request_or_makes_it_wait():
    load = Load(requests=2, prompt_tokens=100, output_tokens=100)
    evicting, reserving = (schedule(load, Limits(1000, 8, 300, evicts=evicts)) for evicts in (True, False))
    # Both run until each has 150 tokens. The second is prefilled again, with its 51 new ones, when the first has ended.
    assert evicting.steps == [(200, 0, 1), (0, 2, 50), (0, 1, 49), (151, 0, 1), (0, 1, 48)]
    assert reserving.steps == [(100, 0, 1), (0, 1, 99)] * 2


@pytest.mark.parametrize("busy", [0.3, 0.7])
@pytest.mark.parametrize("spread", [0, 0.9])
def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say(busy, spread):
    load = Load(40_000, prompt_tokens=1, output_tokens=50, length_spread=spread, per_ms=busy / 50)
    run = schedule(load, Limits(100, max_running=1))
    wait_ms = np.mean(request_steps(run) - run.output_tokens)
    assert wait_ms == pytest.approx(busy / (1 - busy) * (1 + spread**2 / 3) / 2 * 50, rel=0.05)


def test_evenly_spaced_requests_below_the_capacity_never_wait():
    run = schedule(Load(500, 1, 50, per_ms=0.9 / 50, gap_variation=0), Limits(100, max_running=1))
    assert request_steps(run) == pytest.approx(50)


def test_steps_that_slow_with_each_request_share_the_engine_as_a_processor_does():
    """Under processor sharing, the mean time is the service's over the idle share, whatever the lengths."""
    load, limits = Load(20_000, 1, 200, length_spread=0.9, per_ms=0.6 / 200), Limits(10**6, 10**3)
    run = schedule(load, limits, lambda tokens, decoding: tokens + decoding)
    tokens, decoding, repeats = np.array(run.steps).T
    clock = np.cumsum([0, *repeats]), np.cumsum([0, *(tokens + decoding) * repeats])
    latency_ms = np.interp(run.ends, *clock) - np.interp(run.arrivals, *clock)
    assert latency_ms.mean() == pytest.approx(200 / (1 - 0.6), rel=0.05)


def grid_ms(sizes):
    return np.array([5 + 0.02 * tokens + 0.1 * decoding for tokens, decoding in sizes])


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_littles_law_holds_at_a_rate(share):
    load, limits = Load(0, 500, 100, length_spread=0.5), Limits(2048, 64, 30_000)
    step_ms = grid_ms(timeline.grid_for_rates(load, limits).sizes)
    per_ms = share * timeline.capacity_per_ms(load, limits, step_ms)
    found = timeline.of_rate(load._replace(per_ms=per_ms), limits, step_ms)
    decoding = np.array([decoding for _, decoding in found.sizes])
    in_decoding = (found.duration * step_ms) @ decoding / (found.duration @ step_ms + found.idle_ms)
    assert in_decoding == pytest.approx(per_ms * (found.latency - found.first_token) @ step_ms, rel=0.05)


@pytest.mark.parametrize("concurrency", [1, 8, 64, 5000])
def test_a_concurrency_gets_through_what_its_steps_allow(concurrency):
    """Each request needs its prompt's work, its own share of 99 steps, and a part of their fixed time."""
    found = timeline.of_concurrency(Load(0, 500, 100, concurrency=concurrency), Limits(2048, 64))
    request_ms = 0.02 * 500 + 0.1 * 99 + 5 * 100 / min(concurrency, 64)
    assert found.latency @ grid_ms(found.sizes) / concurrency == pytest.approx(request_ms, rel=0.03)


def test_the_capacity_is_where_the_queue_starts_to_grow():
    load, limits = Load(0, 500, 100, length_spread=0.5), Limits(2048, 64)
    step_ms = grid_ms(timeline.grid_for_rates(load, limits).sizes)
    capacity = timeline.capacity_per_ms(load, limits, step_ms)
    assert 1 / capacity == pytest.approx(0.02 * 500 + 0.1 * 99 + 5 * 100 / 64, rel=0.03)

    def growth(share):
        waits = (load._replace(requests=count, per_ms=share * capacity) for count in (1000, 4000))
        short, long = (timeline.of_rate(each, limits, step_ms).first_token @ step_ms for each in waits)
        return long / short

    assert growth(0.8) < 1.5 < 3 < growth(1.2)
