"""Reading run folders of older formats. No other file knows how they differ from today's.

Each function takes what a file holds, and gives it as format 2 would hold it. Nothing here writes:
a folder changes its format only when its run trains on.

In format 2, `config.yaml` has every key that `Config` and `Recorded` had when it was written, and
`results.json` has `selected_by` and `data_digest`, even where they are null. A further key needs no
new format if its default is what runs did without it. Format 1 gained keys and files from one
release to the next under the same number, so its steps go by what is absent.
"""

import logging
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.config.keys import Config
from dg_keras.config.presets import Presets, has_kerascv_backbone
from dg_keras.data.dataset import DomainDataset, Example, images_of
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import facts_in
from dg_keras.data.io.text_files import from_cell, read_table
from dg_keras.data.io.yaml_files import as_wanted, read_mapping
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.ground import usual_pixel_size
from dg_keras.metrics.detection import SCORE_THRESHOLD, count_above
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured, training_sample

log = logging.getLogger(__name__)
Document = dict[str, Any]

FORMAT = 2
"""The format of the config.yaml, results.json and checkpoints that are written today."""

# The values that the first release trained with, before these settings could be chosen.
_FCOS_SETTINGS = {"distance_activation": "relu", "giou_weight": 1.0}
_IRM_SETTINGS = {"halves": True, "rescale": False}
# What presets give Fish, V-REx, Fishr and DANN, and did not give a user's subclass of them.
_NOW_INHERITED = ("inner_steps", "anneal_steps", "penalty", "rescale", "discriminator_width")


def format_of(document: Mapping[str, Any], path: Path) -> int:
    """Give the format of the file at `path`, or refuse one that this version cannot read."""
    version = document.get("format", 1)
    if version not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {version!r}, and this dg_keras reads formats 1 to {FORMAT}. "
            "Upgrade dg_keras to open it."
        )
    return version


def preset(document: Document, path: Path) -> Document:
    """Upgrade a file that `--config` names. A new run from it gets today's rules of splitting."""
    recorded = document.get("recorded")
    is_an_old_run = format_of(document, path) == 1 and isinstance(recorded, dict)
    if is_an_old_run and "norm" in document and "asked_norm" not in document["recorded"]:
        return document | {
            "norm": _norm_as_trained(document, path.parent),
            "recorded": document["recorded"] | {"asked_norm": document["norm"]},
        }
    return document


def config(document: Document, path: Path) -> Document:
    if format_of(document, path) == FORMAT or not isinstance(document.get("recorded"), dict):
        return document
    keys: Document = {"split_rule": 1} | preset(document, path)
    keys.pop("format", None)
    recorded = keys.pop("recorded")
    stored = Config(**keys)
    values = stored.model_dump(mode="json", exclude={"out"})
    if stored.detector == "fcos" and not (stored.detector_weights or stored.init_from):
        values["settings"]["fcos"] = _FCOS_SETTINGS | stored.section("fcos")
    if stored.algo == "irm":
        values["settings"]["irm"] = _IRM_SETTINGS | stored.section("irm")
    return {"format": FORMAT, **values, "recorded": {"given": _given(stored), **recorded}}


def presets(recorded: Recorded) -> Presets:
    """Give the presets that a run began on. Any other is for it as it is today."""
    if recorded.presets is None:
        return as_wanted(read_mapping(Path(__file__).with_name("earlier_presets.yaml")))
    return recorded.presets


def _given(stored: Config) -> list[str]:
    """List all as given, since format 1 does not say, but for defaults that have changed since."""
    defaults = {"split_rule", "settings", "out"}
    if stored.detector and stored.backbone == "resnet18":
        defaults.add("backbone")
    given = [key for key in Config.model_fields if key not in defaults]
    method = stored.section(stored.algo_name)
    changed = set(_NOW_INHERITED) if "algo" in stored.user_code else set()
    if stored.algo != "mldg":  # Its variants took both of these from it.
        of_mldg = {"alpha": 5e-4, "beta": 1.0} | stored.section("mldg")
        changed |= {key for key in ("alpha", "beta") if method.get(key) == of_mldg[key]}
    given += [key for key in method if key not in changed]
    return [*given, *stored.section(stored.detector_name)]


def _norm_as_trained(values: Document, run: Path) -> str:
    """Work out how BatchNorm really trained in a run that records no `asked_norm`.

    It ignored `norm` on KerasCV's backbones, and wholly froze the BatchNorm layers of a `.keras`
    backbone for `fixed_statistics`.
    """
    if has_kerascv_backbone(values, run):
        return "batch"
    tunes_a_file = str(values.get("backbone")).endswith(".keras") and values.get("freeze") != "all"
    return "frozen" if tunes_a_file and values["norm"] == "fixed_statistics" else values["norm"]


def settings_in_force(config: Config) -> Document:
    """Give `config.settings_in_use()` in a form that compares across formats.

    A user's class may derive from IRM, which only running its file would tell. So IRM's later
    settings cannot be filled into its stored config, and are assumed on both sides instead.
    """
    if "algo" not in config.user_code:
        return config.settings_in_use()
    assumed = {f"{config.algo_name}.{key}": value for key, value in _IRM_SETTINGS.items()}
    return assumed | config.settings_in_use()


def results(document: Document, path: Path) -> Document:
    if format_of(document, path) == FORMAT:
        return document
    upgraded = {"selected_by": None, "data_digest": None} | document | {"format": FORMAT}
    if "adaptation" in document:  # Its selection stays `adapted`, which warns of more.
        absent: Document = {"evidence": {}, "classes": None, "validation_before": None}
        return upgraded | {"adaptation": absent | document["adaptation"]}
    domains = {name: split["domains"].keys() for name, split in document["splits"].items()}
    never_trained = (
        document["selection"] == "held_out_domains" or "test" not in document["in_distribution"]
    )
    if never_trained and set(domains.get("val", ())) & set(domains.get("test", ())):
        upgraded["selection"] = "test_domain"
    return upgraded


def checkpoint(progress: Document, path: Path) -> Document:
    """Upgrade the `progress` of a checkpoint. Its arrays are the same in both formats."""
    if format_of(progress, path) == FORMAT:
        return progress
    validations = [row["val"] for row in progress["history"] if "val" in row]
    if validations and "score" not in validations[-1]:
        # The best score may be a plain mean, on another scale. Without it, it is computed again.
        return progress | {"best_score": None}
    return progress


def history(rows: list[Document], config: Config, recorded: Recorded) -> list[Document]:
    """Upgrade a history's rows, some of which may have MLDG's sum under the name of its mean."""
    settings = config.section(config.algo_name)
    if settings.get("sum_meta_train"):
        in_a_batch = min(len(recorded.source_domains), config.batch_size)
        summed = max(in_a_batch - int(settings.get("meta_test_domains", 1)), 1)
        for train in (row.get("train", {}) for row in rows):
            if "meta_train_loss" in train and "meta_train_sum" not in train:
                train["meta_train_loss"] /= summed
    return rows


# What follows reads a run's data or predictions. That is slow, so it is done only when asked for.


def box_counts(
    accuracies: np.ndarray,
    count_errors: np.ndarray,
    predictions: Sequence[Prediction],
    count_threshold: float,
) -> np.ndarray | None:
    """Work out each image's true boxes, confident ones and hits, where scores/ lacks them.

    Gives None if the predictions no longer fit the scores.
    """
    predicted = np.array([count_above(each.scores, SCORE_THRESHOLD) for each in predictions])
    counted = np.array([count_above(each.scores, count_threshold) for each in predictions])
    true = counted - count_errors
    hits = accuracies * (true + predicted) / (1 + accuracies)
    boxes = np.stack([true, predicted, hits], axis=1)
    if np.allclose(boxes, boxes.round(), atol=1e-3) and (boxes >= 0).all():
        return boxes.round().astype(int)
    return None


def training_side(config: Config, recorded: Recorded) -> int | None:
    """Give the median longer side of the training images, from the data if none is recorded."""
    if recorded.image_side:
        return recorded.image_side
    with suppress(UserError):
        if sample := images_of(training_sample(config)):
            return round(statistics.median(max(images.upright_size(image)) for image in sample))
    return None


def training_pixel_size(config: Config, recorded: Recorded) -> float | None:
    """Give the metres that a training pixel covers, from the data if no sizes are recorded."""
    if config.training_pixel_size or recorded.image_side:
        return config.training_pixel_size or recorded.pixel_size
    return usual_pixel_size([example.file for example in training_sample(config) if example.file])


def training_examples(
    run: Path, config: Config, recorded: Recorded, offered: DomainDataset | None
) -> tuple[DomainDataset, Sequence[Example]] | None:
    """Find the training images of a run without trained_on.npz, in its data or in `offered`."""
    own = None
    with suppress(Exception):  # A user's own reader may raise anything.
        own = dataset_of(config, download=False)
    for dataset in filter(None, (own, offered)):
        with suppress(UserError):
            splits = split_as_configured(dataset, config)
            if fingerprint(splits, facts_in(dataset)) == recorded.data_fingerprint:
                return dataset, splits.parts["train"]

    warning = "Warning: %s has no list of its training images, and its data has changed or gone. %s"
    if own:
        tables = [read_table(file, ["image_name"]) for file in run.glob("predictions/*.csv")]
        scored = {from_cell(row["image_name"]) for table in tables for row in table.rows}
        sources = set(recorded.source_domains)
        if suspects := [e for e in own.examples if e.domain in sources and e.name not in scored]:
            guess = "Every image of its source domains that it did not score is taken for one."
            log.warning(warning, run, guess)
            return own, suspects
    log.warning(warning, run, "So copies of them cannot be recognised.")
    return None


def parent_run(run: Path, config: Config, recorded: Recorded) -> Path | None:
    """Find the run that one without trained_on.npz started from, if that is there and unchanged."""
    if not config.init_from:
        return None
    parent = Path(config.init_from).expanduser()
    model = parent / "model.keras"
    if parent.resolve() == run.resolve() or not model.is_file():
        return None
    return parent if files.sha256_of(model) == recorded.checksums.get("init_from") else None
