"""Giving each image its domain and group, from its path, its annotation or a side CSV."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from dg_keras.data.dataset import DOMAINS_GIVEN, DomainDataset, Example, Problem, group_by, name_key
from dg_keras.data.domains import groups
from dg_keras.data.domains.originals import Original, before_roboflow, originals_of
from dg_keras.data.domains.side_table import Claims, claim, columns_named, read_side_table
from dg_keras.data.io.text_files import column_key
from dg_keras.errors import UserError, unknown

Lookup = Callable[[Example], list[str]]
"""A function that gives the parts of an image's domain or group, or raises `UserError`."""
Link = tuple[str, str]
"""A reason why images belong together, and the name that it gives them."""
_LISTED_FIELDS = 12


@dataclass(frozen=True)
class Provenance:
    """Where to find each image's domain and group. `load_dataset` describes the fields."""

    side_csv: Path | None = None
    domain_pattern: str | None = None
    domain_field: str | None = None
    group_pattern: str | None = None
    group_field: str | None = None

    @property
    def may_give_domains(self) -> bool:
        return bool(self.side_csv or self.domain_pattern or self.domain_field)

    @property
    def named_fields(self) -> list[str]:
        return f"{self.domain_field or ''},{self.group_field or ''}".split(",")

    def unsettled(self, problems: Sequence[Problem]) -> list[Problem]:
        """Drop the problems that these flags settle, such as an unread column that they use."""
        named = [*self.named_fields, str(self.side_csv or "")]
        if self.may_give_domains:
            named.append(DOMAINS_GIVEN)
        keys = set(map(column_key, named)) - {""}
        return [problem for problem in problems if column_key(problem.unless) not in keys]


def with_provenance(
    dataset: DomainDataset, given: Provenance, prefixes: Mapping[Example, str]
) -> DomainDataset:
    """Set a data set's domains and groups. An image that lacks either becomes an error."""
    originals = originals_of(dataset.examples, prefixes)
    if not dataset.examples or not (any(astuple(given)) or dataset.whole_groups):
        photos = [originals[example].photo for example in dataset.examples]
        return _with_default_groups(_merge_name_variants(dataset), photos)
    lookups = _Lookups(given, originals)
    if lookups.of_domain and dataset.when_unseen:
        raise UserError(f"{dataset.name} has a test set for each domain, so its domains are fixed.")
    examples, links, photos, plots, problems = [], [], [], [], list(dataset.problems)
    for example, original in originals.items():
        try:
            domain, own_links = lookups.domain(example), lookups.links(example)
        except UserError as error:
            problems.append(Problem("error", example.origin, str(error)))
            continue
        examples.append(replace(example, domain=domain))
        links.append(own_links)
        photos.append(original.photo)
        plots.append(lookups.plot(example))
    if lookups.of_plot and dataset.has_splits:
        message = "the data's own splits may divide its plots; if so, give --group_field site,plot"
        problems.append(Problem("warning", str(given.side_csv), message))
    dataset = _merge_name_variants(replace(dataset, examples=examples, problems=problems))
    for example, own_links, photo in zip(dataset.examples, links, photos, strict=True):
        if photo:  # Two sites may each have an IMG_0001.
            own_links.append(("photo", f"{example.domain}/{photo}"))
    grouped = _grouped(dict(zip(dataset.examples, links, strict=True)))
    return _with_default_groups(replace(dataset, examples=grouped, whole_groups=True), plots)


class _Lookups:
    """Finds an image's domain and groups. A side table's column hides a field of that name."""

    def __init__(self, given: Provenance, originals: Mapping[Example, Original]) -> None:
        self._originals, self._fields = originals, _field_names(originals)
        self._table = read_side_table(given.side_csv) if given.side_csv else None
        self._columns = self._table.columns if self._table else []
        self._claims = Claims()
        self._domain_parts: dict[str, list[str]] = {}
        domain_field, group_field = given.domain_field, given.group_field or self._column("group")
        if not (domain_field or given.domain_pattern):
            domain_field = self._column("domain")
        if self._table and not (domain_field or group_field):
            raise UserError(
                f"Say which columns of {self._table.path.name} to use, with --domain_field or "
                f"--group_field. Choose from: {', '.join(self._columns)}."
            )
        self.of_domain: list[Lookup] = []
        if given.domain_pattern:
            self.of_domain.append(self._by_pattern("--domain_pattern", given.domain_pattern))
        if domain_field:
            self.of_domain.append(self._by_fields("--domain_field", domain_field))
        self.of_groups: dict[str, Lookup] = {}
        if group_field:
            self.of_groups["field"] = self._by_fields("--group_field", group_field)
        if given.group_pattern:
            self.of_groups["pattern"] = self._by_pattern("--group_pattern", given.group_pattern)
        self.of_plot: Lookup | None = None
        if self._column("plot") and not self.of_groups:
            names = "site,plot" if self._column("site") else "plot"
            self.of_plot = self._by_fields("--group_field", names)

    def domain(self, example: Example) -> str:
        if not self.of_domain:
            return example.domain
        parts = [part for lookup in self.of_domain for part in lookup(example)]
        name = "_".join(parts).replace(",", "")  # A comma would divide the name in --unseen.
        if (earlier := self._domain_parts.setdefault(name, parts)) != parts:
            raise UserError(f"both {earlier} and {parts} would be the domain {name!r}; rename one")
        return name

    def links(self, example: Example) -> list[Link]:
        links = [(way, _group_name(lookup(example))) for way, lookup in self.of_groups.items()]
        own = groups.stated_group(example)
        return links if own is None else [*links, ("own", own)]

    def plot(self, example: Example) -> str | None:
        """Read a table's column of plots. Nobody asked for that, so it may have gaps."""
        with suppress(UserError):
            if self.of_plot:
                return f"plot {_group_name(self.of_plot(example))}"
        return None

    def _by_pattern(self, flag: str, pattern: str) -> Lookup:
        """Look up what a pattern's parentheses capture, or else all that it matches.

        It is searched in the original path, then in the file's name. Only if no image matches so
        is it searched in the names as they were exported.
        """
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise UserError(
                f"{flag} is a regular expression, such as '^([a-z]+)_', and '{pattern}' is not "
                f"one: {error}."
            ) from None

        def search(path: str) -> re.Match[str] | None:
            whole, in_name = compiled.search(path), compiled.search(path.rpartition("/")[2])
            # `^([^_]+)_` is meant for the name, though it also matches `june/north_` in a path.
            ran_over = whole and "/" in whole[0] and "/" not in pattern
            return (in_name or whole) if ran_over else (whole or in_name)

        # One kind of name for all, or what an export adds would cover for an original at fault.
        in_originals = any(search(original.path) for original in self._originals.values())

        def lookup(example: Example) -> list[str]:
            original = self._originals[example]
            if match := search(original.path if in_originals else original.exported):
                parts = [part.strip() for part in match.groups() or [match[0]] if part]
                if any(parts):
                    return parts
            raise UserError(f"{flag} '{pattern}' finds nothing in {original.path}")

        return lookup

    def _by_fields(self, flag: str, names: str) -> Lookup:
        readers = [self._reader(flag, name.strip()) for name in names.split(",")]
        return lambda example: [read(example) for read in readers]

    def _reader(self, flag: str, name: str) -> Callable[[Example], str]:
        if column := self._column(name):
            return lambda example: self._cell(example, column)
        if variants := columns_named(name, self._fields):
            return lambda example: _field(example, variants)
        if columns_named(name, ["domain"]):
            return lambda example: example.domain
        hint = "" if self._table else " For a column of your own table, add --side_csv FILE.csv."
        raise UserError(f"{unknown(flag, name, {'domain', *self._fields, *self._columns})}{hint}")

    def _column(self, name: str) -> str | None:
        return next(iter(columns_named(name, self._columns)), None)

    def _cell(self, example: Example, column: str) -> str:
        assert self._table
        original = self._originals[example]
        row = self._table.find(example.name, original.path)
        if row is None and original.photo:
            row = self._table.find(original.photo)
        if row is None:
            raise UserError(f"{self._table.path.name} has no row for {original.path}")
        claim(self._claims, row, original.photo or before_roboflow(example.name), example.name)
        if not row.others[column]:
            raise UserError(f"{column!r} is empty in {row.origin}")
        return row.others[column]


def _field(example: Example, variants: list[str]) -> str:
    if value := next(filter(None, map(example.fields.get, variants)), None):
        return value
    raise UserError(f"{example.name} has no {variants[0]!r}, or its boxes differ in it")


def _field_names(examples: Iterable[Example]) -> list[str]:
    return sorted({name for example in examples for name in example.fields})


def _group_name(parts: list[str]) -> str:
    return "_".join(map(name_key, parts))


def _grouped(links: Mapping[Example, Sequence[Link]]) -> list[Example]:
    """Group the images that share any link, even through others, under their first link's name."""
    names: dict[Example, str] = {}
    for unit in groups.connected(list(links), links.__getitem__):
        if firsts := [links[example][0] for example in unit if links[example]]:
            way, name = min(firsts)
            if way != "photo" or len(unit) > 1:
                names |= dict.fromkeys(unit, name)
    return [replace(e, group=names[e]) if e in names else e for e in links]


def _with_default_groups(dataset: DomainDataset, wholes: Sequence[str | None]) -> DomainDataset:
    """Give an ungrouped image the group that its reader proposes, or else its plot or photo.

    A plot or photo that makes up most of a domain, as a mosaic does, is no group: it must be
    divided, to validate on.
    """
    examples = list(dataset.examples)
    sizes = Counter(example.domain for example in examples)
    parts = Counter((e.domain, whole) for e, whole in zip(examples, wholes, strict=True))
    for at, (example, whole) in enumerate(zip(examples, wholes, strict=True)):
        group = example.fields.get(groups.DEFAULT_GROUP) or groups.sequence_of(example)
        if whole and 1 < parts[example.domain, whole] <= sizes[example.domain] / 2:
            group = group or f"{example.domain}: {whole}"
        if group:
            fields = {**example.fields, groups.DEFAULT_GROUP: group}
            own = group if example.group is None else example.group
            examples[at] = replace(example, group=own, fields=fields)
    return replace(dataset, examples=examples)


def _merge_name_variants(dataset: DomainDataset) -> DomainDataset:
    """Merge names that differ only in case, so that `Sketch` cannot leak past `--unseen sketch`."""
    domains = _renamings(example.domain for example in dataset.examples)
    classes = _renamings(name for example in dataset.examples for name in example.class_names)
    if not domains and not classes:
        return dataset

    def renamed(example: Example) -> Example:
        return replace(
            example,
            domain=domains.get(example.domain, example.domain),
            label=example.label and classes.get(example.label, example.label),
            box_labels=tuple(classes.get(name, name) for name in example.box_labels),
        )

    when_unseen: dict[str, list[Example]] = {}
    for domain, tests in dataset.when_unseen.items():
        when_unseen.setdefault(domains.get(domain, domain), []).extend(map(renamed, tests))
    problems = list(dataset.problems)
    for kind, renamings in [("domain", domains), ("class", classes)]:
        for old, new in renamings.items():
            if unicodedata.normalize("NFC", old) != new:
                problems.append(Problem("warning", "", f"the {kind} {old!r} is read as {new!r}"))
    examples = list(map(renamed, dataset.examples))
    return replace(dataset, examples=examples, when_unseen=when_unseen, problems=problems)


def _renamings(names: Iterable[str]) -> dict[str, str]:
    """Map each name that must change to its commonest variant."""
    by_use = (name for name, _ in Counter(names).most_common())
    variants = group_by(by_use, name_key).values()
    chosen = {name: unicodedata.normalize("NFC", own[0]) for own in variants for name in own}
    return {name: new for name, new in chosen.items() if new != name}


def ways_to_give_domains(name: str = "", fields: list[str] | None = None) -> str:
    """Tell a user how to give domains, with a `name` and `fields` from their own data."""
    named = f" (yours are like {name})" if name else ""
    listed = f" (yours has {', '.join(fields[:_LISTED_FIELDS])})" if fields else ""
    return (
        "Give each image's domain (its site, season or camera) in one of three ways:\n"
        f"  --domain_pattern '^([^_]+)_'               a part of its path or name{named}\n"
        f"  --domain_field site                        a field of its annotation{listed}\n"
        "  --side_csv photos.csv --domain_field site  a column of a table with a row per image"
    )


def one_domain_message(dataset: DomainDataset) -> str:
    name = originals_of(dataset.examples)[dataset.examples[0]].path
    ways = ways_to_give_domains(name, _field_names(dataset.examples))
    return f"{dataset.name} has only one domain, so none can be kept unseen. {ways}"
