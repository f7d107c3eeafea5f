"""Which examples show one picture: the same file, a copy saved anew, or the shots of a burst.

Images that look alike are joined in chains. A chain that is long, mixes classes or fills its
domain is a *scene*, such as a fixed camera's: its images differ in just what is to be learnt.
There, only those that are far closer to each other than to the rest count as copies.

A few images of one class that are merely similar may be a burst too. Keeping them together costs
nothing, so a drawn split does; but none is left out of training or of a score for that.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, domains_of, group_by
from dg_keras.data.domains.groups import DEFAULT_GROUP, image_key, stated_links
from dg_keras.data.io.image_facts import ImageFacts, every_example, facts_in
from dg_keras.data.io.perceptual_hashes import NEAR, SIMILAR, UNPROVEN, as_array, close_pairs

_FEW, _LONGEST_BURST = 3, 30
_RADII = (NEAR, 40, 28, 20, 14, 10, 7, 5, 3, 2)
_SIMILAR_RADII = (32, 44, 56, SIMILAR)
_ISOLATION = 4  # In a scene, all other images are this many times as far as a copy.
_REACH_IN_A_BURST = 12
_COPIES: "WeakKeyDictionary[DomainDataset, Copies]" = WeakKeyDictionary()
Chains = Callable[[int], np.ndarray]
"""A function from a radius to each file's chain, when files within that radius are joined."""


def copies_in(dataset: DomainDataset) -> "Copies":
    """Give the copies among a data set's examples, found once for all seeds and folds."""
    if dataset not in _COPIES:
        _COPIES[dataset] = Copies(every_example(dataset), facts_in(dataset))
    return _COPIES[dataset]


def digest_of_features(features: np.ndarray) -> str:
    return hashlib.sha256(features.astype("<f4").tobytes()).hexdigest()


class Copies:
    """The copies among some examples. Without its facts, an image is known only by its path."""

    def __init__(self, examples: Iterable[Example], facts: Mapping[Example, ImageFacts]) -> None:
        self.digest_of = _telling_digests(examples, facts)
        self.picture_of: dict[Example, Hashable] = dict(self.digest_of)
        """A key that is equal for copies, and for the shots of a burst."""
        self.scene_of: dict[Example, Hashable] = {}
        """A key that is equal within a scene, or a part of it that a split can spare."""
        hashed = [e for e in self.digest_of if e in facts and facts[e].perceptual_hash]
        self.reach_of = dict.fromkeys(hashed, NEAR)
        """The bits by which a copy's hash may differ from an image's."""
        self._files = list(group_by(hashed, self.digest_of.get).values())
        self._domain_sizes = Counter(name for same in self._files for name in domains_of(same))
        self._class_sizes = Counter(kind for same in self._files for kind in set(map(_kind, same)))
        numbers = {kind: number for number, kind in enumerate(self._class_sizes)}
        kinds = np.array([numbers[_kind(same[0])] for same in self._files])
        hashes = as_array([facts[same[0]].perceptual_hash or b"" for same in self._files])
        if chains := _chains(hashes, kinds):
            self._sort_out(chains)
            self._join_similar(chains)

    def links(self, example: Example) -> list[Hashable]:
        """List what an example shares with those that must stay on its side, for `connected`."""
        ways = {
            "default group": example.fields.get(DEFAULT_GROUP),
            "picture": self.picture_of.get(example),
            "scene": self.scene_of.get(example),
        }
        own = [(way, name) for way, name in ways.items() if name is not None]
        return list(dict.fromkeys([*stated_links(example), *own]))

    def _sort_out(self, chains: Chains) -> None:
        """Take each chain for a burst, or else for a scene."""
        for chain in _parts(np.arange(len(self._files)), chains(NEAR)):
            if not self._is_burst(chain):
                self._find_copies_in(chain, chains)
                self._divide(chain, chains, _RADII)
                continue
            for example in self._examples(chain):
                self.picture_of[example] = int(chain[0])
                if len(chain) > _FEW:
                    self.reach_of[example] = _REACH_IN_A_BURST

    def _join_similar(self, chains: Chains) -> None:
        """Ask for ever less likeness, while a chain is still as small as a burst."""
        for radius in _SIMILAR_RADII:
            for chain in _parts(np.arange(len(self._files)), chains(UNPROVEN + radius)):
                if len(chain) <= _LONGEST_BURST and self._share_of_classes(chain) <= 1 / 3:
                    self.scene_of |= dict.fromkeys(self._examples(chain), int(chain[0]))

    def _examples(self, files: Iterable[int]) -> list[Example]:
        return [example for file in files for example in self._files[file]]

    def _share(self, files: np.ndarray) -> float:
        """Give the files' share of their domain; or of their classes, if they are in several."""
        domains = {example.domain for example in self._examples(files)}
        if len(domains) > 1:  # What most of a class looks like everywhere is no single picture.
            return self._share_of_classes(files)
        return len(files) / self._domain_sizes[domains.pop()]

    def _share_of_classes(self, files: np.ndarray) -> float:
        """Give the files' share of their classes, within the domains that have them."""
        kinds = set(map(_kind, self._examples(files)))
        return len(files) / sum(self._class_sizes[kind] for kind in kinds)

    def _is_burst(self, files: np.ndarray) -> bool:
        if len(files) > _LONGEST_BURST or (len(files) > _FEW and self._share(files) > 1 / 2):
            return False
        kinds = Counter(frozenset(self._files[file][0].class_names) for file in files)
        return max(kinds.values()) > 3 / 4 * len(files)

    def _find_copies_in(self, scene: np.ndarray, chains: Chains) -> None:
        for example in self._examples(scene):
            del self.reach_of[example]
        for radius in sorted(r for r in _RADII if r * _ISOLATION <= NEAR):
            tight, loose = chains(radius)[scene], chains(radius * _ISOLATION)[scene]
            sizes = _sizes(tight)
            for at in np.flatnonzero((sizes == _sizes(loose)) & (sizes <= _FEW)):
                for example in self._files[scene[at]]:
                    self.picture_of[example] = (radius, int(tight[at]))
                    self.reach_of[example] = radius

    def _divide(self, scene: np.ndarray, chains: Chains, radii: tuple[int, ...]) -> None:
        """Ask for ever more likeness, until no part would take up a domain's validation split."""
        if self._share(scene) <= 1 / 3:
            self.scene_of |= dict.fromkeys(self._examples(scene), int(scene[0]))
        elif tighter := radii[1:]:
            for part in _parts(scene, chains(tighter[0])):
                self._divide(part, chains, tighter)


def _telling_digests(
    examples: Iterable[Example], facts: Mapping[Example, ImageFacts]
) -> dict[Example, str]:
    """Give each example's digest, except for a blank that recurs, as at a mosaic's edge."""
    digests = {}
    for example in examples:
        if not isinstance(example.source, np.ndarray):
            digests[example] = (example in facts and facts[example].digest) or image_key(example)
        elif example.source.any():
            digests[example] = digest_of_features(example.source)
    blanks = {e for e in digests if not (e in facts and facts[e].perceptual_hash)}
    uses = Counter(digests[example] for example in blanks)
    return {e: digest for e, digest in digests.items() if uses[digest] <= _FEW}


def _kind(example: Example) -> tuple[str, str | None]:
    return example.domain, example.label


def _chains(hashes: np.ndarray, kinds: np.ndarray) -> Chains | None:
    """Join the hashes that are alike, or give None if no two are.

    Those that are only similar are joined within their `kinds`.
    """
    forest, count = None, len(hashes)
    for one, other, apart in close_pairs(hashes):
        kept = (apart <= NEAR) | (kinds[one] == kinds[other])
        if kept.any():
            from scipy.sparse import csgraph, csr_array

            # A spanning forest has the same chains as all the pairs, in a fraction of the room.
            graph = csr_array((apart[kept] + 1, (one[kept], other[kept])), shape=(count, count))
            forest = csgraph.minimum_spanning_tree(
                graph if forest is None else graph.maximum(forest)
            )
    if forest is None:
        return None

    @cache
    def chains(radius: int) -> np.ndarray:
        within = forest.copy()
        within.data = within.data <= radius + 1
        within.eliminate_zeros()
        return csgraph.connected_components(within, directed=False)[1]

    return chains


def _sizes(labels: np.ndarray) -> np.ndarray:
    """Count, for each item, the items that have its label."""
    _, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[members]


def _parts(files: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Group the files by label, and leave out those that stand alone."""
    files = files[_sizes(labels[files]) > 1]
    files = files[np.argsort(labels[files], kind="stable")]
    return np.split(files, np.flatnonzero(np.diff(labels[files])) + 1) if len(files) else []
