"""Camelyon17 (Bándi et al.) and iWildCam (Beery et al.), as WILDS (Koh et al.) keeps them.

They have WILDS's splits, and their groups are slides and sequences. WILDS's headline figures are
`pooled_accuracy` and `macro_f1`. A model is chosen by mean accuracy over the validation domains,
also for iWildCam, where WILDS uses macro F1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, name_key
from dg_keras.data.domains.groups import DEFAULT_GROUP
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import Row
from dg_keras.data.named.downloads import count_warnings, find_copy, plain_name
from dg_keras.data.readers.parsing import parse_rows
from dg_keras.data.splits.schemes import GAP_SCHEMES, ID_SCHEME, OOD_SCHEME, gap_scheme_named
from dg_keras.errors import UserError, unknown

METADATA = "metadata.csv"
WANTS_MACRO_F1 = {"further_metric": "macro_f1"}
"""Asks for macro-F1, as a field of the examples: they are all that scoring sees of a data set."""
_HELD_HOSPITALS = {1: "val", 2: "test"}
_MIXED_SLIDE = 23


def _number(row: Row, column: str) -> int:
    if not (text := row.filled(column).removesuffix(".0")).isdecimal():
        raise UserError(f"{column!r} is {text!r}, which is no whole number")
    return int(text)


def _one_of(row: Row, column: str, names: tuple[str, str]) -> str:
    if (number := _number(row, column)) > 1:
        raise UserError(f"{column!r} is {number}, not 0 or 1")
    return names[number]


def _camelyon17(folder: Path, scheme: str, row: Row) -> Example:
    columns = ("center", "slide", "patient", "node", "x_coord", "y_coord")
    hospital, slide, patient, node, x, y = (_number(row, column) for column in columns)
    # The file's own column only divides the training hospitals.
    split = _HELD_HOSPITALS.get(hospital) or _one_of(row, "split", ("train", "id_val"))
    if scheme == ID_SCHEME and slide == _MIXED_SLIDE:
        split = "train"
    place = f"patient_{patient:03}_node_{node}"
    name, origin = f"patches/{place}/patch_{place}_x_{x}_y_{y}.png", row.origin
    domain, label = f"hospital_{hospital}", _one_of(row, "tumor", ("normal", "tumor"))
    fields = {"slide": str(slide), "patient": str(patient), DEFAULT_GROUP: f"slide {slide}"}
    return Example(name, domain, folder / name, label, split=split, origin=origin, fields=fields)


def _iwildcam(folder: Path, species: Mapping[int, str], row: Row) -> Example:
    if (split := row.filled("split").casefold()) not in SETS["iwildcam"].counts:
        raise UserError(f"the split {split!r} is none of {', '.join(SETS['iwildcam'].counts)}")
    name, y = f"train/{Path(row.filled('filename')).name}", _number(row, "y")
    sequence, origin = str(_number(row, "sequence_remapped")), row.origin
    domain, label = f"location_{_number(row, 'location_remapped')}", species.get(y, str(y))
    fields = {"sequence": sequence, DEFAULT_GROUP: f"sequence {sequence}", **WANTS_MACRO_F1}
    return Example(name, domain, folder / name, label, split=split, origin=origin, fields=fields)


def _species(file: Path) -> dict[int, str]:
    """Read the name of each class's number. Two classes never get the same."""
    if not file.exists():
        return {}
    table = text_files.read_table(file, ["y", "name"])
    names, problems = parse_rows(lambda row: (_number(row, "y"), row.filled("name")), table)
    if problems:
        raise UserError(f"{problems[0]}. Mend it, or remove the file to have species by number.")
    firsts: dict[str, int] = {}
    return {
        y: name if firsts.setdefault(name_key(name), y) == y else f"{name} ({y})"
        for y, name in sorted(dict(names).items())
    }


@dataclass(frozen=True)
class WildsSet:
    """One of WILDS's data sets: its folder, its table's columns, and its splits."""

    title: str
    folder: str
    columns: Sequence[str]
    counts: Mapping[str, int]
    """The number of images in each split of the official scheme."""
    schemes: Sequence[str] = ("official",)

    def is_in(self, folder: Path) -> bool:
        return text_files.has_columns(folder / METADATA, self.columns)


SETS = {
    "camelyon17": WildsSet(
        "Camelyon17",
        "camelyon17_v1.0",
        ("patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"),
        {"train": 302_436, "id_val": 33_560, "val": 34_904, "test": 85_054},
        ("official", *GAP_SCHEMES),
    ),
    "iwildcam": WildsSet(
        "iWildCam",
        "iwildcam_v2.0",
        ("split", "location_remapped", "sequence_remapped", "y", "filename"),
        {"train": 129_809, "id_val": 7314, "id_test": 8154, "val": 14_961, "test": 42_791},
    ),
}


def name_of(folder: Path) -> str | None:
    """Name the one of `SETS` that a folder holds, if any."""
    return next((name for name, each in SETS.items() if each.is_in(folder)), None)


def load(name: str, data_dir: Path, scheme: str | None) -> DomainDataset:
    """Find the user's copy of one of `SETS` under `data_dir`, and read it."""
    wanted = SETS[name]

    def holds_it(folder: Path) -> bool:  # Under its own name, a faulty table is worth explaining.
        is_named = plain_name(folder.name) == plain_name(wanted.folder)
        return wanted.is_in(folder) or (is_named and (folder / METADATA).is_file())

    if not (folder := find_copy(data_dir, [wanted.folder, name], holds_it)):
        raise UserError(
            f"{wanted.title} is not in {data_dir}, and is not downloaded for you. Get it with "
            f"wilds.get_dataset({name!r}, download=True), from wilds.stanford.edu. Give the folder "
            f"{wanted.folder}, or the one above, as --data_dir. Its {METADATA} needs the columns "
            f"{', '.join(wanted.columns)}."
        )
    return read(name, folder, scheme)


def read(name: str, folder: Path, asked: str | None) -> DomainDataset:
    """Read one of `SETS` from its folder, in the split scheme that is `asked` for."""
    wanted = SETS[name]
    if gap_scheme_named(asked) and ID_SCHEME not in wanted.schemes:
        asked = "official"  # The scheme is drawn from it.
    by_key = {plain_name(scheme): scheme for scheme in wanted.schemes}
    if not (scheme := by_key.get(plain_name(asked or "official"))):
        raise unknown("split scheme", str(asked), wanted.schemes)
    table = text_files.read_table(folder / METADATA, wanted.columns)
    parse = partial(_camelyon17, folder, scheme)
    if name == "iwildcam":
        parse = partial(_iwildcam, folder, _species(folder / "categories.csv"))
    examples, problems = parse_rows(parse, table)
    if scheme == "official":
        splits = (str(example.split) for example in examples)
        problems += count_warnings(folder, wanted.title, splits, wanted.counts)
    notes = []
    if scheme == OOD_SCHEME:
        examples = [e for e in examples if e.fields["slide"] != str(_MIXED_SLIDE)]
        notes.append(
            f"WILDS has no {OOD_SCHEME} for {wanted.title}. Ours is its official split, less the "
            f"test slide that its {ID_SCHEME} trains on."
        )
    return DomainDataset(name, "classification", examples, problems, notes, split_scheme=scheme)
