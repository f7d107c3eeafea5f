"""A run's results: the keys of results.json, which `evaluate` shares, and their printed table."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.text_files import csv_rows, from_cell, read_table
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import counted
from dg_keras.metrics.detection import (
    DETECTION_ACCURACY,
    DETECTION_F1,
    boxes_in,
    is_wheat_benchmark,
    leading_metric,
    with_f1_as_score,
)
from dg_keras.metrics.scoring import (
    RANKED_BY_MACRO_F1,
    ByClass,
    ExampleScores,
    never_predicted,
    shortlist,
    weakest_first,
)
from dg_keras.runs.headline import headline
from dg_keras.runs.migrate import FORMAT
from dg_keras.runs.run_folder import RunFolder

Parts = dict[str, Sequence[Example]]

MOST_CLASSES = 20
ADAPTED = "adapted"
"""The `selection` of a run that `adapt` wrote."""
LEFT_OUT = "left_out_sources"
"""The key of the scores on sources that were left out in turn, and the name of their files."""
_SELECTIONS = {
    "source_validation": "selected on source validation",
    "held_out_domains": "selected on held-out domains",
    "test_domain": "selected on a test domain, which is therefore not unseen",
    "last": "the last, with no validation split",
    "oracle": "the last, for oracle selection on a fifth of the test domain",
    ADAPTED: "then adapted: it has seen the target, so these are no scores of generalisation",
}
_THRESHOLD_SOURCES = {
    "validation": "chosen on validation",
    "sources": "chosen on validation and the training domains",
    "given": "as given",
    "default": "the default",
    "members": "the mean of its members'",
    "site": "fitted to the site",
}
_SHIFT_NOTES = {
    "higher": "four photos are joined, and shrunk to half the length",
    "lower": "a quarter is enlarged",
    "wider": "four are joined",
    "murky": "a photo is darkened and blurred",
}
_COUNT_COLUMNS = {
    "count_mae": ("count MAE", "{:.1f}"),
    "count_rmse": ("RMSE", "{:.1f}"),
    "count_bias": ("bias", "{:+.1f}"),
}
_ADAPTATION_COLUMNS = {
    "accuracy": ("accuracy", "{:.1%}"),
    "detection_accuracy": ("detection accuracy", "{:.1%}"),
    "detection_f1": ("detection F1", "{:.1%}"),
    "old_classes": ("accuracy on the old classes", "{:.1%}"),
    "mean_recall": ("mean recall", "{:.1%}"),
    "log_loss": ("log loss", "{:.3f}"),
    **_COUNT_COLUMNS,
}


class Results(dict[str, Any]):
    """The content of results.json, as a dict which a notebook shows as a table."""

    def table(self) -> str:
        """Give the results as the commands print them."""
        if "shifts" in self:
            return _shifts_table(self)
        if "adaptation" not in self:
            return _splits_table(self) if "splits" in self else ""
        text = _adaptation_table(self["adaptation"])
        return f"{text}\n\n{_splits_table(self)}" if self["splits"] else text

    def as_html(self) -> str:
        return f"<pre>{html.escape(self.table())}</pre>"

    _repr_html_ = as_html


def results(
    dataset: DomainDataset,
    metric: str,
    splits: Splits | None,
    scores: Mapping[str, Any],
    **of_run: Any,
) -> Results:
    """Gather a task's `scores` of each split into results.

    Args:
        metric: the task's own. A detector's may give way to F1.
        of_run: the keys that only a run has. They are null for a file of predictions.
    """
    shared = splits.in_distribution if splits else []
    if metric == DETECTION_ACCURACY:
        metric = metric_for(dataset, splits)
    found = {
        "format": FORMAT,
        "algo": None,
        "dataset": dataset.name,
        "unseen": splits.unseen if splits else [],
        "seed": None,
        "metric": metric,
        "selection": None,
        "selected_step": None,
        "splits": led_by(metric, scores)["splits"],
        "in_distribution": [name for name in scores if name in shared],
    }
    if splits and splits.drawn_scheme:
        found["drawn_scheme"] = splits.drawn_scheme
    return Results(found | of_run)


def led_by(metric: str, scores: Mapping[str, Any]) -> dict[str, Any]:
    """Give the keys `metric` and `splits`, with each split's scores in that metric."""
    is_f1 = metric == DETECTION_F1
    splits = {name: with_f1_as_score(split) if is_f1 else split for name, split in scores.items()}
    return {"metric": metric, "splits": splits}


def metric_for(dataset: DomainDataset, splits: Splits | None) -> str:
    """Choose the score that leads a detector's results, alike for every fold and seed."""
    return _metric(dataset, splits, dataset.examples)


def selection_metric(dataset: DomainDataset, splits: Splits) -> str:
    """Choose the score that selects a detector's checkpoint. No test label bears on it."""
    sources = dict.fromkeys(splits.sources)
    # Whole domains may be harder than the sources together. A drawn split would vary by seed.
    held_out = [] if "val" in splits.in_distribution else splits.parts.get("val", [])
    found = {_metric(dataset, splits, examples) for examples in (list(sources), held_out)}
    return DETECTION_F1 if DETECTION_F1 in found else DETECTION_ACCURACY


def _metric(dataset: DomainDataset, splits: Splits | None, examples: Sequence[Example]) -> str:
    if is_wheat_benchmark(dataset.name):
        return DETECTION_ACCURACY
    own_test = {example.domain for example in dataset.examples if example.split == "test"}
    tested = {example.domain for example in splits.parts.get("test", ())} if splits else own_test
    keeps_own_splits = dataset.has_splits and tested == own_test
    return leading_metric(examples, domains_stand_alone=not keeps_own_splits)


def domain_exposure(
    trained_on: Set[str], tested: Iterable[str], scores: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Give the keys `unseen` and `in_distribution`, from the domains that a model has met."""
    return {
        "unseen": sorted(set(tested) - trained_on),
        "in_distribution": [name for name in scores if trained_on & scores[name]["domains"].keys()],
    }


def metric_in_words(metric: str) -> str:
    return metric.replace("_", " ").replace("f1", "F1")


def classes_table(classes: ByClass, title: str) -> str:
    """Tabulate recall and precision by class. Of many, show those with the lowest recall."""
    names = list(classes)
    if len(names) > MOST_CLASSES:
        names = weakest_first(classes)[:MOST_CLASSES]
        title += f": the {MOST_CLASSES} of {len(classes):,} with the lowest recall"
    rows = []
    for name in names:
        counts = [f"{classes[name][key]:,.0f}" for key in ("count", "predicted")]
        shares = [_percent(classes[name][key]) for key in ("recall", "precision")]
        rows.append([name, *counts, *shares])
    headers = ["class", "true", "predicted", "recall", "precision"]
    parts = [title, _grid(rows, headers, text_columns=1)]
    if missed := never_predicted(classes):
        parts.append(_wrapped(f"Never predicted: {shortlist(missed, MOST_CLASSES)}."))
    return "\n\n".join(parts)


def _adaptation_table(adaptation: dict[str, Any]) -> str:
    kept = adaptation["kept"]
    outcome = f"The model is better at this site with {kept}, which the new run keeps."
    if kept == "the old model with further classes":
        outcome = "The model has further classes. No other change was shown to be better here."
    if kept == "the old model":
        outcome = "The model is unchanged: no change was shown to be better at this site."
        if adaptation.get("tiles"):
            outcome = "The new run reads this site at another scale. Its weights are unchanged."
    labelled = counted(adaptation["labelled"], "labelled image")
    parts = [
        "\n".join([outcome, *adaptation["notes"]]),
        f"Adapted from {adaptation['run']} to {labelled} and {adaptation['unlabelled']:,} without "
        "labels.",
    ]
    if tried := adaptation["cross_validation"]:
        columns = {key: _ADAPTATION_COLUMNS[key] for key in next(iter(tried.values()))}
        rows = [[model, *_cells(scores, columns)] for model, scores in tried.items()]
        headers = ["cross-validated on those labels", *(name for name, _ in columns.values())]
        parts.append(_grid(rows, headers, text_columns=1))
    if classes := adaptation["classes"]:
        parts.append(classes_table(classes, "Those labels by class, cross-validated, in %"))
    return "\n\n".join(parts)


def _splits_table(results: dict[str, Any]) -> str:
    title = f"{results['dataset']}, in %"
    if results["algo"]:
        step = results["selected_step"]  # A combination of runs has none.
        which = "its members" if step is None else f"step {step},"
        chosen = f"{which} {_SELECTIONS[results['selection']]}"
        title = f"{results['algo']} on {title} ({chosen})"
    lead = headline(results, results.get(LEFT_OUT), metric_in_words(results["metric"]))
    parts = [title, "\n".join(map(_wrapped, lead))]
    if _tabled(results):
        parts += [_domains_table(results), "\n".join(map(_wrapped, _notes(results)))]
    else:
        parts.append("Every example was trained on, so there is nothing to score.")
    for name, split in results["splits"].items():
        if "classes" in split:
            parts.append(classes_table(split["classes"], f"{name} by class, in %"))
    return "\n\n".join(filter(None, parts))


def _tabled(results: dict[str, Any]) -> dict[str, Any]:
    """Give the splits' scores, after those of the sources that were left out."""
    first = {"sources left out": results[LEFT_OUT]["scores"]} if LEFT_OUT in results else {}
    return first | results["splits"]


def _domains_table(results: dict[str, Any]) -> str:
    by_f1 = results["metric"] == DETECTION_F1
    shares, counts = {}, {}
    if results.get("counting"):
        shares = {} if "match_distance" in results else {"ap50": "ap50", "ap50_95": "ap50_95"}
        counts = _COUNT_COLUMNS
    elif results["dataset"] in RANKED_BY_MACRO_F1:
        shares = {"macro_f1": "macro_f1"}
    if by_f1:
        shares[DETECTION_ACCURACY] = "det. accuracy"
    headers = ["split", "domain", "images", metric_in_words(results["metric"]), *shares.values()]
    headers += [header for header, _ in counts.values()]
    has_scales = any("scale" in domain for domain in _domains_in(results))
    headers += ["scale"] if has_scales else []

    def row(name: str, count: Any, value: float | None, metrics: dict[str, float]) -> list[str]:
        others = [_percent(metrics.get(key)) for key in shares] + _cells(metrics, counts)
        return [name, str(count), _percent(value) or "no objects", *others]

    rows = []
    for split, found in _tabled(results).items():
        domains, metrics = found["domains"], found["metrics"]
        own = [row(name, d["count"], d["value"], d["metrics"]) for name, d in domains.items()]
        if has_scales:
            own = [[*cells, _scale(d)] for cells, d in zip(own, domains.values(), strict=True)]
        if len(domains) > 1:
            count, accuracy = sum(d["count"] for d in domains.values()), metrics["pooled_accuracy"]
            pooled = metrics.get("pooled_f1") if by_f1 else accuracy
            own += [
                row("mean of domains", "", found["mean"], {DETECTION_ACCURACY: metrics.get("ada")}),
                row("worst domain", "", found["worst"], {}),
                row("all images", count, pooled, metrics | {DETECTION_ACCURACY: accuracy}),
            ]
        label = f"{split} (in-distribution)" if split in results["in_distribution"] else split
        rows += [["" if at else label, *cells] for at, cells in enumerate(own)]
    return _grid(rows, headers, text_columns=2)


def _domains_in(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [domain for split in _tabled(results).values() for domain in split["domains"].values()]


def _shifts_table(results: dict[str, Any]) -> str:
    shifts, of_detector = results["shifts"], "counting" in results
    title = (
        f"{results['algo']} on shifted {results['shifted_split']} images of {results['dataset']}"
    )
    headers = ["shift", "images", metric_in_words(results["metric"])]
    headers += ["objects", "count MAE", "total's error", "scale"] if of_detector else []
    rows = []
    for name, found in shifts.items():
        count = sum(domain["count"] for domain in found["domains"].values())
        rows.append([name, str(count), _percent(found["mean"]) or "no objects"])
        if of_detector:
            error = "" if found["total_error"] is None else f"{100 * found['total_error']:+.1f}"
            mae = f"{found['metrics']['count_mae']:.1f}"
            rows[-1] += [f"{found['total']['true']:,}", mae, error, _scale(found)]
    meanings = [f"`{name}`, {text}" for name, text in _SHIFT_NOTES.items() if name in shifts]
    notes = [
        f"For {'; for '.join(meanings)}.",
        "Each score is a mean over domains. With so few images, a few points may be chance.",
    ]
    if of_detector:
        notes += [*_scale_notes(list(shifts.values())), *_counting_notes(results)]
    table = _grid(rows, headers, text_columns=1)
    return "\n\n".join([f"{title}, in %", table, "\n".join(map(_wrapped, notes))])


def _scale(scored: Mapping[str, Any]) -> str:
    """Give the cell of a domain's scale, or a shift's, with the marks of `_scale_notes`."""
    marks = "*" if scored["scale_searched"] else ""
    if _is_unfit(scored):
        marks += "!"
    return f"{marks} {scored['scale']:.3g}".strip()


def _is_unfit(scored: Mapping[str, Any]) -> bool:
    return not all(entry["fits"] for entry in scored.get("scales", ()))


def _scale_notes(scored: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if any(own.get("scale_searched") for own in scored):
        yield (
            "* The scale was chosen as `predict` chooses it, by a search that sees these images "
            "but not their labels."
        )
    if any(map(_is_unfit, scored)):
        yield "! No scale suited some of the images. They are scored, but `predict` refuses them."


def _notes(results: dict[str, Any]) -> Iterator[str]:
    if scheme := results.get("drawn_scheme"):
        yield f"The split {scheme} is drawn by dg_keras, and is not WILDS's own."
    if distance := results.get("match_distance"):
        yield (
            f"Answers that score above 0.5 are paired one to one with true objects within "
            f"{distance:g} px. evaluate --match_distance sets another distance."
        )
    elif results["metric"] == DETECTION_F1:
        yield (
            "Empty images are common here, so F1 leads: detection accuracy would reward finding "
            "nothing. Both take the boxes that score above 0.5."
        )
    if results["metric"] == DETECTION_F1:
        for name, split in results["splits"].items():
            boxes = boxes_in(split["domains"].values())
            if strays := int(boxes[boxes[:, 0] == 0, 1].sum()):
                alarms = counted(strays, "false alarm")
                charged = "" if split["mean"] is None else ", which its mean and its worst include"
                yield f"{name} has {alarms} in domains with no objects{charged}."
    yield from _scale_notes(_domains_in(results))
    yield from _counting_notes(results)
    if "thresholds" in results.get(LEFT_OUT, {}):
        yield "A source that was left out is counted by the threshold of the run that lacked it."


def _counting_notes(results: dict[str, Any]) -> Iterator[str]:
    if counting := results.get("counting"):
        yield (
            "Count errors are in objects per image. A box counts if it scores above "
            f"{counting['threshold']:g} ({_THRESHOLD_SOURCES[counting['source']]})."
        )


def _cells(scores: Mapping[str, float], columns: Mapping[str, tuple[str, str]]) -> list[str]:
    return [form.format(scores[key]) if key in scores else "" for key, (_, form) in columns.items()]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def _grid(rows: list[list[str]], headers: list[str], text_columns: int) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


_ABSOLUTE = re.compile(r"(^|: |/)([A-Za-z]:)?/")
"""The start of an absolute path, also after the name of a domain or of a joined data set."""
_TEXT_COLUMNS = ("image_name", "domain", "group")
_BOX_COLUMNS = ("true_boxes", "predicted_boxes", "hits")


class ImageScores(NamedTuple):
    """The columns of scores/SPLIT.csv, which let a report resample images without the data."""

    names: np.ndarray
    domains: np.ndarray
    groups: np.ndarray
    """Each image's group, or empty text if it is in none."""
    values: np.ndarray
    count_errors: np.ndarray | None
    """A detector's count less the true one."""
    boxes: np.ndarray | None = None
    """A detector's true boxes, confident ones and hits, a row for each image."""


def stored_names(dataset: DomainDataset) -> dict[str, str]:
    """Shorten each image name that is an absolute path, since a run must name no folder."""
    return _endings({example.name for example in _all_of(dataset)})


def with_stored_names(examples: Sequence[Example], dataset: DomainDataset) -> Sequence[Example]:
    """Give examples their `stored_names`. A group of tiles is named after its photo's path too."""
    if not (names := stored_names(dataset)):
        return examples
    groups = _endings({example.group for example in _all_of(dataset) if example.group})
    return [
        replace(e, name=names.get(e.name, e.name), group=groups.get(e.group or "", e.group))
        for e in examples
    ]


def _all_of(dataset: DomainDataset) -> chain[Example]:
    return chain(dataset.examples, *dataset.when_unseen.values())


def _endings(names: set[str]) -> dict[str, str]:
    """Cut each absolute path to its file name, after as few folders as tell all names apart."""
    parts = {name: name.split("/") for name in names if _ABSOLUTE.search(name)}
    others = {name.casefold() for name in names - parts.keys()}
    for depth in range(1, max(map(len, parts.values()), default=0)):
        endings = {name: "/".join(own[-depth:]) for name, own in parts.items()}
        if len({ending.casefold() for ending in endings.values()} - others) == len(parts):
            return endings
    return {}


def write_image_scores(
    folder: RunFolder, split: str, examples: Sequence[Example], scores: ExampleScores
) -> None:
    numbers = {"value": scores.values, "count_error": scores.count_errors}
    if scores.boxes is not None:
        numbers |= zip(_BOX_COLUMNS, scores.boxes.T.tolist(), strict=True)
    columns = {name: column for name, column in numbers.items() if column is not None}
    with csv_rows(folder.image_scores / f"{split}.csv", [*_TEXT_COLUMNS, *columns]) as write:
        for example, *cells in zip(examples, *columns.values(), strict=True):
            write([example.name, example.domain, example.group or ""], cells)


def read_image_scores(folder: RunFolder, split: str) -> ImageScores | None:
    """Read scores/SPLIT.csv, or give None if the run lacks it."""
    if not (path := folder.image_scores / f"{split}.csv").is_file():
        return None
    rows = read_table(path, [*_TEXT_COLUMNS, "value"], ["count_error", *_BOX_COLUMNS]).rows
    names, domains, groups = ([from_cell(row[key]) for row in rows] for key in _TEXT_COLUMNS)
    errors = [row["count_error"] for row in rows if row.get("count_error")]
    boxes = [[int(row[key]) for key in _BOX_COLUMNS] for row in rows if row.get("hits")]
    return ImageScores(
        names=np.array(names),
        domains=np.array(domains),
        groups=np.array(groups),
        values=np.array([row["value"] for row in rows], float),
        count_errors=np.array(errors, float) if errors else None,
        boxes=np.array(boxes) if boxes else None,
    )
