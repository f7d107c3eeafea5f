"""The estimates of a site, its groups and its classes: as estimates.csv, and as rows for people."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dg_keras.data.io.csv_output import csv_rows
from dg_keras.field.checked.quantity import FLAWS, Estimates, Figure, Quantity, density
from dg_keras.field.checked.site import Group

Results = Mapping[Group, Estimates]
"""The whole site's are under the empty group."""
_GROUPS_IN_WORDS = 6
_MARKS = {"borrowed": "{} (borrowed)"} | dict.fromkeys(FLAWS, "not valid: {}")
_WORDS = ("quantity", "basis")
_VALUES = ("predicted", "estimate", "low", "high")
_NUMBERS = ("images", "checked", *_VALUES)


def write_estimates(
    path: Path, quantity: Quantity, columns: Sequence[str], results: Results
) -> None:
    has_area = any(estimates.area for estimates in results.values())
    per_area = ["area_m2", *(f"{name}_per_m2" for name in _VALUES)] * has_area
    with csv_rows(path, ["scope", *columns, *_WORDS, *_NUMBERS, *per_area]) as write:
        for group, name, estimates, figure in _figures(results):
            values = [figure.predicted, *(figure.interval or [None] * 3)]
            if area := estimates.area:
                values += [area, *(value and value / area for value in values)]
            values += [None] * (len(_VALUES) + len(per_area) - len(values))
            where = ["group", *group] if group else ["site", *[""] * len(columns)]
            what = quantity.names[name is not None].format(name)
            numbers = ["" if value is None else round(value, 4) for value in values]
            write([*where, what, figure.basis], [estimates.images, figure.checked, *numbers])
        site, nowhere = results[()], [""] * len(columns)
        for name, scores in site.by_class.items():
            for measure, size in (("recall", "count"), ("precision", "predicted")):
                if scores[size]:
                    words = ["site", *nowhere, f"{measure}_{name}", site.main.basis]
                    write(words, [site.images, scores[size], "", round(scores[measure], 4), "", ""])


def for_people(quantity: Quantity, columns: Sequence[str], results: Results) -> list[list[str]]:
    """A row for the site, each of its classes and each group. Empty columns are left out."""
    # What matters most is on the left, where a phone shows it.
    header = ["", "Estimate", "95% interval", "Per m²", "Model", "Checked", "Images"]
    rows, is_corrected = [], bool(results[()].main.interval)
    for group, name, estimates, figure in _figures(results):
        if (group and name is not None) or (figure.predicted is None and not figure.interval):
            continue
        where = _name_of(columns, group)
        if not quantity.is_summed:
            where = f"Accuracy, {where}" if where else "Accuracy"
        corrected, best = ["", ""], None if is_corrected else figure.predicted
        if figure.interval:
            estimate, low, high = map(quantity.shown, figure.interval)
            corrected = [estimate, _MARKS.get(figure.basis, "{}").format(f"{low} to {high}")]
            best = figure.interval.estimate
        dense = density(best / estimates.area) if best is not None and estimates.area else ""
        model = "" if figure.predicted is None else quantity.shown(figure.predicted)
        sizes = [f"{size:,}" if size else "" for size in (figure.checked, estimates.images)]
        rows.append([name or where or "All", *corrected, dense, model, *sizes])
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return [[row[at] for at in used] for row in [header, *rows]] if len(rows) > 1 else []


def groups_in_words(quantity: Quantity, columns: Sequence[str], results: Results) -> list[str]:
    """A few groups' main figures. Many are left to the table."""
    words = []
    for group, estimates in results.items():
        if group and estimates.main.interval:
            estimate = quantity.shown(estimates.main.interval.estimate)
            limits = estimates.main.limits(quantity.shown)
            words.append(f"{_name_of(columns, group)}: {estimate} ({limits}).")
    return words if 1 < len(words) <= _GROUPS_IN_WORDS else []


def _name_of(columns: Sequence[str], group: Group) -> str:
    return ", ".join(f"{c} {cell or '(none)'}" for c, cell in zip(columns, group, strict=False))


def _figures(results: Results) -> Iterator[tuple[Group, str | None, Estimates, Figure]]:
    for group, estimates in results.items():
        yield group, None, estimates, estimates.main
        for name, figure in estimates.classes.items():
            yield group, name, estimates, figure
