"""What the manual's pages tell a reader to run, and what that reader brings."""

import csv
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def steps_of(page):
    """A page's commands as lists of words, and its Python examples as text, in their order."""
    text = text_of(page).replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "1")
    text = re.sub(r"python (train|evaluate)\.py", r"dg-keras \1", text)
    found = re.findall(r"^ *dg-keras ([^\n]+)|```python\n(.*?)```", text, re.M | re.S)
    return [example or shlex.split(line, comments=True) for line, example in found]


def commands_of(page):
    return [step for step in steps_of(page) if isinstance(step, list)]


def examples_of(page):
    return [step for step in steps_of(page) if isinstance(step, str)]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))
