"""The manual's pages, and the examples on them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(text):
    """Return each code block's language and content."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)


def commands(script):
    """Return the arguments of each of our own commands in a shell script."""
    script = re.sub(r"\\\n\s*", "", script)
    for name, value in re.findall(r'^(\w+)="(.*?)"', script, re.M):
        script = script.replace(f"${name}", value)
    lines = re.findall(r"^(?:python run.py|bodhi-exp)(.*)", script, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def save_parts(text):
    """Write the files that a page tells its reader to save, below the current folder."""
    for _, content in blocks(text):
        if named := re.match(r"# (my_parts/\S+)\n", content):
            Path(named[1]).parent.mkdir(exist_ok=True, parents=True)
            Path(named[1]).write_text(content)
