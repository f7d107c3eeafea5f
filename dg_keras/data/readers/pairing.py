"""Pairing images with annotation files that each describe one."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.io import layout, walking
from dg_keras.data.io import layout as naming
from dg_keras.errors import UserError


class Pictures:
    """The images under a folder, and which of them each annotation file describes."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self._root = root
        self._claimed: dict[Path, Path] = {}
        self._all = [
            file
            for file in files
            if file.suffix.lower() in walking.IMAGE_SUFFIXES
            and not file.parent.name.startswith("Segmentation")  # VOC's masks
        ]
        # An image is listed under each folder above it: `Annotations` may be flatter.
        self._index: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._places: set[tuple[str, ...]] = set()
        for image in self._all:
            place = self._place(image)
            self._places.add(place)
            for depth in range(len(place) + 1):
                for name in (image.name, image.stem):
                    self._index[(*place[:depth], layout.folded(name))].append(image)

    def named(self, file: Path, name: str) -> list[Path]:
        """The images so named in the folder that matches the annotation's, or below it."""
        return self._index.get((*self._place(file), layout.folded(name)), [])

    def claim(self, file: Path, written: str, folder: str = "") -> Path:
        """The file's own name goes first, as the one `written` in it is stale after renaming."""
        written = naming.image_name(written)
        stated, place = written.rpartition("/")[2], self._place(file)
        found = (
            self.named(file, file.stem)
            or self.named(file, stated)
            or self._elsewhere(file, written)
        )
        found = [image for image in found if self._place(image) == place] or found
        found = [image for image in found if image.name == stated] or found
        found = [image for image in found if image.parent.name == folder] or found
        if len(found) > 1:
            raise UserError(f"this could describe {found[0]} or {found[1]}; rename one")
        image = found[0] if found else self._expected(file, stated)
        if (other := self._claimed.setdefault(image, file)) != file:
            raise UserError(f"{other} describes {image.name} too; remove one")
        return image

    def unclaimed(self) -> list[Path]:
        return [image for image in self._all if image not in self._claimed]

    def _elsewhere(self, file: Path, written: str) -> list[Path]:
        """For annotations that were saved in a folder apart, where no image lies."""
        stated = Path(os.path.normpath(file.parent / written))
        if os.path.isfile(stated):  # noqa: PTH113
            return [stated]
        if self._place(file) in self._places:
            return []
        return self._index.get((layout.folded(file.stem),), [])

    def _place(self, file: Path) -> tuple[str, ...]:
        return tuple(
            map(layout.folded, layout.without_containers(layout.folders_of(file, self._root)))
        )

    def _expected(self, file: Path, stated: str) -> Path:
        """Where a missing image should be. Scoring needs no images; the checks report it."""
        folders = [
            "JPEGImages" if folder.casefold() in layout.ANNOTATION_FOLDERS else folder
            for folder in layout.folders_of(file, self._root)
        ]
        return self._root.joinpath(
            *folders, stated if Path(stated).stem == file.stem else file.stem
        )
