"""Folders such as VLCS's `full`, which only their places show to be no domains."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import DOMAINS_GIVEN, Example, Problem, domains_of
from dg_keras.data.io import layout
from dg_keras.errors import counted

# Any of these may also be a domain: `full` beside `partial`, or `rgb` beside `thermal`.
_GENERAL_WORDS = frozenset(
    {"all", "data", "frames", "full", "obj", "original", "originals", "photos", "pictures"}
    | {"raw", "rgb"}
)


def holders_among(paths: Iterable[Sequence[str]], domains: Collection[str] = ()) -> set[str]:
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
            if layout.split_of([folder]) and not layout.own_folders(folders[at:]):
                with_splits.add(above)
            elif layout.own_folders([folder]):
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


def past_holders(examples: Sequence[Example], domains: Collection[str] = ()) -> list[Example]:
    """Where a holder gave an image's domain, the folder above it does instead."""
    above = {example: _folders_to_domain(example) for example in examples}
    holders = holders_among(above.values(), domains)
    return [
        replace(e, domain=layout.domain_of([f for f in folders if f not in holders], e.domain))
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
