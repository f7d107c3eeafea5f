"""From a finished run and a site's images to an adapted run's folder."""

import logging
from pathlib import Path
from typing import Any

from dg_keras.adapt.site_data import SiteImages, read_site
from dg_keras.assess import sheet as checksums
from dg_keras.assess.survey import survey
from dg_keras.assess.verdict import weakness_of
from dg_keras.backend.startup import require_tensorflow
from dg_keras.config import trust
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.reference import Reference
from dg_keras.runs.recorded import Adaptation, band_choice
from dg_keras.runs.results import Results
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.earlier_run import EarlierRun

log = logging.getLogger(__name__)


def adapt(
    run: Model | str | Path,
    images: Any = None,
    *,
    dataset: Any = None,
    out: str | Path,
    seed: int = 0,
    score: bool | None = None,
    bands: Any = None,
    value_range: Any = None,
    trust_code: bool = False,
) -> Results:
    """Fit a finished run to a new site, and write the result as a run of its own.

    With labels on five images or more, a classifier's class layer is refitted; or a detector's
    counting threshold and, given boxes, its head. A change is kept only if cross-validation over
    those images shows a gain that noise would rarely give. Without labels nothing can show that,
    so a classifier stays as it is, and lists in `to_label.csv` the images that would decide.

    Args:
        run: a `Run`, or its folder. It is never changed.
        images: the site's, as `predict` takes them. They need no labels.
        dataset: the site's labelled images, as `load_dataset` takes them, though they need no
            domain; or a table of `image_name` with `count` or `label`, such as a filled-in
            `to_check.csv`, which names some of `images`. Or a list of these.
        out: a new folder. Repeating a finished adaptation only gives its results again.
        seed: decides the folds, the batches and the training images that are replayed.
        score: whether to score the new model on the run's own val and test splits. By default,
            if their data is here and that is quick.
        bands: as `predict` takes them, as also `value_range`. The new run remembers both.
        trust_code: whether to run the Python code of a run that someone else trained.

    Returns:
        The new run's results.json, with its folder under `"run"`. `"adaptation"` says what was
        kept and why, and holds the scores before and after.
    """
    require_tensorflow()
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    path = run.path if isinstance(run, Model) else Path(run).expanduser()
    target = RunFolder(Path(out).expanduser().resolve())
    if target.path.is_relative_to(path.resolve()):
        raise UserError(
            f"{out} is the run's own folder, or inside it, and adapting never changes a run. "
            "Choose another --out."
        )
    with trust.granted(trust_code or (isinstance(run, Model) and run.trust_code)):
        original = EarlierRun.at(str(path))
        choice = band_choice(original.recorded, bands, value_range)
        given = read_site(original, images, dataset, seed, choice)
        if _is_finished(target, record := _record(original, given, seed)):
            log.info("The adaptation in %s has already finished.", out)
        else:
            from dg_keras.adapt.new_run import complete

            if given.unproven:
                _require_own_sheets(run if isinstance(run, Model) else Model(path), given)
            complete(original, given, record, target, score)
    return Results(target.read_results(), run=str(Path(out).expanduser()))


def _require_own_sheets(run: Model, given: SiteImages) -> None:
    """Refuse counts with no checksums that do not fit a model which should be about right."""
    reference = Reference.read(RunFolder(run.path).reference)
    if not reference or weakness_of(run.results, len(run.classes), counts_objects=True):
        return
    for sheet, names in given.unproven.items():
        counts = {e: count for e, count in given.site.counts.items() if e.name in names}
        if not counts:  # They have boxes too, which outrank a count.
            continue
        named = {example.name: example.source for example in counts}
        threshold, attempts = run.attempts(GivenImages(named, list(named.values())))
        found = survey(attempts, len(named), reference, threshold)
        by_hand = {example.name: count for example, count in counts.items()}
        by_model = {n: sum(c.values()) for n, c in zip(found.names, found.counts, strict=True)}
        if misfit := checksums.misfit(sheet, by_hand, by_model, found.familiar):
            raise UserError(misfit)


def _record(original: EarlierRun, given: SiteImages, seed: int) -> Adaptation:
    return Adaptation(
        run=str(original.folder.path.resolve()),
        model_checksum=sha256_of(original.folder.model),
        site=given.places,
        domains=given.domains,
        labelled=len(given.site.labelled),
        unlabelled=len(given.site.unlabelled),
        data_fingerprint=given.fingerprint,
        seed=seed,
    )


def _is_finished(target: RunFolder, wanted: Adaptation) -> bool:
    """It is an error if the folder holds anything else."""
    if not target.path.exists() or (target.path.is_dir() and not any(target.path.iterdir())):
        return False
    if target.results_file.exists() and target.model.exists():
        stored = (target.read_config()[1].adaptations or [])[-1:]
        keys = {"model_checksum", "data_fingerprint", "seed"}
        if [each.model_dump(include=keys) for each in stored] == [wanted.model_dump(include=keys)]:
            return True
    held = "holds another run" if target.config_file.exists() else "is not an empty folder"
    raise UserError(f"{target.path} {held}, and will not be overwritten. Choose another --out.")
