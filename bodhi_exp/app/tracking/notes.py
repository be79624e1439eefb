"""A run's description, which the dashboard shows first. Like every tag it holds no file name or question."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bodhi_exp.reporting.page import Chart, Page
from bodhi_exp.reporting.tables import markdown_text, to_markdown
from bodhi_exp.reporting.words import capital, quantity

_SENTENCES, _CHARTS = 4, 12  # a tag holds 5,000 characters


def _opening(page: Page) -> list[str]:
    return [f"**{markdown_text(page.title)}**", *map(markdown_text, page.lead[:_SENTENCES])]


def run_note(page: Page, headline: Mapping[str, Any]) -> str:
    """Return a run's verdict or title, and its main figures."""
    numbers = {
        capital(quantity(name).words): [v] for name, v in headline.items() if isinstance(v, int | float)
    }
    title, *lead = _opening(page)
    table = [to_markdown(pd.DataFrame(numbers))] if numbers else []
    return "\n\n".join([title, *table, *lead])


def sweep_note(page: Page, written: Mapping[str, bool]) -> str:
    """Return a sweep's figures, which the dashboard fetches from the run's own files, and its lead."""
    charts = [block for block in page.blocks if isinstance(block, Chart) and written.get(f"{block.name}.png")]
    pictures = [
        f"![{markdown_text(chart.heading)}](get-artifact?path={chart.name}.png&run_uuid=RUN)"
        for chart in charts[:_CHARTS]
    ]
    title, *lead = _opening(page.shared or page)
    return "\n\n".join([title, " ".join(pictures), *lead])
