"""Camera traps' packages of tables: Camtrap DP, and the download of Wildlife Insights.

The domain is the camera's place, since two deployments there share their background. An event's
frames are one group. A frame without an observation of its own takes its event's. If at least half
of the frames with an animal have boxes, those are the labels; otherwise species and `blank` are.
What cannot teach is left out: videos, files that were not downloaded, and frames that nobody
identified, that lack their boxes, or that show two species for a classifier.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem, TaskName, group_by
from dg_keras.data.io import images, layout, text_files, walking
from dg_keras.data.io.text_files import BLANK, Row, has_columns
from dg_keras.data.readers import columns, parsing, table_images, table_kinds
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile, DatasetBuilder
from dg_keras.errors import UserError

_OBSERVATIONS = ("deploymentID", "observationType")
_MEDIA = ("mediaID", "deploymentID", "filePath")
_INSIGHTS = ("deployment_id", "image_id", "location", "common_name")
_PLACES = ("locationName", "placename", "locationID")
_BOX = ("bboxX", "bboxY", "bboxWidth", "bboxHeight")
_BLANK, _UNKNOWN = "blank", ("", "unknown", "unclassified", "no cv result")


@dataclass(frozen=True)
class _Frame:
    row: Row
    deployment: str
    paths: Sequence[str]  # Where its file may be, the likeliest first.
    seen: Sequence[tuple[str, Row]]  # Each observation, with its class.
    event: str

    @property
    def objects(self) -> list[tuple[str, Row]]:
        return [(label, row) for label, row in self.seen if label != _BLANK]

    @property
    def is_boxed(self) -> bool:
        return all(any(_cell(row, column) for column in _BOX) for _, row in self.objects)


def owns(file: Path) -> bool:
    if file.name.casefold() == "datapackage.json":
        return "camtrap" in text_files.peek_text(file).lower()
    if file.suffix.lower() == ".txt" or not table_kinds.is_table(file):
        return False
    is_package = has_columns(file, _OBSERVATIONS) and _tables_with(file.parent, _MEDIA)
    return bool(is_package) or has_columns(file, _INSIGHTS)


def read(given: AnnotatedPath) -> DomainDataset:
    builder, left_out = DatasetBuilder(), defaultdict[str, list[str]](list)
    packages = {file.parent: file for file in given.files if owns(file)}.values()
    files = [AnnotationFile(file, given, "", None, per_domain=False) for file in packages]
    found = [pair for file in files for pair in _usable(file, builder.problems, left_out)]
    if not found and not builder.problems:
        raise UserError(
            f"{given.path} labels no image that is in its folder. Download the images into it, "
            "under the names that its tables give."
        )
    boxed = [frame.is_boxed for _, frame in found if frame.objects]
    detects = 2 * sum(boxed) >= len(boxed) > 0 and not columns.names_geometry(given.columns)
    for example, frame in found:
        labels = {label for label, _ in frame.objects} or {_BLANK}
        with parsing.reporting(example.origin, builder.problems):
            if detects and frame.is_boxed:
                boxes = [(label, _box(row, example)) for label, row in frame.objects]
                builder.add(example, boxes, box_format="xywh")
            elif detects:
                left_out["an image of an animal without its box"].append(example.origin)
            elif len(labels) > 1:
                left_out["an image of several species"].append(example.origin)
            else:
                builder.examples.append(replace(example, label=min(labels)))
    for what, origins in left_out.items():
        builder.problems += parsing.counted_warnings(origins, f"{what} is left out")
    rows = [row for _, frame in found for _, row in frame.seen]
    if by_model := sum(row.get("classificationMethod").lower() == "machine" for row in rows):
        builder.notes.append(f"{by_model:,} of the {len(rows):,} observations are model-labelled.")
    task: TaskName = "detection" if detects else "classification"
    return DomainDataset(given.root.name, task, builder.examples, builder.problems, builder.notes)


def _usable(
    file: AnnotationFile, problems: list[Problem], left_out: dict[str, list[str]]
) -> Iterator[tuple[Example, _Frame]]:
    """Yield a package's frames that have a file and were identified."""
    tables = _Tables(file.path.parent, file.given.columns.get("label", ""), problems)
    places = {row["deploymentID"]: row for row in tables.deployments()}
    is_insights = has_columns(file.path, _INSIGHTS)
    frames = list(tables.frames_of_insights() if is_insights else tables.frames())
    finder = _FrameFinder(file, frames)
    for frame in frames:
        if not frame.paths:
            left_out["a file that is no image"].append(frame.row.origin)
        elif not (image := finder.find(frame)):
            left_out["an image that is not in the folder"].append(frame.row.origin)
        elif not frame.seen or any(label.lower() in _UNKNOWN for label, _ in frame.seen):
            left_out["an image that nobody identified"].append(frame.row.origin)
        else:
            yield _example(frame, image, places.get(frame.deployment), file.given), frame


def _tables_with(folder: Path, wanted: Sequence[str]) -> list[Path]:
    tables = filter(table_kinds.is_table, walking.files_in(folder))
    return table_kinds.without_copies(file for file in tables if has_columns(file, wanted))


@dataclass(frozen=True)
class _Tables:
    """A package's tables, which are known by their columns."""

    folder: Path
    label: str  # The column of classes, if the user names one.
    problems: list[Problem]

    def _rows(self, required: Sequence[str], optional: Sequence[str]) -> list[Row]:
        if not (files := _tables_with(self.folder, required)):
            raise UserError(f"{self.folder} lacks the table with {', '.join(required)}.")
        return self._read(files, required, optional)

    def _read(
        self, files: Sequence[Path], required: Sequence[str], optional: Sequence[str]
    ) -> list[Row]:
        tables = [text_files.read_table(file, required, optional) for file in files]
        self.problems.extend(problem for table in tables for problem in table.problems)
        return [row for table in tables for row in table.rows]

    def deployments(self) -> list[Row]:
        files = _tables_with(self.folder, ["deploymentID"])
        return self._read(
            [f for f in files if "deployment" in f.stem.lower()], ["deploymentID"], _PLACES
        )

    def frames_of_insights(self) -> Iterator[_Frame]:
        label = self.label or "common_name"
        rows = self._rows([*_INSIGHTS, label], ["filename", "sequence_id"])
        for own in group_by(rows, lambda row: row["location"] or row["image_id"]).values():
            row, deployment = own[0], own[0]["deployment_id"]
            names = [row["location"].rpartition("/")[2], row.get("filename"), row["image_id"]]
            is_blank = (each["common_name"].lower() == _BLANK for each in own)
            seen = [
                (_BLANK if blank else r[label], r) for r, blank in zip(own, is_blank, strict=True)
            ]
            yield _Frame(row, deployment, _paths(deployment, names), seen, row.get("sequence_id"))

    def frames(self) -> Iterator[_Frame]:
        further = ["mediaID", "eventID", "sequenceID", "eventStart", "eventEnd", "scientificName"]
        further += ["classificationMethod", *_BOX]
        observations = self._rows([*_OBSERVATIONS, *filter(None, [self.label])], further)
        of_media = group_by(observations, lambda row: _cell(row, "mediaID"))
        of_events = group_by(of_media.pop("", []), lambda row: row["deploymentID"])
        events = defaultdict(lambda: _Events([]), {k: _Events(x) for k, x in of_events.items()})
        has_species = any(_cell(row, "scientificName") for row in observations)
        for row in self._rows(_MEDIA, ["fileName", "fileMediatype", "timestamp", "sequenceID"]):
            deployment = row["deploymentID"]
            own = of_media.get(row["mediaID"]) or events[deployment].of(row)
            seen = [(self._class(each, has_species), each) for each in own]
            event = _cell(row, "sequenceID") or (_cell(own[0], "eventID") if own else "")
            paths = [row["filePath"], *_paths(deployment, [row["mediaID"], row.get("fileName")])]
            is_image = (row.get("fileMediatype") or "image").lower().startswith("image")
            yield _Frame(row, deployment, paths if is_image else [], seen, event)

    def _class(self, observation: Row, has_species: bool) -> str:
        kind = observation["observationType"].lower()
        name = _cell(observation, self.label or "scientificName")
        return (
            _BLANK if kind == _BLANK else name or ("" if kind == "animal" and has_species else kind)
        )


def _cell(row: Row, column: str) -> str:
    return "" if row.get(column) in BLANK else row[column]


def _paths(deployment: str, names: Sequence[str]) -> list[str]:
    return [f"{deployment}/{name}" for name in names if name] + [name for name in names if name]


class _Events:
    """A deployment's observations of whole events, which a frame joins by its sequence or time."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._by_sequence = group_by(rows, lambda row: _cell(row, "sequenceID"))

    @cached_property
    def _spans(self) -> np.ndarray:
        return np.array([[_time(r, "eventStart"), _time(r, "eventEnd")] for r in self._rows]).T

    def of(self, frame: Row) -> list[Row]:
        if (sequence := _cell(frame, "sequenceID")) or not self._rows:
            return self._by_sequence.get(sequence, [])
        (starts, ends), taken = self._spans, _time(frame, "timestamp")
        return [self._rows[int(at)] for at in np.flatnonzero((starts <= taken) & (taken <= ends))]


def _time(row: Row, column: str) -> float:
    with suppress(ValueError):
        if (time := datetime.fromisoformat(row.get(column))).tzinfo:
            return time.timestamp()
    raise UserError(
        f"{row.origin}: {column!r} is {row.get(column)!r}. Events are matched with their images by "
        "time, so write it with its zone, as in 2024-05-01T10:00:00Z."
    )


class _FrameFinder:
    """Finds a frame's file by a name that no other frame has: cameras repeat theirs."""

    def __init__(self, file: AnnotationFile, frames: Sequence[_Frame]) -> None:
        self._folder, self._anywhere = file.path.parent, table_images.Anywhere(file)
        self._uses = Counter(path for frame in frames for path in set(frame.paths))

    def find(self, frame: _Frame) -> Path | None:
        for path in (layout.image_name(path) for path in frame.paths if self._uses[path] == 1):
            if os.path.isfile(stated := self._folder / path):  # noqa: PTH113
                return stated
            if len(found := self._anywhere.fitting(path)) == 1:
                return found[0]
        return None


def _example(frame: _Frame, image: Path, place: Row | None, given: AnnotatedPath) -> Example:
    row = frame.row
    fields = {**(place.others | place.cells if place else {}), **row.others, **row.cells}
    fields = (
        parsing.agreed_fields(p for _, seen in frame.seen for p in seen.others.items()) | fields
    )
    domain = next(filter(None, (_cell(place, name) for name in _PLACES if place)), frame.deployment)
    return Example(
        layout.relative_name(image, given.root),
        domain.replace(",", "") or given.root.name,  # A comma would divide the name in --unseen.
        image,
        group=f"{frame.deployment}/{frame.event}" if frame.event else None,
        origin=row.origin,
        fields={name: cell for name, cell in fields.items() if cell},
    )


def _box(observation: Row, example: Example) -> list[float]:
    origin = observation.origin
    fractions = [parsing.number_of(observation.get(name), f"{origin}, {name!r}") for name in _BOX]
    assert example.file
    return parsing.scaled(parsing.box_from_size(fractions), images.upright_size(example.file))
