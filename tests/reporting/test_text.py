import csv
import io

import pandas as pd
import pytest
from PIL import Image

from bodhi_exp.reporting.figures import COLUMN, drawn, panels
from bodhi_exp.reporting.page import Chart, Gallery, Page, Table, render_page
from bodhi_exp.reporting.tables import to_csv, to_latex, to_markdown

FRAME = pd.DataFrame({"=name": ["=1+1", "<b>a_b & c|d</b>", "-0.5", "007"], "n": [-1.5, float("nan"), 2, 3]})


def test_csv_holds_no_formula_and_keeps_numbers():
    rows = list(csv.reader(io.StringIO(to_csv(FRAME))))
    assert rows == [
        ["'=name", "n"],
        ["'=1+1", "-1.5"],
        ["<b>a_b & c|d</b>", ""],
        ["-0.5", "2.0"],
        ["007", "3.0"],
    ]


def test_latex_and_markdown_are_escaped():
    assert r"\textless{}b\textgreater{}a\_b \& c\textbar{}d" in to_latex(FRAME)
    assert r"| \<b\>a_b \& c\|d\</b\> | n/a |" in to_markdown(FRAME)


def test_a_line_break_in_a_caption_stays_in_its_latex_comment():
    assert "% My \\attack\n" in to_latex(FRAME, caption="My\r\n\\attack")


def test_html_is_escaped_and_the_summary_has_nothing_private():
    gallery = Gallery("Pictures", [('"><script>secret', Image.new("RGB", (4, 4)))])
    page = Page("<i>", ["a & b"], [Table("t", "Names", FRAME, private=True), gallery])
    report, summary = (render_page(page, private=private) for private in (True, False))
    assert (
        "&lt;b&gt;a_b &amp; c" in report
        and "secret" in report
        and "<script" not in report
        and "<i>" not in report
    )
    assert "secret" not in summary and "a_b" not in summary and "data:image" not in summary


@pytest.mark.usefixtures("real_figures")
def test_only_a_figure_for_two_columns_takes_the_pages_whole_width():
    @drawn
    def empty(columns):
        figure, _ = panels()
        figure.set_figwidth(columns * COLUMN)
        return figure

    page = Page("", [], [Chart("one", "One", empty(1)), Chart("two", "Two", empty(2))])
    html = render_page(page, private=False)
    assert "<section>\n<h2>One" in html and '<section class="wide">\n<h2>Two' in html
