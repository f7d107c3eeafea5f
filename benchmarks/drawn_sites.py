"""Drawn detection data of three classes, whose colours and sizes change between sites.

    python benchmarks/drawn_sites.py smears OUT    # writes OUT/manifest.csv

In `smears` the class is the shape, and each site has its own stain. In `fruit` the class is the
colour, and each site has its own light: it shows what recoloured views would cost such a user.
"""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

WIDTH, HEIGHT = 512, 384
IMAGES_PER_SITE = 40
SPLITS = ("train", "train", "val", "val", "val", "val")
CLASSES = {"smears": ("red", "white", "platelet"), "fruit": ("ripe", "turning", "green")}
Box = tuple[float, float, float, float, int]


@dataclass(frozen=True)
class Site:
    size: float
    blur: float
    light: tuple[float, float, float]
    cytoplasm: tuple[float, float, float]  # What each stain absorbs of red, green and blue.
    nucleus: tuple[float, float, float]


SITES = (
    Site(1.0, 1.2, (0.82, 0.80, 0.77), (0.10, 0.28, 0.20), (0.75, 1.15, 0.20)),
    Site(1.1, 0.7, (0.95, 0.90, 0.86), (0.12, 0.40, 0.30), (0.70, 1.50, 0.45)),
    Site(0.75, 0.6, (0.98, 0.90, 0.70), (0.35, 0.60, 0.28), (1.30, 1.90, 0.35)),
    Site(1.3, 1.8, (0.70, 0.78, 0.85), (0.24, 0.24, 0.22), (1.10, 0.85, 0.15)),
    Site(0.7, 0.9, (0.97, 0.97, 0.99), (0.05, 0.55, 0.22), (0.45, 1.60, 0.50)),
    Site(0.9, 1.5, (0.62, 0.64, 0.52), (0.30, 0.20, 0.10), (0.90, 0.90, 0.30)),
)
FRUIT_COLOURS = ((0.75, 0.13, 0.10), (0.80, 0.52, 0.13), (0.45, 0.62, 0.18))


class Canvas:
    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator
        self.boxes: list[Box] = []

    def place(self, radius: float, spacing: float) -> tuple[float, float] | None:
        """Find a spot no nearer to another object than `spacing` of their radii."""
        for x, y in self.generator.uniform((0, 0), (WIDTH, HEIGHT), (20, 2)):
            if all(
                np.hypot(x - (x1 + x2) / 2, y - (y1 + y2) / 2) > spacing * (radius + (x2 - x1) / 2)
                for x1, y1, x2, y2, _ in self.boxes
            ):
                return x, y
        return None

    def blob(
        self, x: float, y: float, radius: float, roughness: float, label: int | None = None
    ) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
        """Give a wobbly disc's window, its soft mask there, and the distance from its middle."""
        reach = 1.6 * radius + 2
        rows = slice(*np.clip([y - reach, y + reach], 0, HEIGHT).astype(int))
        columns = slice(*np.clip([x - reach, x + reach], 0, WIDTH).astype(int))
        down, across = np.mgrid[rows, columns] - np.array([y, x])[:, None, None]
        angle, edge = np.arctan2(down, across), radius
        for waves in (2, 3, 5):
            depth = self.generator.normal(0, roughness * 2 / waves) * radius
            edge = edge + depth * np.cos(waves * angle + self.generator.uniform(0, 7))
        distance = np.hypot(down, across) / np.maximum(edge, 1)
        mask = np.clip((1 - distance) * radius, 0, 1)
        ys, xs = np.nonzero(mask)
        if label is not None and len(xs):
            left, top = columns.start, rows.start
            box = left + xs.min(), top + ys.min(), left + xs.max() + 1, top + ys.max() + 1
            self.boxes.append((*map(float, box), label))
        return (rows, columns), mask[..., None], distance[..., None]

    def cloud(self, cells: int) -> np.ndarray:
        noise = Image.fromarray(self.generator.normal(size=(cells, cells)).astype(np.float32))
        return np.asarray(noise.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))[..., None]


def smear(canvas: Canvas, site: Site) -> np.ndarray:
    random, density = canvas.generator, np.zeros((HEIGHT, WIDTH, 3))
    cytoplasm, nucleus = np.array(site.cytoplasm), np.array(site.nucleus)
    grain = 1 + 0.2 * canvas.cloud(120)
    reds = int(random.uniform(12, 26) / site.size**2)
    for label in [1] * random.integers(3) + [0] * reds + [2] * random.integers(5):
        radius = (34, 60, 11)[label] * site.size * random.uniform(0.85, 1.15)
        if not (spot := canvas.place(radius, spacing=(0.7, 1.0, 1.1)[label])):
            continue
        window, mask, distance = canvas.blob(*spot, radius, (0.06, 0.05, 0.13)[label], label)
        if label == 0:
            pallor = random.uniform(0.1, 0.8) * np.exp(-5 * distance**2)
            density[window] += mask * (1 - pallor) * cytoplasm * random.uniform(0.8, 1.2)
        else:
            density[window] += mask * grain[window] * nucleus * (0.2 if label == 1 else 0.45)
        for _ in range(random.integers(2, 5) if label == 1 else 0):
            middle = spot + random.uniform(-0.4, 0.4, 2) * radius
            window, mask, _ = canvas.blob(*middle, 0.35 * radius, 0.15)
            density[window] = np.maximum(density[window], mask * grain[window] * nucleus)
    for spot in random.uniform((0, 0), (WIDTH, HEIGHT), (random.integers(6), 2)):  # Dirt.
        window, mask, _ = canvas.blob(*spot, random.uniform(2, 6) * site.size, 0.3)
        density[window] += mask * random.uniform(0.1, 0.6)
    return np.exp(-density * random.uniform(0.85, 1.15))


def fruit(canvas: Canvas, site: Site) -> np.ndarray:
    random = canvas.generator
    pixels = np.array([0.22, 0.30, 0.14]) * np.exp(0.4 * canvas.cloud(25))

    def leaves(count: int) -> None:
        for spot in random.uniform((0, 0), (WIDTH, HEIGHT), (count, 2)):
            window, mask, _ = canvas.blob(*spot, random.uniform(10, 24) * site.size, 0.3)
            colour = np.array([0.25, 0.42, 0.15]) * random.uniform(0.5, 1.4)
            pixels[window] += mask * (colour - pixels[window])

    leaves(60)
    for label in random.integers(3, size=random.integers(3, 22)):
        radius = 19 * site.size * random.uniform(0.75, 1.25)
        if spot := canvas.place(radius, spacing=0.85):
            window, mask, distance = canvas.blob(*spot, radius, 0.03, int(label))
            colour = np.array(FRUIT_COLOURS[label]) * random.uniform(0.85, 1.15, 3)
            shaded = colour * (1.1 - 0.45 * distance**2) * random.uniform(0.7, 1.1)
            pixels[window] += mask * (shaded - pixels[window])
    leaves(15)
    return pixels


def pictures(kind: str) -> Iterator[tuple[int, Image.Image, list[Box]]]:
    """Yield each image with its site's number and its boxes, which end in the class's number."""
    for number, site in enumerate(SITES):
        generator = np.random.default_rng(number)
        for _ in range(IMAGES_PER_SITE):
            canvas = Canvas(generator)
            pixels = {"smears": smear, "fruit": fruit}[kind](canvas, site)
            pixels = 255 * pixels * site.light * (1 + 0.03 * canvas.cloud(3))
            pixels = np.clip(pixels + generator.normal(0, 6, pixels.shape), 0, 255)
            picture = Image.fromarray(pixels.astype(np.uint8))
            yield number, picture.filter(ImageFilter.GaussianBlur(site.blur)), canvas.boxes


def main(kind: str, out: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    with Path(out, "manifest.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image_name", "xmin", "ymin", "xmax", "ymax", "label", "domain", "split"])
        for at, (site, picture, boxes) in enumerate(pictures(kind)):
            picture.save(Path(out, name := f"{at}.jpg"), quality=90)
            for *corners, label in boxes:
                table.writerow([name, *corners, CLASSES[kind][label], f"site_{site}", SPLITS[site]])


if __name__ == "__main__":
    main(*sys.argv[1:])
