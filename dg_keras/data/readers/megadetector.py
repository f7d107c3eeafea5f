"""MegaDetector's results, as its batch script, AddaxAI and SpeciesNet's converter write them.

They are a model's answers. A box is kept if it reaches the confidence that the file recommends, and
takes its likeliest species if that does too. The domain is the image's folder, but for those that
a camera makes. Videos, and images on which the model failed, are left out.
"""

import os
import re
from pathlib import Path

from dg_keras.data.io import images, layout
from dg_keras.data.readers import confidences, parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, Record, json_text
from dg_keras.errors import UserError

# Its makers' advice, for a file that states none. Versions up to 4 gave far higher confidences.
_DETECTION_THRESHOLD, _OLD_DETECTION_THRESHOLD, _CLASSIFICATION_THRESHOLD = 0.2, 0.8, 0.5
_OLD_VERSION = re.compile(r"(md|megadetector)[-_ ]?v[2-4](?!\d)", re.I)
_BEFORE_VERSION_5 = re.compile(r"201\d-|202[01]-|2022-0[1-5]")  # Early files name no model.
_OWN_KEY = re.compile(r'"(detection_categories|detections|failure)"\s*:')
_CARD_FOLDER = re.compile(r"DCIM|[1-9]\d\d[A-Z_][0-9A-Z_]{4}")  # Every camera has a 100RECNX.


def owns(file: Path) -> bool:
    start = parsing.json_start(file)
    has_section = '"images"' in start or '"detection_categories"' in start
    return has_section and '"file_name"' not in start and bool(_OWN_KEY.search(start))


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    content, finder, root = parsing.load_json(file.path), file.finder(), file.given.root
    try:
        records, answers = parsing.json_records(content, "images"), _Answers(content)
    except UserError as error:
        raise UserError(f"{file.path} is not as MegaDetector writes it: {error}.") from None
    names = (layout.image_name(str(record.get("file"))) for record in records)
    if records and not any(os.path.exists(finder.find(name)) for name in names):  # noqa: PTH110
        raise UserError(
            f"{file.path} names images such as {records[0].get('file')}, and none of them is "
            "beside it. Put it in the folder that MegaDetector was run on."
        )
    for index, record in enumerate(records):
        with parsing.reporting(origin := f"{file.path}, images[{index}]", builder.problems):
            source = finder.find(name := layout.image_name(json_text(record, "file")))
            if source.is_relative_to(root):
                name = layout.relative_name(source, root)
            others = {key: record[key] for key in record.keys() - {"file", "detections"}}
            fields = parsing.json_fields(others)
            folders = [f for f in name.split("/")[:-1] if not _CARD_FOLDER.fullmatch(f)]
            of_file = file.domain if file.per_domain else root.name
            fields.setdefault("domain", layout.domain_of(folders, of_file))
            example = file.example(name, source, origin, fields)
            if parsing.is_video(name):
                builder.leave_out(example, "a video")
            elif record.get("failure"):
                builder.leave_out(example, "an image on which MegaDetector failed")
            else:
                found = map(answers.kept, parsing.json_records(record, "detections"))
                builder.add(example, _in_pixels(list(filter(None, found)), source))
    builder.notes += answers.notes()


class _Answers:
    """Turns one file's detections into labels."""

    def __init__(self, content: Record) -> None:
        self._kinds = _object(content, "detection_categories")
        self._species = _object(content, "classification_categories")
        if not self._kinds:
            raise UserError("'detection_categories' is missing or empty")
        info = _object(content, "info")
        is_old = _OLD_VERSION.search(str(info.get("detector")))
        is_old = is_old or _BEFORE_VERSION_5.match(str(info.get("detection_completion_time")))
        usual = _OLD_DETECTION_THRESHOLD if is_old else _DETECTION_THRESHOLD
        self._for_boxes = _threshold(info, "detector", "detection", usual)
        self._for_species = _threshold(
            info, "classifier", "classification", _CLASSIFICATION_THRESHOLD
        )

    def kept(self, detection: Record) -> LabelledBox | None:
        """Give a detection's class and its corners as fractions, unless it is too faint."""
        kind = json_text(detection, "category")
        confidence = parsing.number_of(detection.get("conf"), "'conf'")
        if confidence < self._for_boxes or kind not in self._kinds:  # So its specification says.
            return None
        label = json_text(self._kinds, kind)
        for guess in parsing.as_list(detection.get("classifications"))[:1]:
            if not isinstance(guess, list) or len(guess) != 2 or str(guess[0]) not in self._species:
                raise UserError("'classifications' must pair listed categories with confidences")
            if parsing.number_of(guess[1], "a species' confidence") >= self._for_species:
                label = json_text(self._species, str(guess[0]))
        box = parsing.box_from_size(detection.get("bbox"))
        return None if parsing.means_empty(label) else (label, box)

    def notes(self) -> list[str]:
        notes = [
            f"{confidences.note(self._for_boxes)} For another confidence, set "
            "info.detector_metadata.typical_detection_threshold in a copy of MegaDetector's file."
        ]
        if self._species:
            notes.append(
                f"A box's class is its likeliest species if that has a confidence of "
                f"{self._for_species:g} or more, and otherwise the detector's, such as 'animal'."
            )
        return notes


def _object(record: Record, key: str) -> Record:
    return record[key] if isinstance(record.get(key), dict) else {}


def _threshold(info: Record, model: str, task: str, usual: float) -> float:
    stated = _object(info, f"{model}_metadata").get(key := f"typical_{task}_threshold")
    return usual if stated is None else parsing.number_of(stated, repr(key))


def _in_pixels(objects: list[LabelledBox], image: Path) -> list[LabelledBox]:
    size = images.upright_size(image) if objects else (0, 0)
    return [(label, parsing.scaled(box, size)) for label, box in objects]
