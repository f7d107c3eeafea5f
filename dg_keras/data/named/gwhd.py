"""The Global Wheat Head Dataset 2021 (David et al.), as WILDS (Koh et al.) or Zenodo keeps it.

WILDS's schemes need its CSV files; the images may be Zenodo's. With Zenodo's files alone,
`official` is rebuilt from the domains' names. WILDS lists three images twice, so in most schemes
one of them is both trained on and scored, and training leaves it out.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import archives
from dg_keras.data.named import downloads
from dg_keras.data.readers import manifest
from dg_keras.data.splits.schemes import GAP_SCHEMES
from dg_keras.errors import UserError, unknown

CLASS = "wheat_head"
WILDS_FOLDER, ZENODO_FOLDER = "globalwheat_v1.1", "gwhd_2021"
REMOTE = downloads.RemoteFile(
    "https://zenodo.org/records/5092309/files/gwhd_2021.zip",
    size=10_215_190_132,
    algorithm="md5",
    checksum="22b4b542c9ae7e056d7fcdeae9ecaed5",
)


def _numbered(**counts: int) -> list[str]:
    return [f"{site}_{n}" for site, count in counts.items() for n in range(1, count + 1)]


_OFFICIAL_DOMAINS = {
    "train": [*_numbered(Arvalis=12, ETHZ=1, Inrae=1, NMBU=2, Rres=1), "ULiège-GxABT_1"],
    "val": _numbered(Utokyo=3, Ukyoto=1, NAU=3, ARC=1),
    "test": _numbered(UQ=11, Terraref=2, KSU=4, CIMMYT=3, Usask=1),
}
_OFFICIAL_SPLIT = {name: split for split, names in _OFFICIAL_DOMAINS.items() for name in names}
DOMAINS = tuple(_OFFICIAL_SPLIT)
"""The domains in the order of WILDS's numbers, which is not that of its `metadata_domain.csv`."""

_OFFICIAL_FILES = {"train": "official_train", "val": "official_val", "test": "official_test"}
SCHEMES = {
    "official": _OFFICIAL_FILES | {"id_val": "fixed_train_val", "id_test": "fixed_train_test"},
    "official_with_subsampled_test": _OFFICIAL_FILES | {"test": "fixed_test_test"},
    "test-to-test": _OFFICIAL_FILES | {"train": "fixed_test_train", "test": "fixed_test_test"},
    "mixed-to-test": _OFFICIAL_FILES | {"train": "mixed_train_train", "test": "mixed_train_test"},
    "competition": {split: f"competition_{split}" for split in ("train", "val", "test")},
}
"""The file of each split. `competition` is Zenodo's; the others are WILDS's."""


def recognises(folder: Path) -> bool:
    return _has_files(folder, "official") or _has_files(folder, "competition")


def load(data_dir: Path, scheme: str | None, *, download: bool) -> DomainDataset:
    """Read the data set from under `data_dir`, and download Zenodo's files if they are needed."""
    wilds, zenodo = data_dir / WILDS_FOLDER, data_dir / ZENODO_FOLDER
    scheme = _scheme_to_read(scheme, wilds)
    if scheme != "competition" and _has_files(wilds, scheme):
        return read(wilds, scheme, other_images=[zenodo / "images"])
    if scheme not in ("official", "competition"):
        raise _needs_files(wilds, scheme)
    contents = f"WILDS's files in {wilds}, or Zenodo's"
    downloads.install(REMOTE, zenodo, archives.unpack_zip, download, contents)
    return read(zenodo, scheme)


def read(folder: Path, scheme: str | None, other_images: Sequence[Path] = ()) -> DomainDataset:
    """Read a folder of WILDS's or Zenodo's files, whose images may also be in `other_images`."""
    scheme = _scheme_to_read(scheme, folder)
    if _has_files(folder, scheme):
        return _read_files(folder, scheme, other_images)
    if scheme != "official" or not _has_files(folder, "competition"):
        raise _needs_files(folder, scheme)
    dataset = _read_files(folder, "competition", other_images)
    examples = [replace(e, split=_OFFICIAL_SPLIT[e.domain]) for e in dataset.examples]
    note = (
        "WILDS's val and test splits were rebuilt from Zenodo's files, by domain. Train has "
        f"{sum(example.split == 'train' for example in examples):,} images, not WILDS's 2,943, "
        "because it includes WILDS's id_val and id_test."
    )
    return replace(dataset, examples=examples, split_scheme=scheme, notes=[note])


def _scheme_to_read(name: str | None, folder: Path) -> str:
    """Choose whose files to read. Without WILDS's, both `GAP_SCHEMES` are drawn from `official`."""
    by_key = {scheme.replace("-", "_"): scheme for scheme in SCHEMES}
    if not (scheme := by_key.get((name or "official").casefold().replace("-", "_"))):
        raise unknown("split scheme", str(name), SCHEMES)
    is_drawn = scheme in GAP_SCHEMES and not any(_has_files(folder, s) for s in GAP_SCHEMES)
    return "official" if is_drawn else scheme


def _has_files(folder: Path, scheme: str) -> bool:
    """Look only for a scheme's test file, so that any other that is missing is named."""
    return (folder / f"{SCHEMES[scheme]['test']}.csv").is_file()


def _needs_files(folder: Path, scheme: str) -> UserError:
    names = ", ".join(f"{stem}.csv" for stem in SCHEMES[scheme].values())
    owner = "Zenodo" if scheme == "competition" else "WILDS"
    return UserError(f"The split scheme {scheme} needs {owner}'s own files in {folder}: {names}.")


def _read_files(folder: Path, scheme: str, other_images: Sequence[Path]) -> DomainDataset:
    names = {_key(name): name for name in DOMAINS} | {str(n): d for n, d in enumerate(DOMAINS)}
    examples: list[Example] = []
    problems: list[Problem] = []
    for split, stem in SCHEMES[scheme].items():
        part = manifest.read(folder / f"{stem}.csv", default_class=CLASS, other_images=other_images)
        problems += part.problems
        for example in part.examples:
            if domain := names.get(_key(example.domain)):
                examples.append(replace(example, domain=domain, split=split))
            else:
                message = f"{example.domain!r} is not the name or number (0-46) of a wheat domain"
                problems.append(Problem("error", example.origin, message))
    return DomainDataset("gwhd", "detection", examples, problems, split_scheme=scheme)


def _key(name: str) -> str:
    """Drop a domain's case and accents, in which WILDS and Zenodo differ."""
    return unicodedata.normalize("NFD", name).encode("ascii", "ignore").decode().lower()
