"""A classifier's accuracy at a site that has no labels.

A model's confidence says little at a new site: it is often surest where it is most wrong. How
often its answers agree with the site's own clusters says much more. So the estimate starts from
the accuracy of the sources when they were left out, and moves by as much as the site's agreement
differs from theirs. Only for images like a source's own does it rest on validation.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import Interval
from dg_keras.assess.probe import GROUP_SIZE, Probe, weight_of
from dg_keras.assess.survey import ORDINARY_SHARE
from dg_keras.data.class_names import other_class
from dg_keras.errors import UserError
from dg_keras.metrics.scoring import shortlist
from dg_keras.predict.model import Model
from dg_keras.predict.reference import NEIGHBOURS, Reference, nearest_rows
from dg_keras.runs.results import LEFT_OUT, read_image_scores

COVERAGE = 0.9
MARGIN_IF_UNTRIED = 0.25
"""The reach of the range at a new site, if no left-out source has tried the estimate."""
MARGIN_LIKE_SOURCES = 0.05
"""Its reach for images like a source's own, since one source is harder than another."""

MOST_FOLDS, FEWEST_LEFT_OUT = 6, 8
INDISTINCT = 0.35
"""If more of the left-out images are close to the other sources, closeness tells nothing."""

CLEAR_CLASSES = 0.75
"""The probe's accuracy on left-out sources from which the classes look alike at every site."""
POOR_FIT = 0.05
"""The share of the left-out sources' images whose groups are taken to fit no class."""
HIGHEST_CUT = 0.85
"""The share of the median fit above which none is poor, however alike the sources' are."""
NOTICEABLE_SHARE = 0.1
"""The share of a site from which such images are more than chance."""
FAR = 1.5
"""The novelty beyond which an image is of another kind altogether."""


class Validation(NamedTuple):
    images: int = 0
    overconfidence: float = 0.0
    """The model's mean confidence less its accuracy."""


@dataclass(frozen=True)
class Sources:
    """What a run knows of its source domains. The arrays have a row for each reference image."""

    features: np.ndarray
    labels: np.ndarray
    """The position of each row's class among `class_count`."""
    domains: np.ndarray
    class_count: int
    validation: Validation = field(default_factory=Validation)
    left_out: Mapping[str, Any] | None = None
    """The run's `left_out_sources`."""
    left_out_labels: np.ndarray | None = None
    """Each row's class by the model that left its domain out, or -1 if it was not scored."""
    is_fine_tuned: bool = False
    is_adapted: bool = False
    catch_all: int = -1
    """The class for "none of these", if the model has one."""

    @classmethod
    def of_run(cls, model: Model, reference: Reference) -> "Sources":
        recorded, ids = model.recorded, {name: at for at, name in enumerate(model.classes)}
        kept = np.isin(reference.labels, model.classes)
        kept &= np.isin(reference.domains, recorded.source_domains)

        def ids_of(labels: np.ndarray) -> np.ndarray:
            return np.array([ids.get(label, -1) for label in labels[kept]], int)

        left_out = model.results.get(LEFT_OUT)
        has_labels = left_out and len(reference.left_out_labels)
        is_frozen = recorded.inputs == "features" or model.task.caches_backbone(model.config)
        return cls(
            features=reference.features[kept],
            labels=ids_of(reference.labels),
            domains=reference.domains[kept],
            class_count=len(ids),
            validation=validation_of(model),
            left_out=left_out,
            left_out_labels=ids_of(reference.left_out_labels) if has_labels else None,
            is_fine_tuned=not is_frozen,
            is_adapted=bool(recorded.adaptations),
            catch_all=ids.get(other_class(model.classes), -1),
        )


class Trial(NamedTuple):
    """A source that played the new site."""

    name: str
    accuracy: float
    error: float
    """The agreement of its answers with its clusters, less their accuracy."""
    weight: float
    probe_accuracy: float
    close_share: float
    """The share of its images that are close to the other sources."""
    fits: np.ndarray
    """How well each of its images' groups fits a class."""


class UnlabelledEstimate(NamedTuple):
    interval: Interval
    errors: dict[str, float]
    """The `Trial.error` of each source that played the new site."""
    like_sources: float
    """The share of the site that is like a source's own images."""
    unlike_share: float
    """The share that is unlike the training images, strays aside."""
    strays: np.ndarray
    """The rows that seem to show none of the classes, the worst fit first."""


def estimate_accuracy(
    features: np.ndarray, probabilities: np.ndarray, novelty: np.ndarray, sources: Sources
) -> UnlabelledEstimate:
    """Estimate a model's accuracy on a site's images, with a range that should hold it 9 in 10.

    The arrays have a row for each image. It cannot notice a whole cluster that is mislabelled
    alike, or an unknown class that looks like a known one.
    """
    said, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    # A fine-tuned backbone has seen every source, so none of them can play a new site.
    trials = [] if sources.is_fine_tuned else list(_trials(sources))
    probe = Probe(sources.features, sources.labels, sources.class_count)
    are_clear = _mean([trial.probe_accuracy for trial in trials]) >= CLEAR_CLASSES
    # Clusters cannot judge a class that has no centre in the sources.
    is_judged = np.isin(said, sources.labels) & (said != sources.catch_all)
    strays = _strays(probe.fits(features), novelty, is_judged, trials if are_clear else [])
    is_counted = ~np.isin(np.arange(len(said)), strays)
    is_judged &= is_counted
    unlike_share = _mean(novelty[is_counted] > 1)

    # Images like the sources' own are judged by the model's confidence, and others by clusters.
    validation = sources.validation
    value = float(np.clip(_mean(confidence[is_counted]) - validation.overconfidence, 0, 1))
    margin = math.hypot(MARGIN_LIKE_SOURCES, _luck(value, validation.images))
    found, like_sources = Interval(value, value - margin, value + margin), 0.0
    if is_judged.any():
        judged = features[is_judged]
        like_sources = _share_like_sources(judged, sources, trials)
        agreement = probe.agreement(judged, said[is_judged], are_clear)
        new = _at_new_site(agreement, weight_of(said[is_judged]), value, trials, sources)
        new_share = (1 - like_sources) * is_judged.sum() / is_counted.sum()
        found = Interval(*np.average([new, found], axis=0, weights=[new_share, 1 - new_share]))
    value, luck = found.estimate, _luck(found.estimate, len(said))
    low = max(value - math.hypot(value - found.low, luck), 0)
    high = min(value + math.hypot(found.high - value, luck), 1)
    if unlike_share > ORDINARY_SHARE:
        low *= 1 - unlike_share

    # The estimate takes the strays for wrong, and its range allows for their being right.
    counted = float(is_counted.mean())
    interval = Interval(counted * float(value), counted * float(low), float(high))
    errors = {trial.name: trial.error for trial in trials}
    return UnlabelledEstimate(interval, errors, like_sources, unlike_share, strays)


def _at_new_site(
    agreement: Interval,
    weight: float,
    by_confidence: float,
    trials: Sequence[Trial],
    sources: Sources,
) -> Interval:
    """Estimate the accuracy at a site that is none of the sources.

    Args:
        weight: how much the `agreement` with the site's clusters shows, from 0 to 1.
        by_confidence: the estimate from the model's confidence, as validation corrects it.
    """
    agreed, left_out = agreement.estimate, sources.left_out
    accuracies = list(left_out["domains"].values()) if left_out else [t.accuracy for t in trials]
    if sources.is_adapted:  # The labels that it learnt from may have rightly overruled clusters.
        value = (agreed + by_confidence) / 2
        margin = max(MARGIN_IF_UNTRIED, abs(by_confidence - value))
    elif not accuracies:
        value, margin = min(agreed, by_confidence), MARGIN_IF_UNTRIED
    elif not trials:
        value = min(agreed, _mean(accuracies))
        margin = max(_spread_of(accuracies), MARGIN_LIKE_SOURCES)
    else:
        errors = np.array([trial.error for trial in trials])
        weights, expected = [trial.weight for trial in trials], _mean(accuracies)
        own = float(np.clip(agreed - np.average(errors, weights=weights), 0, 1))
        own_margin = _student(len(errors)) * math.sqrt(np.average(errors**2, weights=weights))
        value = expected + weight * (own - expected)
        margin = math.hypot(own_margin, (1 - weight) * _spread_of(accuracies))
    below, above = (math.hypot(margin, limit - agreed) for limit in (agreement.low, agreement.high))
    return Interval(value, value - below, value + above)


def _trials(sources: Sources) -> Iterator[Trial]:
    """Let each source play the new site. A probe stands in if the run did not leave it out."""
    names, sizes = np.unique(sources.domains, return_counts=True)
    stored = sources.left_out_labels
    for fold in np.array_split(np.arange(len(names)), np.clip(len(names), 1, MOST_FOLDS)):
        others = ~np.isin(sources.domains, names[fold])
        if others.sum() < FEWEST_LEFT_OUT:
            continue
        probe = Probe(sources.features[others], sources.labels[others], sources.class_count)
        features, true = sources.features[~others], sources.labels[~others]
        probed = probe.probabilities(features).argmax(axis=1)
        said = probed if stored is None else stored[~others]
        are_close = _are_close(features, sources.features[others])
        # Each source is a site of its own, but those too small for that are joined.
        sites = [[names[at]] for at in fold if sizes[at] >= FEWEST_LEFT_OUT]
        sites.append([names[at] for at in fold if sizes[at] < FEWEST_LEFT_OUT])
        for site in sites:
            rows = np.isin(sources.domains[~others], site) & (said >= 0)
            if rows.sum() < FEWEST_LEFT_OUT:
                continue
            accuracy = _mean(said[rows] == true[rows])
            clusters = probe.clusters(features[rows], np.unique(true[rows]))
            yield Trial(
                name=shortlist(site, 3),
                accuracy=accuracy,
                error=_mean(said[rows] == clusters) - accuracy,
                weight=weight_of(said[rows]),
                probe_accuracy=_mean(probed[rows] == true[rows]),
                close_share=_mean(are_close[rows]),
                fits=probe.fits(features[rows]),
            )


def _strays(
    fits: np.ndarray, novelty: np.ndarray, is_judged: np.ndarray, trials: Sequence[Trial]
) -> np.ndarray:
    """Find the images that lie far from all classes, or of which many fit worse than is usual."""
    is_stray = is_judged & (novelty > FAR)
    if trials:
        usual = np.concatenate([trial.fits for trial in trials])
        cut = min(np.quantile(usual, POOR_FIT), HIGHEST_CUT * np.median(usual))
        fits_poorly = is_judged & (fits < cut)
        if fits_poorly.sum() >= max(NOTICEABLE_SHARE * len(fits), GROUP_SIZE / 2):
            is_stray |= fits_poorly
    by_fit = np.lexsort((fits, novelty <= FAR))
    return by_fit[is_stray[by_fit]]


def _share_like_sources(features: np.ndarray, sources: Sources, trials: Sequence[Trial]) -> float:
    """Estimate the share of a site that comes from the sources themselves.

    Half of such images are close to the sources. So are some of a new site's, as trials show.
    """
    share = _mean(_are_close(features, sources.features))
    of_new_sites = _mean([trial.close_share for trial in trials])
    if of_new_sites > INDISTINCT:
        return 0.0
    return float(np.clip((share - of_new_sites) / (0.5 - of_new_sites), 0, 1))


def _are_close(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Tell which images lie nearer to the `known` ones than half of those do to each other.

    Each distance counts in units of the spacing there, since some classes are denser than others.
    """
    if len(known) <= NEIGHBOURS:
        return np.zeros(len(features), bool)
    nearest, distances = (each[:, 1:] for each in nearest_rows(known, known, NEIGHBOURS + 1))
    spacing = np.maximum(distances.mean(axis=1), 1e-6)
    usual = np.median(spacing / spacing[nearest].mean(axis=1))
    nearest, distances = nearest_rows(features, known, NEIGHBOURS)
    return distances.mean(axis=1) <= usual * spacing[nearest].mean(axis=1)


def validation_of(model: Model) -> Validation:
    """Measure a classifier on its stored answers, or else take what `adapt` found."""
    folder = model.folder
    with suppress(UserError, OSError):  # The run may have kept no validation scores.
        if scores := read_image_scores(folder, "val"):
            predictions = model.task.read_predictions(folder.predictions / "val.csv").values()
            confidence = np.mean([prediction.scores[0] for prediction in predictions])
            return Validation(len(scores.values), float(confidence - scores.values.mean()))
    return Validation(**model.results.get("adaptation", {}).get("calibration", {}))


def _spread_of(accuracies: Sequence[float]) -> float:
    """Give the half-width of a prediction interval for one more site of their kind."""
    if (count := len(accuracies)) < 2:
        return MARGIN_IF_UNTRIED
    return _student(count - 1) * float(np.std(accuracies, ddof=1)) * math.sqrt(1 + 1 / count)


def _luck(accuracy: float, images: int) -> float:
    """Give the margin that chance alone leaves in an accuracy on so many images."""
    share = (accuracy * images + 2) / (images + 4)
    return float(stats.norm.ppf((1 + COVERAGE) / 2)) * math.sqrt(share * (1 - share) / (images + 4))


def _student(freedom: int) -> float:
    return float(stats.t.ppf((1 + COVERAGE) / 2, freedom))


def _mean(values: np.ndarray | Sequence[float]) -> float:
    return float(np.mean(values)) if len(values) else 0.0
