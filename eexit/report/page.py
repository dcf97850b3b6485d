"""A self-contained HTML page from plain blocks and plots.

Every text is escaped, and the page fetches nothing.
"""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import jinja2
import matplotlib
from matplotlib.figure import Figure

Tone = Literal["plain", "note", "good", "warning"]


@dataclass(frozen=True)
class Heading:
    text: str
    level: Literal[2, 3] = 2


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Tiles:
    """A few headline figures."""

    items: Sequence[tuple[str, str]]
    """Each figure, and what it is."""


@dataclass(frozen=True)
class Bar:
    """A table cell that draws a share from 0 to 1 beside its text."""

    share: float
    text: str
    interval: tuple[float, float] | None = None
    """If given, the share is drawn as a point within it."""
    mark: float | None = None
    """A target to draw a line at."""


@dataclass(frozen=True)
class Picture:
    """An image, as a block or a table cell. `eexit.report.page.picture` makes one from a figure."""

    uri: str
    """A data: URI."""
    description: str


Cell = str | Bar | Picture


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    """With none, each row's first cell is its heading."""
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Folded:
    """Blocks that are hidden until the reader asks for them."""

    summary: str
    blocks: Sequence["Block"]


Block = Heading | Paragraph | Bullets | Tiles | Table | Picture | Folded


FLAG = re.compile(r"(?<!\S)(--[a-z]\w*(?:\.\w+)*(?: (?:[a-z]+_[a-z]+|auto|true|\d(?:\.\d+)?)\b)?)")
"""A flag with any value. A browser would break the line after its dashes."""


@cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eexit.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "split_at_flags": FLAG.split,
        "percent": lambda share: f"{100 * min(1, max(0, share)):.1f}%",
    }
    return environment.get_template("page.html.jinja")


def render(title: str, blocks: Iterable[Block]) -> str:
    return template().render(title=title, blocks=list(blocks)) + "\n"


COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
MARKERS = "os^DvPX*"
STYLE: Any = {
    "axes.prop_cycle": matplotlib.cycler(color=COLOURS),  # type: ignore[attr-defined]
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # The browser sets the text, so a name in any script shows.
    "svg.hashsalt": "eexit",
    "text.parse_math": False,  # A name with two dollar signs stays text.
    "text.usetex": False,
}


@contextmanager
def plotting(width: float = 7.5, height: float = 3.8) -> Iterator[Figure]:
    """A new figure, sized in inches. Draw on it, and save it, inside the block."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained")


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def picture(figure: Figure, description: str) -> Picture:
    return Picture(f"data:image/svg+xml;base64,{base64.b64encode(as_svg(figure)).decode()}", description)
