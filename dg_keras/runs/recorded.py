"""What a run's config stood for when the run began."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import pydantic

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example, Problem, images_of
from dg_keras.data.io import image_facts, images
from dg_keras.data.io.bands import BandChoice, as_flags, choices_in_use
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.io.images import Flaw
from dg_keras.errors import UserError
from dg_keras.geo.ground import usual_pixel_size
from dg_keras.runs.run_data import dataset_of, split_as_configured


class Adaptation(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """One use of `adapt`: the run that it began from, and the target's images that it saw."""

    run: str
    model_checksum: str
    site: list[str]
    """The paths that it was given."""
    domains: list[str]
    labelled: int
    unlabelled: int
    data_fingerprint: str
    seed: int


How = Literal["ensemble", "average"]


class RecordedMember(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    run: str
    """Its folder: absolute or, within a sweep, relative to that of the combination."""
    algo: str
    seed: int
    results_checksum: str


class Combination(pydantic.BaseModel, frozen=True):
    """The finished runs that a run was made of."""

    how: How
    members: list[RecordedMember]

    @property
    def algo(self) -> str:
        return "+".join(sorted({member.algo for member in self.members}))

    @property
    def title(self) -> str:
        return f"{self.algo} [{self.how} of {len(self.members)} runs]"

    @property
    def spans_seeds(self) -> bool:
        return len({member.seed for member in self.members}) > 1


class Recorded(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """It lies beside the config in config.yaml, so that a change to the data or a file shows."""

    dataset: str
    task: str
    inputs: Literal["images", "features"]
    classes: list[str]
    """Of the training split alone: nothing unseen may shape the network."""
    source_domains: list[str]
    inherited_domains: list[str] | None = None
    """Those of the runs that it started from."""
    data_fingerprint: str
    box_side: float | None = None
    """The median shorter side of the training boxes, in the images' own pixels."""
    image_side: int | None = None
    """The median longer side of the training images."""
    pixel_size: float | None = None
    """The metres of ground that their pixels cover, if they are georeferenced."""
    bands_by_count: dict[int, list[int]] | None = None
    """The bands that were chosen, by how many the files had. `adapt` adds its site's."""
    ranges_by_type: dict[str, list[float]] | None = None
    """Likewise the range of values, by the files' type of number."""
    caches_prefix: bool | None = None
    """Whether the frozen stages' maps are rounded to float16. A run that lacks it never rounds."""
    engine: str | None = pydantic.Field(None, pattern="^openvino-(float32|bf16)$")
    """What computes its cached features or maps, if TensorFlow does not."""
    asked_norm: str | None = None
    """The `norm` in the run's command. The config has the one that it really trains under."""
    checksums: dict[str, str]
    """By config key."""
    adaptations: list[Adaptation] | None = None
    """Oldest first. All else here, and the config, are those of the run that was trained."""
    combination: Combination | None = None
    """With it, the config is the first member's."""

    @property
    def trained_on(self) -> set[str]:
        sites = (domain for each in self.adaptations or () for domain in each.domains)
        return {*self.source_domains, *(self.inherited_domains or ()), *sites}


# SEAM What a run remembers of its training images: their bands and values, and their scale.


log = logging.getLogger(__name__)
MOST_OPENED = 100
Facts = Mapping[Example, ImageFacts]


def recorded_imagery(
    dataset: DomainDataset, train: Sequence[Example], facts: Facts
) -> dict[str, Any]:
    """Keys of `Recorded`."""
    sides = [max(size) for e in train if e in facts and (size := facts[e].size)]
    bands, ranges = choices_in_use(example.source for example in dataset.examples)
    return {
        "image_side": round(statistics.median(sides)) if sides else None,
        "pixel_size": usual_pixel_size([file for example in train if (file := example.file)]),
        "bands_by_count": bands or None,
        "ranges_by_type": ranges or None,
    }


def band_choice(recorded: Recorded, bands: Any = None, value_range: Any = None) -> BandChoice:
    """For new images: what the user gives now, over what the run remembers."""
    given = Config(bands=bands, value_range=value_range)
    remembered = recorded.bands_by_count or {}, recorded.ranges_by_type or {}
    return BandChoice(given.bands, given.value_range, *remembered)


def warn_of_exported_inputs(recorded: Recorded) -> None:
    choices = [as_flags(bands) for bands in (recorded.bands_by_count or {}).values()]
    choices += [as_flags((), ends) for ends in (recorded.ranges_by_type or {}).values()]
    if choices:
        log.warning(
            "Warning: this run reads files with %s, and its exported model does not, but for "
            "16-bit PNGs given to a SavedModel. Give it 8-bit RGB made in the same way.",
            " and ".join(choices),
        )


def training_side(config: Config, recorded: Recorded) -> int | None:
    """The median longer side of the training images. A run that lacks it looks at its data."""
    if recorded.image_side:
        return recorded.image_side
    with suppress(UserError):
        if sample := images_of(_training_sample(config)):
            return round(statistics.median(max(images.upright_size(image)) for image in sample))
    return None


def training_pixel_size(config: Config, recorded: Recorded) -> float | None:
    """The metres that a training pixel covers. A run that records no size looks at its data."""
    if config.training_pixel_size or recorded.image_side:
        return config.training_pixel_size or recorded.pixel_size
    return usual_pixel_size([file for e in _training_sample(config) if (file := e.file)])


def learnt_flaws(config: Config, recorded: Recorded) -> set[Flaw]:
    """The flaws that run through a run's own training images. It is used to such pictures."""
    sample = _training_sample(config) if recorded.inputs == "images" else []
    facts = dict(zip(sample, image_facts.flaws_of(images_of(sample)), strict=True))
    return set(image_facts.widespread_flaws(facts, lambda example: example.domain))


def flaws_for_run(config: Config, recorded: Recorded, facts: Facts) -> list[Problem]:
    """The problems of flawed images that a finished run is to be given."""
    problems = image_facts.flaw_problems(facts)
    if any(problem.severity == "error" for problem in problems):
        return image_facts.flaw_problems(facts, tolerated=learnt_flaws(config, recorded))
    return problems


def _training_sample(config: Config) -> Sequence[Example]:
    """Some of a run's training examples; none if its data is gone."""
    try:
        dataset = dataset_of(config, download=False)
        train = split_as_configured(dataset, config, opens_images=False).parts["train"]
    except Exception:  # A user's own reader may raise anything.
        return []
    return train[:: len(train) // MOST_OPENED + 1]
