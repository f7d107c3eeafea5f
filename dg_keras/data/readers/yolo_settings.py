"""A YOLO data set's folder and class names, from `data.yaml`, `obj.data` or a list of names."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.io.yaml_files import as_wanted, read_mapping
from dg_keras.data.readers import label_studio, parsing
from dg_keras.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "_darknet.labels")
_SPLIT_KEYS = ("train", "val", "valid", "test")
_NAMES_KEY = re.compile(r"""(^|[{,\r])\s*["']?names["']?\s*:""", re.I | re.M)


@dataclass
class Settings:
    root: Path
    """Images are named from here."""
    base: Path
    """The folder that the settings' paths start from, outside which nothing is read."""
    file: Path | None = None
    names: dict[Path, dict[int, str] | None] = field(default_factory=dict)
    """The class names that hold in each folder."""
    has_keypoints: bool = False
    _stated_names: dict[int, str] | None = None

    def darknet_files(self, files: Sequence[Path]) -> list[Path]:
        """One that the user gave is the only one."""
        given = [self.file] if self.file and is_darknet_file(self.file) else []
        return given or list(filter(is_darknet_file, files))

    def take_darknet_names(self, files: Sequence[Path]) -> None:
        """`obj.data` says which file has the names, where there are several or it lies apart."""
        named = [
            near(file, darknet_entries(file).get("names", ""), self.root)
            for file in self.darknet_files(files)
        ]
        listed = [file for file in named if file and file.is_file()]
        if len(listed) == 1 and not self.names:
            self._stated_names = dict(enumerate(name for _, name in parsing.read_lines(listed[0])))
            self.names[listed[0].parent] = self._stated_names

    def class_names(self, folder: Path) -> dict[int, str] | None:
        """The nearest names at or above `folder`: each domain may number classes its own way."""
        if folder not in self.names:
            files = walking.files_in(folder)
            if settings_file := _only([file for file in files if is_settings_file(file)]):
                self.names[folder] = _yaml_names(settings_file, _load_yaml(settings_file))
            elif listed := _listed_names(files):
                self.names[folder] = listed
            else:
                self.names[folder] = (
                    self._stated_names if folder == self.root else self.class_names(folder.parent)
                )
        return self.names[folder]


def is_settings_file(file: Path) -> bool:
    return file.suffix.lower() in YAML_SUFFIXES and bool(
        _NAMES_KEY.search(text_files.peek_text(file))
    )


def is_darknet_file(file: Path) -> bool:
    return file.suffix.lower() == ".data" and bool({"train", "names"} & set(darknet_entries(file)))


def darknet_entries(file: Path) -> dict[str, str]:
    """The `key = value` lines of a file such as `obj.data`."""
    pairs = (line.partition("=") for _, line in parsing.content_lines(text_files.peek_text(file)))
    return {
        key.strip().casefold(): value.partition(" #")[0].strip()
        for key, _, value in pairs
        if value.strip()
    }


def near(file: Path, written: str, root: Path) -> Path | None:
    """Darknet's paths start where it is run, which is not where its settings lie."""
    return parsing.inside(file.parent, written) or parsing.inside(root, written)


def is_names_file(file: Path) -> bool:
    return file.name.casefold() in _NAMES_FILES or file.suffix.lower() == ".names"


def _listed_names(files: list[Path]) -> dict[int, str]:
    """Label Studio's notes hold the classes' numbers, which need not be 0, 1, 2."""
    names_file = _only([file for file in files if is_names_file(file)])
    names = [name for _, name in parsing.read_lines(names_file)] if names_file else []
    notes_file = next(filter(label_studio.is_notes_file, files), None)
    noted = label_studio.noted_classes(notes_file) if notes_file else {}
    if not names or sorted(names) == sorted(noted.values()):
        return noted
    return dict(
        zip(sorted(noted), names, strict=True) if len(noted) == len(names) else enumerate(names)
    )


def load(path: Path) -> Settings:
    """The settings of a YAML file, of Darknet's file, or of a data set's folder."""
    if path.is_file() and is_darknet_file(path):
        root = path.parent.parent if path.parent.name.casefold() == "cfg" else path.parent
        return Settings(root, root, path)
    if path.is_dir():
        root = layout.root_of(path)
        file = _only([file for file in walking.files_in(root) if is_settings_file(file)])
    else:
        root, file = path.parent, path
    if file is None:
        return Settings(root, root)
    content = _load_yaml(file)
    # `path` often names the folder on its author's machine, so a given folder outranks it.
    stated = _beside(root, content["path"]) if isinstance(content.get("path"), str) else None
    if file == path and stated and os.path.isdir(stated):  # noqa: PTH112
        root = base = stated
    else:
        outer = [root.parent, root.parent / "datasets"] if file == path else []
        base = base_of(file, [root, root / "datasets", *outer])
        root = root if base.is_relative_to(root) else base
    return Settings(root, base, file, {root: _yaml_names(file, content)}, "kpt_shape" in content)


def base_of(file: Path, folders: Sequence[Path]) -> Path:
    """The YAML file's own folder, unless more of its splits lie where its `path` ends."""
    written = _load_yaml(file).get("path")
    ends = [parsing.inside(folder, written) for folder in folders if isinstance(written, str)]
    moved = [end for end in ends if end and end.is_dir() and end not in folders]
    entries = [entry for _, entry in split_entries(file)]

    def likeness(base: Path) -> int:
        """How much of the entries' paths is found."""
        found = filter(None, (parsing.inside(base, entry) for entry in entries))
        return sum(len(path.parts) - len(base.parts) for path in found)

    return max([file.parent, *moved], key=likeness)


def split_entries(file: Path) -> Iterator[tuple[str, str]]:
    """Each split's key in a YAML file, with each folder or list that it names."""
    content = _load_yaml(file)
    for key in _SPLIT_KEYS:
        entries = content.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(f"{file}: {key!r} must be a path or a list of paths.")
            yield key, entry


def _beside(folder: Path, written: str) -> Path:
    return Path(os.path.normpath(folder / naming.image_name(written)))


def _only(files: list[Path]) -> Path | None:
    if len(files) > 1:
        raise UserError(f"{files[0]} and {files[1].name} both name the classes. Remove one.")
    return files[0] if files else None


def _load_yaml(file: Path) -> dict[str, Any]:
    content = {key.lower(): value for key, value in read_mapping(file).items()}
    # `test: false` names no folder.
    stated = {key: value for key, value in content.items() if value or key not in _SPLIT_KEYS}
    return as_wanted(stated, dict[str, str | dict[str, str]])


def _yaml_names(file: Path, content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(str(key).isdecimal() for key in names):
        raise UserError(f"{file}: 'names' must list the classes, or map their numbers to names.")
    for key, name in names.items():
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{file}: the name of class {key} is not text; put it in quotes.")
    return {int(key): str(name).strip() for key, name in names.items()}
