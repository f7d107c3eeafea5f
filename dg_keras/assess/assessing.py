"""A stored run meets a site's images: the steps of `assess`."""

import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.assess import output_folder, verdict
from dg_keras.assess.classifier import estimate_accuracy
from dg_keras.assess.estimates import FLAWS
from dg_keras.assess.hand_check import Findings, HandCheck
from dg_keras.assess.output_folder import AssessmentFiles, in_patches
from dg_keras.assess.survey import Survey, key_of, survey, worth_labelling
from dg_keras.config.private_paths import bare, without_folders
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.text_files import peek_text
from dg_keras.errors import UserError, counted
from dg_keras.geo import overlaps
from dg_keras.metrics.scoring import weakest_first
from dg_keras.pages.rendering import address_of, rendered
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Location, Model
from dg_keras.predict.reading import ReadingOptions
from dg_keras.predict.reference import (
    REASON_WORDS,
    Reason,
    Reference,
    reasons_in_words,
    round_robin,
)
from dg_keras.runs.image_scores import read_image_scores
from dg_keras.runs.results import classes_table
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn, digest_of_source, labelled_digests
from dg_keras.tasks import task_named

# SEAM What a survey, the run's reference and any hand checks say of a site. Needs no TensorFlow.


FEWEST_TO_LABEL, MOST_TO_LABEL = 10, 100
SPOILED = Reason.BLURRED | Reason.DARK | Reason.GLARING


class AssessedImage(NamedTuple):
    image_name: str
    answer: int | str
    """Its count, or its label."""
    novelty: float
    """Above 1 is unlike the training images. NaN for a patch at the edge of a mosaic's data."""
    unfamiliar: bool
    reasons: list[str]


class Assessment(dict[str, Any]):
    """What `assess --json` prints. `str` gives what the command says without that flag.

    Attributes:
        verdict: its `level`, `headline` and `explanation`.
        findings: sentences that give the total or the accuracy.
        steps: what to do next.
        to_label: the names of the images most worth labelling.
        files: those that were written, by kind.
    """

    def __init__(
        self,
        folder: RunFolder,
        reference: Reference,
        survey: Survey,
        named: Mapping[str, Any] | None = None,
    ) -> None:
        """`named` has each image's source."""
        self._named = named or {}
        self._folder, self.reference, self.survey = folder, reference, survey
        self._config, self._recorded = folder.read_config()
        self._task = task_named(self._recorded.task)
        self.reasons = {r: int(np.count_nonzero(survey.reasons & r)) for r in Reason}
        self.reasons = {reason: count for reason, count in self.reasons.items() if count}
        self.files: dict[str, Path] = {}
        self.findings: list[str] = []
        self._learnt = labelled_digests(folder) if named else set()
        self._worth = _worth_labelling(survey, len(self._recorded.classes), self._unlabelled())
        self.to_label = [survey.names[at] for at in survey.sampled[self._worth]]
        super().__init__(
            images=len(survey.names),
            unfamiliar=int(np.count_nonzero(survey.reasons)),
            reasons={str(reason.name).lower(): count for reason, count in self.reasons.items()},
            broken=survey.broken,
            source_domains=reference.source_count,
            warnings=[],
        )
        classes, results = self._recorded.classes, folder.read_results()
        if weakness := verdict.weakness_of(results, len(classes), self._task.counts_objects):
            self["weakness"] = weakness
        if mosaics := output_folder.described(self._named):
            self.update(mosaics=mosaics, judged=int(np.isfinite(survey.novelty).sum()))
            self.findings += output_folder.in_words(self)

    def __str__(self) -> str:
        steps = [f"  {number}. {step}" for number, step in enumerate(self.steps, start=1)]
        lines = [self.verdict.headline, self.verdict.explanation, *self.findings]
        if self.by_class:
            lines += ["", classes_table(self.by_class, self.by_class_title), ""]
        lines += [f"Warning: {warning}" for warning in self["warnings"]]
        if steps:
            lines += ["What to do next:", *steps]
        return "\n".join(lines)

    def each_image(self) -> Iterator[AssessedImage]:
        """The rows of images.csv."""
        return map(self.image, range(self["images"]))

    def image(self, at: int) -> AssessedImage:
        survey, counts = self.survey, self.survey.counts[at]
        answer = sum(counts.values()) if self._task.counts_objects else next(iter(counts))
        novelty, reasons = float(survey.novelty[at]), reasons_in_words(survey.reasons[at])
        return AssessedImage(survey.names[at], answer, novelty, bool(reasons), reasons)

    def conclude(self, check: HandCheck, out: AssessmentFiles, keeps_files: bool) -> None:
        """Take in the hand check, write the tables, and come to a verdict."""
        survey, named = self.survey, self._named
        answers = survey.counts if self._task.counts_objects else map(min, survey.counts)
        # An older run must read its data to tell, so it is asked only where that matters.
        matters = check.has_answers or self._recorded.adaptations
        were_learnt = TrainedOn.of_run(self._folder).among_sources if matters else None
        trusted = () if "weakness" in self else survey.familiar
        found = check.against(dict(zip(survey.names, answers, strict=True)), were_learnt, trusted)
        self.update(found.entries)
        self["warnings"] += found.warnings
        self.table = found.table
        if survey.probabilities.size and "accuracy" not in self:
            self.estimate_accuracy()
        if self.reference.source_count < 2:
            self["warnings"].append(
                "The model trained on one domain, so nothing shows how far another ordinarily "
                "lies. The cut for unfamiliar images is weaker: it may flag good images, and miss "
                "odd ones."
            )
        if keeps_files:
            self._write_tables(out, found)
            if "mosaics" in self:
                self.files |= output_folder.write_files(
                    out, named, found, self.each_image(), self.to_label
                )
        self.findings += found.sentences
        self.steps = verdict.next_steps(self, self.reasons, self.files)
        if keeps_files:
            self.steps[-1:-1] = found.requests
        self.verdict = verdict.verdict_on(self)
        self["verdict"] = self.verdict.level
        if self.get("weakness", "") not in self.verdict.explanation:
            self["warnings"].append(self["weakness"])

    @property
    def by_class(self) -> dict[str, Any]:
        """Recall and precision in a classifier's hand check."""
        return self.get("accuracy", {}).get("classes", {})

    @property
    def by_class_title(self) -> str:
        flaw = FLAWS.get(self["accuracy"]["basis"])
        return "Classes in the hand check" + (f" ({flaw})" if flaw else "")

    def _unlabelled(self) -> np.ndarray:
        """Whether each row of the survey's sample is of an image whose label the run lacks."""
        if not self._learnt:
            return np.ones(len(self.survey.sampled), bool)
        sources = (self._named[self.survey.names[at]] for at in self.survey.sampled)
        return np.array([digest_of_source(source) not in self._learnt for source in sources])

    def _write_tables(self, out: AssessmentFiles, found: Findings) -> None:
        survey, rows = self.survey, self._worth
        novelty, doubts = survey.novelty[survey.sampled[rows]], survey.uncertainty[rows]
        out.write_images(self.each_image())
        out.write_to_label(zip(self.to_label, novelty, doubts, strict=True))
        self.files = {"page": out.page, "table of images": out.images, **found.files}
        self.files["list to label"] = out.to_label

    def estimate_accuracy(self) -> None:
        """A classifier's, without labels, and what weakens it."""
        survey, reference, recorded = self.survey, self.reference, self._recorded
        is_fixed = recorded.inputs == "features" or self._task.caches_backbone(self._config)
        *numbers, left_out = estimate_accuracy(
            *(survey.features, survey.probabilities, reference, recorded.classes),
            overconfidence=self._overconfidence(),
            is_fine_tuned=not is_fixed,
        )
        unlike = self.reasons.get(Reason.UNLIKE, 0)
        if many_unlike := unlike > verdict.ORDINARY_SHARE * self["images"]:
            numbers[1] *= 1 - unlike / self["images"]  # They may all be wrong.
        self["accuracy"] = {
            **{k: round(n, 4) for k, n in zip(("estimate", "low", "high"), numbers, strict=True)},
            "basis": "unlabelled",
            "left_out_errors": {domain: round(error, 4) for domain, error in left_out.items()},
        }
        self.findings.append(verdict.on_accuracy(self["accuracy"]))
        warn = self["warnings"].append
        if not left_out:
            warn(
                "No source domain could be left out to try the accuracy estimate on, so its range "
                "is only a wide guess."
            )
        elif not is_fixed:
            warn(
                "The backbone trained on every source domain, so the accuracy estimate could not "
                "be tried on a truly new one. It may be far too high."
            )
        if many_unlike:
            warn(
                f"With {counted(unlike, 'image')} unlike the training images, the accuracy "
                "estimate may be far too high. Its range allows for all of those being wrong."
            )
        if recorded.adaptations or not all(reference.labels):
            warn(
                "This run was adapted, which makes it surer of the images that it saw. On those, "
                "the accuracy estimate is likely too high."
            )

    def _overconfidence(self) -> float:
        """On validation, the mean score less the accuracy; 0 if the run kept neither."""
        with suppress(UserError, OSError):
            if rightness := read_image_scores(self._folder, "val"):
                found = self._task.read_predictions(self._folder.predictions / "val.csv")
                scores = [prediction.scores[0] for prediction in found.values()]
                return float(np.mean(scores) - rightness.values.mean())
        return 0.0


def _worth_labelling(survey: Survey, class_count: int, unlabelled: np.ndarray) -> np.ndarray:
    """Rows of the survey's sample. A spoiled photo is for retaking, unless most are so."""
    sound = survey.reasons[survey.sampled] & SPOILED == 0
    rows = np.flatnonzero(unlabelled & (sound | (sound.mean() <= verdict.ALARMING_SHARE)))
    count = int(np.clip(3 * class_count, FEWEST_TO_LABEL, MOST_TO_LABEL))
    return rows[worth_labelling(survey.features[rows], survey.uncertainty[rows], count, seed=0)]


log = logging.getLogger(__name__)


def assess(
    run: Model,
    images: Any,
    *,
    reading: ReadingOptions,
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
    run: Model, given: GivenImages, reference: Reference, threshold: float | None, store: Path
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


# SEAM An assessment as one HTML page, with no script and no request. Needs no TensorFlow.


MOST_SHOWN, FEWEST_SHOWN = 12, 3
MOST_BROKEN_SHOWN = 20
PICTURE_SIDE, NEIGHBOUR_SIDE = 320, 200
NEIGHBOURS = 2
NearestTo = Callable[[GivenImages, int], Mapping[str, Sequence[Example]]]
"""By the name of each image given, so many of the training images that are nearest to it."""


class Neighbour(NamedTuple):
    caption: str
    address: str


class Pairing(NamedTuple):
    image: AssessedImage
    address: str | None
    neighbours: list[Neighbour]


def assessment_page(
    assessment: Assessment, given: GivenImages, run: Path, site: Any, nearest_to: NearestTo | None
) -> str:
    """The page gets sent around, so it names no folder, and shows training images only if asked.

    `site` is what the user gave as the images.
    """
    shown = [assessment.image(at) for at in _most_unfamiliar(assessment)]
    names = {image.image_name for image in shown}
    named = {name: source for name, source in given.named.items() if name in names}
    few = replace(given, named=named, inputs=list(named.values()), warnings=[])
    nearest = nearest_to(few, NEIGHBOURS) if nearest_to else {}
    return rendered(
        "assessment.html",
        assessment=assessment,
        private=without_folders,
        run=bare(run),
        site=bare(os.fspath(site)) if isinstance(site, str | os.PathLike) else "the images given",
        reasons={REASON_WORDS[reason]: count for reason, count in assessment.reasons.items()},
        classes=weakest_first(assessment.by_class),
        pairings=[
            Pairing(
                image,
                _address(named[image.image_name], PICTURE_SIDE),
                _neighbours(nearest.get(image.image_name, ())),
            )
            for image in shown
        ],
        shows_training=bool(nearest),
        broken=assessment["broken"][:MOST_BROKEN_SHOWN],
    )


def _most_unfamiliar(assessment: Assessment) -> list[int]:
    """The worst of each kind of fault first, so that a common one hides no other."""
    survey = assessment.survey
    by_novelty = np.argsort(-survey.novelty, kind="stable")
    judged = by_novelty[np.isfinite(survey.novelty[by_novelty])]
    flagged = by_novelty[survey.reasons[by_novelty] > 0]
    shown = round_robin(survey.reasons, flagged)[:MOST_SHOWN]
    return (shown if len(shown) else judged[:FEWEST_SHOWN]).tolist()


def _neighbours(examples: Sequence[Example]) -> list[Neighbour]:
    return [
        Neighbour(", ".join(filter(None, (example.label, example.domain))), address)
        for example in examples
        if (address := _address(example.source, NEIGHBOUR_SIDE))
    ]


def _address(source: Any, side: int) -> str | None:
    if not isinstance(source, np.ndarray):
        with suppress(UserError):  # It may have gone since it was read.
            images.picture(source, side).save(encoded := io.BytesIO(), "JPEG", quality=80)
            return address_of(encoded.getvalue())
    return None
