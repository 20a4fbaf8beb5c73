"""Continuous batching: which steps an engine runs for a load, and where each request lies among them.

A step gives each running request a token, and fills the rest of its budget with prompts, in their order. A request is
admitted if the cache has room and the cap allows it. When the cache is full, the latest request is preempted, and its
tokens are prefilled again later. Equal steps are taken in one jump, up to the next arrival, end or preemption.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

StepMs = Callable[[int, int], float]  # from a step's prompt tokens and its decoding requests

_SEED = 0
_PREFILLING = -1


class Load(NamedTuple):
    """What is sent to one engine."""

    requests: int
    prompt_tokens: int  # the mean, without a shared prefix
    output_tokens: int
    length_spread: float = 0.0
    shared_tokens: int = 0  # which only the first request prefills
    concurrency: float = math.inf  # the most that are in flight. Without this and a rate, all are there at the start
    per_ms: float = 0.0  # the rate of arrivals
    gap_variation: float = 1.0  # the deviation of the gaps over their mean, which is 1 for Poisson arrivals


class Limits(NamedTuple):
    """What an engine can take on. The last three are as in `EngineSettings`."""

    step_tokens: int
    max_running: int
    pool_tokens: float = math.inf
    fixed_tokens: int = 0  # a request's cache beyond its tokens: a recurrent state, or what its last page leaves empty
    mixes: bool = True
    chunks: bool = True
    evicts: bool = True


class Schedule(NamedTuple):
    """A position is a number of steps since the start. It has a fraction where a request arrives during a step."""

    steps: list[tuple[int, int, int]]  # prompt tokens, decoding requests, and the count of such steps in a row
    arrivals: list[float]  # each request's position
    first_tokens: list[int]
    ends: list[int]
    output_tokens: list[int]
    joins: list[bool]  # whether the request found others there
    idle_ms: float
    is_crowded: bool  # some request had to wait for room


def schedule(load: Load, limits: Limits, step_ms: StepMs = lambda tokens, decoding: 1.0) -> Schedule:
    """Run the load to its end. The same arguments always give the same result.

    Args:
        load: The requests and how they arrive.
        limits: Those of the engine. A request that exceeds them by itself runs alone.
        step_ms: The time of a step. Only a load with a rate needs it: otherwise requests arrive when others end.
    """
    prompts, outputs, due_ms = _draw(load)
    step_tokens, max_running, pool_tokens, fixed_tokens, mixes, chunks, evicts = limits
    count, concurrency = load.requests, load.concurrency
    last_sizes = [max(fixed_tokens + prompt, 1) + output - 1 for prompt, output in zip(prompts, outputs, strict=True)]
    to_prefill, left = list(prompts), [output - 1 for output in outputs]  # `left` are the tokens after that prefill
    to_prefill[0] += load.shared_tokens
    arrivals, first_tokens, ends, joins = [0.0] * count, [0] * count, [0] * count, [False] * count

    waiting: deque[int] = deque()
    on_the_way: deque[int] = deque()  # sent when another ended, and so too late for the next step
    running: dict[int, int] = {}  # in the order of admission: the number of the decode step that ends each
    endings: list[tuple[int, int]] = []
    steps: list[tuple[int, int, int]] = []
    sent = done = held = unread = decoded = position = 0
    now_ms = idle_ms = 0.0
    ms, was_full, is_crowded = 1.0, concurrency < math.inf and not load.per_ms, False

    while done < count:
        if sent == done and due_ms[sent] > now_ms:
            idle_ms, now_ms = idle_ms + due_ms[sent] - now_ms, due_ms[sent]
        while sent < count and due_ms[sent] <= now_ms and sent - done < concurrency:
            arrivals[sent] = position if was_full else position - (now_ms - due_ms[sent]) / ms
            joins[sent] = sent > done and (was_full or load.per_ms > 0)
            (on_the_way if was_full else waiting).append(sent)
            sent += 1
        was_full = sent - done >= concurrency
        if on_the_way and not (running or waiting):
            waiting.append(on_the_way.popleft())

        while evicts and held + len(running) - (unread > 0) > pool_tokens and len(running) > 1:
            request, ending = running.popitem()
            if ending == _PREFILLING:
                held, unread = held - last_sizes[request] + left[request], 0
            else:
                held -= last_sizes[request] - (ending - decoded)
                left[request] = ending - decoded - 1
                to_prefill[request] = prompts[request] + outputs[request] - 1 - left[request]
            waiting.appendleft(request)
            is_crowded = True

        decoding = len(running) - (unread > 0)
        budget = max(step_tokens - decoding, 1) if mixes else step_tokens
        prefilled = []
        if unread > budget:
            tokens, repeats = budget, (unread - 1) // budget
        else:
            tokens, repeats = unread, 1
            if unread:
                prefilled.append(next(reversed(running)))
                unread = 0
            while waiting and tokens < budget:
                request = waiting[0]
                size, needed = last_sizes[request] - left[request] * evicts, to_prefill[request]
                if running and (len(running) >= max_running or held + size + len(running) * evicts > pool_tokens):
                    is_crowded = True
                    break
                if tokens + needed > budget and tokens and not chunks:
                    break
                running[waiting.popleft()], held = _PREFILLING, held + size
                if tokens + needed > budget and chunks:
                    unread, tokens = needed + tokens, budget  # the whole step's tokens are taken off below
                else:
                    tokens += needed
                    prefilled.append(request)

        if tokens and not mixes:
            decoding = 0
        if decoding:
            while running.get(endings[0][1]) != endings[0][0]:  # that request was preempted
                heapq.heappop(endings)
            repeats = min(repeats, endings[0][0] - decoded) if tokens else endings[0][0] - decoded
            if evicts and held + decoding * repeats > pool_tokens and len(running) > 1:
                repeats = max(int((pool_tokens - held) // decoding), 1)
        ms = step_ms(tokens, decoding)
        if on_the_way:
            repeats = 1
            waiting += on_the_way
            on_the_way.clear()
        elif sent < count and not was_full and repeats > 1:
            repeats = max(min(repeats, math.ceil((due_ms[sent] - now_ms) / ms)), 1)

        steps.append((tokens, decoding, repeats))
        position, now_ms = position + repeats, now_ms + repeats * ms
        if unread:
            unread -= tokens * repeats
        if decoding:
            decoded, held = decoded + repeats, held + decoding * repeats * evicts
        for request in prefilled:
            first_tokens[request] = first_tokens[request] or position
            running[request] = decoded + left[request]
            heapq.heappush(endings, (decoded + left[request], request))
        while endings and endings[0][0] <= decoded:
            ending, request = heapq.heappop(endings)
            if running.get(request) == ending:
                del running[request]
                ends[request], held, done = position, held - last_sizes[request], done + 1
    return Schedule(steps, arrivals, first_tokens, ends, outputs, joins, idle_ms, is_crowded)


def _draw(load: Load) -> tuple[list[int], list[int], list[float]]:
    """Each request's prompt and output, and the time at which it is due. All three have exactly their means."""
    draw, count = random.Random(_SEED), load.requests

    def lengths(mean: int) -> list[int]:
        if not load.length_spread:
            return [mean] * count
        shares = [1 + load.length_spread * ((2 * index + 1) / count - 1) for index in range(count)]
        draw.shuffle(shares)
        return [max(round(mean * share), 1) for share in shares]

    prompts, outputs = lengths(load.prompt_tokens), lengths(load.output_tokens)
    if not load.per_ms:
        return prompts, outputs, [0.0] * count
    gaps = [draw.gammavariate(load.gap_variation**-2, 1) if load.gap_variation else 1 for _ in range(count)]
    due_ms, scale_ms = [0.0], count / load.per_ms / sum(gaps)
    for gap in gaps[1:]:
        due_ms.append(due_ms[-1] + gap * scale_ms)
    return prompts, outputs, due_ms
