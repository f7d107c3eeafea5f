"""How far a linear head can trust its classes' texts, as the training examples alone tell.

A head is a matrix with a column for each class, and its biases in the last row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.tasks.softmax import fit_softmax

PULLS = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
"""The strengths to try, strongest first. The first leaves the texts all but alone."""
CREDIBLE_GAP = 0.05
"""Texts that alone score further below a plain head than this have to prove their use."""
MOST_FOLDS = 5
MOST_FITTED, FITTED_PER_CLASS = 3000, 20
"""A fit takes a sample of the larger of these sizes."""
MOST_ITERATIONS = 40


@dataclass(frozen=True)
class TextTrust:
    """Which texts a head uses, how hard it is pulled towards them, and the evidence."""

    fits: np.ndarray
    """True for each class whose text agrees with its images."""
    pull: float | None
    """The strength, or None if the texts are not to be used."""
    accuracies: dict[float | None, float]
    """The accuracy on what was left out, by pull. None stands for the plain head."""
    left_out: str | None = None
    """What was left out in turn: `domains` or `examples`."""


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
        train, truth, out, change = rows[kept], labels[kept], folds == fold, np.zeros_like(anchor)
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
    return TextTrust(
        fits, chosen, dict(zip(candidates, accuracies.tolist(), strict=True)), left_out
    )


def _is_clear(gains: np.ndarray, weights: np.ndarray, errors: float) -> np.ndarray:
    """Tell which rows of paired differences have a mean above so many standard errors."""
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
