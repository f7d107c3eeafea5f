"""Fitting a linear softmax layer to features, on arrays. Needs no TensorFlow."""

import numpy as np
import scipy  # Its parts are imported on first use, which most runs are spared.

_LEAST_CURVATURE = 0.003


def fit_softmax(
    rows: np.ndarray,
    labels: np.ndarray,
    logits: np.ndarray,
    pull: float | np.ndarray,
    *,
    iterations: int,
    weights: np.ndarray | None = None,
    start: np.ndarray | None = None,
    tolerance: float = 1e-5,
) -> np.ndarray:
    """Find the D that minimises the cross-entropy of `logits + rows @ D`, plus pull·‖D‖²/2.

    Args:
        rows: features, with a column of ones if D is to hold a bias.
        labels: each row's class id.
        logits: what the layer that D is added to gives for each row.
        pull: one strength for all of D, or one for each class.
        iterations: the most steps of L-BFGS.
        weights: the weight of each row's loss. By default the losses are averaged.
        start: a guess at D. By default, zero.
        tolerance: the search ends when a step lowers the loss by less.
    """
    shape, picked = (rows.shape[1], logits.shape[1]), (np.arange(len(rows)), labels)
    shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights
    # Classes may differ a thousandfold in their pulls, which would slow the search.
    units = 1 / np.sqrt(pull + _LEAST_CURVATURE)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(shape) * units
        logs = scipy.special.log_softmax(logits + rows @ change.astype(rows.dtype), axis=1)
        errors = np.exp(logs)
        errors[picked] -= 1
        errors *= shares[:, None]
        gradient = (errors.T @ rows).T + pull * change
        return np.sum(pull * change**2) / 2 - shares @ logs[picked], (gradient * units).ravel()

    first = np.zeros(shape) if start is None else start / units
    options = {"maxiter": iterations, "ftol": tolerance}
    found = scipy.optimize.minimize(
        loss_and_gradient, first.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return (found.x.reshape(shape) * units).astype(rows.dtype)
