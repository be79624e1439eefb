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


def parts_on(text):
    """Return the files that a page tells its reader to save in my_parts, by their paths in that folder."""
    return dict(re.findall(r"```\w+\n# my_parts/(\S+)\n(.*?)```", text, re.S))


def save(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content)
