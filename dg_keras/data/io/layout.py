"""What readers share: names of data sets, splits and images, and finding a named image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import DOMAINS_GIVEN, Example, Problem, domains_of
from dg_keras.data.io.walking import IMAGE_SUFFIXES
from dg_keras.errors import UserError, counted

DEFAULT_CLASS = "object"
"""The class of boxes in a format that names none."""

SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_GENERIC_STEMS = frozenset(
    {"annotation", "annotations", "coco", "data", "dataset", "index", "instances", "labels"}
    | {"manifest", "metadata", "result", *SPLIT_ALIASES}
)


def dataset_name(path: Path) -> str:
    if path.is_dir():
        return path.name
    generic = path.stem.casefold() in _GENERIC_STEMS
    return path.parent.name if generic and path.parent.name else path.stem


def split_name(text: str) -> str:
    """`train`, `val`, `test` or a further split's name, which will also name a file."""
    name = "_".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise UserError(f"the split is {text!r}; write train, val, test or another plain word")
    return SPLIT_ALIASES.get(name, name)


def image_name(text: str) -> str:
    """An image's name as examples hold it: forward slashes, composed accents, no leading `./`."""
    return unicodedata.normalize("NFC", text.strip().replace("\\", "/").removeprefix("./"))


# SEAM What the names of folders and annotation files say about an image's domain and split.


IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
ANNOTATION_FOLDERS = frozenset({"annotations", "annotation", "labels", "xml", "xmls"})
_HOLDERS = IMAGE_FOLDERS | ANNOTATION_FOLDERS | {"kfold", "obj_train_data"}
_SPLITS = {**SPLIT_ALIASES, "trainval": "train", "crossval": "val"}
_SPLIT = rf"(?P<split>{'|'.join(_SPLITS)})(\d{{4}})?"
_OF_A_SPLIT = "(images|imgs|labels|annotations|set|split|data)"
_SPLIT_FOLDER = re.compile(rf"((obj|{_OF_A_SPLIT})[-_ ])?{_SPLIT}([-_ ]?{_OF_A_SPLIT})?")
_FILLER = "(instances?|annotations?|coco|default|kfold|labels|list|all|data|dataset)"
# Label Studio's, Roboflow's and Hugging Face's, whatever the data.
_EXPORT_NAMES = ("result.json", "_classes.csv", "metadata.csv", "metadata.jsonl")


def split_of(folders: Sequence[str]) -> str | None:
    """The split that the innermost folder such as `valid`, `train2017` or `test_set` names."""
    for folder in reversed(folders):
        if match := _SPLIT_FOLDER.fullmatch(folder.casefold()):
            return _SPLITS[match["split"]]
    return None


def own_folders(folders: Sequence[str]) -> list[str]:
    """Those that the user named, as opposed to `images`, `train` and their like."""
    return [
        folder
        for folder in without_containers(folders)
        if folder not in ("", ".", "..") and not split_of([folder])
    ]


def without_containers(folders: Sequence[str]) -> tuple[str, ...]:
    """The same for an image and its annotation, when they lie in parallel trees."""
    return tuple(_bare(folder) for folder in folders if folder.casefold() not in _HOLDERS)


def _bare(folder: str) -> str:
    """`train` for both `train_images` and `train_labels`."""
    match = _SPLIT_FOLDER.fullmatch(folder.casefold())
    return match["split"] if match and not re.fullmatch(_SPLIT, match[0]) else folder


def domain_of(folders: Sequence[str], default: str) -> str:
    return [default, *own_folders(folders)][-1]


def folders_of(file: Path, root: Path) -> tuple[str, ...]:
    return file.parts[len(root.parts) : -1]


def root_of(folder: Path) -> Path:
    """The data set's folder, also when `folder` holds only its annotations."""
    return folder.parent if folder.name.casefold() in ANNOTATION_FOLDERS else folder


def named_by_file(file: Path, root: Path) -> tuple[str, str | None]:
    """The domain ("" for none) and split in a path such as `north/instances_val.json`."""
    words = re.split(r"([-_. ]+)", file.stem.strip("-_. "))  # every other item is a separator
    words = [] if file.name in _EXPORT_NAMES else words
    split = None
    while words and re.fullmatch(_FILLER, words[0], re.I):
        del words[:2]
    while words and (re.fullmatch(_FILLER, words[-1], re.I) or split_of(words[-1:])):
        split = split or split_of(words[-1:])
        del words[-2:]
    folders = folders_of(file, root)
    return "".join(words) or domain_of(folders, ""), split or split_of(folders)


def named_by_files(files: Sequence[Path], root: Path) -> dict[Path, tuple[str, str | None]]:
    """As `named_by_file`; together, names may also start with their splits: `train_v2.json`."""
    named = {file: named_by_file(file, root) for file in files}
    words = {
        file: [*re.split(r"[-_. ]+", domain, maxsplit=1), ""] for file, (domain, _) in named.items()
    }
    splits = {file: None if named[file][1] else split_of(words[file][:1]) for file in files}
    if not all(splits.values()) or len(set(splits.values())) == 1:
        return named
    renamed = {
        file: file.with_name(f"{words[file][1]}_{splits[file]}{file.suffix}") for file in files
    }
    return {file: named_by_file(renamed[file], root) for file in files}


def with_distinct_names(examples: Sequence[Example], root: Path) -> list[Example]:
    """Name images by their path if several annotation files use one name for different ones."""
    sources = defaultdict(set)
    for example in examples:
        sources[example.name].add(str(example.source))
    if all(len(found) == 1 for found in sources.values()):
        return list(examples)
    return [replace(e, name=relative_name(Path(str(e.source)), root)) for e in examples]


def relative_name(image: Path, root: Path) -> str:
    return image_name(os.path.relpath(image, root))


def folded(name: str) -> str:
    """A name for comparing with others, as Windows and macOS compare them."""
    return image_name(name).casefold()


def image_id(name: str) -> str:
    """`folded`, and without an image's extension."""
    stem, dot, suffix = folded(name).rpartition(".")
    return stem if dot + suffix in IMAGE_SUFFIXES else folded(name)


# SEAM Folders such as VLCS's `full`, which only their places show to be no domains.


# Any of these may also be a domain: `full` beside `partial`, or `rgb` beside `thermal`.
_GENERAL_WORDS = frozenset(
    {"all", "data", "frames", "full", "obj", "original", "originals", "photos", "pictures"}
    | {"raw", "rgb"}
)


def container_folders(paths: Iterable[Sequence[str]], domains: Collection[str] = ()) -> set[str]:
    """The names among paths of folders that only hold images.

    Such a folder has no neighbour with a name of the user's own, and shows two of four signs:
    a general name, a place in several folders, a split beside it, one of `domains` above it.
    """
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    places: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    with_splits = set()
    for folders in set(map(tuple, paths)):
        above: tuple[str, ...] = ()
        for at, folder in enumerate(folders):
            if split_of([folder]) and not own_folders(folders[at:]):
                with_splits.add(above)
            elif own_folders([folder]):
                children[above].add(folder)
                places[folder].add(above)
                above += (folder,)
    known = set(map(str.casefold, domains))
    holders = set()
    for name, parents in places.items():
        signs = [
            name.casefold() in _GENERAL_WORDS,
            len(parents) > len(set(map(len, parents))),  # Side by side, not one in another.
            not parents.isdisjoint(with_splits),
            all(parent and parent[-1].casefold() in known for parent in parents),
        ]
        if sum(signs) >= 2 and all(len(children[parent]) == 1 for parent in parents):
            holders.add(name)
    return holders


def skip_containers(examples: Sequence[Example], domains: Collection[str] = ()) -> list[Example]:
    """Where a holder gave an image's domain, the folder above it does instead."""
    above = {example: _folders_to_domain(example) for example in examples}
    holders = container_folders(above.values(), domains)
    return [
        replace(e, domain=domain_of([f for f in folders if f not in holders], e.domain))
        if e.domain in holders and e.domain in folders and "domain" not in e.fields
        else e
        for e, folders in above.items()
    ]


def nested_domains(examples: Sequence[Example]) -> Iterator[Problem]:
    """As with `east/test` and `east/extra`, where only the second folder is taken for a domain."""
    inside: dict[tuple[str, str], list[Example]] = defaultdict(list)
    domains = set(domains_of(examples))
    for example in examples:
        folders = example.name.split("/")[:-1]
        if example.domain in folders and "domain" not in example.fields:
            for outer in domains.intersection(folders[: folders.index(example.domain)]):
                inside[outer, example.domain].append(example)
    for (outer, inner), own in sorted(inside.items()):
        message = (
            f"the folder {inner!r} is read as a domain, though it lies in the domain {outer!r}: "
            f"--unseen {outer} would train on {counted(len(own), 'image')} from there. Say which "
            "folders are the domains, as with --domain_pattern '^([^/]+)/'"
        )
        yield Problem("error", own[0].origin, message, unless=DOMAINS_GIVEN)


def _folders_to_domain(example: Example) -> tuple[str, ...]:
    """An image's folders, less that of its class."""
    folders = example.source.parts[:-1] if isinstance(example.source, Path) else ()
    return folders[:-1] if folders[-1:] == (example.label,) else folders
