"""What a run's config stood for when the run began."""

from typing import Literal

import pydantic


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
