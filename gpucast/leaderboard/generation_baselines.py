"""Baselines for generated tokens: a bandwidth roofline, the same with fitted terms, and boosted trees on top of that.

At a rate, each is a queueing formula.
Each takes the training rows, and gives a function from rows to their TIMES, of shape [3, rows]. The trees
add a fourth row for the energy, where any was measured.
"""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from gpucast.dataset.measurement import Measurement
from gpucast.leaderboard.generation_work import work_table
from gpucast.leaderboard.trees import small_trees
from gpucast.serving.head import TIMES

Predict = Callable[[list[Measurement]], np.ndarray]
_OnTable = Callable[[pd.DataFrame], np.ndarray]

# Where the fit starts: multiples of nominal times, fixed costs in milliseconds, and the memory that holds no cache.
_DEVICE_TERMS = {"weights": 1.2, "cache": 1.3, "queries": 2.0, "compute": 1.5, "prefill": 1.5, "prefill_attention": 2.0}
_LINK_TERMS = {"sending": 1.5, "exchange": 0.01}
_HOST_TERMS = {"request": 0.02, "host_layer": 0.1, "prefill_layer": 0.4}
_TERMS = _DEVICE_TERMS | _LINK_TERMS | _HOST_TERMS | {"layer": 0.04, "waiting": 1.0, "reserve": 0.1}
# The terms that each of these columns moves, and the weight of the penalty on that.
_GROUPS = {
    "engine": (_TERMS, 0.3),
    "release": (_TERMS, 3.0),
    "replay": (("layer", "host_layer", "prefill_layer"), 0.1),
    "kernels": (("weights", "compute", "prefill", "layer", "host_layer"), 1.0),
    "attention": (("cache", "queries", "prefill_attention"), 1.0),
    "experts": (("weights", "compute", "prefill", "layer", "host_layer"), 1.0),
    "gpu": (("weights", "prefill", "layer", *_LINK_TERMS), 3.0),
    "system": (("weights", "exchange", *_HOST_TERMS), 1.0),
}
_PRIOR_WEIGHT = 4.0
_LEAST_CACHE_SHARE = 0.02
_ROUNDS_OF_LITTLES_LAW = 6
_MOST_BUSY = 0.95
_ITERATIONS = 200
_HUBER_LOG_ERROR = 0.05
_FIRST_TOKEN_WEIGHT = 0.2  # where another time is the one that is scored


def fit_roofline(train: list[Measurement]) -> Predict:
    """A step reads its weights and the cache, or does its arithmetic, at the nominal rate. Nothing is fitted."""

    def times(table: pd.DataFrame) -> np.ndarray:
        work = _columns(table)
        prompt_ms = work.prefill_compute_ms + work.prefill_attention_ms

        def decode_ms(running: Tensor) -> Tensor:
            return torch.maximum(work.weights_ms + running * work.cache_ms, running * work.compute_ms)

        running, prompts, is_full = _running(work, _TERMS["reserve"], decode_ms, prompt_ms)
        step_ms, prefill_ms = decode_ms(running), torch.maximum(work.prefill_weights_ms, prompts * prompt_ms)
        return _requests_ms(work, running, is_full, step_ms, prefill_ms, prompt_ms, step_ms).numpy()

    return _on_rows(times)


def fit_fitted_roofline(train: list[Measurement]) -> Predict:
    """Each roof gets an efficiency, beside fixed costs and the host's time. They vary by engine, GPU and so on."""
    table = work_table(train)
    return _on_rows(_fit_terms(table, *_targets(train, table)))


def fit_trees(train: list[Measurement]) -> Predict:
    """The trees predict the log of each time over the fitted roofline's."""
    table = work_table(train)
    log_ms, weights = _targets(train, table)
    base_ms = _fit_terms(table, log_ms, weights)
    names = {name: pd.Index(table[name].unique()) for name in ("source", *_GROUPS)}

    def features(rows: pd.DataFrame, times_ms: np.ndarray) -> np.ndarray:
        """Each time has a row. Nominal times become shares of a token, which carry over between models and GPUs."""
        numbers = rows.drop(columns=list(names)).astype(float)
        shares = numbers.filter(like="_ms").div(times_ms[1], axis=0)
        per_request = shares.columns.drop(["weights_ms", "prefill_weights_ms"])
        shares[per_request] = shares[per_request].mul(numbers["batch"], axis=0)
        codes = [known.get_indexer(rows[name]) for name, known in names.items()]
        others = (
            numbers.drop(columns=shares.columns),
            (numbers["memory"] - numbers["held"]) / numbers["batch"],
            times_ms.T,
        )
        own = np.column_stack([*codes, shares, *others, times_ms[0] / times_ms[2], times_ms[1] / numbers["layers"]])
        return np.concatenate([np.column_stack([own, np.full(len(rows), time)]) for time in range(len(TIMES))])

    fitted_ms, known = base_ms(table), weights.ravel() > 0
    target = (log_ms - np.log(fitted_ms)).ravel()
    booster = small_trees(features(table, fitted_ms)[known], target[known], weights.ravel()[known], len(names))

    def times(rows: pd.DataFrame) -> np.ndarray:
        times_ms = base_ms(rows)
        return times_ms * np.exp(booster.predict(features(rows, times_ms), num_threads=1)).reshape(times_ms.shape)

    def at_limit_j(rows: pd.DataFrame) -> np.ndarray:
        """A request's energy if the GPUs drew their limit, for the time that these trees give."""
        return (rows["power_limit_w"] * times(rows)[2] / 1000 / rows["batch"]).to_numpy()

    share = np.log(np.array([train[index].energy_j for index in table.index], float) / at_limit_j(table))
    if not (powered := ~np.isnan(share)).any():
        return _on_rows(times)
    own = features(table, fitted_ms)[: len(table)][powered]
    energy_trees = small_trees(own, share[powered], weights.sum(0)[powered], len(names))

    def with_energy(rows: pd.DataFrame) -> np.ndarray:
        log_share = energy_trees.predict(features(rows, base_ms(rows))[: len(rows)], num_threads=1)
        return np.vstack([times(rows), at_limit_j(rows) * np.exp(log_share)])

    return _on_rows(with_energy)


def _on_rows(answer: _OnTable) -> Predict:
    def predict(rows: list[Measurement]) -> np.ndarray:
        table = work_table(rows)
        found = answer(table) if len(table) else np.zeros((len(TIMES), 0))
        whole = np.full((len(found), len(rows)), np.nan)
        whole[:, table.index] = found
        return whole

    return predict


def _targets(rows: list[Measurement], table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the log of each time, and its weight, which is 0 where it was not measured. Small sources weigh more."""
    times_ms = np.array([[getattr(rows[index], name) for index in table.index] for name in TIMES], float)
    first, token, latency = ~np.isnan(times_ms)
    balance = table.groupby("source")["batch"].transform("size").to_numpy(float) ** -0.5
    weights = np.array([first * _FIRST_TOKEN_WEIGHT, token, latency & ~token]) * balance / balance.mean()
    return np.log(np.nan_to_num(times_ms, nan=1.0)), weights


def _fit_terms(table: pd.DataFrame, log_ms: np.ndarray, weights: np.ndarray) -> _OnTable:
    names = [(group, name) for group in _GROUPS for name in table[group].unique()]
    # A group with many rows moves in smaller steps, without which the fit would take thousands.
    scale = torch.tensor([len(table), *((table[group] == name).sum() for group, name in names)]).add(10).rsqrt()
    penalty = _PRIOR_WEIGHT * torch.tensor([0.1, *(_GROUPS[group][1] for group, _ in names)])
    moved = [_TERMS, *(_GROUPS[group][0] for group, _ in names)]
    mask = torch.tensor([[term in own for term in _TERMS] for own in moved])
    start, moves = torch.tensor(list(_TERMS.values())), torch.zeros(mask.shape, requires_grad=True)

    def prepared(rows: pd.DataFrame) -> Callable[[], Tensor]:
        members = np.column_stack([np.ones(len(rows)), *(rows[group] == name for group, name in names)])
        work, scaled = _columns(rows), torch.tensor(members).float() * scale
        return lambda: _fitted_ms(work, start * (scaled @ (mask * moves)).clamp(-8, 8).exp())

    times_ms, target, weight = prepared(table), torch.tensor(log_ms).float(), torch.tensor(weights).float()
    optimizer = torch.optim.LBFGS([moves], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        errors = F.smooth_l1_loss(times_ms().log(), target, reduction="none", beta=_HUBER_LOG_ERROR)
        total = (weight * errors).sum() + (penalty * scale**2) @ moves.square().sum(1)
        total.backward()
        return total

    optimizer.step(loss)
    return lambda rows: prepared(rows)().detach().numpy()


def _columns(table: pd.DataFrame) -> SimpleNamespace:
    numbers = table.select_dtypes(["number", "bool"])
    return SimpleNamespace(**{name: torch.tensor(column.to_numpy(np.float32)) for name, column in numbers.items()})


def _running(
    work: SimpleNamespace, reserve: Tensor | float, decode_ms: Callable[[Tensor], Tensor], prompt_ms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Count the requests that run at once and the prompts of one prefill, and say whether the cache is full."""
    # A run that was measured had room for some, if need be with a larger share of the memory than is usual.
    room = torch.maximum(work.memory * (1 - reserve) - work.held, _LEAST_CACHE_SHARE * work.memory).clamp(min=1)
    running = torch.where(work.queues > 0, torch.minimum(work.batch, room), work.batch)
    for _ in range(_ROUNDS_OF_LITTLES_LAW):
        request_ms = work.output_tokens * decode_ms(running) + (running - 1) * prompt_ms
        running = torch.where(work.per_ms > 0, torch.minimum(1 + work.per_ms * request_ms, room), running)
    return running, torch.where(work.steady > 0, 1, running), running >= room


def _fitted_ms(work: SimpleNamespace, terms: Tensor) -> Tensor:
    of = SimpleNamespace(**dict(zip(_TERMS, terms.T, strict=True)))

    def slower(first_ms: Tensor, second_ms: Tensor, power: int) -> Tensor:
        return (torch.logaddexp(power * first_ms.log(), power * second_ms.log()) / power).exp()

    request_ms = of.cache * work.cache_ms + of.queries * work.queries_ms + of.sending * work.sending_ms
    fixed_ms = of.layer * work.layers + of.exchange * work.exchanges

    def decode_ms(running: Tensor) -> Tensor:
        matmuls_ms = slower(of.weights * work.weights_ms, running * of.compute * work.compute_ms, 2)
        device_ms = matmuls_ms + running * request_ms + fixed_ms
        return slower(device_ms, of.host_layer * work.layers, 6) + running * of.request

    prompt_ms = of.prefill * work.prefill_compute_ms + of.prefill_attention * work.prefill_attention_ms
    prompt_ms = prompt_ms + of.sending * work.prefill_sending_ms
    running, prompts, is_full = _running(work, of.reserve, decode_ms, prompt_ms)
    step_ms = decode_ms(running)
    least_ms = slower(of.weights * work.prefill_weights_ms + fixed_ms, of.prefill_layer * work.layers, 6)
    prefill_ms = slower(least_ms, prompts * prompt_ms, 2)
    waiting_ms = of.waiting * (step_ms + prompt_ms) * running.log()
    return _requests_ms(work, running, is_full, step_ms, prefill_ms, prompt_ms, waiting_ms)


def _requests_ms(
    work: SimpleNamespace,
    running: Tensor,
    is_full: Tensor,
    step_ms: Tensor,
    prefill_ms: Tensor,
    prompt_ms: Tensor,
    waiting_ms: Tensor,
) -> Tensor:
    """Compose TIMES from the times of a decode step, the prefill, one prompt within it, and a new request's wait."""
    interrupted = work.steady * (1 - work.median_gap)
    token_ms = step_ms + interrupted * (running - 1) * prompt_ms / work.output_tokens
    decoding_ms = (work.output_tokens - 1) * token_ms
    own_ms = prefill_ms + work.steady * waiting_ms
    # Requests for which the cache has no room wait for others to end.
    queued_ms = (work.batch / running - 1) * (own_ms + decoding_ms)
    # At a rate, prompts queue by Kingman's formula. Beyond the capacity, a request also waits for half the backlog.
    busy = (work.per_ms * prompt_ms).clamp(max=_MOST_BUSY)
    backlog_ms = work.sent / 2 * (decoding_ms / running - 1 / work.per_ms.clamp(min=1e-9)).clamp(min=0)
    at_rate_ms = busy / (1 - busy) * work.gap_variation**2 / 2 * prompt_ms + is_full * backlog_ms
    queued_ms = torch.where(work.per_ms > 0, at_rate_ms, queued_ms)
    return torch.stack([own_ms + work.steady * queued_ms, token_ms, own_ms + decoding_ms + queued_ms])
