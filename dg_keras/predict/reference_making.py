"""Making a run's reference: at the end of training, later from its data, or for an adapted run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts, checked_images, facts_of
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict.given_images import as_png
from dg_keras.predict.model import Model
from dg_keras.predict.reference import MOST_ROWS, Reference, measures_of, round_robin
from dg_keras.predict.scale_search import sureness_of
from dg_keras.progress import progress_bar
from dg_keras.runs.results import LEFT_OUT
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn

if TYPE_CHECKING:
    from dg_keras.cache.features import FrozenBackbone
    from dg_keras.pipeline.preprocessing import Tiling
    from dg_keras.predict.predictor import Predictor

log = logging.getLogger(__name__)
FEWEST_COMPUTED, MOST_COMPUTED = 64, 512
SITE_ROWS = 128
MOST_MEASURED = 256
"""The most images that are read for sharpness and exposure, even if their features are cached."""


class TrainingData(NamedTuple):
    examples: list[Example]
    facts: Facts
    is_unchanged: bool
    left_out: Mapping[str, Prediction] | None = None
    """By name, each image's prediction by the model that left its domain out."""


class ReferenceSample(NamedTuple):
    """A reference, and for each of its rows the example and the image or tile."""

    reference: Reference
    examples: list[Example]
    sources: Sequence[Any]


def reference_of(model: Model, dataset: Any = None) -> Reference:
    """Return a run's reference. A run that lacks one makes it from its data, and keeps it.

    `dataset` says where that data is now, if it has moved.
    """
    path = model.folder.reference
    model.reference = model.reference or Reference.read(path)
    if model.reference:
        return model.reference
    lack = f"The run in {model.path} has no usable {path.name}"
    try:
        data = training_data(model, dataset)
    except UserError as error:
        raise UserError(f"{lack} to compare new images with, so one is made. {error}") from None
    log.info("%s yet, so it is made from the training data.", lack)
    model.reference = sample_of(model, data).reference
    if not data.is_unchanged:
        log.warning(
            "Warning: the data has changed since the run, so images may be judged against other "
            "ones than it trained on. This reference is not kept."
        )
        return model.reference
    try:
        model.reference.write(path)
    except OSError as error:
        log.warning("Warning: %s cannot be kept (%s).", path, error.strerror)
    model.reference = Reference.read(path) or model.reference  # As later commands will read it.
    return model.reference


def extend_reference(
    model: Model,
    new: RunFolder,
    named: Mapping[str, Any],
    domain: str,
    at_site: "Predictor | None" = None,
) -> None:
    """Write an adapted run's reference: the model's own rows, and a sample of a site's images.

    `named` holds those images, of which broken ones are passed over. `domain` names the site.
    `at_site` reads them, if they have another scale than the training images.
    """
    known = reference_of(model)
    examples = [Example(name, domain, source) for name, source in named.items()]
    drawn = np.random.default_rng(0).permutation(len(examples))[: 2 * SITE_ROWS]
    examples = [examples[at] for at in sorted(drawn)]
    if facts := facts_of(examples):
        examples = [example for example in examples if not facts[example].error]
    if examples:
        predictor = at_site or model.predictor
        site = reference_sample(predictor, model.backbone, examples, facts, SITE_ROWS)
        known = known.joined(site.reference)
    known.write(new.reference)


def training_data(model: Model, dataset: Any = None) -> TrainingData:
    """Read a finished run's training images, from `dataset` if they have moved."""
    config, recorded = model.config, model.recorded
    if dataset is not None:
        config = config.replace(dataset=dataset)
    try:
        data = dataset_of(config, download=False)
        splits = split_as_configured(data, config)
        facts = facts_of([example for part in splits.parts.values() for example in part])
        sources = [e for e in splits.parts["train"] if e.domain in recorded.source_domains]
        train = [e for e in sources if e not in facts or not facts[e].error]
        is_unchanged = fingerprint(splits, facts) == recorded.data_fingerprint
        if not is_unchanged and model.folder.trained_on.exists():
            learnt = TrainedOn.of_run(model.folder).among(train, facts)
            train = [example for example in train if example in learnt]
        if not train:
            raise UserError("None of its training images can be read there.")
    except UserError as error:
        raise UserError(
            f"That needs the training data, {', '.join(config.sources)}:\n  {error}\n"
            "Put the data back, or give its place to `dg-keras assess` as --dataset."
        ) from None
    left_out = None
    if LEFT_OUT in model.results and not model.task.counts_objects:
        with suppress(UserError, OSError):  # Runs get shared without their predictions.
            left_out = model.task.stored_predictions(model.folder, LEFT_OUT, data)
    return TrainingData(train, facts, is_unchanged, left_out)


def affordable_count(config: Config, train_size: int, takes_features: bool) -> int:
    """Return how many rows add little to a run's time: all that fit, if features are at hand."""
    if takes_features and (config.view_spread or not config.views):
        return MOST_ROWS
    count = (config.steps or 0) * config.batch_size // 16
    if config.views:  # The frozen stages ran only once for each view.
        count = min(count, train_size * config.views // 8)
    return int(np.clip(count, FEWEST_COMPUTED, MOST_COMPUTED))


def sample_of(model: Model, data: TrainingData) -> ReferenceSample:
    """Make a run's reference anew, keeping the training image of each row."""
    predictor = model.predictor
    count = affordable_count(model.config, len(data.examples), bool(predictor.feature_width))
    return reference_sample(
        predictor, model.backbone, data.examples, data.facts, count, data.left_out
    )


def reference_sample(
    predictor: "Predictor",
    backbone: "FrozenBackbone | None",
    examples: Sequence[Example],
    facts: Facts,
    count: int,
    left_out: Mapping[str, Prediction] | None = None,
) -> ReferenceSample:
    """Make a reference of up to `count` rows, spread evenly over domains and labels.

    `left_out` has, by name, what the models that left each domain out predict for its images.
    """
    from dg_keras.backend.devices import exact_float32
    from dg_keras.cache.features import inputs_of

    random, distinct = np.random.default_rng(0), list(dict.fromkeys(examples))
    kinds = np.array([f"{example.domain}\n{example.label}" for example in distinct])
    chosen = [distinct[at] for at in round_robin(kinds, random.permutation(len(distinct)))[:count]]
    with exact_float32():
        inputs, sources = inputs_of(chosen, facts, backbone), checked_images(chosen, facts)
        if tiling := predictor.tiling:
            each = -(-count // len(chosen))
            tiles = [random_tiles(source, tiling, each, random) for source in sources]
            picks = [(at, n) for n in range(each) for at, own in enumerate(tiles) if n < len(own)]
            chosen = [chosen[at] for at, _ in picks[:count]]
            inputs = sources = [tiles[at][n] for at, n in picks[:count]]
        found = observed(predictor, inputs, sources[:MOST_MEASURED], backbone)
        bar = progress_bar("Making the reference", "image", found, total=len(inputs), delay=5)
        rows = [
            (one.observation.features[0], measures_of(one.observation), one.scores) for one in bar
        ]
    features, measures, scores = zip(*rows, strict=True)
    reference = Reference.of(
        features=np.stack(features),
        measures=np.stack(measures),
        domains=np.array([example.domain for example in chosen]),
        groups=np.array([example.group or example.name for example in chosen]),
        labels=np.array([example.label or "" for example in chosen]),
    )
    if threshold := predictor.threshold:  # A classifier has none.
        reference = replace(reference, sureness=sureness_of(np.concatenate(scores), threshold))
    elif left_out and all(answer.boxes is None for answer in left_out.values()):
        said = [left_out[e.name].labels[0] if e.name in left_out else "" for e in chosen]
        reference = replace(reference, left_out_labels=np.array(said))
    return ReferenceSample(reference, chosen, sources)


def random_tiles(
    source: Source, tiling: "Tiling", count: int, random: np.random.Generator
) -> list[Source]:
    """Cut up to `count` of an image's tiles out of it."""
    from dg_keras.pipeline.inference_batches import raising_errors, whole_images

    (image,) = raising_errors(whole_images([source]))
    frames = tiling.windows(np.array(image.shape, np.int32)).numpy().reshape(-1, 4)
    return [
        as_png(Image.fromarray(image[top:bottom, left:right].numpy()), compress_level=1)
        for left, top, right, bottom in random.permutation(frames)[:count]
    ]


def observed(
    predictor: "Predictor", inputs: Any, sources: Sequence[Source], backbone: Any = None
) -> Iterator[Prediction]:
    """Predict with observations. The first inputs, whose images are `sources`, get pixels too."""
    pixels = (backbone or predictor).pixels_of(sources)
    for at, prediction in enumerate(predictor.observing().predict(inputs)):
        observation = prediction.observation
        if observation and not observation.pixels and at < len(sources):  # It came from a cache.
            observation = replace(observation, pixels=[next(pixels)])
        yield replace(prediction, observation=observation)
