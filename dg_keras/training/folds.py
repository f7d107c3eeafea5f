"""Folds that leave source domains out in turn, to show what to expect somewhere new.

They are made of the training and validation splits alone.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example, classes_of, domains_of, group_by
from dg_keras.data.domains.groups import stated_links
from dg_keras.data.io.image_facts import facts_in
from dg_keras.data.splits.copies import copies_in
from dg_keras.data.splits.splitting import Splits
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.training.earlier_run import EarlierRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fold:
    """Some source domains, with the examples of a run that never met them."""

    domains: tuple[str, ...]
    train: list[Example]
    """The run's training split without those domains. It keeps its order and its repeats."""
    val: list[Example]
    """The run's validation split without them. It may be empty."""
    scored: list[Example]
    """Their images, each once, but for any whose copy or group is in `train` or `val`."""


def leaves_out_sources(
    config: Config, splits: Splits, earlier: EarlierRun | None, takes_features: bool
) -> bool:
    """Settle `leave_out_sources`. It is false wherever no source could be left out."""
    if not config.leave_out_sources:
        return False
    sources = domains_of(splits.parts["train"])
    if len(sources) < 2 or not _new_to(earlier, sources):
        if config.leave_out_sources is True:
            reason = "there is only one" if len(sources) < 2 else "the earlier run trained on all"
            log.warning("Warning: no source domain can be left out, since %s.", reason)
        return False
    if config.leave_out_sources is True or takes_features:
        return True
    validated = _new_to(earlier, domains_of(splits.parts.get("val", [])))
    return bool(config.detector) and set(validated) <= set(sources)


def source_folds(
    dataset: DomainDataset,
    splits: Splits,
    earlier: EarlierRun | None = None,
    *,
    most_folds: int,
    most_scored: int,
) -> list[Fold]:
    """Make a fold for each source domain or, if they are many, for groups of like size.

    A domain or an image that `earlier` trained on is never left out, nor are the only domains
    that hold objects. No seed is involved.

    Args:
        most_scored: the most images to score in all. Each domain has an equal claim to them.
    """
    train, val = splits.parts["train"], splits.parts.get("val", [])
    sources = domains_of(train)
    names = set(_new_to(earlier, sources)) if len(sources) > 1 else set()
    images = list({e.name: e for e in (*train, *val) if e.domain in names}.values())
    if earlier and images:
        learnt = TrainedOn.of_run(earlier.folder, dataset).among(images, facts_in(dataset))
        images = [example for example in images if example not in learnt]
    pictures = copies_in(dataset).picture_of

    def links(example: Example) -> list[Hashable]:
        picture = [("picture", pictures[example])] if example in pictures else []
        return [*stated_links(example), *picture]

    links_of = {example: links(example) for example in {*train, *val}}
    folds = []
    for domains in _groups(Counter(example.domain for example in images), most_folds):
        kept = [[e for e in part if e.domain not in domains] for part in (train, val)]
        met = {link for part in kept for example in part for link in links_of[example]}
        fresh = [e for e in images if e.domain in domains and met.isdisjoint(links_of[e])]
        if fresh and any(example.class_names for example in kept[0]):
            scored = _sample(fresh, max(most_scored // len(names), 1))
            folds.append(Fold(domains, train=kept[0], val=kept[1], scored=scored))
    return folds


def shared_classes(folds: Sequence[Fold]) -> list[str]:
    """List the classes that some fold both trains on and is scored on."""
    each = (set(classes_of(fold.train)).intersection(classes_of(fold.scored)) for fold in folds)
    return sorted(set[str]().union(*each))


def _new_to(earlier: EarlierRun | None, domains: Sequence[str]) -> list[str]:
    met = earlier.recorded.trained_on if earlier else set()
    return [name for name in domains if name not in met]


def _groups(sizes: Counter[str], most: int) -> list[tuple[str, ...]]:
    """Deal the domains, the largest first, each to the group that has the fewest images."""
    groups: list[list[str]] = [[] for _ in range(min(most, len(sizes)))]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        min(groups, key=lambda group: sum(sizes[member] for member in group)).append(name)
    return sorted(tuple(sorted(group)) for group in groups)


def _sample(examples: list[Example], most_of_a_domain: int) -> list[Example]:
    """Draw from each domain by a hash of the names, and keep the examples' order."""

    def lot(example: Example) -> bytes:
        return hashlib.sha256(example.name.encode(errors="backslashreplace")).digest()

    domains = group_by(examples, lambda example: example.domain).values()
    drawn = {example for own in domains for example in sorted(own, key=lot)[:most_of_a_domain]}
    return [example for example in examples if example in drawn]
