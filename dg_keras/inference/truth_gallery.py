"""What `evaluate --draw` writes: truth against prediction, worst first. Needs no TensorFlow."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, images_of
from dg_keras.data.model_output import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.inference.gallery import Gallery, fault_of, new_gallery, require_room
from dg_keras.inference.given_images import fingerprint_of
from dg_keras.progress import progress_bar
from dg_keras.runs.results import Parts
from dg_keras.runs.run_data import data_files
from dg_keras.settings.config import Config
from dg_keras.tasks import task_named
from dg_keras.tasks.worst_first import Compared, compared

log = logging.getLogger(__name__)


class TruthGallery:
    """Made before the slow work, to refuse early; given each split's predictions; then written."""

    def __init__(self, folder: Path, config: Config, dataset: DomainDataset, parts: Parts) -> None:
        if not dataset.has_images:
            raise UserError(f"{dataset.name} holds features, so there is no image to draw on.")
        for source in data_files(config):
            if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
                raise UserError(
                    f"{folder} is inside {source}, where drawn pictures could be read as data. "
                    "Draw elsewhere."
                )
        examples = [example for part in parts.values() for example in part]
        self._made_from = list(map(fingerprint_of, images_of(examples)))
        require_room(folder, _file_names(examples), self._made_from)
        self._folder, self._dataset, self._parts = folder, dataset, parts
        self._entries: list[tuple[str, Compared]] = []

    def add(self, split: str, predictions: Mapping[str, Prediction], threshold: float) -> None:
        task, classes = task_named(self._dataset.task), self._dataset.classes
        entries = compared(task, self._parts[split], predictions, classes, threshold)
        self._entries += [(split, entry) for entry in entries]

    def write(self) -> None:
        entries = sorted(self._entries, key=lambda pair: pair[1].rank)
        title = f"{self._dataset.name}: truth against prediction"
        names = _file_names(entry.example for _, entry in entries)
        with new_gallery(
            self._folder, names, self._made_from, title, entries[0][1].note
        ) as gallery:
            _draw(gallery, entries, names)


def _draw(gallery: Gallery, entries: list[tuple[str, Compared]], names: list[str]) -> None:
    faults, bar = [], progress_bar("Drawing", "image", entries, delay=1)
    for (split, (_, example, overlay, detail, is_wrong, _)), file in zip(bar, names, strict=True):
        name, (source,) = example.name, images_of([example])
        details = [detail, f"{example.domain} ({split})"]
        try:
            gallery.add(name, source, overlay, details, is_wrong=is_wrong, saved_as=file)
        except UserError as error:  # Predictions can be scored without the images.
            faults.append(error)
            details.append(fault_of(name, source, error))
            gallery.add_without_picture(name, overlay.headline, details)
    if faults:
        log.warning("Warning: %s not drawn. %s", counted(len(faults), "image"), faults[0])


def _file_names(examples: Iterable[Example]) -> list[str]:
    """A data set may list one name twice, with other boxes."""
    uses, names = Counter[str](), []
    for example in examples:
        uses[key := example.name.casefold()] += 1
        names.append(example.name if uses[key] == 1 else f"{example.name}.{uses[key]}")
    return names
