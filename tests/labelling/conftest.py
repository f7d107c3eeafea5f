import numpy as np
import pytest
from PIL import Image

from tests.browser import DESK, PHONE, Person, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page, each time in a browser that has kept nothing. No script may fail or fetch."""
    people = []

    def opened(file, by_touch=False, before=""):
        context = browser.new_context(**PHONE if by_touch else DESK)
        context.add_init_script(before)
        people.append(Person(context, file, tmp_path / "home/Downloads", by_touch))
        return people[-1]

    yield opened
    for person in people:
        person.page.context.close()
    assert [fault for person in people for fault in person.faults] == []


@pytest.fixture
def photos(tmp_path):
    """Three photos of 200 × 150 px, in a folder whose parent is named like a split."""
    (folder := tmp_path / "test/north").mkdir(parents=True)
    for at, name in enumerate("abc"):
        pixels = np.random.default_rng(at).integers(0, 256, (150, 200, 3), "uint8")
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return folder
