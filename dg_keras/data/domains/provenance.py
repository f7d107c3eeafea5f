"""Domains and groups from what a user has: names, fields of the annotation, or a side CSV."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem, field_names, name_key
from dg_keras.data.domains import groups
from dg_keras.data.domains import originals as renaming
from dg_keras.data.domains.originals import Original, originals_of
from dg_keras.data.domains.side_table import SideTable, fits_both, read_side_table
from dg_keras.data.io import text_files
from dg_keras.errors import UserError, unknown

# SEAM A value for each image, from a pattern on its path or from fields of its annotation or row.


Lookup = Callable[[Example], list[str]]
"""It raises `UserError` for an image that it does not cover."""


def by_pattern(flag: str, pattern: str, originals: Mapping[Example, Original]) -> Lookup:
    """What the pattern's parentheses capture, or else all that it matches."""
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise UserError(
            f"--{flag} is a regular expression, such as '^([a-z]+)_', and '{pattern}' is not one: "
            f"{error}."
        ) from None

    def search(path: str) -> re.Match[str] | None:
        whole, in_name = compiled.search(path), compiled.search(path.rpartition("/")[2])
        # `^([^_]+)_` is meant for the name, though it also matches `june/north_` in a path.
        ran_over = whole and "/" in whole[0] and "/" not in pattern
        return (in_name or whole) if ran_over else (whole or in_name)

    def in_original(example: Example) -> re.Match[str] | None:
        return search(originals[example].path)

    # One kind of name for all, or what an export adds would cover for an original that is amiss.
    as_exported = not any(map(in_original, originals))

    def lookup(example: Example) -> list[str]:
        match = search(originals[example].exported) if as_exported else in_original(example)
        parts = [part.strip() for part in (match.groups() or [match[0]]) if part] if match else []
        if not any(parts):
            raise UserError(f"--{flag} '{pattern}' finds nothing in {originals[example].path}")
        return parts

    return lookup


class Fields:
    """The columns of a side table, and behind them the fields of the annotation."""

    def __init__(self, originals: Mapping[Example, Original], table: SideTable | None) -> None:
        self._originals = originals
        self._table = table
        self._annotated = field_names(originals)
        self._claims: dict[str, tuple[str, Example]] = {}

    def column(self, name: str) -> str | None:
        return next(iter(_alike(name, self._table.columns if self._table else [])), None)

    def lookup(self, flag: str, names: str) -> Lookup:
        """The values of comma-separated fields."""
        readers = [self._reader(flag, name.strip()) for name in names.split(",")]
        return lambda example: [read(example) for read in readers]

    def _reader(self, flag: str, name: str) -> Callable[[Example], str]:
        if column := self.column(name):
            return lambda example: self._cell(example, column)
        if spellings := _alike(name, self._annotated):
            return lambda example: _field(example, spellings)
        if _alike(name, ["domain"]):
            return lambda example: example.domain
        choices = {"domain", *self._annotated, *(self._table.columns if self._table else [])}
        hint = "" if self._table else " For a column of your own table, add --side_csv FILE.csv."
        raise UserError(f"{unknown(f'--{flag}', name, choices)}{hint}")

    def _cell(self, example: Example, column: str) -> str:
        assert self._table
        original = self._originals[example]
        row = self._table.find(example.name, original.path)
        if row is None and original.photo:
            row = self._table.find(original.photo)
        if row is None:
            raise UserError(f"{self._table.path.name} has no row for {original.path}")
        photo = original.photo or renaming.before_roboflow(example.name)
        first_photo, first = self._claims.setdefault(row.origin, (photo, example))
        if first_photo != photo:
            raise fits_both(row, first.name, example.name)
        if not row.others[column]:
            raise UserError(f"{column!r} is empty in {row.origin}")
        return row.others[column]


def _alike(name: str, choices: Sequence[str]) -> list[str]:
    return [
        choice for choice in choices if text_files.column_key(choice) == text_files.column_key(name)
    ]


def _field(example: Example, spellings: list[str]) -> str:
    if value := next(filter(None, map(example.fields.get, spellings)), None):
        return value
    raise UserError(f"{example.name} has no {spellings[0]!r}, or its boxes differ in it")


# SEAM One spelling for each domain and class, so that `Sketch` cannot leak past `--unseen sketch`.


def merge_name_variants(dataset: DomainDataset) -> DomainDataset:
    """Merge names that differ only in case or in how they are stored, with a warning."""
    domains = _respellings(example.domain for example in dataset.examples)
    classes = _respellings(name for example in dataset.examples for name in example.class_names)
    if not domains and not classes:
        return dataset

    def respelt(examples: Iterable[Example]) -> list[Example]:
        return [
            replace(
                example,
                domain=domains.get(example.domain, example.domain),
                label=example.label and classes.get(example.label, example.label),
                box_labels=tuple(classes.get(name, name) for name in example.box_labels),
            )
            for example in examples
        ]

    when_unseen: dict[str, list[Example]] = {}
    for domain, tests in dataset.when_unseen.items():
        when_unseen.setdefault(domains.get(domain, domain), []).extend(respelt(tests))
    warnings = [
        Problem("warning", "", f"the {kind} {old!r} is read as {new!r}")
        for kind, respellings in [("domain", domains), ("class", classes)]
        for old, new in respellings.items()
        if _composed(old) != new
    ]
    return replace(
        dataset,
        examples=respelt(dataset.examples),
        when_unseen=when_unseen,
        problems=[*dataset.problems, *warnings],
    )


def _respellings(names: Iterable[str]) -> dict[str, str]:
    """From each name that must change to the commonest spelling of it."""
    chosen: dict[str, str] = {}
    changes = {}
    for name, _ in Counter(names).most_common():
        composed = _composed(name)
        key = name_key(name)
        if chosen.setdefault(key, composed) != name:
            changes[name] = chosen[key]
    return changes


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


Link = tuple[str, str]
"""What says that images belong together, and the name that it gives them."""


@dataclass(frozen=True)
class Provenance:
    """Where to find each image's domain and group. `load_dataset` describes the fields."""

    side_csv: Path | None = None
    domain_pattern: str | None = None
    domain_field: str | None = None
    group_pattern: str | None = None
    group_field: str | None = None

    @property
    def is_given(self) -> bool:
        return any(astuple(self))

    @property
    def may_give_domains(self) -> bool:
        return bool(self.side_csv or self.domain_pattern or self.domain_field)


def with_provenance(
    dataset: DomainDataset, given: Provenance, prefixes: Mapping[Example, str]
) -> DomainDataset:
    """The data set with its domains and groups. An image that lacks either becomes an error."""
    originals = originals_of(dataset.examples, prefixes)
    if not dataset.examples or not (given.is_given or dataset.whole_groups):
        shown = [originals[example].photo for example in dataset.examples]
        return _with_default_groups(merge_name_variants(dataset), shown)
    of_domain, of_groups, of_plot = _lookups(given, originals)
    if of_domain and dataset.when_unseen:
        raise UserError(f"{dataset.name} has a test set for each domain, so its domains are fixed.")
    examples, links, photos, plots, problems = [], [], [], [], []
    domains: dict[str, list[str]] = {}
    for example, original in originals.items():
        try:
            if of_domain:
                parts = [part for lookup in of_domain for part in lookup(example)]
                domain = _joined(parts, domains)
            else:
                domain = example.domain
            found = [(way, "_".join(map(name_key, of(example)))) for way, of in of_groups]
        except UserError as error:
            problems.append(Problem("error", example.origin, str(error)))
            continue
        examples.append(replace(example, domain=domain))
        group = groups.stated_group(example)
        links.append(found if group is None else [*found, ("own", group)])
        photos.append(original.photo)
        plots.append(of_plot and _plot_of(example, of_plot))
    if of_plot and dataset.has_splits:
        message = "the data's own splits may divide its plots; if so, --group_field site,plot"
        problems.append(Problem("warning", str(given.side_csv), message))
    dataset = merge_name_variants(
        replace(dataset, examples=examples, problems=[*dataset.problems, *problems])
    )
    for example, own, photo in zip(dataset.examples, links, photos, strict=True):
        if photo:  # Two sites may each have an IMG_0001.
            own.append(("photo", f"{example.domain}/{photo}"))
    grouped = _grouped(dict(zip(dataset.examples, links, strict=True)))
    return _with_default_groups(replace(dataset, examples=grouped, whole_groups=True), plots)


def _lookups(
    given: Provenance, originals: Mapping[Example, Original]
) -> tuple[list[Lookup], list[tuple[str, Lookup]], Lookup | None]:
    """The parts of a domain's name, each source of groups, and a column of plots left unused."""
    table = read_side_table(given.side_csv) if given.side_csv else None
    fields = Fields(originals, table)
    domain_field = given.domain_field or (None if given.domain_pattern else fields.column("domain"))
    group_field = given.group_field or fields.column("group")
    if table and not (domain_field or group_field):
        raise UserError(
            f"Say which columns of {table.path.name} to use, with --domain_field or "
            f"--group_field. Choose from: {', '.join(table.columns)}."
        )
    of_domain, of_groups, of_plot = [], [], None
    if given.domain_pattern:
        of_domain.append(by_pattern("domain_pattern", given.domain_pattern, originals))
    if domain_field:
        of_domain.append(fields.lookup("domain_field", domain_field))
    if group_field:
        of_groups.append(("field", fields.lookup("group_field", group_field)))
    if pattern := given.group_pattern:
        of_groups.append(("pattern", by_pattern("group_pattern", pattern, originals)))
    if not of_groups and (plot := fields.column("plot")):
        names = ",".join(filter(None, [fields.column("site"), plot]))
        of_plot = fields.lookup("group_field", names)
    return of_domain, of_groups, of_plot


def _plot_of(example: Example, lookup: Lookup) -> str | None:
    with suppress(UserError):  # Nobody asked for the column, so it may have gaps.
        return "plot " + "_".join(map(name_key, lookup(example)))
    return None


def _joined(parts: list[str], seen: dict[str, list[str]]) -> str:
    name = "_".join(parts).replace(",", "")  # A comma would divide the name in --unseen.
    if seen.setdefault(name, parts) != parts:
        raise UserError(f"both {seen[name]} and {parts} would be the domain {name!r}; rename one")
    return name


def _grouped(links: Mapping[Example, Sequence[Link]]) -> list[Example]:
    """Images that share any link, even through others, get the first name among their links."""
    names: dict[Example, str] = {}
    for unit in groups.connected(list(links), links.__getitem__):
        if firsts := [links[example][0] for example in unit if links[example]]:
            way, name = min(firsts)
            if way != "photo" or len(unit) > 1:
                names |= dict.fromkeys(unit, name)
    return [replace(e, group=names[e]) if e in names else e for e in links]


def _with_default_groups(dataset: DomainDataset, wholes: Sequence[str | None]) -> DomainDataset:
    """Give an ungrouped image the group that its reader proposes, or else its plot or photo.

    One of those that makes up most of a domain, as a mosaic does, must validate itself.
    """
    examples = list(dataset.examples)
    sizes = Counter(example.domain for example in examples)
    parts = Counter((e.domain, whole) for e, whole in zip(examples, wholes, strict=True))
    for at, (example, whole) in enumerate(zip(examples, wholes, strict=True)):
        group = example.fields.get(groups.DEFAULT_GROUP)
        if whole and 1 < parts[example.domain, whole] <= sizes[example.domain] / 2:
            group = group or f"{example.domain}: {whole}"
        if group:
            fields = {**example.fields, groups.DEFAULT_GROUP: group}
            own = group if example.group is None else example.group
            examples[at] = replace(example, group=own, fields=fields)
    return replace(dataset, examples=examples)


# SEAM What to tell the owner of data that is all in one domain.


_LISTED_FIELDS = 12


def ways_to_give_domains(name: str = "", fields: list[str] | None = None) -> str:
    """`name` and `fields` are examples from the user's own data."""
    named = f" (yours are like {name})" if name else ""
    listed = f" (yours has {', '.join(fields[:_LISTED_FIELDS])})" if fields else ""
    return (
        "Give each image's domain (its site, season or camera) in one of three ways:\n"
        f"  --domain_pattern '^([^_]+)_'               a part of its path or name{named}\n"
        f"  --domain_field site                        a field of its annotation{listed}\n"
        "  --side_csv photos.csv --domain_field site  a column of a table with a row per image"
    )


def one_domain_message(dataset: DomainDataset) -> str:
    first = dataset.examples[0]
    name = originals_of(dataset.examples)[first].path
    ways = ways_to_give_domains(name, field_names(dataset.examples))
    return f"{dataset.name} has only one domain, so none can be kept unseen. {ways}"
