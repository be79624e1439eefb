"""A self-contained HTML page, built from blocks. Private blocks stay out of the shareable version."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import jinja2
import pandas as pd
from PIL import Image

from bodhi_exp.reporting.tables import format_value

MAX_ROWS = 200


@dataclass(frozen=True)
class Text:
    heading: str
    paragraphs: Sequence[str] = ()
    bullets: Sequence[str] = ()
    private: bool = False


@dataclass(frozen=True)
class Table:
    """Also written as `NAME.csv`. One without a heading is only that file."""

    name: str
    heading: str
    frame: pd.DataFrame
    caption: str = ""
    private: bool = False


@dataclass(frozen=True)
class Chart:
    """Also written as `NAME.png`."""

    name: str
    heading: str
    png: bytes
    caption: str = ""
    private: bool = False


@dataclass(frozen=True)
class Gallery:
    """Captioned pictures. Always private."""

    heading: str
    pictures: Sequence[tuple[str, Image.Image]]
    caption: str = ""
    columns: int = 4

    @property
    def private(self) -> bool:
        return True


Block = Text | Table | Chart | Gallery


@dataclass(frozen=True)
class Page:
    """The title and the lead are shared, so they hold no file name or question.

    Args:
        texts: Further files that are safe to share, by name.
        shared: Stands in for this page in `summary.html`, if even its public blocks name a file.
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
    environment.filters.update(data_uri=_data_uri, value=format_value)
    return environment.get_template("page.html")


def render_page(page: Page, *, private: bool) -> str:
    """Return the page as HTML, with its private blocks or without them."""
    blocks = [
        (type(block).__name__, block)
        for block in page.blocks
        if block.heading and (private or not block.private)
    ]
    holds_private = any(block.private for _, block in blocks)
    return _template().render(page=page, blocks=blocks, holds_private=holds_private, max_rows=MAX_ROWS)
