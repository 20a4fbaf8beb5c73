"""Tables in plain text. Importing and running rich would take longer than the whole of some commands."""

from collections.abc import Container, Sequence

from gpucast.io.text import printable


def aligned(cells: Sequence[Sequence[str]], right: Container[str] = ()) -> str:
    """The first row holds the headings, and `right` names the columns that are flush right."""
    cells = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if heading in right else "<" for heading in cells[0]]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells)
