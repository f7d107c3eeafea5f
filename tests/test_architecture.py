"""Rules of docs/architecture.md that import contracts cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

import dg_keras

PACKAGE = Path(dg_keras.__file__).parent
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def test_the_page_names_every_part_and_only_files_that_exist():
    page = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
    parts = [f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")]
    parts += [path.name for path in PACKAGE.glob("[a-z]*.py")]
    assert [name for name in parts if f"`{name}`" not in page] == []
    named = re.findall(r"`([a-z_/]+\.py)`", page)
    assert named and [name for name in named if not any(PACKAGE.rglob(name))] == []


def test_no_module_is_imported_by_a_built_name():
    built = [
        f"{path.relative_to(PACKAGE)}: {ast.unparse(node)}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module")
        if re.search("__package__|__name__|dg_keras", ast.unparse(node))
    ]
    assert built == []


def test_a_public_class_name_has_one_meaning():
    names = Counter(
        node.name
        for tree in SOURCES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    # Saved files name the weights of a ResNet and of DINOv2 after their two `Block` classes.
    assert [name for name, uses in names.items() if uses > 1] == ["Block"]


def test_no_module_hides_a_public_name():
    assert {path.stem for path in PACKAGE.iterdir()} & set(dg_keras.__all__) == set()
