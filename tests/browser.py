"""Real Chromium, and a person at the page for marking."""

import csv
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

SWITCHES = (
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
)
DESK = {"viewport": {"width": 1000, "height": 760}}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def chromium_or_skip():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    return program or pytest.skip("neither chromium nor google-chrome is installed")


@contextmanager
def chromium():
    program = chromium_or_skip()
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=SWITCHES)
        yield browser
        browser.close()


class Person:
    """Works a page as it is seen. Places are in the photo's pixels."""

    def __init__(self, context, file, downloads, by_touch=False):
        self.page, self.downloads, self.by_touch = context.new_page(), Path(downloads), by_touch
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("request", self._note_request)
        self.page.goto(Path(file).resolve().as_uri())
        self.wait()

    def _note_request(self, request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            self.faults.append(request.url)

    def wait(self):
        self.page.locator("#picture[src]").wait_for()

    def reload(self):
        self.page.reload()
        self.wait()

    @property
    def photo(self):
        """The name of the photo that is shown."""
        text = self.page.locator("#photos option:checked").text_content()
        return text.partition(". ")[2].partition(" ✓")[0].removesuffix(" (not done)")

    @property
    def classes(self):
        return self.page.eval_on_selector_all(
            "#classes button", "all => all.map(button => button.lastChild.textContent)"
        )

    def reads(self, part):
        return self.page.locator(f"#{part}").text_content()

    def on_screen(self, x, y):
        left, top, zoom = self.page.evaluate(
            """async () => {
              await new Promise(requestAnimationFrame);
              const picture = document.getElementById("picture");
              const { x, y, width } = picture.getBoundingClientRect();
              return [x, y, width / picture.naturalWidth];
            }"""
        )
        return left + x * zoom, top + y * zoom

    def press(self, name):
        button = self.page.get_by_role("button", name=name).first
        button.tap() if self.by_touch else button.click()
        self.wait()

    def click(self, x, y):
        point = self.page.touchscreen.tap if self.by_touch else self.page.mouse.click
        point(*self.on_screen(x, y))

    def drag(self, x1, y1, x2, y2, button="left"):
        start, end = self.on_screen(x1, y1), self.on_screen(x2, y2)
        if self.by_touch:
            return self.slide([start], [end])
        self.page.mouse.move(*start)
        self.page.mouse.down(button=button)
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up(button=button)

    def slide(self, starts, ends):
        """Move fingers between places on the screen."""
        session = self.page.context.new_cdp_session(self.page)
        for kind, places in [("touchStart", starts), ("touchMove", ends), ("touchEnd", [])]:
            fingers = [{"x": x, "y": y, "id": at} for at, (x, y) in enumerate(places)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

    def save(self):
        with self.page.expect_download() as coming:
            self.press("Save")
        file = self.downloads / coming.value.suggested_filename
        coming.value.save_as(file)
        return file

    def open(self, file):
        self.page.evaluate("document.getElementById('message').textContent = ''")
        self.page.locator("#file").set_input_files(file)
        self.page.locator("#message:not(:empty)").wait_for()
        return self.reads("message")


def saved_rows(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))
