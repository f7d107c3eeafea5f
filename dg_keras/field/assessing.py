"""A stored run meets a site's images: the steps of `assess`."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from dg_keras import files
from dg_keras.data.io.text_files import peek_text
from dg_keras.errors import UserError
from dg_keras.field.assessment import Assessment
from dg_keras.field.assessment_files import AssessmentFiles
from dg_keras.field.checked import HandCheck
from dg_keras.field.patches import in_patches
from dg_keras.field.survey import Survey, key_of, survey
from dg_keras.geo import overlaps
from dg_keras.inference.familiarity.reference import Reference
from dg_keras.inference.given_images import GivenImages
from dg_keras.inference.given_mosaics import Reading
from dg_keras.inference.run import Location, StoredRun
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)


def assess(
    run: StoredRun,
    images: Any,
    *,
    reading: Reading,
    out: Location,
    threshold: float | None,
    dataset: Any,
    page_of: Callable[[Assessment, GivenImages], str],
    **options: Any,
) -> Assessment:
    """`options` are those of `HandCheck`. The user's mistakes show before the model runs."""
    folder = RunFolder(run.path)
    task = task_named(folder.read_config()[1].task)
    task.counting(threshold)
    checked, grouping = options["checked"], (options["side_csv"], options["total_by"])
    everything = _named_shortly(GivenImages.of(images), checked)
    given = run.reader(reading).read(_each_once(everything, *grouping))
    if task.counts_objects:
        overlaps.require_apart(given.named, *grouping)
    given = in_patches(given)
    copies = {name: everything.named[name] for name in given.copies}
    column = "count" if task.counts_objects else "label"
    with ExitStack() as stack:
        place = out or stack.enter_context(tempfile.TemporaryDirectory())
        written = AssessmentFiles(place, column, given.named)
        if folder.holds(written.folder):
            raise UserError(f"{out} is part of the run in {run.path}. Choose another --out.")
        inputs = [Path(path).expanduser() for path in (checked, options["side_csv"]) if path]
        check = HandCheck(given.named, run.classes, place, column, copies=copies, **options)
        stack.enter_context(written.claimed(inputs, list(given.fingerprints.values())))
        reference = run.reference(dataset)
        found = _survey_of(run, given, reference, threshold, written.survey)
        assessment = Assessment(folder, reference, found, given.named)
        assessment["warnings"] += map(_as_sentence, [*given.warnings, *found.warnings])
        assessment.conclude(check, written, keeps_files=bool(out))
        if out:
            files.write_text(written.page, page_of(assessment, given))
    return assessment


def _named_shortly(given: GivenImages, checked: Location) -> GivenImages:
    """Sheets get sent around, so several folders' images are named from the folder they share."""
    if given.are_listed or not (whole := [n for n in given.named if Path(n).is_absolute()]):
        return given
    shared = Path(os.path.commonpath([Path(name).parent for name in whole])).as_posix()
    prefix = shared.removesuffix("/") + "/"
    short = {name: name.removeprefix(prefix) for name in given.named}
    # A sample is drawn by name, so a sheet that has the long names keeps them.
    is_used = checked and f"\n{prefix}" in peek_text(Path(checked).expanduser())
    if is_used or len(set(short.values())) < len(short):
        return given
    named = {short[name]: source for name, source in given.named.items()}
    fingerprints = {short[name]: value for name, value in given.fingerprints.items()}
    return replace(given, named=named, fingerprints=fingerprints)


def _each_once(given: GivenImages, side_csv: Location, total_by: Any) -> GivenImages:
    if not given.named:
        raise UserError("There are no images to assess.")
    given = given.once(side_csv, total_by)
    if shared := sorted(given.copies.keys() & given.named.keys()):
        raise UserError(
            f"{shared[0]} and {given.copies[shared[0]]} are the same picture, but {side_csv} puts "
            "them in different groups. Remove the one that is wrong."
        )
    return given


def _survey_of(
    run: StoredRun, given: GivenImages, reference: Reference, threshold: float | None, store: Path
) -> Survey:
    # As the run was opened: it may have trained on since, while its old model is in memory.
    settings = threshold, given.scale, run.config.model_dump(mode="json"), run.results.get("steps")
    key = key_of(given.named, RunFolder(run.path).model, reference, settings)
    if found := Survey.remembered(store, key):
        log.info("The images and the model are as they were, so their answers are used again.")
        return found
    told = len(given.warnings)
    threshold, attempts = run.attempts(given, threshold=threshold)
    found = survey(attempts, len(given.named), reference, threshold)
    found.warnings.extend(given.warnings[told:])
    del given.warnings[told:]
    found.remember(store, key)
    return found


def _as_sentence(warning: str) -> str:
    """A file's name keeps its case."""
    text = warning[0].upper() + warning[1:] if warning.startswith(("the ", "there ")) else warning
    return f"{text.removesuffix('.')}."
