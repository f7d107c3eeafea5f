"""Examples that must stay on one side of every split, and moving them there.

Two photos of one plot are nearly the same, so training on one and scoring the other scores too
high. A user's groups may span domains. Those that tiles' and copies' names give stay within one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from dg_keras.data.dataset import Example

Unit = list[Example]
"""Examples that must stay on one side: the rows of one image, and the images of one group."""
DEFAULT_GROUP = "default_group"
"""The field that gives an example its group if the user gives none, such as a slide's name.

Such a group stays whole in a split that is drawn here. The data's own splits may divide it.
"""


def stated_group(example: Example) -> str | None:
    """Give an example's group, unless that is only the default."""
    return None if example.group == example.fields.get(DEFAULT_GROUP) else example.group


def sequence_of(example: Example) -> str | None:
    """Name the burst of a camera trap's frame. Its number may begin anew at each location."""
    sequence = example.fields.get("seq_id", "")
    if sequence.casefold() in ("", "-1", "nan", "none", "unknown"):
        return None
    return f"{example.fields.get('location') or example.domain}: sequence {sequence}"


def image_key(example: Example) -> str:
    """Give a key that is equal for rows that name the same image."""
    return str(example.file or f"{example.domain}/{example.name}")


def connected(
    examples: Sequence[Example], links_of: Callable[[Example], Iterable[Hashable]]
) -> Iterator[Unit]:
    """Yield the connected components, where any shared link joins two examples."""
    sharing: dict[Hashable, list[Example]] = defaultdict(list)
    for example in examples:
        for link in links_of(example):
            sharing[link].append(example)
    placed: set[Example] = set()
    for first in examples:
        if first in placed:
            continue
        unit = [first]
        placed.add(first)
        for member in unit:  # Grows as it is walked.
            for link in links_of(member):
                joined = [other for other in sharing.pop(link, []) if other not in placed]
                placed.update(joined)
                unit += joined
        yield unit


def stated_links(example: Example) -> list[Hashable]:
    """List an example's file and its stated group, for `connected`."""
    image, group = ("image", image_key(example)), stated_group(example)
    return [image] if group is None else [image, ("group", group)]


def own_split(example: Example) -> str:
    return example.split or "train"


def moves_that_unite(examples: Sequence[Example]) -> dict[Example, str]:
    """Choose new splits that make whole each group that the data's own splits divide.

    A group goes to one of the splits that hold a part of it, so that all keep about their size.
    No split gains a domain: a group that cannot be united without that stays divided. No seed
    is involved, so every run has the same test split.
    """
    present = {(own_split(example), example.domain) for example in examples}
    sizes = Counter(map(own_split, examples))
    owed: Counter[str] = Counter()
    choices = []
    grouped = [example for example in examples if stated_group(example) is not None]
    units = connected(grouped, stated_links)
    for unit in sorted(units, key=lambda u: min((e.domain, e.name) for e in u)):
        parts = Counter(map(own_split, unit))
        homes = [s for s in sorted(parts) if all((s, e.domain) in present for e in unit)]
        if homes and len(parts) > 1:
            owed.update(parts)
            home = max(homes, key=owed.__getitem__)
            owed[home] -= len(unit)
            choices.append((unit, homes, home))
    sizes.subtract(owed)
    # With few groups, a small split is never owed a whole one.
    for emptied in sorted(sizes, key=lambda split: (split != "train", split)):
        for at, (unit, homes, home) in enumerate(choices):
            spare = sizes[home] > len(unit) or emptied == "train"
            if not sizes[emptied] and emptied in homes and spare:
                sizes.update({emptied: len(unit), home: -len(unit)})
                choices[at] = (unit, homes, emptied)
    return {e: home for unit, _, home in choices for e in unit if own_split(e) != home}
