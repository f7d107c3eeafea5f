"""Predicting labelled images for a score, each domain at its own scale.

`train`, `evaluate`, `adapt` and `combine` all score through this, so that their figures agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, group_by
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.predict.reference import Reference
from dg_keras.predict.scale import TrainingScale
from dg_keras.predict.scale_summary import summary
from dg_keras.predict.scaler import Scaler
from dg_keras.progress import progress_bar
from dg_keras.runs.recorded import Recorded

if TYPE_CHECKING:
    from dg_keras.pipeline.training_batches import Inputs
    from dg_keras.predict.predictor import Predictor


class DomainScales:
    """Reads a detector's source domains as training did, and the others as `predict` would.

    A classifier has no scale, so its predictions and scores pass through unchanged.

    Args:
        scale: a factor for every domain, or `auto` or `off` for those that are no sources. By
            default, as the run's `search_scale` says.
        is_other_data: whether the images are not the run's own. None is then of a source domain,
            whatever its domain is called.
    """

    def __init__(
        self,
        config: Config,
        recorded: Recorded,
        scale: float | str | None = None,
        *,
        is_other_data: bool = False,
    ) -> None:
        self.is_detector, self.training = bool(config.detector), TrainingScale(config, recorded)
        searches = bool(config.search_scale) if is_other_data else config.search_scale is True
        self.scale = scale or ("auto" if searches else "off")
        self.sources = {*recorded.source_domains, *recorded.inherited_domains}
        if is_other_data or not isinstance(self.scale, str):
            self.sources = set()

    def is_searched(self, domain: str) -> bool:
        """Tell whether a domain's scale is searched for, where its files record none."""
        return self.is_detector and self.scale == "auto" and domain not in self.sources

    def is_usual(self, domain: str) -> bool:
        """Tell whether a domain is sure to be read as training images are."""
        return self.scale == "off" or domain in self.sources

    def predict(
        self,
        predictor: "Predictor",
        examples: Sequence[Example],
        inputs: "Inputs",
        reference: Reference | None = None,
        at_site: "Predictor | None" = None,
    ) -> dict[str, Prediction]:
        """Predict a split's examples by name. `at_site` is an adapted run's, for other domains."""
        if not self.is_detector:
            return predictor.by_name(examples, inputs)
        image_of = dict(zip(examples, inputs, strict=True))
        found: dict[str, Prediction] = {}
        for is_source, own in group_by(examples, lambda e: e.domain in self.sources).items():
            reader = predictor if is_source else at_site or predictor
            scaler = Scaler(reader, self.training, reference)
            found |= _predicted(scaler, own, image_of, "off" if is_source else self.scale)
        return {example.name: found[example.name] for example in examples}

    def described(self, predictions: Sequence[Prediction], domain: str) -> dict[str, Any]:
        """Give the keys that say how a domain's images were read."""
        if not self.is_detector:
            return {}
        scales = summary(prediction.scale for prediction in predictions if prediction.scale)
        is_recorded = all(entry["how"] in ("pixel size", "area") for entry in scales["scales"])
        return scales | {"scale_searched": self.is_searched(domain) and not is_recorded}

    def added_to(
        self, split: Mapping[str, Any], examples: Sequence[Example], found: Mapping[str, Prediction]
    ) -> dict[str, Any]:
        """Give each domain of a split's entry in results.json its scale."""
        domains = dict(split["domains"])
        for domain, own in group_by(examples, lambda example: example.domain).items():
            domains[domain] = domains[domain] | self.described([found[e.name] for e in own], domain)
        return {**split, "domains": domains}


def _predicted(
    scaler: Scaler, examples: Sequence[Example], image_of: Mapping[Example, Any], scale: float | str
) -> dict[str, Prediction]:
    """Predict at a factor, with `auto` or with `off`. Each prediction has its scale."""
    from dg_keras.pipeline.inference_batches import raising_errors  # It needs TensorFlow.

    images = {example.name: image_of[example] for example in examples}
    if not isinstance(scale, str):
        answers = raising_errors(scaler.at(list(images.values()), scale))
        return dict(zip(images, answers, strict=True))
    if scale == "off":
        usual = scaler.predictor.by_name(examples, [image_of[example] for example in examples])
        return {n: replace(usual[n], scale=Scale(scaler.usual(x))) for n, x in images.items()}
    domains = list(group_by(examples, lambda example: example.domain).values())
    found: dict[str, Prediction] = {}
    for own in progress_bar("Scoring", "domain", domains, delay=2, disable=len(domains) < 2):
        found |= scaler.by_name(own, [image_of[example] for example in own])
    return found
