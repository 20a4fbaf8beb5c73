"""What an importer is."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.models.recipe import Recipe

ZOO_PREFIX = "gpucast.models.zoo:"

# What was timed: steps of whole models, training steps of language models under frameworks such as Megatron,
# generated tokens, single operators, or exchanges between GPUs. The one-GPU network learns from steps and operators.
Holds = Literal["steps", "language-training", "generation", "operators", "collectives"]


@dataclass(frozen=True, slots=True)
class LeftOut:
    """Rows of a source that were not kept. Those with the same reason are counted together."""

    reason: str
    rows: int = 1


# What an importer yields: one row, many rows as columns (see `gpucast.dataset.columns`), or a count of rows left out.
Rows = Iterable[Measurement | pa.Table | LeftOut]


@dataclass(frozen=True, kw_only=True, slots=True)
class Source:
    """Published timings of one kind. Every `Source` in a module of `gpucast.dataset.sources` is found by itself.

    Attributes:
        name: What `--data` and `gpucast fetch` call it. Sources that share a name are chosen together.
        repositories: Where its pinned files are: "owner/repo", or "owner/repo:GLOB" for only some of them.
        read: The importer, which gets those files. It may leave a measurement's `architecture` and `family` empty.
        holds: What was timed.
    """

    name: str
    repositories: tuple[str, ...]
    read: Callable[[list[PinnedFile]], Rows]
    holds: Holds = "steps"

    @property
    def title(self) -> str:
        """The title differs for every source, where several may share a name."""
        return self.name if self.holds == "steps" else f"{self.name} {self.holds}"


def zoo_recipe(factory: str, **arguments: float) -> Recipe:
    """One of the models in `gpucast.models.zoo`, with its arguments."""
    return Recipe(model=ZOO_PREFIX + factory, config=json.dumps(arguments, sort_keys=True))


def operator_recipe(operator: str, **config: Any) -> Recipe:
    """Return the recipe of an operator of `gpucast.capture.ops.one_node` with these arguments."""
    return Recipe(model=f"op:{operator}", config=json.dumps(config, sort_keys=True))
