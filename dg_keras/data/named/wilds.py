"""Camelyon17 (Bándi et al.), iWildCam (Beery et al.) and GWHD 2021 (David et al.), from WILDS.

They have the splits of WILDS (Koh et al.). The first two are grouped by slides and sequences, and
their headline figures are `pooled_accuracy` and `macro_f1`. A model is chosen by mean accuracy over
the validation domains, also for iWildCam, where WILDS uses macro F1.

The wheat's schemes need WILDS's CSV files; its images may be Zenodo's. With Zenodo's files alone,
`official` is rebuilt from the domains' names. WILDS lists three images twice, so in most schemes
one of them is both trained on and scored, and training leaves it out.
"""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem, name_key
from dg_keras.data.domains.groups import DEFAULT_GROUP
from dg_keras.data.io import archives, text_files
from dg_keras.data.io.text_files import Row
from dg_keras.data.named import downloads
from dg_keras.data.named.downloads import plain_name
from dg_keras.data.readers import manifest
from dg_keras.data.readers.parsing import parse_rows
from dg_keras.data.splits.drawn_parts import GAP_SCHEMES, ID_SCHEME, OOD_SCHEME, gap_scheme_named
from dg_keras.errors import UserError, unknown

METADATA = "metadata.csv"
_HELD_HOSPITALS = {1: "val", 2: "test"}
_MIXED_SLIDE = 23


@dataclass(frozen=True)
class WildsSet:
    """One of WILDS's data sets: its folder, its table's columns, and its splits."""

    title: str
    folder: str
    columns: Sequence[str]
    counts: Mapping[str, int]  # The number of images in each split of the official scheme.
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
NAMES = ("gwhd", *SETS)
WILDS_FOLDER, ZENODO_FOLDER = "globalwheat_v1.1", "gwhd_2021"
WHEAT_ARCHIVE = downloads.RemoteFile(
    "https://zenodo.org/records/5092309/files/gwhd_2021.zip",
    size=10_215_190_132,
    algorithm="md5",
    checksum="22b4b542c9ae7e056d7fcdeae9ecaed5",
)


def _numbered(**counts: int) -> list[str]:
    return [f"{site}_{n}" for site, count in counts.items() for n in range(1, count + 1)]


_WHEAT_DOMAINS = {
    "train": [*_numbered(Arvalis=12, ETHZ=1, Inrae=1, NMBU=2, Rres=1), "ULiège-GxABT_1"],
    "val": _numbered(Utokyo=3, Ukyoto=1, NAU=3, ARC=1),
    "test": _numbered(UQ=11, Terraref=2, KSU=4, CIMMYT=3, Usask=1),
}
_WHEAT_SPLIT = {name: split for split, names in _WHEAT_DOMAINS.items() for name in names}
WHEAT_DOMAINS = tuple(_WHEAT_SPLIT)
"""The domains in the order of WILDS's numbers, which is not that of its `metadata_domain.csv`."""

_WHEAT_FILES = {"train": "official_train", "val": "official_val", "test": "official_test"}
WHEAT_SCHEMES = {
    "official": _WHEAT_FILES | {"id_val": "fixed_train_val", "id_test": "fixed_train_test"},
    "official_with_subsampled_test": _WHEAT_FILES | {"test": "fixed_test_test"},
    "test-to-test": _WHEAT_FILES | {"train": "fixed_test_train", "test": "fixed_test_test"},
    "mixed-to-test": _WHEAT_FILES | {"train": "mixed_train_train", "test": "mixed_train_test"},
    "competition": {split: f"competition_{split}" for split in ("train", "val", "test")},
}
"""The file of each split. `competition` is Zenodo's; the others are WILDS's."""


def name_of(folder: Path) -> str | None:
    """Name the WILDS data set that a folder holds, if any."""
    if _has_files(folder, "official") or _has_files(folder, "competition"):
        return "gwhd"
    return next((name for name, each in SETS.items() if each.is_in(folder)), None)


def load(name: str, data_dir: Path, scheme: str | None, download: bool) -> DomainDataset:
    """Find a data set under `data_dir`, and read it. Only Zenodo's wheat can be downloaded."""
    if name == "gwhd":
        wilds, zenodo = data_dir / WILDS_FOLDER, data_dir / ZENODO_FOLDER
        scheme = _wheat_scheme(scheme, wilds)
        if scheme != "competition" and (scheme != "official" or _has_files(wilds, scheme)):
            return _read_wheat(wilds, scheme, zenodo / "images")
        contents = f"WILDS's files in {wilds}, or Zenodo's"
        downloads.install(WHEAT_ARCHIVE, zenodo, archives.unpack_zip, download, contents)
        return _read_wheat(zenodo, scheme)
    wanted = SETS[name]

    def holds_it(folder: Path) -> bool:  # Under its own name, a faulty table is worth explaining.
        is_named = plain_name(folder.name) == plain_name(wanted.folder)
        return wanted.is_in(folder) or (is_named and (folder / METADATA).is_file())

    missing = (
        f"{wanted.title} is not in {data_dir}, and is not downloaded for you. Get it with "
        f"wilds.get_dataset({name!r}, download=True), from wilds.stanford.edu. Its folder is "
        f"{wanted.folder}, whose {METADATA} needs the columns {', '.join(wanted.columns)}."
    )
    folder = downloads.find_copy(data_dir, [wanted.folder, name], holds_it, missing)
    return read(name, folder, scheme)


def read(name: str, folder: Path, asked: str | None) -> DomainDataset:
    """Read a data set from its folder, in the split scheme that is `asked` for."""
    if name == "gwhd":
        return _read_wheat(folder, _wheat_scheme(asked, folder))
    wanted = SETS[name]
    if gap_scheme_named(asked) and ID_SCHEME not in wanted.schemes:
        asked = "official"  # The scheme is drawn from it.
    scheme = _scheme_among(wanted.schemes, asked)
    table = text_files.read_table(folder / METADATA, wanted.columns)
    parse = partial(_camelyon17, folder, scheme)
    if name == "iwildcam":
        parse = partial(_iwildcam, folder, _species(folder / "categories.csv"))
    examples, problems = parse_rows(parse, table)
    if scheme == "official":
        splits = (str(example.split) for example in examples)
        problems += downloads.count_warnings(folder, wanted.title, splits, wanted.counts)
    notes = []
    if scheme == OOD_SCHEME:
        examples = [e for e in examples if e.fields["slide"] != str(_MIXED_SLIDE)]
        notes.append(
            f"WILDS has no {OOD_SCHEME} for {wanted.title}. Ours is its official split, less the "
            f"test slide that its {ID_SCHEME} trains on."
        )
    return DomainDataset(name, "classification", examples, problems, notes, split_scheme=scheme)


def _scheme_among(schemes: Collection[str], asked: str | None) -> str:
    by_key = {plain_name(scheme): scheme for scheme in schemes}
    if not (scheme := by_key.get(plain_name(asked or "official"))):
        raise unknown("split scheme", str(asked), schemes)
    return scheme


def _camelyon17(folder: Path, scheme: str, row: Row) -> Example:
    columns = ("center", "slide", "patient", "node", "x_coord", "y_coord")
    hospital, slide, patient, node, x, y = (_number(row, column) for column in columns)
    # The file's own column only divides the training hospitals.
    split = _HELD_HOSPITALS.get(hospital)
    if split is None:
        split = "id_val" if _number(row, "split", is_flag=True) else "train"
    if scheme == ID_SCHEME and slide == _MIXED_SLIDE:
        split = "train"
    place = f"patient_{patient:03}_node_{node}"
    name, origin = f"patches/{place}/patch_{place}_x_{x}_y_{y}.png", row.origin
    domain = f"hospital_{hospital}"
    label = "tumor" if _number(row, "tumor", is_flag=True) else "normal"
    fields = {"slide": str(slide), "patient": str(patient), DEFAULT_GROUP: f"slide {slide}"}
    return Example(name, domain, folder / name, label, split=split, origin=origin, fields=fields)


def _iwildcam(folder: Path, species: Mapping[int, str], row: Row) -> Example:
    if (split := row.filled("split").casefold()) not in SETS["iwildcam"].counts:
        raise UserError(f"the split {split!r} is none of {', '.join(SETS['iwildcam'].counts)}")
    name, y = f"train/{Path(row.filled('filename')).name}", _number(row, "y")
    sequence, origin = str(_number(row, "sequence_remapped")), row.origin
    domain, label = f"location_{_number(row, 'location_remapped')}", species.get(y, str(y))
    fields = {"sequence": sequence, DEFAULT_GROUP: f"sequence {sequence}"}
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


def _number(row: Row, column: str, is_flag: bool = False) -> int:
    if not (text := row.filled(column).removesuffix(".0")).isdecimal():
        raise UserError(f"{column!r} is {text!r}, which is no whole number")
    if is_flag and int(text) > 1:
        raise UserError(f"{column!r} is {text}, not 0 or 1")
    return int(text)


def _wheat_scheme(asked: str | None, folder: Path) -> str:
    """Choose whose files to read. Without WILDS's, both `GAP_SCHEMES` are drawn from `official`."""
    scheme = _scheme_among(WHEAT_SCHEMES, asked)
    is_drawn = scheme in GAP_SCHEMES and not any(_has_files(folder, s) for s in GAP_SCHEMES)
    return "official" if is_drawn else scheme


def _has_files(folder: Path, scheme: str) -> bool:
    """Look only for a scheme's test file, so that any other that is missing is named."""
    return (folder / f"{WHEAT_SCHEMES[scheme]['test']}.csv").is_file()


def _read_wheat(folder: Path, scheme: str, *other_images: Path) -> DomainDataset:
    is_rebuilt = not _has_files(folder, scheme)
    if is_rebuilt and not (scheme == "official" and _has_files(folder, "competition")):
        names = ", ".join(f"{stem}.csv" for stem in WHEAT_SCHEMES[scheme].values())
        owner = "Zenodo" if scheme == "competition" else "WILDS"
        raise UserError(f"The split scheme {scheme} needs {owner}'s files in {folder}: {names}.")
    domains = {key: name for n, name in enumerate(WHEAT_DOMAINS) for key in (_key(name), str(n))}
    examples, notes, problems = [], [], list[Problem]()
    for split, stem in WHEAT_SCHEMES["competition" if is_rebuilt else scheme].items():
        file = folder / f"{stem}.csv"
        part = manifest.read(file, default_class="wheat_head", other_images=other_images)
        problems += part.problems
        for example in part.examples:
            if domain := domains.get(_key(example.domain)):
                own_split = _WHEAT_SPLIT[domain] if is_rebuilt else split
                examples.append(replace(example, domain=domain, split=own_split))
            else:
                message = f"{example.domain!r} is not the name or number (0-46) of a wheat domain"
                problems.append(Problem("error", example.origin, message))
    if is_rebuilt:
        notes.append(
            "WILDS's val and test splits were rebuilt from Zenodo's files, by domain. Train has "
            f"{sum(example.split == 'train' for example in examples):,} images, not WILDS's 2,943, "
            "because it includes WILDS's id_val and id_test."
        )
    return DomainDataset("gwhd", "detection", examples, problems, notes, split_scheme=scheme)


def _key(name: str) -> str:
    """Drop a domain's case and accents, in which WILDS and Zenodo differ."""
    return unicodedata.normalize("NFD", name).encode("ascii", "ignore").decode().lower()
