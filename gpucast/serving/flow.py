"""How many requests pass through the replicas, and whether any must wait for room."""

from typing import NamedTuple

import numpy as np

from gpucast.generation import Generation
from gpucast.serving.plan import Plan, requests_of_replica
from gpucast.serving.timeline import Timeline, capacity_per_ms


class Flow(NamedTuple):
    requests_per_s: float  # that end, on all replicas
    capacity_per_s: float | None  # the highest rate that they sustain, in a question with a rate
    running: int  # requests at once on a replica
    waves: int
    keeps_up: bool  # a batch or a concurrency runs all at once, and a rate is sustained
    is_capped: bool = False  # it is the engine's `max_running`, and not its cache, that has requests wait


def flow_of(
    plan: Plan,
    generation: Generation,
    batch: int,
    max_batch: int,
    found: Timeline,
    step_ms: np.ndarray,
    delay_ms: float,
) -> Flow:
    """Return the flow of a question.

    Args:
        plan: That of one replica.
        generation: The requests and the engine.
        batch: The batch or the concurrency, over all replicas.
        max_batch: The requests whose whole caches fit on a replica.
        found: The plan's timeline.
        step_ms: The time of each of the plan's steps.
        delay_ms: What each request takes beyond its steps.
    """
    sent, limits = generation.requests, plan.limits
    duration_ms = float(found.duration @ step_ms) + found.idle_ms
    if rate := generation.request_rate:
        assert limits
        capacity = 1000 * generation.replicas * capacity_per_ms(plan.load, limits, step_ms)
        per_s = 1000 * sent / (duration_ms + delay_ms) if sent else min(rate, capacity)
        return Flow(per_s, capacity, round(found.running), 1, rate < capacity)

    batch = min(batch, sent or batch)
    own, latency_ms = requests_of_replica(generation, batch), float(found.latency @ step_ms) + delay_ms
    at_once = min(own, max_batch or own, limits.max_running) if limits else own
    is_capped = at_once < min(own, max_batch)
    if generation.is_batch:
        return Flow(1000 * batch / latency_ms, None, at_once, -(-own // at_once), at_once == own, is_capped)
    # Requests at every stage of their answers can be more than those whose whole caches fit.
    waits = at_once < own and found.is_crowded
    per_ms = sent / (duration_ms + sent / batch * delay_ms) if sent else batch / latency_ms
    running = own if not waits else at_once if is_capped else min(round(found.running), own - 1)
    return Flow(1000 * per_ms, None, running, 1, not waits, is_capped)
