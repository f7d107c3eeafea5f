"""Making a run's reference: at the end of training, later from its data, or for an adapted run."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.features import FrozenBackbone, inputs_of
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts, checked_images, facts_of
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict import reference as distances
from dg_keras.predict import reference as plain_checks
from dg_keras.predict.model import load_predictor
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.reference import MOST_ROWS, Reference, round_robin
from dg_keras.progress import progress_bar
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn

log = logging.getLogger(__name__)
LoadedPredictor = tuple[Predictor, FrozenBackbone | None]
"""As `open_model` gives it."""

FEWEST_COMPUTED, MOST_COMPUTED = 64, 512
SITE_ROWS = 128
MOST_MEASURED = 256
"""So many images are read for their sharpness and exposure, even if their features are cached."""


class TrainingData(NamedTuple):
    examples: list[Example]
    facts: Facts
    is_unchanged: bool


class Sample(NamedTuple):
    """A reference, and for each of its rows the example and the image or tile."""

    reference: Reference
    examples: list[Example]
    sources: Sequence[Any]


def affordable_count(config: Config, train_size: int, takes_features: bool) -> int:
    """How many rows add little to the run's time: all that fit, if its features are at hand."""
    if takes_features and not config.views:
        return MOST_ROWS
    count = (config.steps or 0) * config.batch_size // 16
    if config.views:  # The frozen stages ran only once for each view.
        count = min(count, train_size * config.views // 8)
    return int(np.clip(count, FEWEST_COMPUTED, MOST_COMPUTED))


def make_reference(
    predictor: Predictor,
    backbone: FrozenBackbone | None,
    examples: Sequence[Example],
    facts: Facts,
    count: int,
) -> Reference:
    """Of up to `count` rows, spread evenly over the examples' domains and labels."""
    return _sample(predictor, backbone, examples, facts, count).reference


def sample_of(data: TrainingData, config: Config, model: LoadedPredictor) -> Sample:
    """A run's reference made anew, while its training images are at hand."""
    count = affordable_count(config, len(data.examples), bool(model[0].feature_width))
    return _sample(*model, data.examples, data.facts, count)


def _sample(
    predictor: Predictor,
    backbone: FrozenBackbone | None,
    examples: Sequence[Example],
    facts: Facts,
    count: int,
) -> Sample:
    random, distinct = np.random.default_rng(0), list(dict.fromkeys(examples))
    kinds = np.array([f"{example.domain}\n{example.label}" for example in distinct])
    chosen = [distinct[at] for at in round_robin(kinds, random.permutation(len(distinct)))[:count]]
    with exact_float32():
        inputs = inputs_of(chosen, facts, backbone)
        sources = checked_images(chosen, facts)
        if not isinstance(inputs, np.ndarray):
            each = -(-count // len(chosen))
            parts = [predictor.samples(source, each, random) for source in sources]
            turns = [(at, own[n]) for n in range(each) for at, own in enumerate(parts) if own[n:]]
            chosen = [chosen[at] for at, _ in turns[:count]]
            inputs = sources = [part for _, part in turns[:count]]
        found = observed(predictor, inputs, sources[:MOST_MEASURED], backbone)
        bar = progress_bar("Making the reference", "image", found, total=len(inputs), delay=5)
        rows = [
            (one.observation.features[0], plain_checks.measures_of(one.observation)) for one in bar
        ]
    features, measures = map(np.stack, zip(*rows, strict=True))
    domains = np.array([example.domain for example in chosen])
    groups = np.array([example.group or example.name for example in chosen])
    reference = Reference(
        features=features,
        domains=domains,
        labels=np.array([example.label or "" for example in chosen]),
        cut=distances.calibrated_cut(features, domains, groups),
        source_count=len(set(domains)),
        ranges=plain_checks.ranges_of(measures),
        expects_objects=plain_checks.always_has_objects(measures),
    )
    return Sample(reference, chosen, sources)


def observed(
    predictor: Predictor,
    inputs: Any,
    sources: Sequence[Source],
    backbone: FrozenBackbone | None = None,
) -> Iterator[Prediction]:
    """Predictions with their observations. Those of the first inputs, `sources`, always have pixels."""
    pixels = (backbone or predictor).pixels_of(sources)
    for at, prediction in enumerate(predictor.observing().predict(inputs)):
        if (observation := prediction.observation) and not observation.pixels and at < len(sources):
            prediction = replace(
                prediction, observation=replace(observation, pixels=[next(pixels)])
            )
        yield prediction


def training_data(folder: RunFolder, dataset: Any = None) -> TrainingData:
    """Read a finished run's training images, from `dataset` if they have moved."""
    config, recorded = folder.read_config()
    config = config if dataset is None else config.replace(dataset=dataset)
    try:
        splits = split_as_configured(dataset_of(config, download=False), config)
        facts = facts_of([example for part in splits.parts.values() for example in part])
        sources = [e for e in splits.parts["train"] if e.domain in recorded.source_domains]
        train = [e for e in sources if e not in facts or not facts[e].error]
        is_unchanged = fingerprint(splits, facts) == recorded.data_fingerprint
        if not is_unchanged and folder.trained_on.exists():
            learnt = TrainedOn.of_run(folder).among(train, facts)
            train = [example for example in train if example in learnt]
        if not train:
            raise UserError("None of its training images can be read there.")
    except UserError as error:
        raise UserError(
            f"That needs the training data, {', '.join(config.sources)}:\n  {error}\n"
            "Put the data back, or give its place to `dg-keras assess` as --dataset."
        ) from None
    return TrainingData(train, facts, is_unchanged)


def reference_of(
    folder: RunFolder, model: Callable[[], LoadedPredictor], dataset: Any = None
) -> Reference:
    """A finished run's reference. One that lacks it makes it from its data set, and keeps it.

    `dataset` says where that is now, if it has moved.
    """
    if stored := Reference.read(folder.reference):
        return stored
    lack = f"The run in {folder.path} has no usable {folder.reference.name}"
    try:
        data = training_data(folder, dataset)
    except UserError as error:
        raise UserError(f"{lack} to compare new images with, so one is made. {error}") from None
    log.info("%s yet, so it is made from the training data.", lack)
    reference = sample_of(data, folder.read_config()[0], model()).reference
    if not data.is_unchanged:
        log.warning(
            "Warning: the data has changed since the run, so images may be judged against other "
            "ones than it trained on. This reference is not kept."
        )
        return reference
    try:
        reference.write(folder.reference)
    except OSError as error:
        log.warning("Warning: %s cannot be kept (%s).", folder.reference, error.strerror)
    return Reference.read(folder.reference) or reference


def extend_reference(
    earlier: RunFolder,
    new: RunFolder,
    named: Mapping[str, Any],
    domain: str,
    model: LoadedPredictor | None = None,
) -> None:
    """Write the reference of the run in `new`: that of `earlier`, and a site's images besides.

    The two runs must have the same backbone, or nearly: the earlier rows are kept as they are.
    At most `SITE_ROWS` of the images go through the model, and broken ones are passed over.

    Args:
        named: each image's path, bytes or row of features by its name, as in `GivenImages.named`.
        domain: what to call the site.
        model: the new run's predictor and frozen backbone, if they are open already. By default
            they are read from `new`, which then needs its config and its model.

    Raises:
        UserError: if `earlier` has no reference, and its training data is gone.
    """
    known = reference_of(earlier, lambda: load_predictor(earlier))
    examples = [Example(name, domain, source) for name, source in named.items()]
    drawn = np.random.default_rng(0).permutation(len(examples))[: 2 * SITE_ROWS]
    examples = [examples[at] for at in sorted(drawn)]
    if facts := facts_of(examples):
        examples = [example for example in examples if not facts[example].error]
    if examples:
        site = make_reference(*(model or load_predictor(new)), examples, facts, SITE_ROWS)
        known = known.joined(site)
    known.write(new.reference)
