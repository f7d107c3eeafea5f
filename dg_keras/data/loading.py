"""Loading a data set by its name or path, and joining several into one."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from dg_keras import files
from dg_keras.data.box_faults import with_fitting_boxes
from dg_keras.data.checks import suspicious_names
from dg_keras.data.dataset import DomainDataset, Example, Problem, name_key, with_problems
from dg_keras.data.domains.provenance import Provenance, with_provenance
from dg_keras.data.io import layout
from dg_keras.data.named import domainbed, generated, wilds
from dg_keras.data.point_faults import with_fitting_points
from dg_keras.data.readers import formats, layers, own, tfds
from dg_keras.data.readers.columns import ColumnsAbsentError, Named, parse_named
from dg_keras.data.splits.drawn_parts import GAP_SCHEMES, gap_scheme_named
from dg_keras.errors import UserError, unknown

_GENERATED = {
    "shapes": generated.shapes,
    "shapes_boxes": generated.shapes_boxes,
    "spurious": generated.spurious,
}
NAMES = (*domainbed.NAMES, *wilds.NAMES, *_GENERATED)
DataSource = str | Path | DomainDataset


def load_dataset(
    dataset: DataSource | Sequence[DataSource],
    data_dir: str | Path | None = None,
    split_scheme: str | None = None,
    *,
    columns: str | Mapping[str, str] | None = None,
    side_csv: str | Path | None = None,
    domain_pattern: str | None = None,
    domain_field: str | None = None,
    group_pattern: str | None = None,
    group_field: str | None = None,
    download: bool = True,
    splits_as_domains: bool = False,
) -> DomainDataset:
    """Read a data set, by its name or from files in any known format.

    Bad rows become its `problems`. A file that cannot be read at all raises `UserError`.

    Args:
        dataset: a name such as `pacs`, `gwhd`, `vlcs` or `shapes`; `tfds:NAME`;
            `FILE.py:function`; the path of a folder, a zip or an annotation file; a
            `DomainDataset`; or a list of these, to join. For a folder that has a data set's
            name, write `./pacs`.
        data_dir: holds the named data sets; by default `$DG_KERAS_DATA`, then the cache folder.
        split_scheme: one of the data set's own schemes. Only WILDS's data sets have any, but
            `mixed-to-test` and `official_with_subsampled_test` can be drawn for all.
        columns: those of a table or a GIS layer that have no usual name, by their roles, as in
            `{"image": "Photo", "label": "Kind"}` or `"image=Photo,label=Kind"`.
        side_csv: a table with a row per image, whose columns count as fields.
        domain_pattern: a regular expression that finds the domain in an image's path or name.
        domain_field: the fields, comma-separated, that give the domain.
        group_pattern: as `domain_pattern`, for the groups that no split divides.
        group_field: as `domain_field`, for those groups.
        download: whether a named data set that is absent may be fetched.
        splits_as_domains: whether folders of `split/class/image` are `domain/class/image`.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import dg_keras as dg
        >>> for name in ["north/rust/may_1.png", "south/healthy/june_1.png"]:
        ...     Path("leaves", name).parent.mkdir(parents=True)
        ...     Image.new("RGB", (32, 32)).save(Path("leaves", name))
        >>> leaves = dg.load_dataset("leaves")
        >>> leaves.task, leaves.domains, leaves.classes
        ('classification', ['north', 'south'], ['healthy', 'rust'])
        >>> dg.load_dataset("leaves", domain_pattern="^([a-z]+)_").domains
        ['june', 'may']
    """
    root = _absolute(data_dir or os.environ.get("DG_KERAS_DATA") or files.cache_dir())
    table = _absolute(side_csv) if side_csv else None
    provenance = Provenance(table, domain_pattern, domain_field, group_pattern, group_field)
    if isinstance(dataset, Sequence) and not isinstance(dataset, str):
        sources = list(dataset)
    else:
        sources = [dataset]
    if not sources:
        raise UserError("The list of data sets is empty.")
    given, gap_scheme = [_described(source) for source in sources], gap_scheme_named(split_scheme)
    if split_scheme and not gap_scheme and not any(map(_has_schemes, sources)):
        raise UserError(
            f"{' + '.join(given)} has no split schemes of its own. Leave out --split_scheme, or "
            f"give one that can be drawn for any data: {' or '.join(GAP_SCHEMES)}."
        )
    parts, named, unnamed = [], parse_named(columns), []
    for source, called in zip(sources, given, strict=True):
        if isinstance(source, DomainDataset):
            part = own.checked(source, source.name)
        elif is_name(source):
            part = _load_named(called, root, split_scheme, download)
        else:
            read = partial(_read, source, root, split_scheme, provenance, splits_as_domains)
            try:
                part = read(named)
            except ColumnsAbsentError:  # They may be meant for another of the data sets.
                unnamed.append(source)
                if len(unnamed) == len(sources):
                    raise
                part = read({})
        if not part.examples and not part.problems:
            raise UserError(f"{called} holds no examples.")
        parts.append(part)
    whole, prefixes = join(parts, given)
    if gap_scheme and whole.split_scheme != gap_scheme:
        whole = replace(whole, split_scheme=gap_scheme, draws_scheme=True)
    whole = with_fitting_points(with_fitting_boxes(with_provenance(whole, provenance, prefixes)))
    whole = with_problems(whole, suspicious_names(whole))
    return replace(whole, problems=provenance.unsettled(whole.problems))


def is_name(source: object) -> bool:
    """Tell a data set's name from a path. What the working folder holds makes no difference."""
    return isinstance(source, str) and source.casefold() in NAMES


def _load_named(called: str, data_dir: Path, scheme: str | None, download: bool) -> DomainDataset:
    name, hints = called.casefold(), []
    if Path(called).exists() and _absolute(".") != data_dir:
        hints = [f"{called} is the name of a data set. For the folder here, write ./{called}."]
    try:
        if name in wilds.NAMES:
            dataset = wilds.load(name, data_dir, scheme, download)
        elif name in domainbed.NAMES:
            dataset = domainbed.load(name, data_dir, download)
        else:
            dataset = _GENERATED[name]()
    except UserError as error:
        raise UserError(" ".join([*hints, str(error)])) from None
    return replace(dataset, notes=[*dataset.notes, *hints])


def _read(
    source: str | Path,
    data_dir: Path,
    scheme: str | None,
    provenance: Provenance,
    splits_as_domains: bool,
    columns: Named,
) -> DomainDataset:
    path, layer = layers.split_name(_absolute(source))
    text = source if isinstance(source, str) else ""
    if name := wilds.name_of(path):
        return wilds.read(name, path, scheme)
    if text.casefold().startswith(tfds.PREFIX):
        return tfds.load(text[len(tfds.PREFIX) :], data_dir)
    if own.recognises(path):
        return own.read(path, data_dir)
    if source and os.path.exists(path):  # noqa: PTH110
        return formats.read_path(
            path,
            needs_domain=not provenance.may_give_domains,
            fields_in_use=provenance.named_fields,
            side_table=provenance.side_csv,
            columns={**columns, "layer": layer} if layer else columns,
            splits_as_domains=splits_as_domains,
        )
    if len(Path(text).parts) == 1 and not Path(text).suffix:
        choices = unknown("data set", text, [*NAMES, "tfds:NAME"])
        raise UserError(f"{choices} Or give the path of a folder, a zip or an annotation file.")
    raise UserError(f"{source}: no such file or folder.")


def _described(source: object) -> str:
    """Give what messages call a data set: its name, or its absolute path."""
    if isinstance(source, DomainDataset):
        return source.name
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise UserError(f"A data set is a name, a path or a dg_keras.DomainDataset, not {kind}.")
    path = _absolute(source)
    exists = os.path.exists(layers.split_name(path)[0])  # noqa: PTH110
    return str(source if is_name(source) or not exists else path)


def _has_schemes(source: DataSource) -> bool:
    if isinstance(source, DomainDataset):
        return False
    if is_name(source):
        return str(source).casefold() in wilds.NAMES
    return bool(wilds.name_of(_absolute(source)))


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute. Links stay unresolved: images lie beside the path that was given."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def join(
    datasets: Sequence[DomainDataset], given: Sequence[str]
) -> tuple[DomainDataset, dict[Example, str]]:
    """Join data sets, whose absolute paths or names are `given`.

    Classes, domains and groups are matched by name, and each example gains the field `dataset`.
    The second result is the prefix that keeps each example's name distinct.
    """
    if len(datasets) == 1:
        return datasets[0], {}
    _require_joinable(datasets, given)
    paths = [Path(name) for name in given]
    names = [{e.name for e in chain(d.examples, *d.when_unseen.values())} for d in datasets]
    clash = len(set().union(*names)) < sum(map(len, names))
    titles = _titles(datasets, paths)
    parts = [
        _titled(dataset, title, prefix=f"{title}/" if clash else "")
        for dataset, title in zip(_with_named_splits(datasets, paths), titles, strict=True)
    ]
    notes = [note for part in parts for note in part.notes]
    if clash:
        notes.append("The data sets share image names, so each starts with its data set's name.")
    has_splits = any(part.has_splits for part in parts)
    for part in parts:
        if has_splits and not any(example.split for example in part.examples):
            notes.append(f"{part.name} brings no splits, so without --unseen all of it trains.")
    whole = DomainDataset(
        name="+".join(title.replace("/", "_") for title in titles),
        task=parts[0].task,
        examples=[example for part in parts for example in part.examples],
        problems=[*(p for part in parts for p in part.problems), *_unmatched_classes(parts)],
        notes=notes,
        split_scheme=next((part.split_scheme for part in parts if part.split_scheme), None),
        splits_per_domain=not has_splits and any(part.splits_per_domain for part in parts),
        when_unseen=_when_unseen(parts),
        whole_groups=any(part.whole_groups for part in parts),
        draws_scheme=any(part.draws_scheme for part in parts),
    )
    return whole, {e: f"{part.name}/" for part in parts for e in part.examples if clash}


def _require_joinable(datasets: Sequence[DomainDataset], given: Sequence[str]) -> None:
    described = [
        (name, _kind(dataset), set(map(_image, dataset.examples)))
        for name, dataset in zip(given, datasets, strict=True)
        if dataset.examples  # If its rows are all malformed, its problems say so.
    ]
    for (one, kind, images), (other, other_kind, other_images) in combinations(described, 2):
        if kind != other_kind:
            raise UserError(f"{one} ({kind}) and {other} ({other_kind}) cannot be joined.")
        if images == other_images:
            raise UserError(f"{one} and {other} hold the same images. Give it once.")


def _kind(dataset: DomainDataset) -> str:
    source = dataset.examples[0].source
    inputs = f"{source.size} features" if isinstance(source, np.ndarray) else "images"
    return f"{'points' if dataset.has_points else dataset.task}, on {inputs}"


def _image(example: Example) -> Hashable:
    source = example.source
    if isinstance(source, np.ndarray):
        return source.tobytes()
    return os.path.realpath(source) if isinstance(source, Path) else source


def _with_named_splits(
    datasets: Sequence[DomainDataset], paths: Sequence[Path]
) -> Sequence[DomainDataset]:
    """Take `train.csv` and `test.csv`, or the folders `train` and `valid`, for those splits."""
    splits = [layout.named_by_file(path, path.parent.parent)[1] for path in paths]
    if not all(splits) or not all(map(Path.is_absolute, paths)) or len(set(splits)) == 1:
        return datasets
    shared = Path(os.path.commonpath(paths)).name
    named = []
    for dataset, split in zip(datasets, splits, strict=True):
        misnamed = [domain for domain in dataset.domains if layout.split_of([domain]) == split]
        examples = [
            replace(e, split=e.split or split, domain=shared if e.domain in misnamed else e.domain)
            for e in dataset.examples
        ]
        named.append(replace(dataset, examples=examples))
    return named


def _titles(datasets: Sequence[DomainDataset], paths: Sequence[Path]) -> list[str]:
    """Give the data sets' names or, where two agree, as much of their paths' ends as differs."""
    choices = [[dataset.name for dataset in datasets]]
    parts = [path.as_posix().strip("/").split("/") for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        choices.append(["/".join(path[-length:]) for path in parts])
    numbered = [f"{name}_{number}" for number, name in enumerate(choices[0], start=1)]
    return next((titles for titles in choices if len(set(titles)) == len(paths)), numbered)


def _titled(dataset: DomainDataset, title: str, prefix: str) -> DomainDataset:
    def marked(examples: Sequence[Example]) -> list[Example]:
        return [
            replace(e, name=prefix + e.name, fields={"dataset": title, **e.fields})
            for e in examples
        ]

    when_unseen = {domain: marked(tests) for domain, tests in dataset.when_unseen.items()}
    return replace(dataset, name=title, examples=marked(dataset.examples), when_unseen=when_unseen)


def _when_unseen(datasets: Sequence[DomainDataset]) -> dict[str, list[Example]]:
    """Add to the test set that one data set keeps for a domain the others' images of it."""
    domains = {name_key(domain): domain for d in datasets for domain in d.when_unseen}
    tests: dict[str, list[Example]] = defaultdict(list)
    for dataset in datasets:
        rest = (e for e in dataset.examples if e.domain not in dataset.when_unseen)
        for example in chain(*dataset.when_unseen.values(), rest):
            if domain := domains.get(name_key(example.domain)):
                tests[domain].append(example)
    return dict(tests)


def _unmatched_classes(datasets: Sequence[DomainDataset]) -> Iterator[Problem]:
    """Report a data set that shares no class with the others."""
    labelled = [dataset for dataset in datasets if dataset.classes]
    for one in labelled:
        others = [name for other in labelled if other is not one for name in other.classes]
        if others and set(map(name_key, one.classes)).isdisjoint(map(name_key, others)):
            message = (
                f"classes are matched by name, and {one.name} (with {one.classes[0]!r}) shares "
                f"none with the other data (with {others[0]!r}). Give the same class the same "
                "name; if they do all differ, list the images in one annotation file"
            )
            # A classifier may gain classes from each. A detector would learn to miss the others'.
            has_boxes = any(example.box_labels for example in one.examples)
            unnamed = any(all(map(str.isdecimal, names)) for names in (one.classes, others))
            yield Problem("error" if unnamed or has_boxes else "warning", "", message)
            return
