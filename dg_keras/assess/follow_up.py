"""The work that follows an assessment: its pages for marking, and each next command, whole."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.assess.hand_check import CheckResult
from dg_keras.assess.marks import frame_of
from dg_keras.assess.verdict import Assessment, Step
from dg_keras.data.class_names import other_class
from dg_keras.errors import counted
from dg_keras.geo.mosaic import Patch
from dg_keras.labelling.marking import marks_of, saved_name
from dg_keras.labelling.page import INSTRUCTIONS, write_page
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model

_LISTS = ("total_by", "bands", "value_range")
_OF_READING = ("bands", "value_range")


class FollowUp:
    """Writes check.html and label.html in `out`, and words the steps that use them.

    Args:
        images: as the user gave them. Those in memory get no commands.
        flags: the other keywords of `assess`, which the next commands repeat.
    """

    def __init__(
        self, model: Model, images: Any, given: GivenImages, out: Path, flags: Mapping[str, Any]
    ) -> None:
        self._model, self._given, self._out, self._flags = model, given, out, flags
        self._is_detector = model.task.counts_objects
        listed = images if isinstance(images, list | tuple) else [images]
        self._images = listed if all(isinstance(x, str | os.PathLike) for x in listed) else None
        self._classes = list(model.classes)
        if not self._is_detector:
            self._classes = list(dict.fromkeys([*self._classes, other_class(self._classes)]))

    def steps(self, assessment: Assessment, check: CheckResult) -> list[Step]:
        """Write the pages, add them to the assessment's files, and give the steps in order."""
        steps, requests = [], list(check.requests)
        if check.needs_fresh_sample:
            steps.append(Step(requests.pop(0), self._assessing_anew(self._model.path)))
        elif check.awaited and not self._given.are_features:
            steps.append(self._checking(assessment, check))
        if sheet := check.sheet_to_give:
            text, command = requests.pop(0), self._assessing([sheet])
            if steps and sheet in check.files.values():
                steps.append(Step(f"Or use a spreadsheet. {text}", command))
            else:  # It is filled in already, or there is no page.
                steps = [Step(text, command)]
        steps += map(Step, requests)
        if threshold := assessment.get("accept", {}).get("min_confidence"):
            flags = {"out": self._out / "accepted.csv", "min_confidence": f"{threshold:.7g}"}
            command = self._command("predict", self._own(_OF_READING) | flags)
            steps.append(Step("To accept the sure labels, and list the rest for review:", command))
        return steps + self._adapting(assessment, check)

    def _checking(self, assessment: Assessment, check: CheckResult) -> Step:
        page, site = self._free("check.html"), Path(os.path.abspath(self._out)).name  # noqa: PTH100
        numbers = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        names = (f"{site}_checked{number}.csv" for number in numbers)
        # A file that holds earlier counts must not be saved over.
        saved = files.first_free(self._out, names) if check.answers else self._out / next(names)
        named = {name: self._given.named[name] for name in (*check.awaited, *check.marked)}
        frames = {name: frame_of(each) for name, each in named.items() if isinstance(each, Patch)}
        instruction = INSTRUCTIONS["points" if self._is_detector else "labels"]
        if frames:
            instruction += (
                " Dot those outside the frame too: they are not counted, but teach adapt."
            )
        write_page(
            page,
            named,
            self._classes,
            "points" if self._is_detector else "labels",
            frames=frames,
            title="Check the model",
            instruction=f"{instruction} Go in order and skip none. You may stop early.",
            csv_name=saved.name,
            travels=True,
        )
        assessment.files["page to check"] = page
        aim = "To narrow the interval" if check.answers else "To measure this site"
        if check.flaw == "not_random":
            aim = "To complete the random sample"
        verb = "dot the objects in" if self._is_detector else "label"
        which = "first " if check.marked else ""
        text = (
            f"{aim}, open {page}, and {verb} its {which}{counted(len(check.awaited), 'image')}, in "
            f"order. {_saving(saved.name)}"
        )
        return Step(text, self._assessing([*self._flags["checked"], saved]), page)

    def _adapting(self, assessment: Assessment, check: CheckResult) -> list[Step]:
        run = self._model.path
        names = (f"{run.name}_adapted{f'_{n}' if n > 1 else ''}" for n in itertools.count(1))
        adapted, steps = files.first_free(run.parent, names), []

        def adapting(labels: Path) -> list[str] | None:
            flags = self._own(_OF_READING) | {"dataset": labels, "out": adapted}
            # A mosaic's marks name the files of its patches, and `adapt` reads no mosaic.
            return self._command("adapt", flags, with_images="mosaics" not in assessment)

        checks = check.marks_file or next(reversed(self._flags["checked"]), None)
        if checks and (check.marks_file or "mosaics" not in assessment):
            what = "dots" if check.marks_file else "counts" if self._is_detector else "labels"
            steps.append(
                Step(f"Your {what} can also fit the model to this site.", adapting(checks))
            )
        if self._given.are_features:
            text = "For a better model at this site, label the rows in to_label.csv, for `adapt`."
            return [*steps, Step(text)]
        if assessment.to_label:
            page = self._write_label_page(assessment, check)
            text = (
                f"{'Or, for' if steps else 'For'} a better model at this site, open {page}, and "
                f"{'mark' if self._is_detector else 'label'} five images or more, correcting any "
                f"answers of the model's. {_saving(saved_name(page))}"
            )
            steps.append(Step(text, adapting(self._out / saved_name(page)), page))
        if steps and (command := self._assessing_anew(adapted)):
            steps.append(Step("After adapting, measure the new model on a fresh sample.", command))
        return steps

    def _write_label_page(self, assessment: Assessment, check: CheckResult) -> Path:
        page, survey = self._free("label.html"), assessment.survey
        # Whoever has seen the model's marks on an image can no longer check it blind.
        blind = set(check.awaited)
        names = sorted(assessment.to_label, key=lambda name: name in blind)
        start = {name: survey.answer_to(name) for name in names if name not in blind}
        write_page(
            page,
            {name: self._given.named[name] for name in names},
            self._classes,
            marks_of(self._model),
            start=start,
            title="Teach the model",
            csv_name=saved_name(page),
            travels=True,
        )
        assessment.files["page to label"] = page
        return page

    def _free(self, name: str) -> Path:
        """Make room for a page. A file of that name that may be someone's own is kept beside it."""
        page = self._out / name
        if page.exists() and not outputs.is_ours(page):
            page.rename(files.spare_name(page))
        return page

    def _assessing(self, checked: list[Path]) -> list[str] | None:
        flags = {"out": self._out, **self._flags, "checked": list(dict.fromkeys(checked))}
        return self._command("assess", flags)

    def _assessing_anew(self, run: Path) -> list[str] | None:
        out = Path(os.path.abspath(self._out)) if self._out.name in ("", "..") else self._out  # noqa: PTH100
        fresh = files.first_free(out.parent, (f"{out.name}_{n}" for n in itertools.count(2)))
        flags = {**self._flags, "run": run, "out": fresh, "seed": self._flags["seed"] + 1}
        dropped = ["checked", "max_error"] + ([] if run == self._model.path else ["threshold"])
        return self._command("assess", flags | dict.fromkeys(dropped))

    def _own(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._flags[name] for name in names}

    def _command(
        self, verb: str, flags: Mapping[str, Any], *, with_images: bool = True
    ) -> list[str] | None:
        """Give a command's words. An unset flag is left out, and a list repeats its flag."""
        if not self._images:
            return None
        words = ["dg-keras", verb]
        first = {"run": self._model.path, "images": self._images if with_images else None}
        for name, value in {**first, **flags, "trust_code": self._model.trust_code}.items():
            if value is None or value is False or (name == "seed" and not value):
                continue
            values = value if isinstance(value, list | tuple) else [value]
            for each in [",".join(map(str, values))] if name in _LISTS and values else values:
                words += [f"--{name}"] if each is True else [f"--{name}", str(each)]
        return words


def _saving(name: str) -> str:
    return f"Press Save, and move {name} from your downloads into that page's folder."
