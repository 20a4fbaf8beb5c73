"""Positive constants with priors, and the terms by which measured runs have moved them.

    log(value) = log(prior) + the sum of the terms of the question's origins

An origin is a name that starts with its kind, such as `engine/vllm`, `source/argonne` or `calibration/L4/vllm`. Every
question also has the origin `typical`. A user's question has no source, so it gets what the sources share.
`gpucast.training.factors.fit` learns the terms.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

TYPICAL = "typical"
_LARGEST_TERM = 50

Origins = tuple[str, ...]


class Factor(NamedTuple):
    """A positive number with a log-normal prior. A spread is the standard deviation of a term, and 0 fixes it."""

    prior: float
    spread: float = 0.0  # of the typical value about the prior
    origins: Mapping[str, float] = {}  # the spread of one origin's term, by the kind of origin
    priors: Mapping[str, float] = {}  # for the origins that are known to differ before any measurement

    def spread_of(self, origin: str) -> float:
        return self.spread if origin == TYPICAL else self.origins.get(kind_of(origin), 0.0)


def kind_of(origin: str) -> str:
    return origin.partition("/")[0]


@dataclass(frozen=True)
class Factors:
    """A table of factors with what a fit has learned of them. A checkpoint stores only `terms`.

    Args:
        table: The factors by name.
        terms: For each origin, the logarithm by which it moves each factor. A missing one is zero, so a factor or an
            origin can be added without a new version of the checkpoint.
    """

    table: Mapping[str, Factor]
    terms: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for origin, term in self.terms.items():
            for name, value in term.items():
                if name not in self.table or not abs(value) < _LARGEST_TERM:
                    raise ValueError(f"it has {name} = {value} for {origin}, which this gpucast cannot use.")

    def values(self, origins: Sequence[Origins]) -> dict[str, np.ndarray]:
        """Return each factor's value for each question, given the origins of each question."""
        return dict(zip(self.table, np.exp(self.log_values(origins)).T, strict=True))

    def value_of(self, *origins: str) -> dict[str, float]:
        """Return each factor's value for one question. Without origins, these are the typical values."""
        return dict(zip(self.table, np.exp(self._log_value(origins)).tolist(), strict=True))

    def log_values(self, origins: Sequence[Origins]) -> np.ndarray:
        """Return the logarithms as an array of shape [questions, factors]."""
        rows = {own: row for row, own in enumerate(dict.fromkeys(origins))}
        distinct = np.reshape(list(map(self._log_value, rows)), (len(rows), len(self.table)))
        return distinct[[rows[own] for own in origins]]

    def without(self, unwanted: Callable[[str], bool]) -> "Factors":
        """Return a copy that lacks the terms of the origins for which `unwanted` is true."""
        return replace(self, terms={origin: term for origin, term in self.terms.items() if not unwanted(origin)})

    def with_values(self, values: Mapping[str, float], *origins: str) -> "Factors":
        """Return a copy in which a question with these origins has these values. Only the last origin's term moves."""
        now, term = self.value_of(*origins), dict(self.terms.get(origins[-1], {}))
        for name, value in values.items():
            term[name] = term.get(name, 0.0) + math.log(value / now[name])
        return replace(self, terms={**self.terms, origins[-1]: term})

    def _log_value(self, origins: Origins) -> np.ndarray:
        applied = dict.fromkeys((TYPICAL, *origins))
        return sum((self._shifts[own] for own in applied if own in self._shifts), self._log_priors)

    @cached_property
    def _log_priors(self) -> np.ndarray:
        return np.log([factor.prior for factor in self.table.values()])

    @cached_property
    def _shifts(self) -> dict[str, np.ndarray]:
        """Each origin moves the logarithms by its term, and by any prior of its own."""
        shifts = {origin: np.array([term.get(name, 0.0) for name in self.table]) for origin, term in self.terms.items()}
        for column, factor in enumerate(self.table.values()):
            for origin, prior in factor.priors.items():
                shifts.setdefault(origin, np.zeros(len(self.table)))[column] += math.log(prior / factor.prior)
        return shifts
