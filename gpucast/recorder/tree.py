"""Where time goes: a tree of parts whose children add up to their parent, each with the resource that limits it.

A recorded run and a predicted step are both told this way, after GradeML (Hegeman et al., 2021).
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_LEVELS = 1000


@dataclass(kw_only=True, slots=True)
class Part:
    name: str
    seconds: float
    limit: str = ""  # empty where no resource applies
    children: Sequence["Part"] = ()
    figures: dict[str, Any] = field(default_factory=dict)  # the other columns of its row, by field name
    filler: bool = False  # a row that only makes its siblings add up

    def walk(self, depth: int | None = None) -> Iterator[tuple[str, "Part"]]:
        """The parts below this one, parents first, each with its path: the names joined by "/"."""
        return ((path, part) for path, part, _ in self.levels(depth))

    def levels(self, depth: int | None, prefix: str = "", level: int = 1) -> Iterator[tuple[str, "Part", int]]:
        """Yield what `walk` does, with each part's level below this one."""
        if depth is None or level <= depth:
            for child in self.children:
                yield prefix + child.name, child, level
                yield from child.levels(depth, f"{prefix}{child.name}/", level + 1)


def parent_of(name: str, children: Sequence[Part], **figures: Any) -> Part:
    """The sum of `children`. Its limit is the one under which its leaves spend the most time."""
    part = Part(name=name, seconds=sum(child.seconds for child in children), children=children, figures=figures)
    by_limit = _seconds_by_limit(part)
    part.limit = max(by_limit, key=by_limit.__getitem__, default="")
    return part


def _seconds_by_limit(part: Part) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    waiting = [part]
    while waiting:
        current = waiting.pop()
        waiting += current.children
        if current.limit and not current.children:
            totals[current.limit] += current.seconds
    return dict(totals)


def shown_children(part: Part, most: int) -> Sequence[Part]:
    """The children in their order, with the shortest folded into one row if there are more than `most`."""
    if len(part.children) <= most:
        return part.children
    longest = {id(child) for child in sorted(part.children, key=lambda child: -abs(child.seconds))[: most - 1]}
    rest = [child for child in part.children if id(child) not in longest]
    folded = parent_of(f"({len(rest):,} more)", rest)
    folded.children, folded.filler = (), True
    return [*(child for child in part.children if id(child) in longest), folded]
