"""The steps of `adapt`: read the site, refit a copy of the model, and store it as a new run."""

import logging
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.adapt import classifier, detector
from dg_keras.adapt.new_run import NewRun
from dg_keras.adapt.site_data import Site, read_site
from dg_keras.assess.detector import Counts, other_site_warning
from dg_keras.assess.survey import survey
from dg_keras.assess.verdict import weakness_of
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.config import trust
from dg_keras.data.dataset import domains_of
from dg_keras.errors import UserError, counted
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import predict_images
from dg_keras.runs.recorded import Adaptation, band_choice
from dg_keras.runs.results import Results
from dg_keras.runs.run_folder import RunFolder

log = logging.getLogger(__name__)
BY_TASK = {"classification": classifier, "detection": detector}
"""Each has `refit`; `REPLAYED`, the number of training images that it wants beside the site's; and
`MOST_UNLABELLED`, the number of images without labels that it can learn from."""


def adapt(
    original: Model,
    images: Any = None,
    *,
    dataset: Any = None,
    out: str | Path,
    seed: int = 0,
    score: bool | None = None,
    bands: Any = None,
    value_range: Any = None,
) -> Results:
    """Do what `Run.adapt` describes. The new folder appears whole, or not at all."""
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    target = RunFolder(Path(out).expanduser().resolve())
    if target.path.is_relative_to(original.path.resolve()):
        raise UserError(
            f"{out} is the run's own folder, or inside it, and adapting never changes a run. "
            "Choose another --out."
        )
    with trust.granted(original.trust_code):
        model = Model(original.path, trust_code=original.trust_code)  # A copy, to be changed.
        if model.recorded.combination and model.recorded.combination.how == "ensemble":
            raise UserError(
                f"{model.path} is an ensemble, which cannot learn further. Adapt one of its "
                "members, or the average of their weights."
            )
        choice = band_choice(model.recorded, bands, value_range)
        most_unlabelled = BY_TASK[model.task.name].MOST_UNLABELLED
        site = read_site(model, images, dataset, choice, most_unlabelled, seed)
        record = Adaptation(
            run=str(model.path.resolve()),
            model_checksum=files.sha256_of(model.folder.model),
            site=site.places,
            domains=domains_of([*site.labelled, *site.unlabelled]),
            labelled=len(site.labelled),
            unlabelled=len(site.unlabelled),
            data_fingerprint=site.fingerprint(),
            seed=seed,
        )
        if _is_finished(target, record):
            log.info("The adaptation in %s has already finished.", out)
        else:
            _require_own_sheets(model, site)
            _refit_and_store(model, site, record, target, score)
    return Results(target.read_results(), run=str(Path(out).expanduser()))


def _refit_and_store(
    model: Model, site: Site, record: Adaptation, target: RunFolder, score: bool | None
) -> None:
    task = BY_TASK[model.task.name]
    with outputs.claimed([target.path]):
        _require_empty(target)
        # The folder is staged first, so that a place which cannot be written costs no work.
        with files.atomic(target.path) as staged:
            with explained_failures(), preserve_random_state(), exact_float32():
                run = NewRun(model, site, record)
                labelled = counted(record.labelled, "labelled image")
                others = f"{record.unlabelled:,}"
                log.info("Adapting %s to %s and %s without labels.", model.path, labelled, others)
                replayed = run.to_replay(task.REPLAYED)
                change = task.refit(model, run.feeder, run.site, replayed, record.seed)
                run.write(RunFolder(staged), change, score)
            _require_empty(target)


def _is_finished(target: RunFolder, wanted: Adaptation) -> bool:
    """Tell whether the folder holds this very adaptation. Refuse one that holds anything else."""
    if not target.path.exists() or (target.path.is_dir() and not any(target.path.iterdir())):
        return False
    if target.results_file.exists() and target.model.exists():
        keys = {"model_checksum", "data_fingerprint", "seed"}
        stored = target.read_config()[1].adaptations
        if stored and stored[-1].model_dump(include=keys) == wanted.model_dump(include=keys):
            return True
    fault = "holds another run" if target.config_file.exists() else "is not an empty folder"
    raise UserError(f"{target.path} {fault}, and will not be overwritten. Choose another --out.")


def _require_empty(target: RunFolder) -> None:
    """Refuse to replace a run, even one that is just as another `adapt` wrote it."""
    if target.path.exists() and any(target.path.iterdir()):
        raise UserError(f"{target.path} has been filled meanwhile. Choose another --out.")


def _require_own_sheets(model: Model, site: Site) -> None:
    """Refuse counts with no checksums that do not fit a model which should be about right."""
    for sheet, names in site.unverified.items():
        # An image may have boxes too, which outrank its count.
        by_hand = {e.name: count for e, count in site.counts.items() if e.name in names}
        if by_hand and model.reference and not weakness_of(model.results, Counts(model.classes)):
            named = {e.name: e.source for e in site.counts if e.name in names}
            threshold, attempts = predict_images(model, GivenImages(named))
            found = survey(attempts, len(named), model.reference, threshold)
            by_model = dict(zip(found.names, found.counts, strict=True))
            if warning := other_site_warning(sheet, by_hand, by_model, found.familiar):
                raise UserError(warning)
