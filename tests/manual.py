"""What the manual's pages tell a reader to run, and what that reader brings."""

import csv
import re
import shlex
from pathlib import Path

from dg_keras.assess.sheet import holds_work
from tests.data import exports

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
SHELL_VALUES = {"$SLURM_ARRAY_TASK_ID": "1", "$detector": "fcos"}
MISSED = 3


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def commands_of(page):
    text = text_of(page).replace("\\\n", " ")
    for name, value in SHELL_VALUES.items():
        text = text.replace(name, value)
    text = re.sub(r"python (train|evaluate)\.py", r"dg-keras \1", text)
    lines = re.findall(r"^ *dg-keras ([a-z]+ [^a-z].*|report .*|convert .*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.S)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def count_by_hand(command):
    """As a person would, who sees `MISSED` more objects in each image than the model did."""
    sheet = next((Path(word) for word in command if word.endswith("to_check.csv")), None)
    if not sheet or holds_work(sheet):
        return
    said = {row["image_name"]: row for row in rows_of(sheet.with_name("images.csv"))}
    names = [row["image_name"] for row in rows_of(sheet)]
    rows = [f"{name};{int(said[name]['count']) + MISSED}" for name in names]
    sheet.write_text("\n".join(["image_name;count", *rows]), encoding="utf-8-sig")


def write_the_tutorials_files():
    here = Path.cwd()
    exports.zipped(exports.roboflow_coco(here / "export"), here / "wheat.zip")
    exports.side_csv(here / "photos.csv")
    rows = ["image,field,plot,area_m2"]
    for number in range(1, 23):
        exports.put_picture(here / f"new_field/IMG_{number:04}.JPG")
        rows.append(f"IMG_{number:04}.JPG,{'east' if number % 2 else 'west'},7,0.5")
    Path("new_field.csv").write_text("\n".join(rows))
