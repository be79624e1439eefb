"""A self-contained HTML page, built from blocks. Private blocks stay out of the shareable version."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import ClassVar, Literal

import jinja2
import pandas as pd
from PIL import Image

from bodhi_exp.reporting.tables import format_value
from bodhi_exp.reporting.words import capital, quantity

MAX_ROWS = 200
_WIDE = 1500  # pixels; a figure for one column of a paper has about 1,000


@dataclass(frozen=True)
class Text:
    """A section of paragraphs and then bullet points. One that `starts_part` is printed on a new page."""

    heading: str
    paragraphs: Sequence[str] = ()
    bullets: Sequence[str] = ()
    private: bool = False
    starts_part: bool = False


@dataclass(frozen=True)
class Table:
    """A table on the page, which is also written as `NAME.csv`. One without a heading is only that file.

    Args:
        headers: What the page shows in place of the columns' keys. By default, the keys' usual words.
        hidden: The columns that only the file has.
    """

    name: str
    heading: str
    frame: pd.DataFrame
    caption: str = ""
    private: bool = False
    headers: Sequence[str] = ()
    hidden: Sequence[str] = ()

    @property
    def shown(self) -> pd.DataFrame:
        """The columns that the page has."""
        return self.frame.drop(columns=list(self.hidden))


@dataclass(frozen=True)
class Chart:
    """A figure on the page, which is also written as `NAME.png`, `NAME.pdf` and `NAME.svg`."""

    name: str
    heading: str
    drawing: Mapping[str, bytes]
    caption: str = ""
    private: bool = False

    @property
    def pixels(self) -> int:
        """The PNG's width."""
        return Image.open(io.BytesIO(self.drawing["png"])).width

    @property
    def wide(self) -> bool:
        """Whether it needs more than half of the page's width to be legible."""
        return self.pixels > _WIDE


@dataclass(frozen=True)
class Gallery:
    """Captioned pictures. Always private."""

    heading: str
    pictures: Sequence[tuple[str, Image.Image]]
    caption: str = ""
    columns: int = 4

    private: ClassVar[bool] = True


@dataclass(frozen=True)
class LinkList:
    """Names, each with a relative path if it has one, and a sentence. The shareable version has no paths."""

    heading: str
    items: Sequence[tuple[str, Path | None, str]]
    caption: str = ""
    private: bool = False


Block = Text | Table | Chart | Gallery | LinkList


@dataclass(frozen=True)
class Page:
    """A report: a title, its opening sentences and its blocks.

    The title and the lead are in the shareable version too, so they must hold no file name or question.

    Args:
        texts: Further files that are safe to share, by name.
        shared: Stands in for this page in `summary.html`, if even its public blocks name a file.
            None of this page's tables, charts and texts is then safe to share.
    """

    title: str
    lead: Sequence[str]
    blocks: Sequence[Block] = ()
    tone: Literal["good", "bad", "unsure", "neutral"] = "neutral"
    texts: Mapping[str, str] = field(default_factory=dict)
    shared: "Page | None" = None


def _data_uri(picture: bytes | Image.Image) -> str:
    if isinstance(picture, bytes):
        return "data:image/png;base64," + base64.b64encode(picture).decode()
    buffer = io.BytesIO()
    picture.convert("RGB").save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bodhi_exp.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        data_uri=_data_uri, value=format_value, words=lambda key: capital(quantity(str(key)).words)
    )
    return environment.get_template("page.html")


def render_page(page: Page, *, private: bool, whole: bool = True) -> str:
    """Return the page as HTML, with its private blocks or without them. `whole` makes it a document."""
    on_page = (block for block in page.blocks if block.heading or isinstance(block, Gallery))
    shown = [block for block in on_page if private or not block.private]
    # Blocks of one kind are grouped, so that charts stand side by side.
    runs = [(kind.__name__, list(blocks)) for kind, blocks in groupby(shown, type)]
    holds_private = any(block.private for block in shown)
    return _template().render(
        whole=whole, page=page, runs=runs, private=private, holds_private=holds_private, max_rows=MAX_ROWS
    )


def render_fragment(page: Page) -> str:
    """Return the page for a notebook. Its styles reach nothing outside it."""
    return render_page(page, private=True, whole=False)
