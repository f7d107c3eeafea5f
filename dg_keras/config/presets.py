"""The built-in presets, and the stacking of a config's layers, each over the one before."""

import functools
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dg_keras.config.keys import RUN, Config, merged
from dg_keras.data.io.yaml_files import as_wanted, read_mapping
from dg_keras.data.loading import is_name
from dg_keras.errors import UserError

LENGTH_KEYS = ("steps", "epochs", "min_steps")
_DATASETS_WITH_PRESETS = ("pacs", "shapes", "shapes_boxes", "gwhd", "spurious")
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout, beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

Origin = Literal["preset", "run", "user"]
Presets = Mapping[str, dict[str, Any]]
"""What some presets' files hold, or once held, by name."""


class Layer(NamedTuple):
    """A preset, a run's stored config, or what a user wrote in a file or in flags."""

    config: Config
    origin: Origin
    when: Any
    """Further keys for some values of a key, as in `{backbone: {resnet50: {lr: 0.001}}}`."""
    sweep: Any
    """The section that only a sweep reads."""

    @classmethod
    def of(cls, values: Mapping[str, Any], origin: Origin) -> "Layer":
        keys = {key: v for key, v in values.items() if key not in ("preset", "when", "sweep")}
        return cls(Config(**keys), origin, values.get("when", {}), values.get("sweep"))

    def cases_for(self, config: Config) -> list[Config]:
        """Pick the cases of `when` that hold for `config`. `other` stands for any value."""
        try:
            chosen = [
                dict(cases.get(getattr(config, key), cases.get("other", {})))
                for key, cases in self.when.items()
            ]
        except (AttributeError, TypeError, ValueError):
            example = "when: {backbone: {resnet50: {lr: 0.001}}}"
            raise UserError(f"`when` must name a config key, then its values: {example}") from None
        return [Layer.of(case, self.origin).config for case in chosen if case]


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def read_presets(name: str, stored: Presets) -> Presets:
    """Read a preset and those that it builds on, lowest first. `stored` outranks the files."""
    if name == "none":
        return {}
    values = stored[name] if name in stored else _built_in(name)
    others = {other: stored[other] for other in stored if other != name}
    return {**read_presets(values.get("preset", "none"), others), name: values}


@functools.cache
def _built_in(name: str) -> dict[str, Any]:
    return as_wanted(read_mapping(_FOLDER / f"{name}.yaml"))


def preset_of_dataset(dataset: str | tuple[str, ...]) -> str | None:
    name = str(dataset).casefold()
    return name if name in _DATASETS_WITH_PRESETS and is_name(dataset) else None


def stacked(layers: Sequence[Layer]) -> Config:
    """Make one config of layers, lowest first. Their plain keys decide which cases hold."""
    plain = _overlaid([layer.config for layer in layers])
    parts = [part for layer in layers for part in (layer.config, *layer.cases_for(plain))]
    return plain if len(parts) == len(layers) else _overlaid(parts)


def _overlaid(configs: Sequence[Config]) -> Config:
    values: dict[str, Any] = {}
    for config in configs:
        if config.steps and config.epochs:
            raise UserError("Give steps or epochs, not both.")
        if config.steps or config.epochs:
            values |= dict.fromkeys(LENGTH_KEYS)
        given = config.given()
        if "choose" in given:  # It is replaced whole, so that `{}` can turn it off.
            values.pop("choose", None)
        given.get("settings", {}).pop(RUN, None)
        # A bare setting outranks a section, so one from a lower layer must give way.
        for owner in given.get("settings", {}):
            for key in config.section(owner):
                values.get("settings", {}).pop(key, None)
        values = merged(values, given)
    return Config(**values | {"preset": "none"})


def has_kerascv_backbone(values: Mapping[str, Any], run: Path | None = None) -> bool:
    """Tell from a detector's model file whether it rests on one of KerasCV's backbones.

    `run` is the folder of a run with this config, whose model may outlast the file it began from.
    """
    if values.get("detector") not in ("retinanet", "yolov8"):
        return False
    models = [Path(folder, "model.keras") for folder in (run, values.get("init_from")) if folder]
    for file in filter(None, (*models, values.get("detector_weights"))):
        if architecture := saved_architecture(file):
            return b"dg_keras>PyramidBackbone" not in architecture
    return values["detector"] == "yolov8"


def saved_architecture(file: str | Path) -> bytes:
    """Read the JSON in a `.keras` file. A bad file gives nothing here, and an error on loading."""
    with (
        suppress(OSError, KeyError, zipfile.BadZipFile),
        zipfile.ZipFile(Path(file).expanduser()) as model,
    ):
        return model.read("config.json")
    return b""
