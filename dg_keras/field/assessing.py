"""A stored run meets a site's images: the steps of `assess`, but for its page."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dg_keras.errors import UserError
from dg_keras.field.assessment import Assessment
from dg_keras.field.assessment_files import AssessmentFiles
from dg_keras.field.checked import HandCheck
from dg_keras.field.patches import patches_among
from dg_keras.field.survey import Survey, key_of, survey
from dg_keras.geo import geojson_output
from dg_keras.inference.given_images import GivenImages
from dg_keras.inference.run import Location, StoredRun
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named
from dg_keras.tasks.output_files import OutputFiles

log = logging.getLogger(__name__)


def assess(
    run: StoredRun,
    given: GivenImages,
    out: Location,
    threshold: float | None,
    dataset: Any,
    **options: Any,
) -> Assessment:
    """`options` are those of `HandCheck`. The user's mistakes show before the model runs."""
    folder = RunFolder(run.path)
    task = task_named(folder.read_config()[1].task)
    task.counting(threshold)
    if not given.named:
        raise UserError("There are no images to assess.")
    column = "count" if task.counts_objects else "label"
    with ExitStack() as stack:
        files = AssessmentFiles(out or stack.enter_context(tempfile.TemporaryDirectory()), column)
        if folder.holds(files.folder):
            raise UserError(f"{out} is part of the run in {run.path}. Choose another --out.")
        inputs = [Path(p).expanduser() for p in (options["checked"], options["side_csv"]) if p]
        files.require_free(inputs)
        run.require_replaceable(files.page, inputs)
        patches = patches_among(given.named)
        if patches:
            geojson_output.require_ours(files.patches)
        check = HandCheck(given.named, run.classes, files.folder, column, **options)
        reference = run.reference(dataset)
        files.folder.mkdir(parents=True, exist_ok=True)

        # As the run was opened: it may have trained on since, while its old model is in memory.
        settings = threshold, run.config.model_dump(mode="json"), run.results.get("steps")
        key = key_of(given.named, folder.model, reference, settings)
        if found := Survey.remembered(files.survey, key):
            log.info("The images and the model are as they were, so their answers are used again.")
        else:
            told = len(given.warnings)
            threshold, attempts = run.attempts(given, OutputFiles(), threshold)
            found = survey(attempts, len(given.named), reference, threshold)
            found.warnings.extend(given.warnings[told:])
            del given.warnings[told:]
            found.remember(files.survey, key)
        assessment = Assessment(folder, reference, found, given.named)
        assessment["warnings"] += map(_as_sentence, [*given.warnings, *found.warnings])
        assessment.conclude(check, files, keeps_files=bool(out))
    return assessment


def _as_sentence(warning: str) -> str:
    """A file's name keeps its case."""
    text = f"The {warning.removeprefix('the ')}" if warning.startswith("the ") else warning
    return f"{text.removesuffix('.')}."
