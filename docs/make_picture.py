"""Draw the README's picture, from the default detector on generated shapes.

python docs/make_picture.py RUN_FOLDER
"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import dg_keras as dg
from dg_keras.data.io import images
from dg_keras.data.prediction import Prediction
from dg_keras.pages.drawing import Overlay

UNSEEN = "sketch"
SIDE, GAP, LINE = 232, 12, 30
FONT = ImageFont.load_default(17)


def main(folder: str) -> None:
    recipe = {
        "preset": "detection_frozen",
        "steps": 500,
        "export": False,
        "leave_out_sources": False,
    }
    dg.train({**recipe, "dataset": "shapes_boxes", "unseen": UNSEEN, "out": folder})
    crowded = [e for e in dg.load_dataset("shapes_boxes").examples if len(e.box_labels) >= 4]
    sources = {e.domain: e for e in crowded if e.domain != UNSEEN}
    unseen = [e for e in crowded if e.domain == UNSEEN][:3]
    found = dg.load_run(folder).predict([images.picture(example.source) for example in unseen])

    page = Image.new("RGB", (3 * (SIDE + GAP) + GAP, 2 * (SIDE + 2 * LINE) + GAP), "white")
    pen = ImageDraw.Draw(page)

    def put(row: int, column: int, picture: Image.Image, caption: str) -> None:
        left, top = GAP + column * (SIDE + GAP), GAP + LINE + row * (SIDE + 2 * LINE)
        page.paste(picture, (left, top))
        pen.text((left, top + SIDE + 2), caption, "dimgray", FONT)

    for row, title in enumerate(
        ["Trained on three styles", "Counting in a style that it never saw"]
    ):
        pen.text((GAP, GAP + row * (SIDE + 2 * LINE) + 4), title, "black", FONT, stroke_width=0.3)
    for column, (domain, example) in enumerate(sources.items()):
        put(0, column, images.picture(example.source).resize((SIDE, SIDE)), domain)
    for column, (example, item) in enumerate(zip(unseen, found, strict=True)):
        small = images.picture(example.source)
        overlay = Overlay(Prediction(labels=item.labels, scores=item.scores, boxes=item.boxes))
        drawn = overlay.on(small.resize((SIDE, SIDE)), SIDE / small.width)
        put(1, column, drawn, f"{UNSEEN}, truly {len(example.box_labels)}")
    page.save(Path(__file__).with_name("picture.jpg"), quality=88)


if __name__ == "__main__":
    main(sys.argv[1])
