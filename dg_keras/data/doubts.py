"""Values that any format can hold, but that their owner is unlikely to mean."""

import re
from collections import defaultdict
from collections.abc import Iterator

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.domains.spellings import spelling_key
from dg_keras.errors import counted

# What R, pandas, databases and spreadsheets write. `NA` may also be North America.
_NO_VALUE = re.compile(r"<?NA>?|#?N/A|n/a|nan|NaN|NAN|NaT|null|NULL|#(REF!|VALUE!|NAME\?|DIV/0!)")
_CODE = re.compile(r"(?!NAN|NULL)[A-Z]{2,4}")


def doubtful_values(dataset: DomainDataset) -> list[Problem]:
    return [*_missing_values(dataset), *_odd_names(dataset)]


def _missing_values(dataset: DomainDataset) -> Iterator[Problem]:
    """An empty cell is an error for all but a group, and so is a mark that stands for one."""
    holders: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in dataset.examples:
        values = [("class", name) for name in dict.fromkeys(example.class_names)]
        values += [("domain", example.domain), ("split", example.split or "")]
        for kind, value in [*values, ("group", example.group or "")]:
            holders[kind, value].append(example)
    for (kind, value), examples in holders.items():
        # Splits and groups are held in lower case.
        if not _NO_VALUE.fullmatch(value.upper() if kind in ("split", "group") else value):
            continue
        names = {"class": dataset.classes, "domain": dataset.domains}.get(kind, [])
        among_codes = len(names) > 1 and all(map(_CODE.fullmatch, names))
        message = (
            f"{value!r} is read as the {kind} of {counted(len(examples), 'image')}. If it stands "
            "for a missing value, fill it in or leave those images out; if not, spell it out"
        )
        is_harmless = kind == "group" or among_codes
        yield Problem("warning" if is_harmless else "error", examples[0].origin, message)


def _odd_names(dataset: DomainDataset) -> Iterator[Problem]:
    """A slip makes a domain of its own, which `--unseen` would then leave in training."""
    for kind, names in [("domain", dataset.domains), ("class", dataset.classes)]:
        firsts: dict[str, str] = {}
        for name in names:
            key = re.sub(r"[.,;]*[\s_-]+", "_", spelling_key(name)).rstrip(".,;")
            key = re.sub(r"(?<=[^\W\d_])_(?=\d)", "", key)
            if (first := firsts.setdefault(key, name)) != name:
                message = (
                    f"{first!r} and {name!r} look alike, but each is read as a {kind}. "
                    "Spell them alike if they are one, and more differently if they are two"
                )
                yield Problem("error", "", message)
            if re.search(r"[\x00-\x1f\x7f]", name):
                yield Problem("warning", "", f"the {kind} {name!r} holds a control character")
