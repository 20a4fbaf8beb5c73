"""Self-contained HTML pages: the template environment, and figures as inline pictures."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

from gpucast.forecast.phrases import figure_text, limit_text, share_text
from gpucast.io.text import printable

COLOURS = ("#2f6fb7", "#e08a1e", "#3a9a5c", "#c4453c", "#8a63b8", "#2aa1a8", "#a8743f", "#7d8590")
_BLUE, _ORANGE, _GREEN, _RED, _PURPLE, _, _BROWN, _GREY = COLOURS
LIMIT_COLOURS = {
    **{"compute": _BLUE, "memory": _ORANGE, "launch": _GREY, "link": _PURPLE, "input": _BROWN},
    **{"cpu": _BLUE, "disk": _RED, "gpu": _GREEN, "network": _PURPLE, "wait": _GREY},
}

_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "svg.hashsalt": "gpucast",  # the same figure gives the same bytes
    "text.parse_math": False,  # a "$" in a user's name is no formula
}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("gpucast.report"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(figure=figure_text, limit=limit_text, share=share_text)


def render_page(template: str, **context: object) -> str:
    """Fill a file of report/templates/, which extends base.html. Every value is escaped."""
    return _ENVIRONMENT.get_template(template).render(context)


@contextmanager
def new_figure(width_in: float = 5.0, height_in: float = 3.4) -> Iterator[Figure]:
    """A figure in the pages' style. Draw it and call `inline_figure` inside the block, where the style holds."""
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(width_in, height_in), layout="constrained")


def figure_bytes(figure: Figure, suffix: str) -> bytes:
    """The figure as the file that a name ending in `suffix` would hold."""
    picture, kind = io.BytesIO(), suffix[1:].lower()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside a figure have the names in full
        figure.savefig(
            picture, format=kind, dpi=130, metadata={"Date": None, "Creator": None} if kind == "svg" else None
        )
    return picture.getvalue()


def inline_figure(figure: Figure, description: str) -> Markup:
    """Return an <img> that holds the figure as SVG. Unlike inline SVG, it cannot clash with ids or run code."""
    encoded = base64.b64encode(figure_bytes(figure, ".svg")).decode()
    return Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">').format(description, encoded)
