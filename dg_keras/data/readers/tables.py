"""Any table of labels, with a row for each image or for each object.

    filename,class,xmin,ymin,xmax,ymax        image,x,y,species        id,label
    a.jpg,head,10,20,50,60                    a.jpg,104.5,220,seal     0f3a,rust

`columns.py` has the names that are known. A row without class and geometry is an image with nothing
in it. A column of 0 and 1 for each class may stand for the class, as in Roboflow's `_classes.csv`.
`domain`, `split` and `group` outrank the paths, and further columns are fields. Images are found as
COCO's are or, if none is there, anywhere in the data's folder.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, product
from pathlib import Path

import numpy as np

from dg_keras.data import box_faults
from dg_keras.data.dataset import (
    LARGEST_FRACTION,
    PAGE_MARK,
    BoxFormat,
    DomainDataset,
    Example,
    Problem,
    with_problems,
)
from dg_keras.data.domains.side_table import columns_named
from dg_keras.data.io import images, layout, sheets, text_files, walking
from dg_keras.data.io.georeferencing import Ground, unnamed_crs
from dg_keras.data.io.text_files import BLANK, Row
from dg_keras.data.readers import cells, columns, confidences, parsing, table_images, table_kinds
from dg_keras.data.readers.annotation_files import (
    AnnotatedPath,
    AnnotationFile,
    DatasetBuilder,
    read_each,
)
from dg_keras.data.readers.cells import Mark
from dg_keras.data.readers.columns import CORNERS, PLACE, Geometry, present
from dg_keras.errors import UserError

_SAMPLE = 200  # The rows by which two columns are compared.
_NOTHING = re.compile(r"no.?(finding|object|box)s?|background|empty|blank|none|negative", re.I)
_TURN = re.compile(r"(b?box[_ ]?)?(angle|rotation|theta)([_ ]?(deg|rad)\w*)?", re.I)
_LISTS_OF_OBJECTS = (("objects",), ("annotations",))  # A label beside one is the whole image's.


def read(given: AnnotatedPath) -> DomainDataset:
    """Read tables. The format of their bare boxes is judged once, since a split's may be few."""
    unstated: dict[object, _Table] = {}  # By image.

    def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
        table, before = _Table(file, builder), len(builder.examples)
        table.read(file.finder())
        if table.lacks_box_format:
            unstated.update((example.source, table) for example in builder.examples[before:])

    dataset = read_each(read_file, False, given)
    if not (bare := [example for example in dataset.examples if example.source in unstated]):
        return dataset
    settled, formats = box_faults.in_fitting_format(bare)
    new = dict(zip(bare, settled, strict=True))
    dataset = replace(dataset, examples=[new.get(e, e) for e in dataset.examples])
    return with_problems(dataset, unstated[bare[0].source].doubts_of_format(formats))


class _Table:
    """A table whose columns are settled, and whose rows can then be read."""

    default_class = layout.DEFAULT_CLASS
    lacks_box_format = False
    of_the_image: Sequence[str] = ("domain", "split", "group")

    def __init__(self, file: AnnotationFile, builder: DatasetBuilder) -> None:
        self.file, self.path, self.builder = file, file.path, builder
        self.is_metadata = file.path.stem.casefold() == "metadata"
        self.named = named = file.given.columns
        self.header = header = table_kinds.header_of(self.path, named)
        self.image_columns, geometries = self._candidates()
        self.geometry = geometries[0] if geometries else None
        self.placing = placing = self.geometry.columns if self.geometry else ()
        taken = [*file.given.fields_in_use, *self.image_columns]
        classes = columns.classes_among(header, bool(placing), taken)
        classes = present([named["label"]], header) if "label" in named else classes
        self.folders = present([named["folder"]] if "folder" in named else columns.FOLDERS, header)
        self.alike = [named.get(role, role) for role in self.of_the_image]
        rivals = [column for other in geometries[1:] for column in other.columns]
        weighed = [*self.image_columns[1:], *classes, *self.folders, *rivals]
        required = [*self.image_columns[:1], *placing, *classes[:1]]
        optional = present([*weighed, *self.alike, "width", "height"], header)
        other_key = text_files.column_key if placing or classes else str  # A+ is not A-.
        table = text_files.read_table(self.path, required, optional, other_key)
        if not self.image_columns:
            raise self._lacks("a column of images", "image")
        builder.problems += table.problems
        self.rows = list(map(_with_json_opened, table.rows))
        self.sample = self.rows[:: len(self.rows) // _SAMPLE + 1]
        self.label = self._class_column(classes)
        self.ones = [] if self.label or placing else self._columns_of_ones(table.others)
        if not (placing or self.label or self.ones):
            raise self._lacks("a column of classes, and those of boxes or points", "label")
        self.spare = [name for name in present(weighed, header) if name != self.label]
        if "split" not in [*named, *table.columns] and "split" in self.alike:
            self._take_splits(table.others)
        if not columns.names_geometry(named):
            builder.problems += self._doubts_of_place(geometries[1:], table.others)
        self.confident = confidences.in_table(file, builder, self.rows, placing, self.is_ranked)

    def _candidates(self) -> tuple[list[str], list[Geometry]]:
        named = self.named
        return columns.images_among(self.header, named), table_kinds.geometries_of(self.path, named)

    @property
    def is_ranked(self) -> bool:
        """True for the tables that the manual lays out, whose reading stored runs depend on."""
        return self.placing in (CORNERS, PLACE) and self.image_columns[0] in columns.RANKED_IMAGES

    def _lacks(self, what: str, role: str) -> UserError:
        if not self.header:
            return UserError(f"{self.path}: the file is empty.")
        found = ", ".join(cell[:40] for cell in self.header[:20])
        return UserError(
            f"{self.path}: the header lacks {what}, by any usual name. It has: {found!r}. Name "
            f"yours, as with --columns {role}=NAME."
        )

    def _class_column(self, in_header: list[str]) -> str:
        further = dict.fromkeys(column for row in self.rows for column in row.others)
        if "label" in self.named:
            return next(iter(in_header or columns_named(self.named["label"], further)), "")
        taken = [*self.file.given.fields_in_use, *self.header]
        in_json = columns.classes_among(further, bool(self.placing), taken)
        choices = in_header + [columns_named(name, further)[0] for name in in_json]
        rows = [row.others | row.cells for row in self.rows] if len(choices) > 1 else []
        is_free = not self.is_ranked and not self.is_metadata
        label, problems = columns.one_of_classes(self.path, choices, rows, prefers_names=is_free)
        self.builder.problems += problems
        return label

    def _columns_of_ones(self, others: Sequence[str]) -> list[str]:
        rows = [row.others for row in self.rows]
        if table_kinds.owns_classes(self.path):
            return [c for c in others if any(columns.ONE_OR_ZERO.fullmatch(r[c]) for r in rows)]
        return columns.of_ones(others, rows)

    def _take_splits(self, others: Sequence[str]) -> None:
        """Heed a column such as `set`, lest its test images train."""
        in_use = self.file.given.fields_in_use
        free = [name for name in others if not present([name], in_use)]
        if not (found := columns.of_splits(free, [row.others for row in self.rows])):
            return
        name = max(found, key=found.__getitem__)
        splits = [columns.as_split(name, row.others.get(name, "")) for row in self.rows]
        is_soundness = present([columns.IS_VALID], found) and 2 * splits.count("val") > len(splits)
        if len(found) > 1 or not found[name] or self.is_ranked or is_soundness:
            doubt = f"{' or '.join(map(repr, found))} may give the splits, or may not"
            remedy = f"'split={name}', or with --columns split="
            self.builder.problems.append(columns.in_doubt(self.path, doubt, remedy))
        else:
            pairs = zip(self.rows, splits, strict=True)
            self.rows = [replace(row, cells=row.cells | {"split": split}) for row, split in pairs]

    def _doubts_of_place(self, rivals: list[Geometry], others: Sequence[str]) -> Iterator[Problem]:
        """Report numbers that may not place the objects as their columns' names say."""

        def numbers(row: Row, geometry: Geometry | None) -> list[float]:
            with suppress(UserError):  # A bad row is reported where it is read.
                assert geometry
                return [x for _, shape in cells.marks_in(row.cells, geometry) for x in shape]
            return []

        for rival, row in product(rivals, self.sample):
            ours, theirs = numbers(row, self.geometry), numbers(row, rival)
            slack = 1.5 if max(ours, default=0) > LARGEST_FRACTION else 0.01
            if theirs and (len(ours) != len(theirs) or not np.allclose(ours, theirs, atol=slack)):
                both = f"both ({self.geometry}) and ({rival})"
                doubt = f"{both} could place the objects, and they differ"
                remedy = "xmin=A,ymin=B,xmax=C,ymax=D, x=A,y=B,width=C,height=D or geometry=A"
                yield columns.in_doubt(row.origin, doubt, remedy)
                break
        if len(self.placing) == 4 and self._box_format != "xyxy":
            for column in filter(_TURN.fullmatch, others):
                if any(re.search("[1-9]", row.others[column]) for row in self.rows):
                    message = (
                        f"{column!r} may turn the boxes, in a way that tools do not agree on. Give "
                        "their corners, as x1, y1 to x4, y4; or, if they are upright, rename it"
                    )
                    yield Problem("error", str(self.path), message)
        if len(self.placing) == 2 and self.label not in ("", "class", "label"):
            places = [numbers(row, self.geometry) for row in self.sample]
            is_each_once = len({row[self.image_columns[0]] for row in self.rows}) == len(self.rows)
            if is_each_once and len(places) > 2 and all(map(_may_be_degrees, places)):
                doubt = f"({self.geometry}) may be each image's one object, or where it was taken"
                remedy = "x={},y={} for objects, or with --columns geometry=".format(*self.placing)
                yield columns.in_doubt(self.path, doubt, remedy)

    def doubts_of_format(self, fitting: Sequence[BoxFormat]) -> Iterator[Problem]:
        """Say how bare boxes were read, or ask. Hugging Face's guides write them as COCO does."""
        ways = [(columns.CELL_ROLES[name], box_faults.IN_WORDS[name]) for name in fitting]
        (column,) = self.placing
        is_hugging_faces = self.is_metadata or column == "objects"
        if len(ways) > 1 and not (is_hugging_faces and list(fitting) == ["xywh", "xyxy"]):
            doubt = f"the boxes in {column!r} fit their images in more than one format"
            remedy = " or ".join(f"{role}={column} ({numbers})" for role, numbers in ways)
            yield columns.in_doubt(self.path, doubt, remedy)
        elif fitting[0] != "xywh":
            message = f"the boxes in {column!r} are read as {ways[0][1]}: no other reading fits"
            yield Problem("warning", str(self.path), message)

    def _locator(self, finder: walking.ImageFinder) -> table_images.Locate:
        """Choose the column that does name files. Scoring needs none, so there may be none."""
        finds: list[table_images.Find] = [partial(table_images.near, finder)]
        if not present([PAGE_MARK], self.header):  # The page for marking saves whole paths.
            finds.append(table_images.Anywhere(self.file))
        folders = ["", *self.folders] if self.is_ranked else [*self.folders, ""]
        folders = self.folders or [""] if "folder" in self.named else folders
        fitting = table_images.fitting_locators(finds, folders, self.image_columns, self.sample)
        if not fitting:
            if "image" not in self.named and self.image_columns[0] in columns.VAGUE_IMAGES:
                raise self._lacks("a column that names the images in its folder", "image")
            return table_images.locator(finds[0], folders[0], self.image_columns[0])
        best = max(fitting, key=lambda column: 0 if self.is_ranked else len(fitting[column][1]))
        locate, files = fitting[best]
        for other, (_, theirs) in fitting.items():
            if len(theirs) >= len(files) and theirs != files:
                doubt = f"both {best!r} and {other!r} could name the images, and they differ"
                self.builder.problems.append(columns.in_doubt(self.path, doubt, f"image={other}"))
        return locate

    def read(self, finder: walking.ImageFinder) -> None:
        problems, locate = self.builder.problems, self._locator(finder)
        names, by_image, videos = dict[Path, str](), defaultdict(list), []
        for row in self.rows:
            with parsing.reporting(row.origin, problems):
                name, image = locate(row)
                if parsing.is_video(name):
                    videos.append(row.origin)
                else:  # By file, so that two forms of a name are one image.
                    names.setdefault(image, name)
                    by_image[image].append(row)
        problems += parsing.counted_warnings(videos, "a video is left out")
        marks: dict[Path, list[Mark]] = {}
        for image, rows in by_image.items():
            with parsing.reporting(rows[0].origin, problems):
                parts = [(row.origin, row) for row in rows]
                found = parsing.parse_all(partial(self._kept, first=rows[0]), parts, problems)
                marks[image] = [mark for own in found for mark in own]
        every = [mark for own in marks.values() for mark in own]
        shapes = [shape for _, shape in every if shape]
        has_classes = self.label or any(label != self.default_class for label, _ in every)
        if not has_classes and "label" not in self.named:
            further = [[row.others for row in rows] for rows in by_image.values()]
            problems += columns.unread_classes(self.path, further)
        self._require_own_sizes(marks)
        if not self.placing and not columns.names_geometry(self.named):
            problems += columns.unread_places(self.path, by_image.values())
        are_bare = bool(shapes) and all(isinstance(shape, cells.BareBox) for shape in shapes)
        is_stated = self._box_format != "xywh" or columns.names_geometry(self.named)
        self.lacks_box_format = are_bare and not is_stated
        are_fractions = self._are_fractions(shapes, are_bare and is_stated)
        has_points = len(self.placing) == 2 or any(len(shape) == 2 for shape in shapes)
        is_sized = not has_points and {"width", "height"}.isdisjoint(map(str.lower, self.placing))
        for image, own in marks.items():
            rows = by_image[image]
            with parsing.reporting(rows[0].origin, problems):
                if shapes:
                    own = [(x, shape) for x, shape in own if shape or not _NOTHING.fullmatch(x)]
                    own = self._in_pixels(own, image, are_fractions)
                tagged = rows if self.placing in _LISTS_OF_OBJECTS else []
                self.builder.add(
                    self._example(names[image], image, rows),
                    [mark for mark in own if len(mark[1]) != 2],
                    points=[mark for mark in own if len(mark[1]) == 2] if has_points else None,
                    tags=[tag for row in tagged for tag in self._classes(row)],
                    box_format=self._box_format,
                    size=(rows[0].get("width"), rows[0].get("height")) if is_sized else (0, 0),
                )

    def _kept(self, row: Row, first: Row) -> list[Mark]:
        return self.confident(row, self._marks(row, first))

    def _marks(self, row: Row, first: Row) -> list[Mark]:
        """Read a row's objects, given its image's first row. One that is not drawn has no shape."""
        for column in self.alike:
            if column in row.cells and column != "group":
                row.filled(column)
            if layout.folded(row.get(column)) != layout.folded(first.get(column)):
                raise UserError(f"an earlier row gives this image the {column} {first[column]!r}")
        in_json = "" if self.label else self.named.get("label", "")
        marks = cells.marks_in(row.cells, self.geometry, in_json) if self.geometry else []
        if not marks:
            says_none = any(row[column] not in BLANK for column in self.placing)  # Such as `[]`.
            if says_none or len(self.placing) == 2 or self.placing in _LISTS_OF_OBJECTS:
                return []
            return [(label, []) for label in self._classes(row)]
        if all(label for label, _ in marks):
            return marks
        if not self.label or marks[0][1] in ([0] * 4, [-1] * 4):  # Those stand for no object.
            return [(self.default_class, shape) for _, shape in marks]
        cell = row.get(self.label) or row.others.get(self.label, "")
        classes = cells.parsed(cell) if len(self.placing) == 1 else cell
        if self.label == "LabelsString":
            classes = text_files.split_list(cell)
        return cells.labelled(marks, classes, self.label)

    def _classes(self, row: Row) -> list[str]:
        for column in self.ones:
            if not columns.ONE_OR_ZERO.fullmatch(row.others[column]):
                raise UserError(f"{column!r} is {row.others[column]!r}, not 0 or 1")
        if self.ones:
            return [c for c in self.ones if row.others[c][0] == "1" and c != "Unlabeled"]
        cell = row.get(self.label) or row.others.get(self.label, "")
        names = listed if isinstance(listed := cells.parsed(cell), list) else [cell]
        return [name for name in map(sheets.cell_text, names) if name not in BLANK]

    def _example(self, name: str, image: Path, rows: Sequence[Row]) -> Example:
        first, read = rows[0], {self.label, *self.ones}
        pairs = [pair for row in rows for pair in row.others.items() if pair[0] not in read]
        fields = parsing.agreed_fields(pairs + [(c, row[c]) for row in rows for c in self.spare])
        roles = zip(self.of_the_image, self.alike, strict=True)
        fields |= {role: columns.as_split(c, first[c]) for role, c in roles if first.get(c)}
        example = self.file.example(name, image, first.origin, fields)
        return replace(example, group=first.get("group") or None)

    @cached_property
    def _is_wkt(self) -> bool:
        return len(self.placing) == 1 and any(cells.is_wkt(r[self.placing[0]]) for r in self.rows)

    @cached_property
    def _box_format(self) -> BoxFormat:
        form = self.geometry.form if self.geometry else "xyxy"
        return "xyxy" if form == "point" or form == "outline" or self._is_wkt else form

    def _require_own_sizes(self, marks: dict[Path, list[Mark]]) -> None:
        """Refuse points beside their images' `width` and `height`, which would pass for boxes."""
        if self.placing != (*PLACE, "width", "height") or columns.names_geometry(self.named):
            return
        boxes = ((image, box) for image, own in marks.items() for _, box in own if any(box[:2]))
        fits = []
        for image, (left, top, right, bottom) in islice(boxes, 5):
            with suppress(UserError):
                fits.append(np.allclose((right - left, bottom - top), images.upright_size(image)))
        if fits and all(fits):
            raise UserError(
                f"{self.path}: 'width' and 'height' are those of the images, and not of boxes. If "
                "'x' and 'y' are points, add --columns x=x,y=y."
            )

    def _are_fractions(self, shapes: Sequence[list[float]], in_stated_cells: bool) -> bool:
        """Tell whether boxes are fractions of their images, where the names leave no other doubt.

        `box_faults` weighs the rest: `x, y, w, h` in fractions may be YOLO's, from the centre.
        """
        is_open_images = present(["LabelName"], self.header)
        if not shapes or (self.is_ranked and not is_open_images):
            return False
        may_be_centres = self._box_format == "xywh" and self.placing[0].lower().endswith("x")
        if not in_stated_cells and (len(self.placing) < 4 or may_be_centres):
            return False
        numbers = np.array(shapes)
        return bool(np.abs(numbers).max() <= LARGEST_FRACTION and (numbers % 1).any())

    def _in_pixels(self, marks: list[Mark], image: Path, are_fractions: bool) -> list[Mark]:
        if not (are_fractions or self._is_wkt) or not any(shape for _, shape in marks):
            return marks
        shapes = [np.reshape(shape, (-1, 2)) for _, shape in marks]
        if are_fractions:
            size = images.upright_size(image)
            shapes = [shape * size for shape in shapes]
        elif ground := Ground.if_known(image):  # Places on the map show by falling in the image.
            crs = unnamed_crs(np.vstack(shapes), ground.crs)
            shapes = [np.sort(ground.in_pixels(shape, crs), axis=0) for shape in shapes]
            middle = np.median(np.vstack(shapes), axis=0)
            if not ((middle >= 0) & (middle <= ground.size)).all():
                return marks
        else:
            return marks
        moved = (shape.round(2).ravel().tolist() for shape in shapes)
        return [(label, shape) for (label, _), shape in zip(marks, moved, strict=True)]


def _may_be_degrees(place: Sequence[float]) -> bool:
    return len(place) == 2 and max(map(abs, place)) <= 180 and any(x % 1 for x in place)


def _with_json_opened(row: Row) -> Row:
    """Make further columns of the keys in a cell's JSON, such as VIA's attributes."""
    opened = {c: cells.parsed(cell) for c, cell in row.others.items() if cell[:1] in ("{", "[")}
    records = {
        c: x
        for c, x in opened.items()
        if isinstance(x, dict) or (c == "tags" and x != row.others[c])
    }
    plain = {column: cell for column, cell in row.others.items() if column not in records}
    return replace(row, others=parsing.json_fields(records) | plain) if records else row


# Kaggle's wheat of 2020, whose domains are under `source`, and whose `train.csv` is no split


class _Wheat(_Table):
    default_class, of_the_image = "wheat_head", ("source",)
    is_ranked = True

    def _candidates(self) -> tuple[list[str], list[Geometry]]:
        return ["image_id"], [Geometry("xywh", ("bbox",))]

    def _marks(self, row: Row, first: Row) -> list[Mark]:
        if not row["bbox"]:
            raise UserError("'bbox' must be the four numbers [x, y, width, height]")
        return super()._marks(row, first)

    def _example(self, name: str, image: Path, rows: Sequence[Row]) -> Example:
        first = rows[0]
        fields = {"source": first["source"], **first.others}
        return Example(name, first["source"], image, origin=first.origin, fields=fields)


def read_wheat(given: AnnotatedPath) -> DomainDataset:
    file, *others = filter(table_kinds.owns_wheat, given.files)
    if others:
        raise UserError(f"Both {file} and {others[0]} hold boxes. Give the path of one.")
    folders, base = [file.parent / "images", file.parent / "train"], layout.root_of(file.parent)
    finder = walking.ImageFinder([file.parent, *folders], [base / "images", base / "train"])
    builder = DatasetBuilder()
    _Wheat(AnnotationFile(file, given, "", None, per_domain=False), builder).read(finder)
    listed = {example.source for example in builder.examples}
    there = [image for each in folders if each.is_dir() for image in walking.image_files(each)]
    message = "an image without a row has no known source, and is left out"
    left = parsing.counted_warnings([image for image in there if image not in listed], message)
    name = layout.dataset_name(given.path)
    return DomainDataset(name, "detection", builder.examples, builder.problems + left)
