"""How far a linear head can trust its classes' texts, as the training examples alone tell.

A head is a matrix with a column for each class, and its biases in the last row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its parts are imported on first use, which most runs are spared.

from dg_keras.data.dataset import Example

PULLS = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
"""Strongest first. The first leaves the text all but alone."""
CREDIBLE_GAP = 0.05
"""Texts that alone score further below a plain head than this have to prove their use."""
MOST_FOLDS = 5
MOST_FITTED, FITTED_PER_CLASS = 3000, 20
"""A fit takes a sample of the larger of these sizes."""
MOST_ITERATIONS = 40


@dataclass(frozen=True)
class TextTrust:
    fits: np.ndarray
    """For each class, whether its text agrees with its images."""
    pull: float | None
    """None if the texts are not to be used."""
    accuracies: dict[float | None, float]
    """On what was left out, for each pull that was tried. None is the plain head."""
    left_out: str | None = None
    """`domains` or `examples`."""


def fitting_texts(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A text fits if its class picks it most often, and no class picks it more often."""
    count = logits.shape[1]
    rates = np.zeros((count, count))
    np.add.at(rates, (labels, logits.argmax(1)), 1)
    rates /= np.maximum(rates.sum(1, keepdims=True), 1)
    others = rates - np.eye(count)
    return np.diag(rates) > np.maximum(others.max(0), others.max(1))


def anchor_of(texts: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """What the trusted texts share changes no probability; without it, zero is a neutral class."""
    return (texts - texts[:, trusted].mean(1, keepdims=True)) * trusted


def choose_trust(
    rows: np.ndarray, labels: np.ndarray, examples: Sequence[Example], texts: np.ndarray, l2: float
) -> TextTrust:
    """The strongest pull that is within a standard error of the best, on what is left out.

    Near-ties go to the texts, since they know domains that the sources do not show. But doubtful
    texts must beat a plain head by two: the best of several pulls often does by one, by luck.

    `rows` end with a 1 for the bias. `texts` is the head that the texts make.
    """
    fits = fitting_texts(rows @ texts, labels)
    if 2 * fits.sum() <= len(fits):  # So few may fit by chance.
        return TextTrust(fits, None, {})
    folds, left_out = folds_of(examples, labels)
    if not (judged := _is_learnable(folds, labels)).any():
        return TextTrust(fits, PULLS[0], {})
    anchor, candidates = anchor_of(texts, fits), [*PULLS, None]
    right = np.zeros((len(candidates), len(rows)))
    for fold in np.unique(folds[judged]):
        kept = np.random.default_rng(0).permutation(np.flatnonzero(folds != fold))
        kept = kept[: max(MOST_FITTED, FITTED_PER_CLASS * len(fits))]
        data, out, head = (rows[kept], labels[kept]), folds == fold, anchor
        for at, pull in enumerate(candidates):
            towards, start = (anchor, head) if pull else (0 * anchor, head - anchor)
            head = fitted_head(*data, towards, l2 + (pull or 0) * fits, start)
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
    """For each row of paired differences, whether its mean exceeds so many standard errors."""
    means = gains @ weights
    return means > errors * np.sqrt(np.square(gains - means[:, None]) @ np.square(weights))


def folds_of(examples: Sequence[Example], labels: np.ndarray) -> tuple[np.ndarray, str]:
    """Each example's fold: its domain's, or its group's if few classes are in two domains."""

    def dealt(keys: list[str]) -> np.ndarray:
        return np.unique(keys, return_inverse=True)[1] % MOST_FOLDS

    by_domain = dealt([example.domain for example in examples])
    if _is_learnable(by_domain, labels).mean() > 0.5:
        return by_domain, "domains"
    return dealt([example.group or example.name for example in examples]), "examples"


def _is_learnable(folds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether its class is in another fold too. If not, it would count for the texts unfairly."""
    classes, _ = np.unique([labels, folds], axis=1)
    return np.bincount(classes)[labels] > 1


def fitted_head(
    rows: np.ndarray, labels: np.ndarray, anchor: np.ndarray, pulls: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Minimises the mean cross-entropy + each class's pull / 2 × its squared distance."""
    truth = np.eye(anchor.shape[1], dtype=rows.dtype)[labels]
    # Classes may differ a thousandfold in their pulls, which would slow the search.
    units = 1 / np.sqrt(pulls + PULLS[-1])

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(anchor.shape) * units
        logs = scipy.special.log_softmax(rows @ (anchor + change).astype(rows.dtype), axis=1)
        loss = np.sum(pulls * change**2) / 2 - np.sum(logs * truth, dtype=float) / len(rows)
        gradient = ((np.exp(logs) - truth).T @ rows).T / len(rows) + pulls * change
        return loss, (gradient * units).ravel()

    options = {"maxiter": MOST_ITERATIONS, "ftol": 1e-5}
    first = ((start - anchor) / units).ravel()
    found = scipy.optimize.minimize(
        loss_and_gradient, first, jac=True, method="L-BFGS-B", options=options
    )
    return (anchor + found.x.reshape(anchor.shape) * units).astype(rows.dtype)
