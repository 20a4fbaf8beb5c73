"""Tables in plain text. Importing and running rich would take longer than the whole of some commands."""

from collections.abc import Container, Sequence

from gpucast.io.text import printable


def aligned(cells: Sequence[Sequence[str]], right: Container[str | int] = ()) -> str:
    """The first row holds the headings, and `right` names or numbers the columns that are flush right."""
    cells = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if heading in right or index in right else "<" for index, heading in enumerate(cells[0])]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells)
