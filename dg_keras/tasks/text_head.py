"""A linear head that starts from its classes' texts, and is pulled towards them as it trains.

The texts only set the weights and add a penalty, so the stored model is an ordinary classifier.
The penalty is `text_pull` / 2 × the squared distance between the head and the texts' own. With
`auto`, `choose_trust` chooses it. A run that uses no text equals one without, weight for weight.
A head is a matrix with a column for each class, and its biases in the last row.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.algorithms import LowRank
from dg_keras.config.keys import Config
from dg_keras.config.namespaces import algorithm_class
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.errors import UserError, counted, unknown
from dg_keras.files import cache_dir
from dg_keras.metrics.pairing import class_name_matcher
from dg_keras.networks.backbones.catalogue import BackboneSpec, backbone_spec
from dg_keras.networks.network import Network
from dg_keras.pipeline.stores import FeatureCache
from dg_keras.tasks.softmax import fit_softmax

log = logging.getLogger(__name__)
TEMPLATES = ("an image of {}.", "a photo of {}.", "a bad photo of {}.", "art of {}.")
_SERIAL_NUMBER = re.compile(r"n?\d+[\W_]+(?=[^\W\d_])")
_DETERMINERS = ("a", "an", "the", "some", "no")
_NAMES_SHOWN = 10
PULLS = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
"""The strengths to try, strongest first. The first leaves the texts all but alone."""
CREDIBLE_GAP = 0.05
"""The loss of accuracy, against a plain head, beyond which texts must prove their use."""
MOST_FOLDS = 5
MOST_FITTED, FITTED_PER_CLASS = 3000, 20  # A fit samples the larger of these sizes.
MOST_ITERATIONS = 40


class ClassTexts:
    """The text vector of each class, from its name or from its descriptions."""

    def __init__(self, config: Config, classes: Sequence[str]) -> None:
        """Embed the texts. This may build the text tower, which draws from the global seed."""
        self.config, self.phrases = config, phrases_of(classes, config.descriptions)
        self.vectors = class_vectors(backbone_spec(config.backbone), self.phrases.values())

    def anchor(
        self, network: Network, train: Sequence[Example], inputs: np.ndarray, kept: Collection[int]
    ) -> None:
        """Start and pull the head's classes, as far as `train` bears their texts out.

        The `kept` classes go on from the weights that an earlier run gave them.
        """
        config, ids = self.config, {name: at for at, name in enumerate(self.phrases)}
        labels = np.array([ids[str(example.label)] for example in train])
        features = inputs[:: len(inputs) // len(train)]  # One view of each image.
        centre, scale = network.encoder.get_weights()
        rows = np.hstack([(features - centre) * scale, np.ones_like(features[:, :1])])
        # One length for all images keeps the head linear, and changes no image's best text.
        kernel = self.vectors.T / np.linalg.norm(features, axis=1).mean()
        texts = np.vstack([kernel / scale, centre @ kernel]).astype(rows.dtype)
        logits = rows @ texts
        is_given = config.text_pull != "auto"
        if is_given:
            trust = TextTrust(fitting_texts(logits, labels), float(config.text_pull), {})
        else:
            trust = choose_trust(rows, labels, train, texts, config.l2)
        accuracy = float(np.mean(logits.argmax(1) == labels))
        network.text_verdict = TextReport(self.phrases, trust, accuracy, is_given)
        if trust.pull:
            trusted = trust.fits | is_given
            anchor = anchor_of(texts, trusted)
            fresh = trusted & ~np.isin(np.arange(len(ids)), list(kept))
            parts = (anchor[:-1], anchor[-1])
            for weight, own in zip(network.class_layer.weights, parts, strict=True):
                weight.assign(np.where(fresh, own, weight.numpy()))
                weight.regularizer = Pull(own, trust.pull * trusted, config.l2)


class Pull(keras.regularizers.Regularizer):
    """A penalty whose gradient, with the algorithm's `l2`, is (pull + l2) × (weights − anchor)."""

    def __init__(self, anchor: np.ndarray, pulls: np.ndarray, l2: float) -> None:
        self.anchor, self.pulls, self.l2 = anchor, pulls.astype(anchor.dtype), l2

    def __call__(self, weights: Any) -> Any:
        change = ops.subtract(weights, self.anchor)
        return ops.sum(change * (change * self.pulls / 2 - self.l2 * self.anchor))


@dataclass(frozen=True)
class TextTrust:
    """Which texts a head uses, how hard it is pulled towards them, and the evidence."""

    fits: np.ndarray
    """True for each class whose text agrees with its images."""
    pull: float | None
    """The strength of the pull, or None if the texts are not to be used."""
    accuracies: dict[float | None, float]
    """The accuracy on what was left out, by pull. None stands for the plain head."""
    left_out: str | None = None
    """What was left out in turn: `domains` or `examples`."""


@dataclass(frozen=True)
class TextReport:
    """What a run made of its classes' texts, for its log and its results."""

    phrases: Mapping[str, Sequence[str]]
    trust: TextTrust
    text_accuracy: float
    is_given: bool

    @property
    def misfits(self) -> list[str]:
        return [name for name, fits in zip(self.phrases, self.trust.fits, strict=True) if not fits]

    def as_results(self) -> dict[str, Any]:
        trust = self.trust
        return {
            "used": trust.pull is not None,
            "pull": trust.pull,
            "source": "given" if self.is_given else "chosen",
            "misfits": self.misfits,
            "text_accuracy": self.text_accuracy,
            "left_out": trust.left_out,
            "accuracy_by_pull": {
                f"{pull:g}" if pull else "plain": value for pull, value in trust.accuracies.items()
            },
            "texts": {name: list(texts) for name, texts in self.phrases.items()},
        }

    def announce(self) -> None:
        trust, misfits = self.trust, self.misfits
        alone = f"The classes' texts alone label {self.text_accuracy:.1%} of the training images."
        evidence = ""
        if scores := trust.accuracies:
            best = trust.pull or max(PULLS, key=scores.__getitem__)
            evidence = (
                f" On {'source domains' if trust.left_out == 'domains' else 'training images'} "
                f"left out in turn, a head with the texts scores {scores[best]:.1%}, and a plain "
                f"one {scores[None]:.1%}."
            )
        if trust.pull:
            log.info("%s%s The pull towards them is %g.", alone, evidence, trust.pull)
        else:
            log.warning("Warning: the head is a plain one, without texts. %s%s", alone, evidence)
        if misfits:
            shown = misfits[:_NAMES_SHOWN]
            if len(misfits) > _NAMES_SHOWN:
                shown.append("...")
            log.warning(
                "Warning: the texts of %s of %s classes do not fit their images%s: %s. Check the "
                "labels, or say what these classes show with --descriptions.",
                len(misfits),
                len(self.phrases),
                ", and are not used" if trust.pull and not self.is_given else "",
                ", ".join(shown),
            )


def fitting_texts(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Find the texts that their class picks most often, and no other class more often."""
    count = logits.shape[1]
    rates = np.zeros((count, count))
    np.add.at(rates, (labels, logits.argmax(1)), 1)
    rates /= np.maximum(rates.sum(1, keepdims=True), 1)
    others = rates - np.eye(count)
    return np.diag(rates) > np.maximum(others.max(0), others.max(1))


def anchor_of(texts: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Centre the trusted texts, which changes no probability, so that zero is a neutral class."""
    return (texts - texts[:, trusted].mean(1, keepdims=True)) * trusted


def choose_trust(
    rows: np.ndarray, labels: np.ndarray, examples: Sequence[Example], texts: np.ndarray, l2: float
) -> TextTrust:
    """Choose the strongest pull that is within a standard error of the best, on left-out data.

    Near-ties go to the texts, since they know domains that the sources do not show. But doubtful
    texts must beat a plain head by two: the best of several pulls often does by one, by luck.

    `rows` end with a 1 for the bias. `texts` is the head that the texts make.
    """
    fits = fitting_texts(rows @ texts, labels)
    if 2 * fits.sum() <= len(fits):  # So few may fit by chance.
        return TextTrust(fits, None, {})
    folds, left_out = folds_of(examples, labels)
    judged = _is_learnable(folds, labels)
    if not judged.any():
        return TextTrust(fits, PULLS[0], {})
    anchor, candidates = anchor_of(texts, fits), [*PULLS, None]
    right = np.zeros((len(candidates), len(rows)))
    for fold in np.unique(folds[judged]):
        kept = np.random.default_rng(0).permutation(np.flatnonzero(folds != fold))
        kept = kept[: max(MOST_FITTED, FITTED_PER_CLASS * len(fits))]
        train, truth, out = rows[kept], labels[kept], folds == fold
        change = np.zeros_like(anchor)
        for at, pull in enumerate(candidates):  # Each fit starts from the one before.
            towards = anchor if pull else np.zeros_like(anchor)
            pulls = l2 + (pull or 0) * fits
            change = fit_softmax(
                train, truth, train @ towards, pulls, iterations=MOST_ITERATIONS, start=change
            )
            head = towards + change
            right[at, out] = (rows[out] @ head).argmax(1) == labels[out]

    right, folds = right[:, judged], folds[judged]
    weights = 1 / (np.bincount(folds)[folds] * len(np.unique(folds)))
    accuracies = right @ weights
    allowed = ~_is_clear(right[accuracies.argmax()] - right, weights, errors=1)
    if not fits.all() or accuracies[0] < accuracies[-1] - CREDIBLE_GAP:
        allowed &= _is_clear(right - right[-1], weights, errors=2)
    chosen = candidates[allowed.argmax()] if allowed.any() else None
    by_pull = dict(zip(candidates, accuracies.tolist(), strict=True))
    return TextTrust(fits, chosen, by_pull, left_out)


def _is_clear(gains: np.ndarray, weights: np.ndarray, errors: float) -> np.ndarray:
    """Tell which rows of paired differences have a mean above `errors` standard errors."""
    means = gains @ weights
    return means > errors * np.sqrt(np.square(gains - means[:, None]) @ np.square(weights))


def folds_of(examples: Sequence[Example], labels: np.ndarray) -> tuple[np.ndarray, str]:
    """Deal examples into folds by domain, or by group if few classes are in two domains."""

    def dealt(keys: list[str]) -> np.ndarray:
        return np.unique(keys, return_inverse=True)[1] % MOST_FOLDS

    by_domain = dealt([example.domain for example in examples])
    if _is_learnable(by_domain, labels).mean() > 0.5:
        return by_domain, "domains"
    return dealt([example.group or example.name for example in examples]), "examples"


def _is_learnable(folds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Find the examples whose class is in another fold too. Any other would favour the texts."""
    classes, _ = np.unique([labels, folds], axis=1)
    return np.bincount(classes)[labels] > 1


def with_descriptions_in_use(config: Config) -> Config:
    """Turn `text_pull` on for descriptions, unless it is set or the backbone reads no text."""
    is_open = config.descriptions and "text_pull" not in config.model_fields_set
    if is_open and backbone_spec(config.backbone).embed_texts:
        return config.replace(text_pull="auto")
    return config


def require_suitable(config: Config, dataset: DomainDataset) -> None:
    """Refuse a `text_pull` unless the head is one linear layer on a backbone that reads text."""
    if not dataset.has_images:
        obstacle = f"{dataset.name} holds ready-made features"
    elif not backbone_spec(config.backbone).embed_texts:
        obstacle = f"{config.backbone} reads no text"
    elif config.freeze != "all":
        obstacle = f"freeze is {config.freeze}"
    elif config.hidden:
        obstacle = "hidden gives it more layers"
    elif not suits(algorithm_class(config)):
        obstacle = f"{config.algo_name} needs a head of another kind"
    else:
        return _require_known(config.descriptions, dataset.classes)
    raise UserError(
        "A head that starts from the classes' texts is one linear layer on a frozen SigLIP, such "
        f"as siglip_base, but {obstacle}. For a head without texts, add --set text_pull=none."
    )


def suits(algorithm: Any) -> bool:
    """Tell whether a method trains a plain linear head. LowRank trains factors in its place."""
    return not (algorithm.shapes_features or issubclass(algorithm, LowRank))


def phrases_of(
    classes: Sequence[str], descriptions: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[str]]:
    """Give each class its descriptions, or else its name in words."""
    class_named = class_name_matcher(classes)
    described = {class_named(name): texts for name, texts in descriptions.items()}
    names = zip(classes, _unnumbered(classes), strict=True)
    return {name: described.get(name) or [_in_words(rest)] for name, rest in names}


def _require_known(described: Collection[str], classes: Collection[str]) -> None:
    class_named, seen = class_name_matcher(classes), dict[str, str]()
    for name in described:
        if class_named(name) not in classes:
            raise unknown("class in descriptions:", name, classes)
        other = seen.setdefault(class_named(name), name)
        if other != name:
            raise UserError(f"descriptions gives one class as {other} and {name}. Remove one.")


def class_vectors(spec: BackboneSpec, phrases: Collection[Sequence[str]]) -> np.ndarray:
    """Embed each class as a row, whose product with features of length 1 is a logit."""
    prompts = [[t.format(_with_article(p)) for p in own for t in TEMPLATES] for own in phrases]
    rows = _embedded(spec, [prompt for own in prompts for prompt in own])
    starts = np.cumsum([0, *map(len, prompts)])[:-1]
    sums = np.add.reduceat(rows, starts)
    return sums * (np.linalg.norm(rows[0]) / np.linalg.norm(sums, axis=1, keepdims=True))


def _embedded(spec: BackboneSpec, texts: Sequence[str]) -> np.ndarray:
    """Embed texts, times the model's scale. Cached ones need no text tower."""

    def embed(missing: list[int]) -> np.ndarray:
        assert spec.embed_texts
        log.info("Embedding %s, which later runs will reuse.", counted(len(missing), "text"))
        found = spec.embed_texts([texts[at] for at in missing])
        return found.scale * found.vectors

    digests = [hashlib.sha256(ascii(text).encode()).hexdigest() for text in texts]
    cache = FeatureCache(cache_dir() / "features" / f"{spec.checksum}-texts-v1")
    return cache.features(digests, embed)


def _unnumbered(names: Sequence[str]) -> Sequence[str]:
    """Drop serial numbers, as in `001.ak47`, unless only they differ, as in `3_leaf`."""
    rests = [name[found.end() :] for name in names if (found := _SERIAL_NUMBER.match(name))]
    return rests if len(set(rests)) == len(names) else names


def _in_words(name: str) -> str:
    """Read `alarm_clock`, `Alarm-Clock` and `AlarmClock` as "alarm clock"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)
    return " ".join(re.sub(r"[-_.,+/()\[\]]", " ", spaced).lower().split()) or name


def _with_article(phrase: str) -> str:
    if phrase.lower().partition(" ")[0] in _DETERMINERS and " " in phrase:
        return phrase
    return f"an {phrase}" if phrase.lower().startswith(tuple("aeiou")) else f"a {phrase}"
