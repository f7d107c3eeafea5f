"""Class names as people type them, and `other`: the label for an image of none of the classes."""

import difflib
import re
from collections import Counter
from collections.abc import Collection

from dg_keras.data.dataset import name_key

OTHER = "other"
_CATCH_ALLS = (
    OTHER,
    "others",
    "none of these",
    "none of those",
    "none of them",
    "none of the above",
    "something else",
)
_SPELLINGS = (*_CATCH_ALLS, "none", "neither")
"""The labels that mean `other`. A class called `none` is seldom a catch-all: it means no disease.

`unknown` is not among them, since it may mean that the person could not tell.
"""
_MISSPELT = 0.85  # By difflib's measure: about one letter in seven differs.


def other_class(classes: Collection[str]) -> str:
    """Name the class for "none of these": a catch-all among `classes`, or else `OTHER`."""
    by_key = {_loose_key(name): name for name in classes}
    return next((by_key[key] for key in _CATCH_ALLS if key in by_key), OTHER)


def is_catch_all(name: str) -> bool:
    """Tell whether a class's name can mean nothing but "none of these"."""
    return _loose_key(name) in _CATCH_ALLS


class ClassNames:
    """Reads typed labels as the names of `classes`, or as `other`.

    Attributes:
        other: the class for "none of these". A model answers it only if it is among its classes.
    """

    def __init__(self, classes: Collection[str]) -> None:
        self.classes, self.other = list(classes), other_class(classes)
        uses = Counter(map(_loose_key, classes))
        self._by_key = {_loose_key(name): name for name in classes if uses[_loose_key(name)] == 1}

    def meant_by(self, label: str) -> str:
        """Give the class that a label names, or `other`.

        Any further label stays as it was first typed, whichever way it is typed later.
        """
        if label in self.classes:
            return label
        key = _loose_key(label)
        return self._by_key.setdefault(key, self.other if key in _SPELLINGS else label)

    def misspelt_as(self, label: str) -> str | None:
        """Give the class that an unknown label is a few letters from, if there is one."""
        key = _loose_key(label)
        names = dict.fromkeys(_CATCH_ALLS, self.other)
        names |= {_loose_key(name): name for name in self.classes}
        near = difflib.get_close_matches(key, names, 1, _MISSPELT)
        near += [own for own in names if sorted(own) == sorted(key) and own.isalpha()]
        return names[near[0]] if near else None


def _loose_key(label: str) -> str:
    """Simplify a label: people type a space for an underscore, and spreadsheets make 007 a 7."""
    key = re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_]+", " ", name_key(label)).strip())
    spaced = key.replace("-", " ").strip("().")
    return spaced if spaced in _SPELLINGS else key
