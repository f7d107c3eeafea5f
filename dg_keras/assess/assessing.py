"""The steps of `assess`: read a site's images, survey them, take in any hand check, and judge."""

import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.assess.classifier import accuracy_without_labels
from dg_keras.assess.hand_check import QUANTITIES, CheckResult, HandCheck
from dg_keras.assess.output_folder import OutputFolder
from dg_keras.assess.survey import Survey, cached_survey, worth_labelling
from dg_keras.assess.verdict import (
    ALARMING_SHARE,
    ORDINARY_SHARE,
    Assessment,
    next_steps,
    weakness_of,
)
from dg_keras.config import trust
from dg_keras.data.dataset import Example
from dg_keras.data.io.text_files import peek_text
from dg_keras.errors import UserError, counted
from dg_keras.geo import overlaps
from dg_keras.geo.mosaic import Mosaic, Patch, UnusableMosaic
from dg_keras.predict import reference_making
from dg_keras.predict.duplicates import without_copies
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import BrokenImages, predict_images
from dg_keras.predict.reading import ReadingOptions, read_images
from dg_keras.predict.reference import Reason, Reference
from dg_keras.runs.seen_images import TrainedOn, digest_of_source, labelled_digests

FEWEST_TO_LABEL, MOST_TO_LABEL = 10, 100
MOST_MOSAICS_NAMED = 3
NEIGHBOURS = 2


def assess(
    model: Model,
    images: Any,
    *,
    out: str | Path | None,
    checked: str | Path | None,
    side_csv: str | Path | None,
    total_by: str | Sequence[str] | None,
    margin: float | None,
    seed: int,
    threshold: float | None,
    dataset: Any,
    neighbours: bool,
    **reading: Any,
) -> Assessment:
    """Do what `Run.assess` describes. The user's mistakes show before the model runs.

    `reading` holds the fields of `ReadingOptions`.
    """
    with trust.granted(model.trust_code), ExitStack() as stack:
        model.task.counting(threshold)
        training_data = _training_data(model, dataset) if neighbours else None
        everything = _with_short_names(GivenImages.of(images), checked)
        given = _read_site(model, everything, ReadingOptions(**reading), side_csv, total_by)
        place = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        if model.folder.holds(place):
            raise UserError(f"{out} is part of the run in {model.path}. Choose another --out.")
        folder = OutputFolder(place, given.named)
        check = HandCheck(
            given.named,
            QUANTITIES[model.task.name](model.classes),
            place,
            checked=checked,
            side_csv=side_csv,
            total_by=total_by,
            margin=margin,
            seed=seed,
            copies={name: everything.named[name] for name in given.copies},
        )
        inputs = [Path(path).expanduser() for path in (checked, side_csv) if path]
        stack.enter_context(folder.claimed(inputs, list(given.fingerprints.values())))

        reference = reference_making.reference_of(model, dataset)
        survey = cached_survey(model, given, reference, threshold, place / ".survey.npz")
        assessment = Assessment(survey, is_counted=check.quantity.is_total)
        assessment["source_domains"] = reference.source_count
        assessment["warnings"] = list(map(_as_sentence, given.warnings + survey.warnings))
        _describe_mosaics(assessment, folder.patches)
        result = _judge(assessment, model, reference, check)
        to_label = _rows_to_label(model, survey, given.named)
        assessment.to_label = [survey.names[at] for at in survey.sampled[to_label]]
        if out:
            folder.write_lists(assessment, result, check.quantity.column, to_label)
        assessment.steps = next_steps(assessment, result.requests)
        if out:
            finder = partial(_neighbours, model, training_data, given) if neighbours else None
            folder.write_page(assessment, result.table, model.path, images, finder)
    if survey.broken:
        error = BrokenImages.naming(survey.broken)
        error.assessment = assessment
        raise error
    return assessment


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Take the folder that all absolute paths share off their names, since files travel."""
    parents = [Path(name).parent for name in names if Path(name).is_absolute()]
    shared = Path(os.path.commonpath(parents)).as_posix().removesuffix("/") + "/" if parents else ""
    return {name: name.removeprefix(shared) for name in names}


def _with_short_names(given: GivenImages, checked: str | Path | None) -> GivenImages:
    if given.are_listed:
        return given
    short = short_names(list(given.named))
    cut = next((name.removesuffix(own) for name, own in short.items() if name != own), "")
    if not cut or len(set(short.values())) < len(short):
        return given
    # A sample is drawn by name, so a sheet that has the long names keeps them.
    if checked and f"\n{cut}" in peek_text(Path(checked).expanduser()):
        return given
    named = {short[name]: source for name, source in given.named.items()}
    fingerprints = {short[name]: value for name, value in given.fingerprints.items()}
    return replace(given, named=named, fingerprints=fingerprints)


def _read_site(
    model: Model,
    given: GivenImages,
    reading: ReadingOptions,
    side_csv: str | Path | None,
    total_by: Any,
) -> GivenImages:
    """Take each image once, and each mosaic as many images: its patches, which share no object."""
    if not given.named:
        raise UserError("There are no images to assess.")
    given = without_copies(given, side_csv, total_by)
    if shared := sorted(given.copies.keys() & given.named.keys()):
        raise UserError(
            f"{shared[0]} and {given.copies[shared[0]]} are the same picture, but {side_csv} puts "
            "them in different groups. Remove the one that is wrong."
        )
    given = read_images(model, given, reading)
    if model.task.counts_objects:
        overlaps.require_apart(given.named, side_csv, total_by)
    named: dict[str, Any] = {}
    for name, source in given.named.items():
        try:
            named |= source.patches(name) if isinstance(source, Mosaic) else {name: source}
        except UserError as error:
            named[name] = UnusableMosaic(source.path, str(error))
    return replace(given, named=named)


def _describe_mosaics(assessment: Assessment, patches: Mapping[str, Patch]) -> None:
    if not patches:
        return
    counts = Counter((patch.mosaic_name, patch.mosaic) for patch in patches.values())
    assessment["mosaics"] = [
        {"image_name": name, "patches": count, "scale": each.scale, "pixel_size": each.pixel_size}
        for (name, each), count in counts.items()
    ]
    assessment["judged"] = int(np.isfinite(assessment.survey.novelty).sum())
    for (name, mosaic), count in list(counts.items())[:MOST_MOSAICS_NAMED]:
        assessment.findings.append(
            f"{name} is read at scale {mosaic.scale:.3g}, as {counted(count, 'patch', 'patches')}. "
            "Each counts as an image here."
        )
    if unjudged := assessment["images"] - assessment["judged"]:
        assessment.findings.append(
            f"Counted, but with too little data to judge as familiar or not: {unjudged:,}."
        )


def _judge(
    assessment: Assessment, model: Model, reference: Reference, check: HandCheck
) -> CheckResult:
    """Add what the run's validation and the hand check show, and the verdict."""
    survey, warnings = assessment.survey, assessment["warnings"]
    if weakness := weakness_of(model.results, check.quantity):
        assessment["weakness"] = weakness
    answers = survey.counts if check.quantity.is_total else map(min, survey.counts)
    # A run may have to read its data to tell, so it is asked only where that matters.
    matters = check.checked or model.recorded.adaptations
    result = check.against(
        dict(zip(survey.names, answers, strict=True)),
        were_trained_on=TrainedOn.of_run(model.folder).among_sources if matters else None,
        trusted=() if weakness else survey.familiar,
    )
    assessment.update(result.entries)
    warnings += result.warnings
    if survey.probabilities.size and "accuracy" not in assessment:
        unlike = assessment.reasons.get(Reason.UNLIKE, 0) / assessment["images"]
        accuracy, caveats = accuracy_without_labels(
            model, reference, survey, unlike_share=unlike if unlike > ORDINARY_SHARE else 0
        )
        assessment["accuracy"] = accuracy
        warnings += caveats
        assessment.findings.append(
            f"Accuracy is estimated at {accuracy['estimate']:.0%}, probably between "
            f"{accuracy['low']:.0%} and {accuracy['high']:.0%}. That is an estimate without "
            "labels, not a measurement."
        )
    if reference.source_count < 2:
        warnings.append(
            "The model trained on one domain, so nothing shows how far another ordinarily lies. "
            "The cut for unfamiliar images is weaker: it may flag good images, and miss odd ones."
        )
    assessment.findings += result.sentences
    assessment["verdict"] = assessment.verdict.level
    if weakness and weakness not in assessment.verdict.explanation:
        warnings.append(weakness)
    return result


def _rows_to_label(model: Model, survey: Survey, named: Mapping[str, Any]) -> np.ndarray:
    """Choose rows of the survey's sample, among the images whose labels the run lacks."""
    spoiled = Reason.BLURRED | Reason.DARK | Reason.GLARING
    wanted = survey.reasons[survey.sampled] & spoiled == 0
    if wanted.mean() <= ALARMING_SHARE:  # A spoiled photo is for retaking, unless most are so.
        wanted[:] = True
    if labelled := labelled_digests(model.folder):
        sources = [named[survey.names[at]] for at in survey.sampled]
        wanted &= [digest_of_source(source) not in labelled for source in sources]
    rows = np.flatnonzero(wanted)
    count = int(np.clip(3 * len(model.classes), FEWEST_TO_LABEL, MOST_TO_LABEL))
    return rows[worth_labelling(survey.features[rows], survey.uncertainty[rows], count, seed=0)]


def _training_data(model: Model, dataset: Any) -> reference_making.TrainingData:
    """Read the training images for `--neighbours`, since a run keeps no pictures."""
    if model.recorded.inputs == "features":
        raise UserError("This run's model takes features, so --neighbours has nothing to show.")
    try:
        return reference_making.training_data(model, dataset)
    except UserError as error:
        raise UserError(f"--neighbours shows training images. {error}") from None


def _neighbours(
    model: Model, training_data: Any, given: GivenImages, names: Sequence[str]
) -> dict[str, list[Example]]:
    """Find the training images that are nearest to each of the images of these `names`."""
    sample = reference_making.sample_of(model, training_data)
    named = {name: source for name, source in given.named.items() if name in names}
    _, attempts = predict_images(model, replace(given, named=named, warnings=[]), None)
    return {
        name: [
            replace(sample.examples[row], source=sample.sources[row])
            for row in sample.reference.nearest(found.observation, NEIGHBOURS)
        ]
        for name, found in attempts
        if not isinstance(found, UserError) and found.observation
    }


def _as_sentence(warning: str) -> str:
    """Give a logged warning its capital and its full stop. A file's name keeps its case."""
    text = warning[0].upper() + warning[1:] if warning.startswith(("the ", "there ")) else warning
    return f"{text.removesuffix('.')}."
