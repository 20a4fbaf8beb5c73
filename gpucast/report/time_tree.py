"""A tree of time, as a table for the terminal and as rows for a page."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from gpucast.forecast.phrases import limit_text
from gpucast.io.text import printable
from gpucast.recorder.tree import Part, shown_children

TreeColumns = Mapping[str, Callable[[Part], str]]

_MOST_CHILDREN = 30
_MOST_PAGE_ROWS = 5000
_NAME_CELLS = 48


@dataclass(frozen=True, kw_only=True)
class TreeRow:
    name: str
    cells: list[str]
    share: float
    limit: str
    note: str
    children: list["TreeRow"]


def tree_rows(
    root: Part, columns: TreeColumns, depth: int | None = None, note: Callable[[Part], str] = lambda part: ""
) -> TreeRow:
    """The tree as text, without the rows that are too many or too small to be read."""

    def row(part: Part, levels: int) -> TreeRow:
        children = shown_children(part, _MOST_CHILDREN) if levels else ()
        children = [child for child in children if not child.filler or abs(child.seconds) >= root.seconds / 2000]
        return TreeRow(
            name=printable(part.name),
            cells=[cell(part) for cell in columns.values()],
            share=part.seconds / root.seconds if root.seconds else 0.0,
            limit=part.limit,
            note=printable(note(part)),
            children=[row(child, levels - 1) for child in children],
        )

    return row(root, _readable_depth(root) if depth is None else depth)


def tree_table(root: TreeRow, columns: TreeColumns) -> str:
    def lines(row: TreeRow, level: int) -> Iterator[list[str]]:
        name = "  " * level + row.name
        name = name if cell_len(name) <= _NAME_CELLS else set_cell_size(name, _NAME_CELLS - 3) + "..."
        yield [name, f"{row.share:.1%}", *row.cells, f"{limit_text(row.limit):<7}  {row.note}"]
        for child in row.children:
            yield from lines(child, level + 1)

    table = [["path", "share", *columns, "limit"], *lines(root, 0)]
    name_width, *widths, _ = (max(map(cell_len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([set_cell_size(name, name_width), *map(str.rjust, cells, widths), last]).rstrip()
        for name, *cells, last in table
    )


def amount(value: float | None) -> str:
    """Return the value in three digits with a decimal prefix, or nothing for zero."""
    if not value:
        return ""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g}{prefix}"


def _readable_depth(root: Part) -> int:
    depth, rows, level = 0, 0, [root]
    while level and rows <= _MOST_PAGE_ROWS:
        level = [child for part in level for child in shown_children(part, _MOST_CHILDREN)]
        depth, rows = depth + 1, rows + len(level)
    return depth - 1
