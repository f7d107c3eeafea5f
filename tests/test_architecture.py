"""Rules of docs/architecture.md that import contracts cannot state."""

import ast
import re
from pathlib import Path

import dg_keras

PACKAGE = Path(dg_keras.__file__).parent
ASKS_THE_TASK = re.compile(
    r"""(?i)\.detector(_name)?\b(?!\.)|'(classification|detection)[ _a-z]*'|is_detect"""
)


def conditions_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield ast.unparse(node.test)
        elif isinstance(node, ast.comprehension):
            yield from map(ast.unparse, node.ifs)
        elif isinstance(node, ast.Compare):
            yield ast.unparse(node)


def test_only_tasks_asks_which_task_it_is():
    sample = "a = 1 if config.detector else 2\nb = task == 'detection'"
    assert len([text for text in conditions_in(sample) if ASKS_THE_TASK.search(text)]) == 2
    asking = [
        f"{path.relative_to(PACKAGE)}: {text}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] != "tasks"
        for text in conditions_in(path.read_text(encoding="utf-8"))
        if ASKS_THE_TASK.search(text)
    ]
    assert asking == []


def test_the_page_names_every_folder_and_only_files_that_exist():
    page = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in page] == []
    named = re.findall(r"`([a-z_/]+\.py)`", page)
    assert named and [name for name in named if not any(PACKAGE.rglob(name))] == []
