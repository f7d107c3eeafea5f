"""What a survey, the run's reference and any hand checks say of a site. Needs no TensorFlow."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.errors import UserError, counted
from dg_keras.field import patches, verdict
from dg_keras.field.assessment_files import AssessmentFiles
from dg_keras.field.checked import Findings, HandCheck
from dg_keras.field.checked.quantity import FLAWS
from dg_keras.field.survey import Survey
from dg_keras.field.unlabelled_accuracy import estimate_accuracy
from dg_keras.field.worth_labelling import worth_labelling
from dg_keras.inference.familiarity.plain_checks import Reason, in_words
from dg_keras.inference.familiarity.reference import Reference
from dg_keras.runs.image_scores import read_image_scores
from dg_keras.runs.results_text import classes_table
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn, digest_of_source, labelled_digests
from dg_keras.tasks import task_named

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
        if mosaics := patches.described(self._named):
            self.update(mosaics=mosaics, judged=int(np.isfinite(survey.novelty).sum()))
            self.findings += patches.in_words(self)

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
        novelty, reasons = float(survey.novelty[at]), in_words(survey.reasons[at])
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
                self.files |= patches.write_files(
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
