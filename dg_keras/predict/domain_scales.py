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
from dg_keras.predict.scale import Scaler, TrainingScale, summary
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
        from dg_keras.pipeline.inference_batches import raising_errors  # It needs TensorFlow.

        if not self.is_detector:
            return predictor.by_name(examples, inputs)
        found: dict[str, Prediction] = {}
        rows_by_kind = group_by(
            range(len(examples)), lambda at: examples[at].domain in self.sources
        )
        for is_source, rows in rows_by_kind.items():
            own, images = [examples[at] for at in rows], [inputs[at] for at in rows]
            reader = predictor if is_source else at_site or predictor
            scaler, names = Scaler(reader, self.training, reference), [e.name for e in own]
            if is_source or self.scale == "off":
                usual = reader.by_name(own, images)
                for name, image in zip(names, images, strict=True):
                    found[name] = replace(usual[name], scale=Scale(scaler.usual(image)))
            elif isinstance(self.scale, str):
                found |= scaler.by_name(own, images)
            else:
                found |= zip(names, raising_errors(scaler.at(images, self.scale)), strict=True)
        return {example.name: found[example.name] for example in examples}

    def described(self, predictions: Sequence[Prediction], domain: str) -> dict[str, Any]:
        """Give the keys that say how a domain's images were read."""
        if not self.is_detector:
            return {}
        scales = summary(prediction.scale for prediction in predictions if prediction.scale)
        return scales | {"scale_searched": self.is_searched(domain)}

    def added_to(
        self, split: Mapping[str, Any], examples: Sequence[Example], found: Mapping[str, Prediction]
    ) -> dict[str, Any]:
        """Give each domain of a split's entry in results.json its scale."""
        domains = dict(split["domains"])
        for domain, own in group_by(examples, lambda example: example.domain).items():
            domains[domain] = domains[domain] | self.described([found[e.name] for e in own], domain)
        return {**split, "domains": domains}
