"""The keys of a run's config, each with its type, its default and its help."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dg_keras.config import user_code, value_types
from dg_keras.config.value_types import DESCRIPTIONS, Count, Fraction, Names, Sizes, explain
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.pipeline.sampling import Sampling

RUN = "run"
"""The namespace of the config's own keys: `run.momentum`, where a method has a `momentum` too."""


class Config(pydantic.BaseModel):
    """The settings of a run. It holds what you give; `train` fills in the rest from a preset.

    Args:
        **values: any of the keys below, which docs/reference.md lists too; and any setting of the
            method or the detector, bare (`alpha=0.1`) or under its owner (`mldg={"alpha": 0.1}`).
            Text is converted as a flag's is, so `image_size="224"` and `unseen="a,b"` work.

    Example:
        >>> import dg_keras as dg
        >>> config = dg.Config(dataset="shapes", algo="mldg", unseen="sketch", alpha=0.1)
        >>> config.unseen, config.settings
        (('sketch',), {'alpha': 0.1})
        >>> config.replace(seed=3).seed
        3
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    preset: str | None = None
    """A preset or a YAML file to start from. Default: the preset that suits the data."""
    algo: value_types.Algo = "erm"
    """The method: a built-in one, or `FILE.py:Class`."""
    seed: Count = 0
    """Decides the validation split, the first weights and every random draw."""

    dataset: value_types.Data = "pacs"
    """pacs, gwhd, shapes, shapes_boxes, vlcs, office_home, terra_incognita, domain_net,
    office_caltech, camelyon17, iwildcam, spurious, `tfds:NAME`, `FILE.py:function`, or a path to a
    folder, zip or annotation file. Give several to join them."""
    data_dir: str | None = None
    """The folder that holds named data sets. Default: `$DG_KERAS_DATA`, then the cache folder."""
    split_scheme: str | None = None
    """One of the data set's own split schemes; or, for any data, `mixed-to-test` or
    `official_with_subsampled_test`."""
    columns: value_types.Columns = None
    """Columns of a table of labels that have no usual name, such as `image=Photo,label=Kind`. The
    roles are image, folder, label, split and confidence; and xmin, ymin, xmax, ymax; x, y, with
    width, height for a box; x_center, y_center, width, height; or, in one cell, geometry, corners
    or center."""
    side_csv: str | None = None
    """A table with a row per image, such as `image,site,date,plot`. Its columns become fields."""
    domain_pattern: str | None = None
    """A regular expression that finds the domain in an image's path, such as `'^([^_]+)_'`."""
    domain_field: str | None = None
    """The fields of the annotations or the side CSV that give the domain, such as `site,date`."""
    group_pattern: str | None = None
    """A regular expression that finds an image's group in its path. No split divides a group."""
    group_field: str | None = None
    """The fields that give an image's group, such as `site,plot`. No split divides a group."""
    bands: value_types.Bands = ()
    """The bands of a TIFF that serve as red, green and blue, such as `3,2,1`. A run remembers
    them."""
    value_range: value_types.ValueRange = ()
    """The values that serve as black and white in images of more than 8 bits, such as `0,10000`.
    A run remembers them."""
    training_pixel_size: PositiveFloat | None = None
    """The metres of ground that a pixel of the training images covers, such as 0.0005, if their
    files do not say. It sets the scale of GeoTIFFs, and of photos with an area_m2."""
    unseen: Names = ()
    """The domains to test on, in place of the data's own splits. `none` trains on all."""
    val_domains: Names = ()
    """Whole domains to validate on."""
    val_fraction: Fraction = 0.1
    """The share of each source domain that validates. With 0, the last model is kept."""
    leave_out_sources: bool | Literal["auto"] = False
    """Also train with each source domain left out in turn, to say what to expect somewhere new.
    `auto` does for a head on fixed features, and for a detector that validates on its sources."""
    choose: value_types.Choices = {}
    """For a head on fixed features: candidates, as in `{l2: [0.01, 0.1]}`, among which the sources
    decide as each is left out. It takes `views`, `augment`, `view_spread`, `l2`, `sampling` and
    `balance_classes`. A key that you set is not chosen, and `{}` chooses none."""
    split_rule: Annotated[int, Field(ge=1, le=2)] = 2
    """The version of the rules of splitting. A run keeps the one that it began with."""
    oracle: bool = False
    """Set a fifth of the test split apart to choose trials on, as DomainBed's oracle does."""
    image_size: Annotated[int, Field(ge=8, le=8192)] | Literal["auto"] = 224
    """The side of the square that the network sees, in pixels. `auto` is the images' median
    longer side, or more for small boxes, from 128 to 512."""
    tile: bool | Literal["auto"] = False
    """Read large images in tiles of `image_size`. `auto`, as in the default detectors' presets,
    does where their objects would otherwise be too small, and chooses `tile_scale` too."""
    tile_overlap: Count | Literal["auto"] = "auto"
    """The pixels that neighbouring tiles share. `auto` covers 95% of the training boxes."""
    tile_scale: Annotated[float, Field(ge=0.01, le=4)] = 1.0
    """The factor that resizes images before they are tiled. 0.5 needs a quarter of the tiles."""
    tile_crops: PositiveInt | None = None
    """About the most crops in a tiled epoch, which then favour objects. Default: 2,000 with
    `tile=auto`, or else all that the images hold."""
    augment: value_types.Augmentations = ()
    """The augmentations: built-in ones such as `flip`, and `FILE.py:function`."""
    views: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Train on this many fixed augmented views of each image, so that they can be cached."""
    min_views: PositiveInt | None = None
    """The fewest views in all. With a handful of images, each gets more than a preset's `views`."""
    view_spread: Annotated[float, Field(gt=0, le=100)] | None = None
    """For a head on a frozen backbone: each image joins its `views`, and their features move this
    many times as far from their mean, so that the head learns to ignore what views change."""

    backbone: str = "resnet18"
    """small_cnn, resnet18, resnet50, dinov2_small, dinov2_base, siglip_base, alexnet,
    `hf://OWNER/NAME`, the folder of such a model, or `FILE.keras`. A classifier also takes built-in
    transformers joined, as in `siglip_base+dinov2_small`."""
    pretrained: bool = True
    """Start a built-in or hub backbone from its published weights."""
    freeze: value_types.Extent = "none"
    """How much of the backbone stays fixed: `all`, `none`, or a number of its leading stages."""
    lora: Count = 0
    """The rank of the adapters that train in place of a transformer's unfrozen blocks."""
    fold_attention: bool = False
    """Train the last block of a classifier's built-in DINOv2 without projecting keys and values.
    That is exact but for rounding, and with `freeze=12` several times as fast."""
    tapped_blocks: Sizes = ()
    """The blocks of a transformer that a detector reads. Default: `[6, 9, 12]` of 12, though the
    default detector's preset has its own."""
    cache_prefix: bool | Literal["auto"] = "auto"
    """Cache the maps of the frozen stages. `auto` does where that changes only rounding."""
    map_bits: value_types.Bits = 16
    """The bits for each value of the cached maps that a detector reads from a transformer: 16, 8
    or 4. `auto` is 8, or 4 where those of training and validation would pass 8 GB."""
    frozen_precision: Literal["auto", "float32", "bf16", "int8"] = "float32"
    """The precision in which a frozen DINOv2 or SigLIP fills the caches, and then predicts. `auto`
    is the fastest whose features are close to float32's, on a few of the source images."""
    norm: Literal["batch", "fixed_statistics", "frozen"] = "batch"
    """What BatchNorm learns: all (`batch`), scale and shift (`fixed_statistics`), or nothing
    (`frozen`)."""
    scale_features: bool = False
    """Centre frozen features, and scale their RMS length to 10, by the training split."""
    hidden: Sizes = ()
    """The widths of the head's ReLU layers, such as `[512]`."""
    text_pull: value_types.Strength = "none"
    """How hard a head is held to the texts of its classes: `none`, `auto` or a number."""
    descriptions: value_types.Descriptions = {}
    """Texts for a head on SigLIP to start from, as with the preset `best`: a YAML file of
    `class: description` lines, or such a mapping. They turn `text_pull` on."""
    dropout: Fraction = 0.0
    """The rate of dropout before the class layer."""
    label_smoothing: Fraction = 0.0
    """The share of a classifier's target that is spread over all classes."""
    detector: str | None = None
    """fcos, faster_rcnn, retinanet, yolov8, heatmap or `FILE.py:Class`. For points the default is
    heatmap; the others learn squares of `object_size` around them."""
    object_size: PositiveFloat | None = None
    """For points: the objects' usual width in the images' pixels, which is that of the boxes in a
    run's answers. Default: an estimate from the points and their surroundings."""
    match_distance: PositiveFloat | None = None
    """For points: how many pixels an answer may lie from the true one. Default: `object_size`."""
    detector_weights: str | None = None
    """A `.keras` file to start a detector from. It brings its own backbone and sizes."""
    init_from: str | None = None
    """A finished run whose model this one starts from."""
    choose_threshold: bool | Literal["sources"] = True
    """Choose a detector's counting threshold on validation. `sources` adds training images of the
    domains that validation lacks."""
    search_scale: bool | Literal["other_data"] = "other_data"
    """Score a detector's unseen domains at the scale that `predict` would choose, which looks at
    their images. `other_data` does so only where `evaluate` is given other data."""

    batch_size: PositiveInt = 32
    """The examples in a step, in total over domains and devices."""
    sampling: Sampling | None = None
    """How batches mix domains: `uniform`, `balanced` or `inverse_size`. Default: the method's."""
    balance_classes: bool = False
    """Draw a classifier's classes equally often: within each domain, unless `sampling` is
    `uniform`."""
    steps: PositiveInt | None = None
    """The length of the run. A larger one extends a finished run."""
    epochs: PositiveInt | None = None
    """The length of the run in passes over the training examples, in place of `steps`."""
    min_steps: PositiveInt | None = None
    """The fewest steps that `epochs` may come to."""
    optimizer: Literal["sgd", "adam"] = "adam"
    """The optimiser: `adam`, whose epsilon is 1e-8, or `sgd`."""
    lr: NonNegativeFloat = 1e-3
    """The learning rate."""
    momentum: Fraction = 0.9
    """SGD's momentum, or Adam's first beta."""
    l2: NonNegativeFloat = 0.0
    """This times each weight is added to its gradient, as with PyTorch's `weight_decay`."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    clip_norm: PositiveFloat | None = None
    """A limit on the norm of the whole gradient."""
    schedule: Literal["constant", "cosine", "step"] = "constant"
    """The learning rate's schedule: `constant`, `cosine` or `step`."""
    warmup_steps: Count = 0
    """The steps over which the learning rate first rises linearly."""
    decay_every: PositiveInt = 15_000
    """The steps between the drops of the `step` schedule."""
    decay_factor: PositiveFloat = 0.1
    """What each drop of the `step` schedule multiplies the learning rate by."""
    precision: Literal["float32", "bf16", "fp16", "auto"] = "float32"
    """The precision of training: `float32`, `bf16`, `fp16`, or `auto` for bf16 where the hardware
    has it."""
    validate_every: PositiveInt | Literal["auto"] | None = None
    """The steps between validations. Default: an epoch. The last step is validated too. `auto`
    is 250, or more in a long run with a large validation split."""
    prefer_last: bool = False
    """Select an earlier step only if its validation score leads by more than a standard error."""
    average: Literal["none", "ema", "swad"] = "none"
    """Weight averaging: `none`, `ema` or `swad`."""
    average_decay: Fraction = 0.99
    """The share of `ema`'s average that each step keeps."""
    swad_patience: PositiveInt = 3
    """SWAD's window opens at a validation loss that is the lowest of this many."""
    swad_overfit_patience: PositiveInt = 6
    """SWAD's window closes before this many high losses in a row."""
    swad_tolerance: Annotated[float, Field(ge=1)] = 1.3
    """For SWAD, a loss is high above this multiple of the mean of those that opened the window."""

    out: str | None = None
    """The run folder. Default: `runs/DATASET-ALGO-UNSEEN-SEED`."""
    devices: PositiveInt | None = None
    """How many devices to train on. Default: all GPUs. With none, they are logical CPUs."""
    log_every: PositiveInt = 50
    """The steps between rows of the history."""
    log_pictures: bool = False
    """Show training images and detections in TensorBoard. They then travel with the run."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """The time between checkpoints."""
    export: bool = True
    """Write the SavedModel when training ends."""
    cache_gb: NonNegativeFloat = 20.0
    """The most gigabytes of the whole cache. A run that adds to it drops what was used longest
    ago, and computes the maps that still do not fit. 0 writes no map and drops nothing."""

    settings: dict[str, Any] = {}
    """The settings of methods and detectors, as in `{"mldg": {"alpha": 0.1}}`. A bare one goes to
    whichever is in use."""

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

    @pydantic.field_validator("choose")
    @classmethod
    def _candidates_as_values(cls, choose: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {
            key: [cls(**{key: value}).model_dump(mode="json")[key] for value in candidates]
            for key, candidates in choose.items()
        }

    @classmethod
    def of(cls, config: "ConfigLike") -> "Config":
        """Make a config from a mapping of keys, a preset's name or a YAML file."""
        if isinstance(config, str | Path):
            return cls(preset=config)
        if not isinstance(config, Config | Mapping):
            raise UserError(f"A config is a mapping of keys, not a {type(config).__name__}.")
        return config if isinstance(config, Config) else cls(**config)

    @property
    def detector_name(self) -> str:
        """The detector's name, or that of the user's class. It is empty for a classifier."""
        return user_code.name_in(self.detector or "")

    @property
    def algo_name(self) -> str:
        """The method's name, or that of the user's class."""
        return user_code.name_in(self.algo)

    @property
    def algo_file(self) -> Path | None:
        return user_code.file_in(self.algo)

    @property
    def sources(self) -> tuple[str, ...]:
        return self.dataset if isinstance(self.dataset, tuple) else (self.dataset,)

    @property
    def user_code(self) -> dict[str, list[str]]:
        """The user's own classes and functions that the config names, by key."""
        named = {"algo": [self.algo], "detector": [self.detector or ""], "augment": self.augment}
        found = {key: list(filter(user_code.is_users, names)) for key, names in named.items()}
        return {key: names for key, names in found.items() if names}

    def section(self, owner: str) -> dict[str, Any]:
        """Return the settings that stand under the name of a method or a detector."""
        found = self.settings.get(owner)
        return found if isinstance(found, dict) else {}

    def settings_in_use(self) -> dict[str, Any]:
        """Return the settings of the chosen method and detector, keyed as `mldg.alpha`."""
        sections = self.model_dump(mode="json")["settings"]
        return {
            f"{owner}.{key}": value
            for owner in (self.algo_name, self.detector_name)
            for key, value in sections.get(owner, {}).items()
        }

    def given(self) -> dict[str, Any]:
        """Return the keys that were set explicitly, with their values."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these keys changed."""
        return type(self)(**{**self.given(), **changes})


ConfigLike = Config | Mapping[str, Any] | str | Path
"""A `Config`, a mapping of its keys, or a preset's name or YAML file."""


def _with_settings_gathered(values: Mapping[str, Any]) -> dict[str, Any]:
    """Unfold dotted keys, and move whatever is no config key under `settings`."""
    values = functools.reduce(merged, (nested(key, value) for key, value in values.items()), {})
    qualified = values.get(RUN)
    if isinstance(qualified, Mapping):
        if stray := qualified.keys() - Config.model_fields.keys():
            raise unknown("config key", str(min(stray)), Config.model_fields.keys() - {"settings"})
        # The names stay under `run`, to show that no method's settings were meant.
        values = {**values, **qualified, RUN: dict.fromkeys(qualified)}
    known = {
        key: str(value) if hasattr(value, "__fspath__") else value
        for key, value in values.items()
        if key in Config.model_fields
    }
    others = {key: value for key, value in values.items() if key not in known}
    settings = known.get("settings", {})
    if others and isinstance(settings, Mapping):
        known["settings"] = merged(settings, others)
    return known


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Put `upper` over `lower`, merging nested mappings in the same way."""
    result = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def nested(key: str, value: Any) -> dict[str, Any]:
    """Unfold a dotted key: `mldg.alpha` and 0.1 give `{"mldg": {"alpha": 0.1}}`."""
    names_a_class = key.startswith(f"{DESCRIPTIONS}.")  # A class's name may hold dots itself.
    for part in reversed(key.split(".", 1 if names_a_class else -1)):
        value = {part: value}
    return value
