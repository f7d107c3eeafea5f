"""Which examples show one picture: the same file, a copy saved anew, or the shots of a burst.

Images whose perceptual hashes differ by at most a *radius*, in bits, are linked into *chains*.
A short chain, mostly of one class, is a *burst*, and counts as one picture. One that is long, mixes
classes or fills its domain is a *scene*, such as a fixed camera's, whose images differ in just what
is to be learnt. There, only those far closer to each other than to the rest count as copies.

A few images of one class that are merely similar may be a burst too. Keeping them together costs
nothing, so a drawn split does; but none is left out of training or of a score for that.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, domains_of, group_by
from dg_keras.data.domains.groups import DEFAULT_GROUP, image_key, stated_links
from dg_keras.data.io.image_facts import ImageFacts, every_example, facts_in
from dg_keras.data.io.perceptual_hashes import NEAR, SIMILAR, UNPROVEN, as_array, close_pairs

_MOST_COPIES, _LONGEST_BURST = 3, 30  # In files.
_RADII = (NEAR, 40, 28, 20, 14, 10, 7, 5, 3, 2)  # Ever stricter, to take a scene apart.
_SIMILAR_RADII = (32, 44, 56, SIMILAR)  # Ever looser, to join what is merely similar.
_ISOLATION = 4  # In a scene, all other images are this many times as far as a copy.
_BURST_RADIUS = 12  # The radius of each shot in a burst of more than `_MOST_COPIES`.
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
        self.digest_of = _digests_without_blanks(examples, facts)
        self.picture_of: dict[Example, Hashable] = dict(self.digest_of)
        """A key that is equal for copies, and for the shots of a burst."""
        self.scene_of: dict[Example, Hashable] = {}
        """A key that is equal within a scene, or a part of it that a split can spare."""
        hashed = [e for e in self.digest_of if e in facts and facts[e].perceptual_hash]
        self.radius_of = dict.fromkeys(hashed, NEAR)
        """The most bits by which a copy's hash may differ from each image's."""
        # The examples of each distinct file. Below, a file is an index into this list.
        self._files = list(group_by(hashed, self.digest_of.get).values())
        self._domain_sizes = Counter(name for same in self._files for name in domains_of(same))
        self._class_sizes = Counter(pair for same in self._files for pair in _classes_of(same))
        numbers = {pair: number for number, pair in enumerate(self._class_sizes)}
        class_numbers = np.array([numbers[same[0].domain, same[0].label] for same in self._files])
        hashes = as_array([facts[same[0]].perceptual_hash or b"" for same in self._files])
        if chains := _chains(hashes, class_numbers):
            self._classify_chains(chains)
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

    def _classify_chains(self, chains: Chains) -> None:
        """Record each chain as one picture if it is a burst, and otherwise as a scene."""
        for chain in _group_by_chain(np.arange(len(self._files)), chains(NEAR)):
            if self._is_burst(chain):
                self.picture_of |= dict.fromkeys(self._examples(chain), int(chain[0]))
                if len(chain) > _MOST_COPIES:
                    self.radius_of |= dict.fromkeys(self._examples(chain), _BURST_RADIUS)
            else:
                self._find_copies_in_scene(chain, chains)
                self._divide_scene(chain, chains, _RADII)

    def _join_similar(self, chains: Chains) -> None:
        """Keep merely similar images together, at the widest radius that leaves them few."""
        for radius in _SIMILAR_RADII:
            for chain in _group_by_chain(np.arange(len(self._files)), chains(UNPROVEN + radius)):
                if len(chain) <= _LONGEST_BURST and self._share_of_classes(chain) <= 1 / 3:
                    self.scene_of |= dict.fromkeys(self._examples(chain), int(chain[0]))

    def _examples(self, files: Iterable[int]) -> list[Example]:
        return [example for file in files for example in self._files[file]]

    def _share_of_domain(self, files: np.ndarray) -> float:
        """Give the files' share of their domain; or of their classes, if they are in several."""
        domains = {example.domain for example in self._examples(files)}
        if len(domains) > 1:  # What most of a class looks like everywhere is no single picture.
            return self._share_of_classes(files)
        return len(files) / self._domain_sizes[domains.pop()]

    def _share_of_classes(self, files: np.ndarray) -> float:
        """Give the files' share of their classes, within the domains that have them."""
        classes = _classes_of(self._examples(files))
        return len(files) / sum(self._class_sizes[pair] for pair in classes)

    def _is_burst(self, files: np.ndarray) -> bool:
        if not _is_short(files, self._share_of_domain):
            return False
        by_classes = Counter(frozenset(self._files[file][0].class_names) for file in files)
        return max(by_classes.values()) > 3 / 4 * len(files)

    def _find_copies_in_scene(self, scene: np.ndarray, chains: Chains) -> None:
        """Record as copies the few files that gain no neighbour when their radius is widened."""
        for example in self._examples(scene):
            del self.radius_of[example]
        for file, radius, chain in _isolated(scene, chains):
            for example in self._files[file]:
                self.picture_of[example], self.radius_of[example] = (radius, chain), radius

    def _divide_scene(self, scene: np.ndarray, chains: Chains, radii: tuple[int, ...]) -> None:
        """Record a scene, split at ever smaller radii until no part is over a third of a domain."""
        if self._share_of_domain(scene) <= 1 / 3:
            self.scene_of |= dict.fromkeys(self._examples(scene), int(scene[0]))
        elif tighter := radii[1:]:
            for part in _group_by_chain(scene, chains(tighter[0])):
                self._divide_scene(part, chains, tighter)


def alike_at_one_site(hashes: np.ndarray) -> list[list[int]]:
    """List the positions of the distinct, unlabelled files that `Copies` takes for one picture."""
    picture_of: dict[int, Hashable] = {}
    if chains := _chains(hashes, np.zeros(len(hashes), bool)):
        for chain in _group_by_chain(np.arange(len(hashes)), chains(NEAR)):
            if _is_short(chain, lambda files: len(files) / len(hashes)):
                picture_of |= dict.fromkeys(chain.tolist(), int(chain[0]))
            else:
                picture_of |= {file: tuple(key) for file, *key in _isolated(chain, chains)}
    return [same for same in group_by(sorted(picture_of), picture_of.get).values() if same[1:]]


def _is_short(chain: np.ndarray, share_of_domain: Callable[[np.ndarray], float]) -> bool:
    """Tell whether a chain has few enough files to be a burst."""
    if len(chain) > _LONGEST_BURST:
        return False
    return len(chain) <= _MOST_COPIES or share_of_domain(chain) <= 1 / 2


def _isolated(scene: np.ndarray, chains: Chains) -> Iterator[tuple[int, int, int]]:
    """Yield the files whose chain stays small at a wider radius, with their radius and chain."""
    for radius in sorted(r for r in _RADII if r * _ISOLATION <= NEAR):
        tight, loose = chains(radius)[scene], chains(radius * _ISOLATION)[scene]
        sizes = _chain_sizes(tight)
        for at in np.flatnonzero((sizes == _chain_sizes(loose)) & (sizes <= _MOST_COPIES)):
            yield int(scene[at]), radius, int(tight[at])


def _digests_without_blanks(
    examples: Iterable[Example], facts: Mapping[Example, ImageFacts]
) -> dict[Example, str]:
    """Give each example's digest, except for a blank that recurs, as at a mosaic's edge."""
    digests = {}
    for example in examples:
        if not isinstance(example.source, np.ndarray):
            known = facts.get(example)
            digests[example] = known.digest if known and known.digest else image_key(example)
        elif example.source.any():
            digests[example] = digest_of_features(example.source)
    blanks = {e for e in digests if not (e in facts and facts[e].perceptual_hash)}
    uses = Counter(digests[example] for example in blanks)
    return {e: digest for e, digest in digests.items() if uses[digest] <= _MOST_COPIES}


def _classes_of(examples: Iterable[Example]) -> set[tuple[str, str | None]]:
    return {(example.domain, example.label) for example in examples}


def _chains(hashes: np.ndarray, classes: np.ndarray) -> Chains | None:
    """Link near hashes, and merely similar ones of the same class. Give None if there are none."""
    forest, count = None, len(hashes)
    for one, other, apart in close_pairs(hashes):
        kept = (apart <= NEAR) | (classes[one] == classes[other])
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


def _chain_sizes(chain_of: np.ndarray) -> np.ndarray:
    _, members, counts = np.unique(chain_of, return_inverse=True, return_counts=True)
    return counts[members]


def _group_by_chain(files: np.ndarray, chain_of: np.ndarray) -> list[np.ndarray]:
    """Group the files by chain, and leave out those that stand alone."""
    files = files[_chain_sizes(chain_of[files]) > 1]
    files = files[np.argsort(chain_of[files], kind="stable")]
    return np.split(files, np.flatnonzero(np.diff(chain_of[files])) + 1) if len(files) else []
