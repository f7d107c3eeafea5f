"""What the names of folders, annotation files and images say about domains and splits.

A *container* is a folder that only holds images, such as `images` or VLCS's `full`. It is no
domain, and nor is a folder that names a split.
"""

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
ANNOTATION_FOLDERS = frozenset({"annotations", "annotation", "labels", "xml", "xmls"})
_IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
_CONTAINERS = _IMAGE_FOLDERS | ANNOTATION_FOLDERS | {"kfold", "obj_train_data"}
# Any of these may also be a domain: `full` beside `partial`, or `rgb` beside `thermal`.
_LIKELY_CONTAINER = re.compile("all|data|frames|full|obj|originals?|photos|pictures|raw|rgb")
_SPLITS = {**SPLIT_ALIASES, "trainval": "train", "crossval": "val"}
_SPLIT = rf"(?P<split>{'|'.join(_SPLITS)})(\d{{4}})?"
_OF_A_SPLIT = "(images|imgs|labels|annotations|set|split|data)"
_SPLIT_FOLDER = re.compile(rf"((obj|{_OF_A_SPLIT})[-_ ])?{_SPLIT}([-_ ]?{_OF_A_SPLIT})?")
_FILLER = "(instances?|annotations?|coco|default|kfold|labels|points|list|all|data|dataset)"
_GENERIC_STEM = (
    "annotations?|coco|data|dataset|index|instances|labels|manifest|metadata|points|result"
)
# Label Studio's, Roboflow's and Hugging Face's, whatever the data.
_EXPORT_NAMES = (
    "result.json",
    "_classes.csv",
    "metadata.csv",
    "metadata.jsonl",
    "metadata.parquet",
)


def dataset_name(path: Path) -> str:
    """Name a data set by its file or, if that has a name such as `labels.csv`, by its folder."""
    if path.is_dir():
        return path.name
    stem = path.stem.casefold()
    is_generic = stem in SPLIT_ALIASES or re.fullmatch(_GENERIC_STEM, stem)
    return path.parent.name if is_generic and path.parent.name else path.stem


def split_name(text: str) -> str:
    """Read `train`, `val`, `test` or a further split's name, which will also name a file."""
    name = "_".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise UserError(f"the split is {text!r}; write train, val, test or another plain word")
    return SPLIT_ALIASES.get(name, name)


def image_name(text: str) -> str:
    """Normalise an image's name: forward slashes, composed accents, and no leading `./`."""
    return unicodedata.normalize("NFC", text.strip().replace("\\", "/").removeprefix("./"))


def relative_name(image: Path, root: Path) -> str:
    return image_name(os.path.relpath(image, root))


def folded(name: str) -> str:
    """Fold an image's name, to compare it with others as Windows and macOS do."""
    return image_name(name).casefold()


def image_id(name: str) -> str:
    """Give an image's folded name without its extension."""
    stem, dot, suffix = folded(name).rpartition(".")
    return stem if dot + suffix in IMAGE_SUFFIXES else folded(name)


def with_distinct_names(examples: Sequence[Example], root: Path) -> list[Example]:
    """Name images by their path if several annotation files use one name for different ones."""
    if len({(e.name, str(e.source)) for e in examples}) == len({e.name for e in examples}):
        return list(examples)
    return [replace(e, name=relative_name(Path(str(e.source)), root)) for e in examples]


def split_of(folders: Sequence[str]) -> str | None:
    """Find the split that the innermost folder such as `valid` or `train2017` names."""
    for folder in reversed(folders):
        if match := _SPLIT_FOLDER.fullmatch(folder.casefold()):
            return _SPLITS[match["split"]]
    return None


def domain_of(folders: Sequence[str], default: str) -> str:
    """Find the domain: the innermost folder that the user named."""
    return [default, *own_folders(folders)][-1]


def own_folders(folders: Sequence[str]) -> list[str]:
    """Keep the folders that the user named, as opposed to `images`, `train` and their like."""
    named = without_containers(folders)
    return [folder for folder in named if folder not in ("", ".", "..") and not split_of([folder])]


def without_containers(folders: Sequence[str]) -> tuple[str, ...]:
    """Give what an image's folders share with its annotation's, when they lie in parallel trees."""
    return tuple(_bare(folder) for folder in folders if folder.casefold() not in _CONTAINERS)


def may_hold_images(folder: str) -> bool:
    """Tell whether a folder's name is usual for a data set's images, or the lists of its splits."""
    name = folder.casefold()
    is_usual = name in _IMAGE_FOLDERS or name in ("jpg", "jpeg", "png", "imagesets")
    return is_usual or bool(_LIKELY_CONTAINER.fullmatch(name) or split_of([name]))


def _bare(folder: str) -> str:
    """Give `train` for both `train_images` and `train_labels`."""
    match = _SPLIT_FOLDER.fullmatch(folder.casefold())
    return match["split"] if match and not re.fullmatch(_SPLIT, match[0]) else folder


def folders_of(file: Path, root: Path) -> tuple[str, ...]:
    return file.parts[len(root.parts) : -1]


def root_of(folder: Path) -> Path:
    """Find the data set's folder, also when `folder` holds only its annotations."""
    return folder.parent if folder.name.casefold() in ANNOTATION_FOLDERS else folder


def named_by_file(file: Path, root: Path) -> tuple[str, str | None]:
    """Find the domain ("" for none) and split in a path such as `north/instances_val.json`."""
    stem = "" if file.name in _EXPORT_NAMES else file.stem.strip("-_. ")
    words, split = re.split(r"([-_. ]+)", stem), None  # Every other item is a separator.
    while words and re.fullmatch(_FILLER, words[0], re.I):
        del words[:2]
    while words and (re.fullmatch(_FILLER, words[-1], re.I) or split_of(words[-1:])):
        split = split or split_of(words[-1:])
        del words[-2:]
    folders = folders_of(file, root)
    return "".join(words) or domain_of(folders, ""), split or split_of(folders)


def named_by_files(files: Sequence[Path], root: Path) -> dict[Path, tuple[str, str | None]]:
    """Find each file's domain and split, also if all start with a split, as `train_v2.json`."""
    named = {file: named_by_file(file, root) for file in files}
    reordered = {}
    for file, (domain, split) in named.items():
        first, *rest = re.split(r"[-_. ]+", domain, maxsplit=1)
        if split or not split_of([first]):
            return named
        name = f"{''.join(rest)}_{split_of([first])}{file.suffix}"
        reordered[file] = named_by_file(file.with_name(name), root)
    return reordered if len({split for _, split in reordered.values()}) > 1 else named


def container_folders(paths: Iterable[Sequence[str]], domains: Collection[str] = ()) -> set[str]:
    """Find the containers that only their places among `paths` show to be such.

    One has no neighbour with a name of the user's own, and shows two of four signs: a general
    name, a place in several folders, a split beside it, one of `domains` above it.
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
    known, containers = set(map(str.casefold, domains)), set()
    for name, parents in places.items():
        signs = [
            bool(_LIKELY_CONTAINER.fullmatch(name.casefold())),
            len(parents) > len(set(map(len, parents))),  # Side by side, not one in another.
            not parents.isdisjoint(with_splits),
            all(parent and parent[-1].casefold() in known for parent in parents),
        ]
        if sum(signs) >= 2 and all(len(children[parent]) == 1 for parent in parents):
            containers.add(name)
    return containers


def skip_containers(examples: Sequence[Example], domains: Collection[str] = ()) -> list[Example]:
    """Give each image whose domain is a container the folder above that instead."""
    paths = []
    for example in examples:
        folders = example.source.parts[:-1] if isinstance(example.source, Path) else ()
        paths.append(folders[:-1] if folders[-1:] == (example.label,) else folders)
    containers, moved = container_folders(paths, domains), list(examples)
    for at, (example, folders) in enumerate(zip(examples, paths, strict=True)):
        if example.domain in containers and _has_folder_as_domain(example, folders):
            above = [folder for folder in folders if folder not in containers]
            moved[at] = replace(example, domain=domain_of(above, example.domain))
    return moved


def nested_domains(examples: Sequence[Example]) -> Iterator[Problem]:
    """Report a domain's folder that lies in another's, as `east/extra` beside `east/test`."""
    inside: dict[tuple[str, str], list[Example]] = defaultdict(list)
    domains = set(domains_of(examples))
    for example in examples:
        folders = example.name.split("/")[:-1]
        if _has_folder_as_domain(example, folders):
            for outer in domains.intersection(folders[: folders.index(example.domain)]):
                inside[outer, example.domain].append(example)
    for (outer, inner), own in sorted(inside.items()):
        message = (
            f"the folder {inner!r} is read as a domain, though it lies in the domain {outer!r}: "
            f"--unseen {outer} would train on {counted(len(own), 'image')} from there. Say which "
            "folders are the domains, as with --domain_pattern '^([^/]+)/'"
        )
        yield Problem("error", own[0].origin, message, unless=DOMAINS_GIVEN)


def _has_folder_as_domain(example: Example, folders: Sequence[str]) -> bool:
    return example.domain in folders and "domain" not in example.fields
