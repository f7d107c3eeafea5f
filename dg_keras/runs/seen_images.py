"""The images that a run has seen: those that it trained on, or was adapted to."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.data.dataset import DomainDataset, Example, as_checksum, file_of
from dg_keras.data.domains.groups import stated_group
from dg_keras.data.io import images, perceptual_hashes
from dg_keras.data.io.image_facts import Facts, facts_in, facts_of
from dg_keras.data.io.text_files import csv_rows, from_cell, read_table
from dg_keras.data.splits.copies import Copies, copies_in, digest_of_features
from dg_keras.data.splits.splitting import FEW, Splits
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch
from dg_keras.runs import migrate
from dg_keras.runs.run_folder import RunFolder

log = logging.getLogger(__name__)
COLUMNS = ("image_name", "sha256", "labelled")


class SeenImage(NamedTuple):
    """A row of adapted_to.csv: an image of a site that a run was adapted to."""

    name: str
    digest: str
    labelled: bool


def digest_of(example: Example, facts: Facts) -> str:
    """Digest an example's image or features, whatever it is called."""
    if isinstance(example.source, np.ndarray):
        return digest_of_features(example.source)
    return str(facts[example].digest)


def digest_of_source(source: images.Source | np.ndarray) -> str:
    if isinstance(source, np.ndarray):
        return digest_of_features(source)
    return images.digest(source)


def file_digest(source: Any) -> str:
    """Digest an image's file, whichever bands are shown; or a patch, or a row of features."""
    return digest_of_source(source if isinstance(source, Patch) else file_of(source) or source)


def checksum_of(source: Any) -> str:
    """Identify an image in a sheet, or in the table that a page for marking saves."""
    return as_checksum(file_digest(source))


def read_adapted_to(folder: RunFolder) -> list[SeenImage]:
    if not folder.read_config()[1].adaptations:
        return []
    if not folder.adapted_to.exists():
        log.warning("Warning: %s is gone, so the site's images are unknown.", folder.adapted_to)
        return []
    rows = read_table(folder.adapted_to, COLUMNS).rows
    return [SeenImage(from_cell(r["image_name"]), r["sha256"], r["labelled"] == "1") for r in rows]


def labelled_digests(folder: RunFolder) -> set[str]:
    """Give the digests of the sites' images whose labels a run was given."""
    return {image.digest for image in read_adapted_to(folder) if image.labelled}


def write_adapted_to(folder: RunFolder, seen: Sequence[SeenImage]) -> None:
    with csv_rows(folder.adapted_to, COLUMNS) as write_row:
        for image in seen:
            write_row([image.name, image.digest], [int(image.labelled)])


@dataclass(frozen=True)
class TrainedOn:
    """A record that recognises a model's training images, yet holds no name and no picture."""

    keys: np.ndarray
    """Short digests of the files, and of the groups that they were in."""
    hashes: np.ndarray
    reaches: np.ndarray
    """The number of bits in which a copy may differ from each perceptual hash."""

    @classmethod
    def of(cls, examples: Iterable[Example], facts: Facts, copies: Copies) -> "TrainedOn":
        examples = list(examples)
        known = [copies.digest_of[e] for e in examples if e in copies.digest_of]
        hash_of = _hashes((e for e in examples if e in copies.radius_of), facts)
        reaches = {own: copies.radius_of[example] for example, own in hash_of.items()}
        hashes = sorted(reaches)  # Their order would tell the classes.
        return cls(
            np.unique(_keys([*known, *filter(None, map(_group_of, examples))])),
            perceptual_hashes.as_array(hashes),
            np.array([reaches[each] for each in hashes], np.uint8),
        )

    @classmethod
    def joined(cls, records: Iterable["TrainedOn"]) -> "TrainedOn":
        records = [cls(_keys([]), perceptual_hashes.as_array([]), np.zeros(0, np.uint8)), *records]
        hashes = np.concatenate([record.hashes for record in records])
        firsts = np.unique(hashes["bits"], axis=0, return_index=True)[1]
        return cls(
            np.unique(np.concatenate([record.keys for record in records])),
            hashes[firsts],
            np.concatenate([record.reaches for record in records])[firsts],
        )

    @classmethod
    def of_run(cls, folder: RunFolder, dataset: DomainDataset | None = None) -> "TrainedOn":
        """Read a run's record. Without one, go by its data, of which `dataset` may be a copy."""
        stored = files.read_arrays(folder.trained_on) or {}
        if stored.keys() >= {"keys", "hashes", "reaches"}:
            return cls(stored["keys"], stored["hashes"], stored["reaches"])
        config, recorded = folder.read_config()
        records = [replace(cls.joined([]), keys=_keys(labelled_digests(folder)))]
        if found := migrate.training_examples(folder.path, config, recorded, dataset):
            data, examples = found
            records.append(cls.of(examples, facts_in(data), copies_in(data)))
        if parent := migrate.parent_run(folder.path, config, recorded):
            records.append(cls.of_run(RunFolder(parent), dataset))
        return cls.joined(records)

    def write(self, folder: RunFolder) -> None:
        with files.atomic(folder.trained_on) as path, path.open("wb") as file:
            np.savez(file, keys=self.keys, hashes=self.hashes, reaches=self.reaches)

    def plus(self, examples: Sequence[Example], facts: Facts) -> "TrainedOn":
        return self.joined([self, self.of(examples, facts, Copies(examples, facts))])

    def strict(self) -> "TrainedOn":
        """Give a record that knows copies, but not other shots of the same scene."""
        return replace(self, reaches=np.minimum(self.reaches, perceptual_hashes.SAME))

    def among(self, examples: Sequence[Example], facts: Facts) -> set[Example]:
        """Find the examples that were trained on: as they are, saved anew, or by their group."""
        known = np.isin(_keys(digest_of(example, facts) for example in examples), self.keys)
        known |= np.isin(_keys(map(_group_of, examples)), self.keys)
        found = {example for example, is_known in zip(examples, known, strict=True) if is_known}
        others = _hashes((e for e in examples if e not in found and e in facts), facts)
        if not others:
            return found
        asked, count = list(others), len(self.hashes)
        hashes = np.concatenate([self.hashes, perceptual_hashes.as_array(list(others.values()))])
        for ours, theirs, apart in perceptual_hashes.close_pairs(hashes):
            across = (ours < count) & (theirs >= count)
            close = apart[across] <= self.reaches[ours[across]]
            found.update(asked[at - count] for at in theirs[across][close])
        return found

    def among_sources(self, sources: Sequence[images.Source | np.ndarray]) -> list[bool]:
        """Tell for each image whether it was trained on. This decodes them."""
        plain = [each.path if isinstance(each, images.CheckedFile) else each for each in sources]
        examples = [Example("", "", source) for source in plain]
        found = self.among(examples, facts_of(examples))
        return [example in found for example in examples]

    def left_out_of(self, splits: Splits, facts: Facts, domains: Set[str] | None = None) -> Splits:
        """Apply `without` to splits. If nothing is left of `val`, the last model is selected."""
        parts = self.without(splits.parts, facts, domains)
        selection = splits.selection if "val" in parts or splits.selection == "oracle" else "last"
        return replace(splits, parts=parts, selection=selection)

    def without(
        self, parts: Mapping[str, Sequence[Example]], facts: Facts, domains: Set[str] | None = None
    ) -> dict[str, list[Example]]:
        """Leave the images that were trained on out of each part but `train`; drop emptied parts.

        Args:
            domains: those that the model is known to have met. If they are given, it is an error
                for all of `test` to be left out, or most of any other domain.
        """
        scored = [e for name, part in parts.items() if name != "train" for e in part]
        learnt = self.among(scored, facts)
        if domains is not None:
            _require_fresh(parts.get("test", []), learnt, domains)
        kept = {}
        for name, part in parts.items():
            if fresh := [example for example in part if name == "train" or example not in learnt]:
                kept[name] = fresh
            if len(fresh) < len(part):
                share = f"{len(part) - len(fresh):,} of {counted(len(part), 'image')}"
                first = next(example.name for example in part if example in learnt)
                message = f"leave out {share} that the model was trained or adapted on"
                log.warning("Warning: the %s scores %s, such as %s.", name, message, first)
        return kept


def _require_fresh(test: Sequence[Example], learnt: Set[Example], met: Set[str]) -> None:
    """Refuse a test of training images, such as a source domain under a new name."""
    stale = [example for example in test if example in learnt]
    sizes, counts = (Counter(example.domain for example in part) for part in (test, stale))
    renamed = [name for name in counts.keys() - met if counts[name] > max(FEW, sizes[name] / 2)]
    if stale and len(stale) == len(test):
        fault = f"all these test images, such as {stale[0].name}"
    elif renamed:
        name = min(renamed)
        first = next(example.name for example in stale if example.domain == name)
        fault = f"{counts[name]:,} of the {sizes[name]:,} images of {name!r}, such as {first}"
    else:
        return
    raise UserError(
        f"The model was trained or adapted on {fault}, or on copies of them, so they cannot test "
        "it. Test it on images that it has not seen."
    )


def _hashes(examples: Iterable[Example], facts: Facts) -> dict[Example, Any]:
    hashes = {example: facts[example].perceptual_hash for example in examples}
    return {example: own for example, own in hashes.items() if own}


def _keys(texts: Iterable[str]) -> np.ndarray:
    encoded = (text.encode(errors="backslashreplace") for text in texts)
    return np.frombuffer(b"".join(hashlib.sha256(each).digest()[:8] for each in encoded), "<u8")


def _group_of(example: Example) -> str:
    """Name an example's group with its domain, since other data may use the same name."""
    return f"{example.domain}\0{group}" if (group := stated_group(example)) else ""
