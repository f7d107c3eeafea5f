"""What the names of folders and annotation files say about an image's domain and split."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import Example
from dg_keras.data.io import naming
from dg_keras.data.io.walking import IMAGE_SUFFIXES

IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
ANNOTATION_FOLDERS = frozenset({"annotations", "annotation", "labels", "xml", "xmls"})
_HOLDERS = IMAGE_FOLDERS | ANNOTATION_FOLDERS | {"kfold", "obj_train_data"}
_SPLITS = {**naming.SPLIT_ALIASES, "trainval": "train", "crossval": "val"}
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
        for folder in without_holders(folders)
        if folder not in ("", ".", "..") and not split_of([folder])
    ]


def without_holders(folders: Sequence[str]) -> tuple[str, ...]:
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
    return naming.image_name(os.path.relpath(image, root))


def folded(name: str) -> str:
    """A name for comparing with others, as Windows and macOS compare them."""
    return naming.image_name(name).casefold()


def image_id(name: str) -> str:
    """`folded`, and without an image's extension."""
    stem, dot, suffix = folded(name).rpartition(".")
    return stem if dot + suffix in IMAGE_SUFFIXES else folded(name)
