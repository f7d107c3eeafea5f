"""Validation scores for each domain, however many domains the validation data turns out to have."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.backend.keras_internals import mask_of, set_mask
from dg_keras.metrics.detection_accuracy import accuracy_of, found_boxes
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
BOX_SCORES = ("f1", "accuracy")
_HELD_BYTES = 16 << 20
Ratios = dict[str, tuple[Tensor, Tensor]]
"""By name, what each example adds above the line and below it."""


class DomainScores:
    """A step hands over its examples' rows, which are scored by domain outside the graph.

    No metric is copied. Each domain has values of its own for the variables of the one that
    `compile` made, so any metric that keeps its state in Keras variables works.
    """

    def __init__(self, metrics: Any) -> None:
        self._metrics, self.is_open = metrics, False
        self.is_traced = False
        """Whether steps are to hand over their rows, which a user's own loop has no use for."""
        self._held: list[tuple[Any, list[np.ndarray]]] = []
        self._held_bytes = 0
        self._sums: dict[tuple[str, int], np.ndarray] = {}
        self._states: dict[int, list[Tensor]] = {}

    @cached_property
    def divides_metrics(self) -> bool:
        """After an update: whether all keep their state where a domain can be given its own."""
        if others := [metric.name for metric in self._metrics.metrics if not metric.variables]:
            log.warning(
                "Warning: %s keeps its state outside Keras's variables, so only the loss is given "
                "for each domain. Make that state with add_variable.",
                others[0],
            )
        return not others

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._sums, self._states, self.is_open = defaultdict(lambda: np.zeros(2)), {}, True
        try:
            yield
        finally:
            self._held, self._held_bytes, self.is_open = [], 0, False

    def hand_over(self, domains: Tensor, ratios: Ratios, judged: Sequence[Any] = ()) -> None:
        """In a step. `judged` is what the metrics take: labels, outputs and sample weights."""
        masks = [mask_of(output) for output in tf.nest.flatten(judged[1:2])]
        rows = {"domains": domains, "ratios": ratios, "judged": tuple(judged), "masks": masks}
        parts = tf.nest.flatten(rows, expand_composites=True)
        shape = tf.nest.map_structure(_form_of, rows)

        def hold(*arrays: np.ndarray) -> None:
            if self.is_open:
                self._held.append((shape, [np.array(array) for array in arrays]))
                self._held_bytes += sum(array.nbytes for array in arrays)

        tf.numpy_function(hold, [_plain(part) for part in parts if part is not None], [])

    def catch_up(self) -> None:
        """Between steps. Rows wait, since a metric takes many of them as quickly as a few."""
        if self._held_bytes > _HELD_BYTES:
            self._score_held()

    def results(self) -> dict[str, dict[int, float]]:
        self._score_held()
        found: dict[str, dict[int, float]] = defaultdict(dict)
        for (name, domain), (above, below) in sorted(self._sums.items()):
            if below:
                found[name][domain] = float(above / below)
        for domain, state in sorted(self._states.items()):
            for name, value in flat_scores(self._metrics.stateless_result(state)).items():
                found[name][domain] = value
        return found

    def _score_held(self) -> None:
        alike: dict[Any, list[list[np.ndarray]]] = defaultdict(list)
        forms = {id(form): form for form, _ in self._held}
        for at, (form, arrays) in enumerate(self._held):
            is_ragged = any(isinstance(x, tf.RaggedTensorSpec) for x in tf.nest.flatten(form))
            alike[id(form), at * is_ragged, *(x.shape[1:] for x in arrays)].append(arrays)
        self._held, self._held_bytes = [], 0
        for (form, *_), steps in alike.items():
            joined = iter(map(np.concatenate, zip(*steps, strict=True)))
            slots = tf.nest.flatten(forms[form], expand_composites=True)
            parts = [None if slot is None else tf.constant(next(joined)) for slot in slots]
            self._score(tf.nest.pack_sequence_as(forms[form], parts, expand_composites=True))

    def _score(self, rows: dict[str, Any]) -> None:
        domains = rows.pop("domains").numpy()
        for domain in np.unique(domains[domains >= 0]).tolist():
            chosen = np.flatnonzero(domains == domain)
            for name, ratio in rows["ratios"].items():
                self._sums[name, domain] += [
                    part.numpy()[chosen].sum(dtype=float) for part in ratio
                ]
            if not rows["judged"]:
                continue
            judged, masks = tf.nest.map_structure(
                lambda part, chosen=chosen: None if part is None else tf.gather(part, chosen),
                (rows["judged"], rows["masks"]),
            )
            for output, mask in zip(tf.nest.flatten(judged[1]), masks, strict=True):
                if mask is not None:
                    set_mask(output, mask)
            state = self._states.get(domain) or self._metrics.stateless_reset_state()
            self._states[domain] = self._metrics.stateless_update_state(state, *judged)


def flat_scores(results: dict[str, Any]) -> dict[str, Any]:
    """Plain numbers by name. A metric may give a dict, or a value for each class."""
    flat: dict[str, Any] = {}
    for name, value in results.items():
        if isinstance(value, dict):
            flat |= flat_scores(value)
        else:
            flat[name] = float(value) if np.ndim(value) == 0 else np.asarray(value)
    return flat


def box_ratios(truth: Any, found: dict[str, Tensor], threshold: float) -> Ratios:
    """`f1` over all boxes, and the wheat benchmark's `accuracy` of each image."""

    def counted(*arrays: np.ndarray) -> np.ndarray:
        rows = []
        for true, true_classes, used, boxes, scores, classes in zip(*arrays, strict=True):
            taken = found_boxes(true[used], boxes, scores, true_classes[used], classes, threshold)
            counts = int(used.sum()), int((scores > np.float32(threshold)).sum()), int(taken.sum())
            rows.append((2 * counts[2], counts[0] + counts[1], accuracy_of(*counts), 1))
        return np.array(rows, np.float32).reshape(-1, 4)

    given = [*truth, *(tf.cast(found[key], tf.float32) for key in ("boxes", "scores", "classes"))]
    rows = tf.ensure_shape(tf.numpy_function(counted, given, tf.float32), (None, 4))
    return {"f1": (rows[:, 0], rows[:, 1]), "accuracy": (rows[:, 2], rows[:, 3])}


def _form_of(part: Tensor) -> tf.TypeSpec | None:
    if isinstance(part, tf.RaggedTensor):
        return tf.type_spec_from_value(part)
    return None if part is None else tf.TensorSpec(None)


def _plain(part: Tensor) -> Tensor:
    part = tf.convert_to_tensor(part)
    return tf.cast(part, tf.float32) if part.dtype == tf.bfloat16 else part
