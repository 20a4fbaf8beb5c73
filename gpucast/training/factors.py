"""The one fit of everything that is learned on top of the frozen networks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucast.factors import TYPICAL, Factors, Origins
from gpucast.weights import Layout, Weights, initial_weights

# The line search tries far-off points, at which the equations would overflow.
_FARTHEST_LOG_MOVE = 12

Loss = Callable[[dict[str, Tensor]], Tensor]


class Fitted(NamedTuple):
    factors: Factors
    weights: dict[str, np.ndarray]  # those of the layout


def fit(
    factors: Factors,
    origins: Sequence[Origins],
    loss: Loss,
    *,
    free: Iterable[str] | None = None,
    layout: Layout | None = None,
    weights: Weights | None = None,
    freedom: float = math.inf,
    iterations: int = 150,
    dtype: torch.dtype = torch.float64,
) -> Fitted:
    """Find the most probable terms of some origins, and the most probable values of any further weights.

    Args:
        factors: The table with its terms so far. A free origin starts from its term, and any other keeps it.
        origins: The origins of each row.
        loss: The negative log-likelihood of the rows. It is given each factor by name, with a value for each row, and
            each weight of `layout` by name.
        free: The origins to fit. By default these are the typical one and all that the rows have.
        layout: Further weights, such as dense layers. Each has a normal prior about its `start`, and none if its
            `spread` is infinite.
        weights: The values that those weights start from. By default they are `initial_weights(layout)`.
        freedom: The degrees of freedom of a Student's t prior on all terms but the typical one. With few, one
            origin's fault does not drag the typical value after it. By default the prior is normal.
        iterations: The most iterations of L-BFGS.
        dtype: The type of the tensors that `loss` is given.
    """

    def tensor(values: object) -> Tensor:
        return torch.tensor(np.array(values, float), dtype=dtype)

    table, layout = factors.table, layout or {}
    distinct = {own: row for row, own in enumerate(dict.fromkeys(origins))}
    names = sorted({TYPICAL}.union(*distinct) if free is None else set(free))
    names = [name for name in names if any(factor.spread_of(name) for factor in table.values())]
    shape = len(names), len(table)
    spreads = tensor([[factor.spread_of(name) for factor in table.values()] for name in names]).reshape(shape)
    terms = tensor([[factors.terms.get(name, {}).get(each, 0) for each in table] for name in names]).reshape(shape)
    applies = tensor([[name == TYPICAL or name in own for name in names] for own in distinct])
    applies = applies.reshape(len(distinct), len(names))
    fixed = tensor(factors.without(set(names).__contains__).log_values(list(distinct)))
    row_of = torch.tensor([distinct[own] for own in origins], dtype=torch.long)
    is_typical = torch.tensor([name == TYPICAL for name in names], dtype=torch.bool)

    # The terms are sought in units of their spreads, in which all are about as stiff.
    scores = torch.where(spreads > 0, terms / spreads, 0).requires_grad_()
    start = initial_weights(layout) if weights is None else weights
    moving = {name: tensor(start[name]).requires_grad_() for name in layout}
    priors = {name: (tensor(weight.start), tensor(weight.spread)) for name, weight in layout.items()}
    optimizer = torch.optim.LBFGS(
        [scores, *moving.values()], max_iter=iterations, history_size=30, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        moves = (applies @ (scores * spreads)).clip(-_FARTHEST_LOG_MOVE, _FARTHEST_LOG_MOVE)
        values = (fixed + moves).exp().T.index_select(1, row_of)
        total = loss(dict(zip(table, values, strict=True)) | moving)
        total = total + student(scores[is_typical]).sum() + student(scores[~is_typical], freedom).sum()
        total = total + sum(student((moving[name] - mean) / spread).sum() for name, (mean, spread) in priors.items())
        total.backward()
        return total

    optimizer.step(closure)
    found = {
        name: {each: value for each, value in zip(table, row, strict=True) if value}
        for name, row in zip(names, (scores.detach() * spreads).double().numpy().round(4).tolist(), strict=True)
    }
    return Fitted(
        replace(factors, terms={**factors.terms, **found}),
        {name: own.detach().float().numpy() for name, own in moving.items()},
    )


def student(deviations: Tensor, freedom: float = math.inf) -> Tensor:
    """Return the negative log-density of Student's t, up to a constant. With infinite freedom it is the normal one."""
    if freedom == math.inf:
        return deviations**2 / 2
    return (freedom + 1) / 2 * torch.log1p(deviations**2 / freedom)
