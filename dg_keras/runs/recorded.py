"""What a run records about its data when it begins, and how new images are held to that."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example, Problem, images_of
from dg_keras.data.domains.side_table import areas_in, read_side_table
from dg_keras.data.io import image_facts
from dg_keras.data.io.bands import BandChoice, as_flags, choices_in_use
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.io.images import Flaw
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError
from dg_keras.geo.ground import usual_pixel_size
from dg_keras.runs.run_data import training_sample

log = logging.getLogger(__name__)
How = Literal["ensemble", "average"]
_PlainYaml = Annotated[dict[str, Any], pydantic.BeforeValidator(as_wanted)]


class Adaptation(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """One use of `adapt`: the run that it began from, and the site's images that it saw."""

    run: str
    model_checksum: str
    site: list[str]  # The paths that `adapt` was given.
    domains: list[str]
    labelled: int
    unlabelled: int
    data_fingerprint: str
    seed: int
    scale: float | None = None
    """The scale of the site's photos, as `--scale` takes it, if they were found to share one."""
    tiles: tuple[int, int] | None = None
    """The span and overlap of the tiles that read them so, unless the run's own way does."""
    added_classes: list[str] = []
    """The classes that it gave a classifier, such as `other`."""


class RecordedMember(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """One of the runs in a `Combination`."""

    run: str
    """The member's folder: absolute or, within a sweep, relative to that of the combination."""
    algo: str
    seed: int
    results_checksum: str


class Combination(pydantic.BaseModel, frozen=True):
    """The finished runs that an ensemble or a weight average was made of."""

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
    """What a config's names and paths stood for, kept in config.yaml so that a change shows."""

    dataset: str
    task: str
    inputs: Literal["images", "features"]
    classes: list[str]
    """The classes of the training split alone: nothing unseen may shape the network.

    Those that `adapt` added follow them.
    """
    source_domains: list[str]
    inherited_domains: list[str] = []
    """The source domains of the runs that this run started from."""
    data_fingerprint: str
    box_side: float | None = None
    """The median shorter side of the training boxes, in the images' own pixels."""
    box_spread: float | None = None
    """The doublings by which a training box's side typically differs from its class's median."""
    image_side: int | None = None
    """The median longer side of the training images."""
    pixel_size: float | None = None
    """The metres of ground that a training pixel covers, by the images' CRS or `area_m2`."""
    bands_by_count: dict[int, list[int]] = {}
    """The bands that were chosen, by how many the files had. `adapt` adds its site's."""
    ranges_by_type: dict[str, list[float]] = {}
    """The range of values that was chosen, by the files' type of number."""
    caches_prefix: bool = False
    """True if the run trains on its frozen stages' maps, which are rounded to `map_bits`."""
    engine: str | None = pydantic.Field(None, pattern="^openvino-(float32|bf16|int8)$")
    """The engine that computes the run's cached features or maps, if TensorFlow does not."""
    asked_norm: str | None = None
    """The `norm` in the run's command. The config has the one that it really trains under."""
    given: list[str] = []
    """The keys and settings that the user gave. The run keeps the rest, which presets gave."""
    presets: dict[str, _PlainYaml] | None = None
    """The presets that it began on, as they were then. `migrate.presets` also knows older runs'."""
    automatic: list[str] = []
    """The keys that were `auto` when it began. The config has what came of them."""
    trials: list[_PlainYaml] = []
    """The settings that `choose` tried, each with its score on the sources left out."""
    checksums: dict[str, str]
    """The checksums of the user's files and of the backbone, by config key."""
    adaptations: list[Adaptation] = []
    """Each use of `adapt`, oldest first. All else here describes the run that was trained."""
    combination: Combination | None = None
    """The runs that this one combines. The config is then the first member's."""

    @property
    def scale(self) -> float | None:
        """The scale that `adapt` settled for the last site, if it did."""
        return self.adaptations[-1].scale if self.adaptations else None

    @property
    def trained_on(self) -> set[str]:
        """Every domain that has shaped the model."""
        sites = (domain for adaptation in self.adaptations for domain in adaptation.domains)
        return {*self.source_domains, *self.inherited_domains, *sites}


def recorded_imagery(
    dataset: DomainDataset,
    train: Sequence[Example],
    facts: Mapping[Example, ImageFacts],
    side_csv: str | None = None,
) -> dict[str, Any]:
    """Give the fields of `Recorded` that describe the training images."""
    sizes = (facts[example].size for example in train if example in facts)
    sides = [max(size) for size in sizes if size]
    bands, ranges = choices_in_use(example.source for example in dataset.examples)
    pixel_size = usual_pixel_size([example.file for example in train if example.file])
    return {
        "box_spread": _box_spread(train),
        "image_side": round(statistics.median(sides)) if sides else None,
        "pixel_size": pixel_size or _pixel_size_by_area(train, facts, side_csv),
        "bands_by_count": bands,
        "ranges_by_type": ranges,
    }


def _box_spread(train: Sequence[Example]) -> float | None:
    sides = defaultdict(list)
    for example in train:
        if example.boxes is not None:
            shorter = np.abs(example.boxes[:, 2:] - example.boxes[:, :2]).min(axis=1)
            for label, side in zip(example.box_labels, np.log2(shorter.clip(1)), strict=True):
                sides[label].append(side)
    gaps = [np.abs(np.subtract(own, np.median(own))) for own in sides.values()]
    return round(float(np.median(np.concatenate(gaps))), 2) if gaps else None


def _pixel_size_by_area(
    train: Sequence[Example], facts: Mapping[Example, ImageFacts], side_csv: str | None
) -> float | None:
    """Give the median metres that a pixel covers, if most images have a field such as `area_m2`."""
    sizes = {each.name: size for each in train if each in facts and (size := facts[each].size)}
    rows = {example.name: example.fields for example in train if example.box_labels}
    try:
        listed = read_side_table(Path(side_csv).expanduser()).rows_for(rows) if side_csv else {}
        areas = areas_in(listed, side_csv) or areas_in(rows, "The training data")
    except UserError as error:
        log.warning("Warning: %s The run records no pixel size.", error)
        return None
    sides = [math.sqrt(areas[name] / math.prod(sizes[name])) for name in areas if name in sizes]
    return float(f"{statistics.median(sides):.6g}") if 2 * len(sides) > len(rows) else None


def band_choice(recorded: Recorded, bands: Any = None, value_range: Any = None) -> BandChoice:
    """Choose how to read new images: as the user says now, or else as the run did."""
    given = Config(bands=bands, value_range=value_range)
    return BandChoice(
        given.bands, given.value_range, recorded.bands_by_count, recorded.ranges_by_type
    )


def warn_of_exported_inputs(recorded: Recorded) -> None:
    """Warn that an exported model does not choose bands or stretch values as its run does."""
    choices = [as_flags(bands) for bands in recorded.bands_by_count.values()]
    choices += [as_flags((), ends) for ends in recorded.ranges_by_type.values()]
    if choices:
        log.warning(
            "Warning: this run reads files with %s, and its exported model does not, but for "
            "16-bit PNGs given to a SavedModel. Give it 8-bit RGB made in the same way.",
            " and ".join(choices),
        )


def learnt_flaws(config: Config, recorded: Recorded) -> set[Flaw]:
    """Find the flaws that run through a run's own training images, so that it is used to them."""
    sample = training_sample(config) if recorded.inputs == "images" else []
    facts = dict(zip(sample, image_facts.flaws_of(images_of(sample)), strict=True))
    return set(image_facts.widespread_flaws(facts, lambda example: example.domain))


def flaws_for_run(
    config: Config, recorded: Recorded, facts: Mapping[Example, ImageFacts]
) -> list[Problem]:
    """List the flaws of images for a finished run. One that it trained with is no error."""
    problems = image_facts.flaw_problems(facts)
    if any(problem.severity == "error" for problem in problems):
        return image_facts.flaw_problems(facts, tolerated=learnt_flaws(config, recorded))
    return problems
