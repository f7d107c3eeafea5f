"""The steps of `assess`: read a site's images, survey them, judge, and write the folder."""

import logging
import math
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw

from dg_keras import files, outputs
from dg_keras.assess.follow_up import FollowUp
from dg_keras.assess.hand_check import QUANTITIES, CheckResult, HandCheck
from dg_keras.assess.marks import frame_of, holds_marks
from dg_keras.assess.sheet import CHECKSUM, NAME, compare_record, holds_work
from dg_keras.assess.survey import ALARMING_SHARE, Survey
from dg_keras.assess.survey import survey as survey_of
from dg_keras.assess.verdict import (
    Assessment,
    Step,
    command_line,
    describe_accuracy,
    describe_total,
    next_steps,
    weakness_of,
)
from dg_keras.backend.units import Workers
from dg_keras.config import trust
from dg_keras.config.private_paths import bare, without_folders
from dg_keras.data.io.images import contents, picture
from dg_keras.data.io.text_files import csv_rows, has_columns, peek_text
from dg_keras.errors import UserError
from dg_keras.folder_marks import marked
from dg_keras.geo import overlaps
from dg_keras.geo.map_files import geojson_file
from dg_keras.geo.mosaic import Mosaic, Patch, UnusableMosaic
from dg_keras.labelling.usefulness import worth_labelling
from dg_keras.metrics.scoring import weakest_first
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX, TRUE_COLOUR
from dg_keras.pages.gallery import path_inside
from dg_keras.pages.rendering import data_url, rendered
from dg_keras.predict import reference_making
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.given_copies import without_copies
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import BrokenImages, predict_images
from dg_keras.predict.reading import READING_FLAGS, read_images
from dg_keras.predict.reference import REASON_WORDS, Reason, Reference, round_robin
from dg_keras.predict.scale_summary import summary
from dg_keras.runs.seen_images import TrainedOn, checksum_of, digest_of_source, labelled_digests

log = logging.getLogger(__name__)
FEWEST_TO_BOX, FEWEST_TO_LABEL, MOST_TO_LABEL = 10, 50, 100
NEIGHBOURS = 2
FEWEST_UNCHANGED = 0.2
"""The share of an earlier sample that must still be here, if it was of this site."""
MOST_SHOWN, FEWEST_SHOWN = 12, 3


def assess(
    model: Model, images: Any, *, out: Any, dataset: Any, neighbours: bool, **flags: Any
) -> Assessment:
    """Do what `Run.assess` describes. The user's mistakes show before the model runs.

    `flags` holds `threshold`, `cluster`, the `READING_FLAGS`, and the keywords of `HandCheck`.
    """
    cluster = flags.pop("cluster")  # The next commands find their answers stored, and need none.
    checked = flags["checked"] or []
    checked = [checked] if isinstance(checked, str | os.PathLike) else checked
    tables = {key: Path(flags[key]).expanduser() for key in ("side_csv", "plots") if flags[key]}
    flags |= tables | {"checked": [Path(path).expanduser() for path in checked]}
    inputs = [*tables.values(), *flags["checked"]]
    is_on_disk = isinstance(dataset, str | os.PathLike | list | tuple)
    repeated = flags | {"neighbours": neighbours, "dataset": dataset if is_on_disk else None}
    reading = {flag: flags.pop(flag) for flag in READING_FLAGS}
    threshold = flags.pop("threshold")
    with trust.granted(model.trust_code), ExitStack() as stack:
        model.task.counting(threshold)
        if neighbours and model.recorded.inputs == "features":
            raise UserError("This run's model takes features, so --neighbours has nothing to show.")
        try:  # A run keeps no pictures.
            training = reference_making.training_data(model, dataset) if neighbours else None
        except UserError as error:
            raise UserError(f"--neighbours shows training images. {error}") from None
        workers = stack.enter_context(Workers(cluster))
        everything = _with_short_names(GivenImages.of(images, workers), flags["checked"])
        given = _read_site(model, everything, reading, flags)
        place = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        if model.folder.holds(place):
            raise UserError(f"{out} is part of the run in {model.path}. Choose another --out.")
        folder = OutputFolder(place, given.named)
        quantity = QUANTITIES[model.task.name](model.classes)
        copies = {name: everything.named[name] for name in given.copies}
        check = HandCheck(given.named, quantity, place, copies=copies, **flags)
        stack.enter_context(folder.claimed(inputs, given.fingerprints.values()))

        reference = reference_making.reference_of(model, dataset)
        # A later date's scale is searched apart, so that the earlier counts stay as they were.
        given = replace(given, batches=check.batch_of)
        counts_above, attempts = predict_images(model, given, threshold)
        survey = survey_of(attempts, len(given.named), reference, counts_above, folder.patches)
        assessment = Assessment(survey)
        assessment["source_domains"] = reference.source_count
        assessment["warnings"] = list(given.warnings)
        if model.task.counts_objects:
            assessment.update(summary(filter(None, survey.scales)))
        _describe_mosaics(assessment, folder.patches)
        result = _judge(assessment, model, reference, check)
        if model.task.counts_objects:
            describe_total(assessment, model, threshold)
        to_label = _images_to_label(model, survey, given.named)
        assessment.to_label = list(to_label)
        follow_up: list[Step] = []
        if out:
            folder.write_lists(assessment, result, quantity.column, to_label)
            follow_up = FollowUp(model, images, given, place, repeated).steps(assessment, result)
        assessment.steps = next_steps(assessment, follow_up)
        if out:
            page = _page(assessment, result.table, model, given, images, training)
            files.write_text(assessment.files["page"], page)
    if survey.broken:
        broken = BrokenImages.naming(survey.broken)
        broken.assessment = assessment
        raise broken
    return assessment


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Take the folder that all absolute paths share off their names, since files get shared."""
    shared = _shared_folder(names)
    return {name: name.removeprefix(shared) for name in names}


def _shared_folder(names: Iterable[str]) -> str:
    parents = list({path.parent for path in map(Path, names) if path.is_absolute()})
    return Path(os.path.commonpath(parents)).as_posix().removesuffix("/") + "/" if parents else ""


def _with_short_names(given: GivenImages, checked: Sequence[Path]) -> GivenImages:
    def shortened(values: Mapping[str, Any]) -> Mapping[str, Any]:
        return DiskDict((name.removeprefix(cut), value) for name, value in values.items())

    cut = _shared_folder(given.named)
    if given.are_listed or not cut or len(named := shortened(given.named)) < len(given.named):
        return given
    # A sample is drawn by name, so a sheet that has the long names keeps them. A page's CSV,
    # which has a domain, holds whole paths whatever the names.
    sheets = (
        path for path in checked if not has_columns(path, ["domain"]) and not holds_marks(path)
    )
    if any(f"\n{cut}" in peek_text(path) for path in sheets):
        return given
    fingerprints, sides = shortened(given.fingerprints), shortened(given.sides)
    return replace(given, named=named, fingerprints=fingerprints, sides=sides)


def _read_site(
    model: Model, given: GivenImages, reading: dict[str, Any], flags: Mapping[str, Any]
) -> GivenImages:
    """Take each image once, and each mosaic as many images: its patches, which share no object."""
    side_csv, total_by = flags["side_csv"], flags["total_by"]
    if not given.named:
        raise UserError("There are no images to assess.")
    given = without_copies(given, side_csv, total_by)
    if shared := sorted(given.copies.keys() & given.named.keys()):
        raise UserError(
            f"{shared[0]} and {given.copies[shared[0]]} are the same picture, but "
            f"{side_csv or '--total_by'} puts them in different groups. Remove the wrong one."
        )
    given = read_images(model, given, {**reading, **flags}, for_maps=bool(flags["plots"]))
    if model.task.counts_objects:
        overlaps.require_apart(given.named, side_csv, total_by)
    named = DiskDict[Any]()
    for name, source in given.named.items():
        try:
            parts = source.patches(name) if isinstance(source, Mosaic) else {name: source}
        except UserError as error:
            parts = {name: UnusableMosaic(source.path, str(error))}
        for own, part in parts.items():
            named[own] = part
    return replace(given, named=named)


def _describe_mosaics(assessment: Assessment, patches: Mapping[str, Patch]) -> None:
    if not patches:
        return
    counts = Counter((patch.mosaic_name, patch.mosaic) for patch in patches.values())
    assessment["mosaics"] = [
        {
            "image_name": name,
            "patches": count,
            "scale": each.scale.factor,
            "pixel_size": each.pixel_size,
        }
        for (name, each), count in counts.items()
    ]
    assessment["judged"] = int(np.isfinite(assessment.survey.novelty).sum())
    unjudged = assessment["images"] - assessment["judged"]
    text = "A mosaic is cut into patches, and each patch counts as an image here."
    if unjudged:
        text += f" {unjudged:,} at its edges could not be judged as familiar or not."
    assessment.findings.append(text)


def _judge(
    assessment: Assessment, model: Model, reference: Reference, check: HandCheck
) -> CheckResult:
    """Add what the run's validation and the hand check show, and the verdict."""
    survey, warnings = assessment.survey, assessment["warnings"]
    if weakness := weakness_of(model.results, check.quantity):
        assessment["weakness"] = weakness
    answers = survey.counts if check.quantity.is_total else map(min, survey.counts)
    # A run may have to read its data to tell, so it is asked only where that matters.
    matters = check.has_answers or model.recorded.adaptations
    familiar = np.flatnonzero(survey.reasons == 0)
    result = check.compare(
        dict(zip(survey.names, answers, strict=True)),
        were_trained_on=TrainedOn.of_run(model.folder).among_sources if matters else None,
        trusted=() if weakness else survey.familiar,
        confidence={survey.names[at]: survey.confidence[at] for at in familiar},
        objects=survey.objects,
    )
    assessment.update(result.entries)
    if check.quantity.is_total:
        assessment.by_hand = {name: answer["count"] for name, answer in result.answers.items()}
    warnings += result.warnings
    if survey.probabilities.size and "accuracy" not in assessment:
        describe_accuracy(assessment, model, reference)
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


def _images_to_label(model: Model, survey: Survey, named: Mapping[str, Any]) -> dict[str, Any]:
    """Choose images whose labels the run lacks. Give each one's novelty and uncertainty."""
    names = [survey.names[at] for at in survey.sampled]
    spoiled = Reason.BLURRED | Reason.DARK | Reason.GLARING
    wanted = survey.reasons[survey.sampled] & spoiled == 0
    if wanted.mean() <= ALARMING_SHARE:  # A spoiled photo is for retaking, unless most are so.
        wanted[:] = True
    if labelled := labelled_digests(model.folder):
        wanted &= [digest_of_source(named[name]) not in labelled for name in names]
    rows = np.flatnonzero(wanted)
    fewest = FEWEST_TO_BOX if model.task.counts_objects else FEWEST_TO_LABEL
    count = int(np.clip(3 * len(model.classes), fewest, MOST_TO_LABEL))
    chosen = worth_labelling(survey.features[rows], survey.uncertainty[rows], count, seed=0)
    novelty = survey.novelty[survey.sampled]
    return {names[row]: (novelty[row], survey.uncertainty[row]) for row in rows[chosen]}


def _page(
    assessment: Assessment, table: Any, model: Model, given: GivenImages, site: Any, training: Any
) -> str:
    """Make one HTML page, with no script and no request. `site` is the images as they were given.

    It gets sent around, so it names no folder, and shows training images only with `training`.
    """
    survey, neighbours = assessment.survey, {}
    by_novelty = np.argsort(-survey.novelty, kind="stable")
    judged = by_novelty[np.isfinite(survey.novelty[by_novelty])]
    # The worst of each fault come first, so that a common one hides no other.
    worst = round_robin(survey.reasons, by_novelty[survey.reasons[by_novelty] > 0])[:MOST_SHOWN]
    shown = [survey.image(at) for at in (worst if len(worst) else judged[:FEWEST_SHOWN])]
    named = {image.image_name: given.named[image.image_name] for image in shown}
    if training:
        known = reference_making.sample_of(model, training)
        scales = {name: x for name, x in zip(survey.names, survey.scales, strict=True) if x}
        again = replace(given, named=named, known_scales=scales, warnings=[])
        for name, found in predict_images(model, again)[1]:
            if not isinstance(found, UserError) and found.observation:
                rows = known.reference.nearest(found.observation, NEIGHBOURS)
                neighbours[name] = [(known.examples[row], known.sources[row]) for row in rows]
    return rendered(
        "assessment.html",
        assessment=assessment,
        table=table,
        to_copy=_to_copy,
        hand_counts=_hand_counts(assessment),
        classes=weakest_first(assessment.class_scores),
        reasons={REASON_WORDS[reason]: count for reason, count in assessment.reasons.items()},
        shown=shown,
        strays=[survey.image(survey.names.index(name)) for name in assessment.no_class_examples],
        sources=given.named,
        neighbours=neighbours,
        box_side=model.recorded.box_side,
        run=bare(model.path),
        site=bare(os.fspath(site)) if isinstance(site, str | os.PathLike) else "the images given",
        private=without_folders,
        embedded=_embedded,
    )


def _to_copy(command: Sequence[str]) -> str:
    """Write a command for the page, with a mark that only this machine reads for each folder."""
    return command_line(marked(word) if Path(word).is_absolute() else word for word in command)


def _hand_counts(assessment: Assessment) -> list[tuple[str, int, int | str]]:
    """List each counted image, with its count by hand and by the model."""
    by_hand = assessment.by_hand
    images = (image for image in assessment.each_image() if image.image_name in by_hand)
    return [(image.image_name, by_hand[image.image_name], image.answer) for image in images]


class OutputFolder:
    """The folder that `--out` names, for one site's images. Nobody's work in it is replaced."""

    def __init__(self, path: Path, named: Mapping[str, Any]) -> None:
        self.path, self._named = path, named
        self.patches = {name: source for name, source in named.items() if isinstance(source, Patch)}
        self._sampled_before = compare_record(path, named)

    @contextmanager
    def claimed(self, inputs: Sequence[Path], made_from: Collection[str]) -> Iterator[None]:
        """Keep the folder for this site, or raise `UserError`."""
        results = [self.path / name for name in ("assessment.html", "images.csv", "estimates.csv")]
        if self.patches:
            results.append(self.path / "patches.geojson")
        sampled = self._sampled_before
        # Without receipts, nothing shows whether someone has changed the files.
        lacks_receipts = bool(sampled) and not any(map(outputs.is_ours, results))
        # Many may be missing for a good reason, such as having been copies.
        is_other_site = sum(sampled.values()) < FEWEST_UNCHANGED * len(sampled)
        if is_other_site and (lacks_receipts or holds_work(self.path / "to_check.csv")):
            raise UserError(
                f"The sample in {self.path} was drawn from other images, so that folder seems to "
                "be another site's. Give each site its own --out."
            )
        rule: dict[str, Any] = {"inputs": inputs, "made_from": made_from}
        with outputs.claimed(results, set_aside=lacks_receipts, **rule):
            # Another command may just have ended.
            outputs.require_replaceable(results, set_aside=lacks_receipts, **rule)
            yield

    def write_lists(
        self, assessment: Assessment, check: CheckResult, column: str, to_label: Mapping[str, Any]
    ) -> None:
        """Write all but the page, with the model's answers under `column`; and list the files."""
        table, wanted = self.path / "images.csv", self.path / "to_label.csv"
        header = [NAME, column, "novelty", "unfamiliar", "reasons"]
        header += ["scale"] if "scale" in assessment else []
        by_hand = assessment.by_hand
        with csv_rows(table, [*header, "by_hand"] if by_hand else header) as write:
            for image, scale in zip(assessment.each_image(), assessment.survey.scales, strict=True):
                novelty = "" if math.isnan(image.novelty) else f"{image.novelty:.3f}"
                numbers = [novelty, int(image.unfamiliar), "; ".join(image.reasons)]
                if scale:
                    numbers.append(f"{scale.factor:.4g}")
                if by_hand:
                    numbers.append(by_hand.get(image.image_name, ""))
                write([image.image_name, str(image.answer)], numbers)
        if wanted.exists() and not outputs.is_ours(wanted):
            log.warning("Warning: %s may have been added to, so it is kept.", wanted)
        else:
            to_fill = [] if column == "count" else [column]
            header = [NAME, *to_fill, "novelty", "uncertainty", CHECKSUM]
            with outputs.claimed([wanted]), csv_rows(wanted, header) as write:
                for name, scores in to_label.items():
                    cells = [*(f"{n:.3f}" for n in scores), checksum_of(self._named[name])]
                    write([name, *[""] * len(to_fill)], cells)
        assessment.files = {
            "page": self.path / "assessment.html",
            "table of images": table,
            **check.files,
            "list to label": wanted,
        }
        if self.patches:
            self._write_patches(assessment, check)
        if any(patch.mosaic.ground for patch in self.patches.values()):
            self._write_map(assessment)

    def _write_patches(self, assessment: Assessment, check: CheckResult) -> None:
        """Write as pictures the patches that a person is to count or to box."""
        to_check, to_label = self.path / "to_check", self.path / "to_label"
        for name in self.patches.keys() & check.listed:
            path = path_inside(to_check, name + DRAWN_SUFFIX)
            # People mark what they have counted, so a picture stays for as long as it is true.
            if not (path.exists() and self._sampled_before.get(name)):
                with outputs.claimed([path], set_aside=True):
                    _write_framed(self.patches[name], path)
        for name in self.patches.keys() & assessment.to_label:
            path, encoded = path_inside(to_label, name), contents(self.patches[name])
            if not path.exists():
                with files.atomic(path) as staged:
                    staged.write_bytes(encoded)
            elif path.read_bytes() != encoded:
                log.warning("Warning: %s is out of date. It may have boxes, so it is kept.", path)
        check.requests.append(
            f"For a spreadsheet or another tool, the patches' pictures are in {to_check} and "
            f"{to_label}. In the first, count the objects whose centre is inside the blue frame. "
            "In the second, mark every object."
        )
        assessment.files |= {"pictures to check": to_check, "pictures to label": to_label}

    def _write_map(self, assessment: Assessment) -> None:
        path = self.path / "patches.geojson"
        assessment.files["map of the patches"] = path
        with geojson_file(path) as write:
            for image in assessment.each_image():
                patch = self.patches.get(image.image_name)
                if patch and patch.mosaic.ground:
                    properties = {
                        "image_name": image.image_name,
                        "count": image.answer,
                        "area_m2": round(patch.area or 0, 6),
                        "novelty": None if math.isnan(image.novelty) else round(image.novelty, 3),
                        "unfamiliar": int(image.unfamiliar),
                        "reasons": "; ".join(image.reasons),
                    }
                    cell = patch.mosaic.windows.cell(*patch.place)
                    write(patch.mosaic.ground, np.array([cell]), [properties])


def _embedded(source: Any, side: int) -> str | None:
    if not isinstance(source, np.ndarray):
        with suppress(UserError):  # It may have gone since it was read.
            return data_url(picture(source, side), quality=80)
    return None


def _write_framed(patch: Patch, path: Path) -> None:
    """Draw a frame around the part of a patch whose objects count."""
    framed = patch.picture()
    ImageDraw.Draw(framed).rectangle(frame_of(patch), outline=TRUE_COLOUR)
    with files.atomic(path) as staged:
        framed.save(staged, quality=95, subsampling=0, comment=DRAWN_MARK)
