"""Domains and groups from what a user has: names, fields of the annotation, or a side CSV."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.domains import groups, lookups
from dg_keras.data.domains.originals import Original, originals_of
from dg_keras.data.domains.side_table import read_side_table
from dg_keras.data.domains.spellings import spelling_key, unify_spellings
from dg_keras.errors import UserError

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
        return _with_default_groups(unify_spellings(dataset), shown)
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
            found = [(way, "_".join(map(spelling_key, of(example)))) for way, of in of_groups]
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
    dataset = unify_spellings(
        replace(dataset, examples=examples, problems=[*dataset.problems, *problems])
    )
    for example, own, photo in zip(dataset.examples, links, photos, strict=True):
        if photo:  # Two sites may each have an IMG_0001.
            own.append(("photo", f"{example.domain}/{photo}"))
    grouped = _grouped(dict(zip(dataset.examples, links, strict=True)))
    return _with_default_groups(replace(dataset, examples=grouped, whole_groups=True), plots)


def _lookups(
    given: Provenance, originals: Mapping[Example, Original]
) -> tuple[list[lookups.Lookup], list[tuple[str, lookups.Lookup]], lookups.Lookup | None]:
    """The parts of a domain's name, each source of groups, and a column of plots left unused."""
    table = read_side_table(given.side_csv) if given.side_csv else None
    fields = lookups.Fields(originals, table)
    domain_field = given.domain_field or (None if given.domain_pattern else fields.column("domain"))
    group_field = given.group_field or fields.column("group")
    if table and not (domain_field or group_field):
        raise UserError(
            f"Say which columns of {table.path.name} to use, with --domain_field or "
            f"--group_field. Choose from: {', '.join(table.columns)}."
        )
    of_domain, of_groups, of_plot = [], [], None
    if given.domain_pattern:
        of_domain.append(lookups.by_pattern("domain_pattern", given.domain_pattern, originals))
    if domain_field:
        of_domain.append(fields.lookup("domain_field", domain_field))
    if group_field:
        of_groups.append(("field", fields.lookup("group_field", group_field)))
    if pattern := given.group_pattern:
        of_groups.append(("pattern", lookups.by_pattern("group_pattern", pattern, originals)))
    if not of_groups and (plot := fields.column("plot")):
        names = ",".join(filter(None, [fields.column("site"), plot]))
        of_plot = fields.lookup("group_field", names)
    return of_domain, of_groups, of_plot


def _plot_of(example: Example, lookup: lookups.Lookup) -> str | None:
    with suppress(UserError):  # Nobody asked for the column, so it may have gaps.
        return "plot " + "_".join(map(spelling_key, lookup(example)))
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
