"""The times of a load's requests, as weights on the times of a few steps.

A schedule has thousands of different steps. The network prices a small grid of sizes, and each step lies between four
of those. So every time is linear in the grid's times, which lets one schedule serve many GPUs, and a fit
differentiate it.
"""

import math
from bisect import bisect_right
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpucast.serving.scheduler import Limits, Load, Schedule, StepMs, schedule

# A steady state is measured on the requests in the middle of a run, which leaves out its start and its end.
_ROUNDS = 2  # times the requests at once: before those, among them and after them
_FEWEST_UNEQUAL = 200
_FEWEST_AT_A_RATE = 2000
_MOST_WAVES = 4  # a longer queue moves as quickly, so its wait is scaled up


class StepGrid(NamedTuple):
    """The sizes that are priced, each rising from 0. They are numbered by prompt tokens, and then by requests."""

    prompt_tokens: tuple[int, ...]
    decoding: tuple[int, ...]

    @classmethod
    def up_to(cls, most_tokens: int, prompt_tokens: int, most_decoding: int, ratio: int) -> "StepGrid":
        """The usual sizes are on it: one prompt, a full step, and as many requests as ever run."""
        usual = min(prompt_tokens, most_tokens)
        tokens = {math.ceil(usual * 4.0**power) for power in range(-2, 13)}
        decoding = {math.ceil(most_decoding / ratio**power) for power in range(most_decoding.bit_length() + 1)}
        return cls((0, *sorted({min(each, most_tokens) for each in tokens})), (0, *sorted(decoding)))

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(tokens, decoding) for tokens in self.prompt_tokens for decoding in self.decoding]

    def step_ms(self, grid_ms: np.ndarray) -> StepMs:
        """Return the time of any step, from those of all `sizes`."""
        table = grid_ms.reshape(len(self.prompt_tokens), -1).tolist()

        @cache
        def step_ms(tokens: int, decoding: int) -> float:
            (above, below, down), (left, right, across) = map(_between, self, (tokens, decoding))
            upper, lower = (row[left] + across * (row[right] - row[left]) for row in (table[above], table[below]))
            return upper + down * (lower - upper)

        return step_ms

    def weights(self, tokens: np.ndarray, decoding: np.ndarray) -> np.ndarray:
        """Return the share that each of `sizes` has in each of these steps, as [steps, sizes]."""
        shares = []
        for levels, values in zip(self, (tokens, decoding), strict=True):
            distinct, which = np.unique(values, return_inverse=True)
            own = np.zeros((len(distinct), len(levels)))
            for row, value in zip(own, distinct.tolist(), strict=True):
                low, high, share = _between(levels, value)
                row[high] = share
                row[low] += 1 - share
            shares.append(own[which])
        return (shares[0][:, :, None] * shares[1][:, None, :]).reshape(len(tokens), -1)


def _between(levels: tuple[int, ...], value: int) -> tuple[int, int, float]:
    """The two levels around `value`, and its share of the way. Any work costs at least the first level above 0."""
    if value <= levels[1] or len(levels) == 2:
        return min(value, 1), min(value, 1), 0.0
    high = min(bisect_right(levels, value), len(levels) - 1)
    return high - 1, high, (value - levels[high - 1]) / (levels[high] - levels[high - 1])


class Timeline(NamedTuple):
    """The last axis of each array runs along `sizes`. Its product with the times of those steps is a time."""

    sizes: list[tuple[int, int]]  # the prompt tokens and the decoding requests of each step that is priced
    first_tokens: np.ndarray  # [requests, sizes]
    tokens: np.ndarray  # [requests, sizes]: the time per token of those that have more than one
    first_token: np.ndarray  # their mean; in a batch, that of the last request which finds room at once
    token: np.ndarray  # likewise
    decode: np.ndarray  # the mean step of `token`, without any prompts
    latency: np.ndarray  # a request's mean, or a whole batch's
    duration: np.ndarray  # of all the steps
    ahead: np.ndarray  # the step with prompts that a request finds under way, on average
    joining: float = 0.0  # the share of requests that find others there
    idle_ms: float = 0.0
    is_crowded: bool = False

    @property
    def running(self) -> float:
        """The requests that share a decode step, on average."""
        return float(self.decode @ [decoding for _, decoding in self.sizes])


def in_one_pass(batch: int, prompt_tokens: int, output_tokens: int) -> Timeline:
    """Return the timeline of a batch that is prefilled whole and then decoded, as under transformers."""
    decode, prefill = np.eye(2)
    whole = prefill + (output_tokens - 1) * decode
    sizes = [(0, batch), (batch * prompt_tokens, 0)]
    return Timeline(sizes, prefill[None], decode[None], prefill, decode, decode, whole, whole, np.zeros(2))


@lru_cache(maxsize=4096)
def of_batch(load: Load, limits: Limits) -> Timeline:
    """Return the timeline of requests that start together."""
    at_once = _at_once(load, limits, load.output_tokens)
    count = min(load.requests, _MOST_WAVES * _most_running(load, limits))
    found = _timeline(run := schedule(load._replace(requests=count), limits), _grid_of(run, load), slice(count))
    last, scale = min(count, at_once) - 1, load.requests / count
    token = found.tokens[min(last, len(found.tokens) - 1)]
    found = found._replace(
        first_token=found.first_tokens[last],
        first_tokens=scale * found.first_tokens,
        token=token,
        decode=_without_prompts(token, found.sizes),
        latency=scale * found.duration,
    )
    return _compact(found)


@lru_cache(maxsize=4096)
def of_concurrency(load: Load, limits: Limits) -> Timeline:
    """Return the timeline of a load with a concurrency and no rate. With 0 requests it is that of a steady state."""
    return _compact(_closed(load, limits, None))


def grid_for_rates(load: Load, limits: Limits) -> StepGrid:
    """Return a grid that holds every step that these lengths can lead to, at any rate."""
    most = min(limits.max_running, 2 * _most_running(load, limits))
    return StepGrid.up_to(limits.step_tokens, load.prompt_tokens, most, ratio=2)


def capacity_per_ms(load: Load, limits: Limits, grid_ms: np.ndarray) -> float:
    """Return the rate at which requests end while some are always waiting. `grid_ms` are of `grid_for_rates`."""
    lengths = Load(0, load.prompt_tokens, load.output_tokens, load.length_spread)
    return 1 / float(_saturated(lengths, limits) @ grid_ms)


def of_rate(load: Load, limits: Limits, grid_ms: np.ndarray) -> Timeline:
    """Return the timeline of a load with a rate, on the sizes of `grid_for_rates`, whose times are `grid_ms`.

    With 0 requests it is that of a steady state. Above the capacity there is none, and the timeline is then that of an
    engine that is kept full.
    """
    grid, most = grid_for_rates(load, limits), _most_running(load, limits)
    share = load.per_ms / capacity_per_ms(load, limits, grid_ms)
    if share >= 1 and not load.requests:
        return _closed(load._replace(per_ms=0, concurrency=most + 1), limits, grid)
    # No more run at once than this, since each takes longer as the engine fills up.
    margin = _ROUNDS * math.ceil(most * min(share, 1))
    count = max(_FEWEST_AT_A_RATE, margin) + 2 * margin
    if load.requests and (load.requests <= count or share >= 1):  # a longer run is as good as steady
        count, margin = load.requests, 0
    run = schedule(load._replace(requests=count), limits, grid.step_ms(grid_ms))
    found = _timeline(run, grid, slice(margin, count - margin))
    scale = (load.requests or count) / count
    return found._replace(duration=scale * found.duration, idle_ms=scale * found.idle_ms)


@lru_cache(maxsize=1024)
def _saturated(load: Load, limits: Limits) -> np.ndarray:
    """The time from one request's end to the next, by Little's law."""
    concurrency = math.ceil(1.25 * _most_running(load, limits)) + 2
    return _closed(load._replace(concurrency=concurrency), limits, grid_for_rates(load, limits)).latency / concurrency


def _closed(load: Load, limits: Limits, grid: StepGrid | None) -> Timeline:
    concurrency, margin, count = int(load.concurrency), 0, load.requests
    if not count:
        concurrency = min(concurrency, _MOST_WAVES * _most_running(load, limits))
        margin = _ROUNDS * concurrency
        count = max(margin, _FEWEST_UNEQUAL * (load.length_spread > 0)) + 2 * margin
    run = schedule(load._replace(requests=count, concurrency=concurrency), limits)
    found = _timeline(run, grid or _grid_of(run, load), slice(margin, count - margin))
    wait = (load.concurrency / concurrency - 1) * found.latency
    return found._replace(
        first_tokens=found.first_tokens + wait, first_token=found.first_token + wait, latency=found.latency + wait
    )


def _at_once(load: Load, limits: Limits, generated: float) -> int:
    """The requests that can run at once, when each has generated so many tokens."""
    size = max(limits.fixed_tokens + load.prompt_tokens, 1) + generated
    return max(int(min(limits.max_running, limits.pool_tokens / size)), 1)


def _most_running(load: Load, limits: Limits) -> int:
    """Under an engine that evicts, requests at every stage of their answers share the cache."""
    return _at_once(load, limits, load.output_tokens / (2 if limits.evicts else 1))


def _grid_of(run: Schedule, load: Load) -> StepGrid:
    tokens, decoding, _ = map(max, zip(*run.steps, strict=True))
    return StepGrid.up_to(tokens, load.prompt_tokens, max(decoding, 1), ratio=3)


def _timeline(run: Schedule, grid: StepGrid, measured: slice) -> Timeline:
    tokens, decoding, repeats = np.array(run.steps).T
    weights, starts = grid.weights(tokens, decoding), np.cumsum(repeats) - repeats
    in_all = weights * repeats[:, None]
    before = np.cumsum(in_all, axis=0) - in_all

    positions = np.array([run.arrivals[measured], run.first_tokens[measured], run.ends[measured]]).clip(min=0)
    rows = np.searchsorted(starts, positions, "right") - 1
    arrived, first, ended = before[rows] + (positions - starts[rows])[..., None] * weights[rows]
    gaps, joins = np.array(run.output_tokens[measured]) - 1, np.array(run.joins[measured])
    per_token = (ended - first)[gaps > 0] / gaps[gaps > 0, None]
    if not len(per_token):  # no answer has a second token, so it is the step that would give one
        per_token = grid.weights(np.zeros(1, int), np.ones(1, int))
    return Timeline(
        sizes=grid.sizes,
        first_tokens=first - arrived,
        tokens=per_token,
        first_token=(first - arrived).mean(0),
        token=per_token.mean(0),
        decode=_without_prompts(per_token.mean(0), grid.sizes),
        latency=(ended - arrived).mean(0),
        duration=in_all.sum(0),
        ahead=(joins & (tokens[rows[0]] > 0)) @ weights[rows[0]] / len(joins),
        joining=float(joins.mean()),
        idle_ms=run.idle_ms,
        is_crowded=run.is_crowded,
    )


def _without_prompts(weights: np.ndarray, sizes: list[tuple[int, int]]) -> np.ndarray:
    """One step of as many requests as these steps decode."""
    width = sum(not tokens for tokens, _ in sizes)
    decode = np.zeros(len(sizes))
    decode[1:width] = weights.reshape(-1, width).sum(0)[1:]
    return decode / decode.sum()


def _compact(timeline: Timeline) -> Timeline:
    """Leave out the sizes that no time depends on, so that the network need not price them."""
    used = np.flatnonzero(timeline.duration + timeline.decode > 0)
    arrays: dict[str, Any] = {
        name: value[..., used] for name, value in timeline._asdict().items() if isinstance(value, np.ndarray)
    }
    return timeline._replace(sizes=[timeline.sizes[index] for index in used], **arrays)
