"""The settings of a run. `presets` layers them: defaults < preset < what the user gives."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dg_keras.config import user_code
from dg_keras.config import value_types as descriptions
from dg_keras.config.value_types import (
    Algo,
    Augmentations,
    Bands,
    Count,
    Data,
    Descriptions,
    Extent,
    Fraction,
    Names,
    Sizes,
    Strength,
    ValueRange,
    explain,
)
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.pipeline.sampling import Sampling

ALGORITHM_NAMES = (
    *("erm", "mldg", "mldg_gc", "mldg_gn", "dp", "groupdro", "coral", "irm", "dmtae", "dsn"),
    *("lowrank", "mmd", "vrex", "mixup", "dann", "cdann", "fish", "fishr", "rsc", "miro"),
)
"""Here as well as in `algorithms`, so that `--help` can list them without TensorFlow."""
RUN = "run"
"""The namespace of the config's own keys, for one whose name a method's setting has too."""


class Config(pydantic.BaseModel):
    """What is not given comes from `preset`, or else from the preset that suits the data.

    Any other keyword is a setting of the algorithm or the detector, such as `alpha=0.1`.
    `make reference` copies each key's description into docs/reference.md.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    preset: str | None = None
    """What `--config` sets: a preset or a YAML file. By default, the one that suits the data."""
    algo: Algo = "erm"
    """A built-in algorithm, or `FILE.py:Class`. In Python, a class too."""
    seed: Count = 0
    """Decides the validation split, the first weights and every random draw."""

    dataset: Data = "pacs"
    """A named data set, `tfds:NAME`, `FILE.py:function`, a path, or a list of them to join."""
    data_dir: str | None = None
    """Holds the named data sets. By default `$DG_KERAS_DATA`, then the cache folder."""
    split_scheme: str | None = None
    """One of the data set's own split schemes, or one that [any data has](splits.md#the-gap)."""
    side_csv: str | None = None
    """A table with a row per image, whose columns become fields."""
    domain_pattern: str | None = None
    """A regular expression that finds the domain in an image's path."""
    domain_field: str | None = None
    """The fields, comma-separated, that give the domain."""
    group_pattern: str | None = None
    """As `domain_pattern`, for the groups that no split divides."""
    group_field: str | None = None
    """As `domain_field`, for those groups."""
    bands: Bands = ()
    """The [bands](maps.md#bands-and-values) of a TIFF that serve as red, green and blue."""
    value_range: ValueRange = ()
    """The values that serve as black and white, in images of more than 8 bits."""
    training_pixel_size: PositiveFloat | None = None
    """Metres of ground that a pixel covers, if the files do not [say](maps.md#scale)."""
    unseen: Names = ()
    """Domains to test on, in place of the data's own splits; `none` trains on all."""
    val_domains: Names = ()
    """Whole domains to validate on."""
    val_fraction: Fraction = 0.1
    """The part of each source domain that is held out; 0 keeps the last model."""
    split_rule: Literal[1, 2] = 2
    """The version of the [rules of splitting](splits.md#stored-runs). A run keeps its own."""
    oracle: bool = False
    """Set a fifth of the test apart to [choose trials on](splits.md#the-oracle), as DomainBed."""
    image_size: Annotated[int, Field(ge=8, le=8192)] | Literal["auto"] = 224
    """The side of the network's square. `auto` is the median longer side, from 128 to 512."""
    tile: bool = False
    """Keep large images at their own scale, in tiles of `image_size`."""
    tile_overlap: Count | Literal["auto"] = "auto"
    """The pixels that neighbouring tiles share. `auto` covers 95% of the training boxes."""
    tile_scale: Annotated[float, Field(ge=0.01, le=4)] = 1.0
    """With `tile`, images are first resized by this; 0.5 needs a quarter of the tiles."""
    augment: Augmentations = ()
    """[Built-in ones](networks.md#augmentation), such as `flip`, and `FILE.py:function`."""
    views: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Train on this many fixed augmented [views](caching.md#views) of each image."""

    backbone: str = "resnet18"
    """A built-in backbone, `hf://OWNER/NAME`, such a model's folder, or your own `FILE.keras`."""
    pretrained: bool = True
    """Whether a built-in or hub backbone starts from its published weights."""
    freeze: Extent = "none"
    """`all`, `none`, or a number of the backbone's leading stages."""
    lora: Count = 0
    """The rank of adapters that train in place of a transformer's blocks after `freeze`."""
    tapped_blocks: Sizes = ()
    """The blocks of a transformer that a detector reads. By default `[6, 9, 12]` of 12."""
    cache_prefix: bool | Literal["auto"] = "auto"
    """Whether the frozen stages' maps are [cached](caching.md). `auto`: if only rounding shows."""
    frozen_precision: Literal["float32", "bf16"] = "float32"
    """Of cached features and maps: [`bf16`](speed.md#bf16) halves the wait, and rounds."""
    norm: Literal["batch", "fixed_statistics", "frozen"] = "batch"
    """`batch`; `fixed_statistics` trains only BatchNorm's scale and shift; `frozen`, nothing."""
    scale_features: bool = False
    """Centre frozen features, and scale their RMS length to 10, by the training split."""
    hidden: Sizes = ()
    """The widths of the head's ReLU layers, such as `[512]`."""
    text_pull: Strength = "none"
    """How hard a head is held to its [classes' texts](networks.md#the-preset-best), or `auto`."""
    descriptions: Descriptions = {}
    """By class, one text or several to use in place of its name; or a YAML file of them."""
    dropout: Fraction = 0.0
    """Before the class layer."""
    label_smoothing: Fraction = 0.0
    """The share of a classifier's target that is spread over all classes."""
    detector: str | None = None
    """`fcos`, `faster_rcnn`, `retinanet`, `yolov8` or `FILE.py:Class`."""
    detector_weights: str | None = None
    """A `.keras` file to start a detector from. It brings its own backbone and sizes."""
    init_from: str | None = None
    """A finished run whose model this one starts from."""
    choose_threshold: bool | Literal["sources"] = True
    """Whether to [choose](metrics.md#counts) the counting threshold, and on what."""

    batch_size: PositiveInt = 32
    """The total over domains and devices."""
    sampling: Sampling | None = None
    """`uniform`, `balanced` or `inverse_size`. By default, the algorithm's."""
    steps: PositiveInt | None = None
    """The length of the run. Give this or `epochs`."""
    epochs: PositiveInt | None = None
    """An epoch is ⌈training examples / batch size⌉ steps."""
    min_steps: PositiveInt | None = None
    """A floor under `epochs`."""
    optimizer: Literal["sgd", "adam"] = "adam"
    """`adam`, whose ε is 1e-8, or `sgd`."""
    lr: NonNegativeFloat = 1e-3
    """The learning rate."""
    momentum: Fraction = 0.9
    """For Adam, β₁."""
    l2: NonNegativeFloat = 0.0
    """Added to the gradient, as PyTorch's `weight_decay` is."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled, as in AdamW."""
    clip_norm: PositiveFloat | None = None
    """A limit on the norm of the whole gradient."""
    schedule: Literal["constant", "cosine", "step"] = "constant"
    """Of the learning rate: `constant`, `cosine` or `step`."""
    warmup_steps: Count = 0
    """The rate first rises linearly for this long."""
    decay_every: PositiveInt = 15_000
    """Steps between the drops of the `step` schedule."""
    decay_factor: PositiveFloat = 0.1
    """Multiplies the rate at each drop."""
    precision: Literal["float32", "bf16", "fp16", "auto"] = "float32"
    """`float32`, `bf16`, `fp16`, or `auto`: bf16 where the hardware has it."""
    validate_every: PositiveInt | None = None
    """Steps between validations; by default an epoch. The last step is validated too."""
    average: Literal["none", "ema", "swad"] = "none"
    """Weight averaging: `none`, `ema` or `swad`."""
    average_decay: Fraction = 0.99
    """The share of `ema`'s average that each step keeps."""
    swad_patience: PositiveInt = 3
    """The window opens at a validation loss that is the lowest of this many."""
    swad_overfit_patience: PositiveInt = 6
    """It closes before this many high losses in a row."""
    swad_tolerance: Annotated[float, Field(ge=1)] = 1.3
    """A loss is high above this multiple of the mean of those that opened the window."""

    out: str | None = None
    """The run folder. By default `runs/DATASET-ALGO-UNSEEN-SEED`."""
    devices: PositiveInt | None = None
    """How many to train on. By default all GPUs; without one, logical CPUs."""
    log_every: PositiveInt = 50
    """Steps between rows of the history."""
    log_pictures: bool = False
    """Whether TensorBoard shows training images and detections, which then travel with the run."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """Time between checkpoints."""
    export: bool = True
    """Whether `train` writes the SavedModel."""
    cache_gb: NonNegativeFloat = 20.0
    """If a run's maps take more gigabytes than this, they are computed when they are needed."""

    settings: dict[str, Any] = {}
    """By algorithm or detector, as `{"mldg": {"alpha": 0.1}}`; or bare, for those in use."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**_with_settings_gathered(values))
        except pydantic.ValidationError as error:
            raise UserError(explain(error)) from None

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _names_as_typed(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        if field.field_name == "settings":  # Their types are known once their owners are.
            return value
        return as_wanted(value, cls.model_fields[str(field.field_name)].annotation)

    @classmethod
    def of(cls, config: "ConfigLike") -> "Config":
        if isinstance(config, str | Path):
            return cls(preset=config)
        if not isinstance(config, Config | Mapping):
            raise UserError(f"A config is a mapping of keys, not a {type(config).__name__}.")
        return config if isinstance(config, Config) else cls(**config)

    @property
    def detector_name(self) -> str:
        return user_code.name_in(self.detector or "")

    @property
    def algo_name(self) -> str:
        """A user's algorithm goes by its class's name."""
        return user_code.name_in(self.algo)

    @property
    def algo_file(self) -> Path | None:
        return user_code.file_in(self.algo)

    @property
    def sources(self) -> tuple[str, ...]:
        """The data sets that `dataset` names."""
        return self.dataset if isinstance(self.dataset, tuple) else (self.dataset,)

    @property
    def user_code(self) -> dict[str, list[str]]:
        """By key, the classes and functions of the user's own that it names."""
        named = {"algo": [self.algo], "detector": [self.detector or ""], "augment": self.augment}
        found = {key: list(filter(user_code.is_users, names)) for key, names in named.items()}
        return {key: names for key, names in found.items() if names}

    def section(self, owner: str) -> dict[str, Any]:
        """The settings in a namespace."""
        return found if isinstance(found := self.settings.get(owner), dict) else {}

    def settings_in_use(self) -> dict[str, Any]:
        """Those of the chosen algorithm and detector, keyed as `mldg.alpha`."""
        sections = self.model_dump(mode="json")["settings"]
        return {
            f"{owner}.{key}": value
            for owner in (self.algo_name, self.detector_name)
            for key, value in sections.get(owner, {}).items()
        }

    def given(self) -> dict[str, Any]:
        """The keys that were set explicitly."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**self.given(), **changes})


ConfigLike = Config | Mapping[str, Any] | str | Path
"""A `Config`, a mapping of its keys, or a preset's name or YAML file."""


def _with_settings_gathered(values: Mapping[str, Any]) -> dict[str, Any]:
    values = functools.reduce(merged, (nested(key, value) for key, value in values.items()), {})
    if isinstance(own := values.get(RUN), Mapping):
        if stray := own.keys() - Config.model_fields.keys():
            raise unknown("config key", str(min(stray)), Config.model_fields.keys() - {"settings"})
        values = {**values, **own, RUN: dict.fromkeys(own)}  # Only the spelling is kept.
    known = {
        key: str(value) if hasattr(value, "__fspath__") else value
        for key, value in values.items()
        if key in Config.model_fields
    }
    others = {key: value for key, value in values.items() if key not in known}
    if others and isinstance(settings := known.get("settings", {}), Mapping):
        known["settings"] = merged(settings, others)
    return known


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`upper` over `lower`, with nested mappings merged in the same way."""
    result = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def nested(key: str, value: Any) -> dict[str, Any]:
    """`mldg.alpha` and 0.1 are {"mldg": {"alpha": 0.1}}."""
    names_a_class = key.startswith(f"{descriptions.DESCRIPTIONS}.")  # Which may hold dots itself.
    for part in reversed(key.split(".", 1 if names_a_class else -1)):
        value = {part: value}
    return value
