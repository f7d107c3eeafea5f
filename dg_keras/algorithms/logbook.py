"""An algorithm's logs, overall and by domain: running means in training, and validation scores."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.backend.keras_internals import mask_of, set_mask
from dg_keras.errors import UserError
from dg_keras.metrics.detection import accuracy_of, found_boxes
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
MOST_NAMES = 32
MIXED = "batches of several domains"  # Logged for a check, and never shown.
_STEPS_TO_LOOK_SORTED = 10
BOX_SCORES = ("f1", "accuracy")
_WAITING_BYTES = 16 << 20
Ratios = dict[str, tuple[Tensor, Tensor]]
"""Each example's part of the numerator and of the denominator, by the score's name."""


class Logbook(keras.Layer):
    """Running means that need no declaring and that checkpoints keep, unlike Keras's metrics.

    A name takes a slot when it is first logged. Every value is already summed over replicas.
    """

    def __init__(self, num_domains: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.slots: dict[str, int] = {}
        state = {"initializer": "zeros", "trainable": False, "aggregation": "only_first_replica"}
        self.named = self.add_weight((2, MOST_NAMES), name="named", **state)
        self.by_domain = self.add_weight((2, num_domains), name="by_domain", **state)
        self.built = True

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        if name not in self.slots:
            if len(self.slots) == MOST_NAMES:
                raise ValueError(f"An algorithm can log at most {MOST_NAMES} names.")
            self.slots[name] = len(self.slots)
        slot = self.slots[name]
        column = tf.reshape([tf.cast(total, tf.float32), tf.cast(count, tf.float32)], (2, 1))
        self.named.assign_add(tf.pad(column, [[0, 0], [slot, MOST_NAMES - 1 - slot]]))

    def add_domains(self, totals: Tensor, counts: Tensor) -> None:
        self.by_domain.assign_add(tf.cast(tf.stack([totals, counts]), tf.float32))

    def means(self) -> dict[str, Tensor]:
        means = tf.unstack(tf.math.divide_no_nan(*tf.unstack(self.named.value)))
        return {name: means[at] for name, at in self.slots.items() if name != MIXED}

    def read(self) -> dict[str, float]:
        """Return, outside the graph, the mean of each name logged since the last `clear`."""
        totals, counts = self.named.numpy()
        shown = {name: at for name, at in self.slots.items() if counts[at] and name != MIXED}
        return {name: float(totals[at] / counts[at]) for name, at in shown.items()}

    def require_mixed_batches(self, method: str, num_domains: int) -> None:
        """Refuse sorted data, which has a mixed batch only where one domain meets the next."""
        if MIXED not in self.slots:
            return
        mixed, steps = map(int, self.named.numpy()[:, self.slots[MIXED]])
        is_sorted = mixed < num_domains and steps >= max(5 * mixed, _STEPS_TO_LOOK_SORTED)
        if is_sorted or (steps and not mixed):
            raise UserError(
                f"{method} compares the domains within a batch, but {mixed} of this epoch's "
                f"{steps} batches held more than one, so it trained as if there were none. Is "
                "the data sorted by domain? Mix it with dg.interleave_domains, or shuffle it whole."
            )

    def domain_means(self) -> dict[int, float]:
        """Return the mean loss of each domain met since the last `clear`."""
        totals, counts = self.by_domain.numpy()
        return {int(at): float(totals[at] / counts[at]) for at in np.flatnonzero(counts)}

    def clear(self) -> None:
        for variable in self.weights:
            variable.assign(np.zeros(variable.shape))


class DomainScores:
    """Validation scores for each domain, however many domains the data turns out to have.

    A step hands over its examples' rows, which are scored outside the graph. No metric is copied.
    Each domain has values of its own for the variables of the one that `compile` made, so any
    metric that keeps its state in Keras variables works.
    """

    def __init__(self, metrics: Any) -> None:
        self._metrics, self.is_open = metrics, False
        self.is_traced = False  # Only then do steps hand over rows: a user's own loop needs none.
        self._waiting: list[tuple[Any, list[np.ndarray]]] = []
        self._waiting_bytes = 0
        self._sums: dict[tuple[str, int], np.ndarray] = {}
        self._states: dict[int, list[Tensor]] = {}

    @cached_property
    def divides_metrics(self) -> bool:
        """True if every metric keeps its state in Keras's variables. Ask after an update."""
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
            self._waiting, self._waiting_bytes, self.is_open = [], 0, False

    def hand_over(self, domains: Tensor, ratios: Ratios, judged: Sequence[Any] = ()) -> None:
        """Take a step's rows. `judged` holds the labels, outputs and weights for the metrics."""
        masks = [mask_of(output) for output in tf.nest.flatten(judged[1:2])]
        rows = {"domains": domains, "ratios": ratios, "judged": tuple(judged), "masks": masks}
        parts = tf.nest.flatten(rows, expand_composites=True)
        shape = tf.nest.map_structure(_form_of, rows)

        def hold(*arrays: np.ndarray) -> None:
            if self.is_open:
                self._waiting.append((shape, [np.array(array) for array in arrays]))
                self._waiting_bytes += sum(array.nbytes for array in arrays)

        tf.numpy_function(hold, [_plain(part) for part in parts if part is not None], [])

    def catch_up(self) -> None:
        """Score the waiting rows if they are many: a metric takes many as quickly as a few."""
        if self._waiting_bytes > _WAITING_BYTES:
            self._score_waiting()

    def results(self) -> dict[str, dict[int, float]]:
        self._score_waiting()
        found: dict[str, dict[int, float]] = defaultdict(dict)
        for (name, domain), (numerator, denominator) in sorted(self._sums.items()):
            if denominator:
                found[name][domain] = float(numerator / denominator)
        for domain, state in sorted(self._states.items()):
            for name, value in flat_scores(self._metrics.stateless_result(state)).items():
                found[name][domain] = value
        return found

    def _score_waiting(self) -> None:
        alike: dict[Any, list[list[np.ndarray]]] = defaultdict(list)
        forms = {id(form): form for form, _ in self._waiting}
        for at, (form, arrays) in enumerate(self._waiting):
            is_ragged = any(isinstance(x, tf.RaggedTensorSpec) for x in tf.nest.flatten(form))
            apart = at if is_ragged else None  # Ragged rows cannot be joined.
            alike[id(form), apart, *(x.shape[1:] for x in arrays)].append(arrays)
        self._waiting, self._waiting_bytes = [], 0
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
    """Flatten metrics' results, each of which may be a dict or have a value for each class."""
    flat: dict[str, Any] = {}
    for name, value in results.items():
        if isinstance(value, dict):
            flat |= flat_scores(value)
        else:
            flat[name] = float(value) if np.ndim(value) == 0 else np.asarray(value)
    return flat


def box_ratios(truth: Any, found: dict[str, Tensor], threshold: float) -> Ratios:
    """Count the parts of `f1` over all boxes, and of the wheat benchmark's `accuracy`."""

    def counted(*arrays: np.ndarray) -> np.ndarray:
        rows = []
        for true, true_classes, used, boxes, scores, classes in zip(*arrays, strict=True):
            taken = found_boxes(true[used], boxes, scores, true_classes[used], classes, threshold)
            real, hits = int(used.sum()), int(taken.sum())
            predicted = int((scores > np.float32(threshold)).sum())
            rows.append((2 * hits, real + predicted, accuracy_of(real, predicted, hits), 1))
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
