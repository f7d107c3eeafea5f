"""From what a user calls a data set, a name or a path, to a `DomainDataset`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dg_keras import files
from dg_keras.data import joining
from dg_keras.data.box_faults import with_fitting_boxes
from dg_keras.data.checks import suspicious_names
from dg_keras.data.dataset import DOMAINS_GIVEN, DomainDataset, Problem
from dg_keras.data.domains.provenance import Provenance, with_provenance
from dg_keras.data.io import text_files
from dg_keras.data.named import domainbed, generated, gwhd, pacs, wilds
from dg_keras.data.readers import formats, own, tfds
from dg_keras.data.splits.schemes import GAP_SCHEMES, gap_scheme_named
from dg_keras.errors import UserError, unknown

NAMES = ("pacs", "gwhd", "shapes", "shapes_boxes")
LOCAL_NAMES = (*domainbed.BENCHMARKS, *wilds.SETS, "spurious")
"""Of data sets added since the first release. Unlike `NAMES`, they give way to a path so named."""
DataSource = str | Path | DomainDataset


def load_dataset(
    dataset: DataSource | Sequence[DataSource],
    data_dir: str | Path | None = None,
    split_scheme: str | None = None,
    *,
    side_csv: str | Path | None = None,
    domain_pattern: str | None = None,
    domain_field: str | None = None,
    group_pattern: str | None = None,
    group_field: str | None = None,
    download: bool = True,
    splits_as_domains: bool = False,
) -> DomainDataset:
    """Read a data set. Bad rows become its `problems`; an unreadable file raises `UserError`.

    Args:
        dataset: `pacs`, `gwhd`, `shapes`, `shapes_boxes`, `tfds:NAME`, `FILE.py:function`, or the
            path of a folder, a zip or an annotation file. A name wins over a folder so named:
            write `./pacs` for that. Or a `DomainDataset`; or a list of any of these, to join.
            `vlcs`, `office_home`, `terra_incognita`, `domain_net`, `office_caltech`, `camelyon17`
            and `iwildcam` are names too, unless the working folder has a path so named.
        data_dir: holds the named data sets; by default `$DG_KERAS_DATA`, then the cache folder.
        split_scheme: one of the data set's own schemes. Only WILDS's data sets have any, but
            `mixed-to-test` and `official_with_subsampled_test` can be drawn for all.
        side_csv: a table with a row per image, whose columns count as fields.
        domain_pattern: a regular expression that finds the domain in an image's path or name.
        domain_field: the fields, comma-separated, that give the domain.
        group_pattern: as `domain_pattern`, for the groups that no split divides.
        group_field: as `domain_field`, for those groups.
        download: whether a named data set that is absent may be fetched.
        splits_as_domains: whether folders of `split/class/image` are `domain/class/image`.
    """
    root = _absolute(data_dir or os.environ.get("DG_KERAS_DATA") or files.cache_dir())
    table = _absolute(side_csv) if side_csv else None
    provenance = Provenance(table, domain_pattern, domain_field, group_pattern, group_field)
    read_path = partial(
        formats.read_path,
        needs_domain=not provenance.may_give_domains,
        fields_in_use=_named_fields(provenance),
        splits_as_domains=splits_as_domains,
    )
    sources = (
        [dataset] if isinstance(dataset, str) or not isinstance(dataset, Sequence) else dataset
    )
    if not sources:
        raise UserError("The list of data sets is empty.")
    gap_scheme = gap_scheme_named(split_scheme)
    if split_scheme and not gap_scheme and not any(map(_has_schemes, sources)):
        listed = " + ".join(map(_described, sources))
        raise UserError(
            f"{listed} has no split schemes of its own. Leave out --split_scheme, or give one that "
            f"can be drawn for any data: {' or '.join(GAP_SCHEMES)}."
        )
    parts = []
    for source in sources:
        given = _described(source)
        loaded = _load(source, root, split_scheme, download, read_path)
        if not loaded.examples and not loaded.problems:
            raise UserError(f"{given} holds no examples.")
        parts.append(joining.GivenDataset(loaded, given))
    whole, prefixes = joining.join(parts)
    if gap_scheme and whole.split_scheme != gap_scheme:
        whole = replace(whole, split_scheme=gap_scheme, draws_scheme=True)
    whole = with_fitting_boxes(with_provenance(whole, provenance, prefixes))
    doubts = [doubt for doubt in suspicious_names(whole) if doubt not in whole.problems]
    return replace(whole, problems=_unsettled([*whole.problems, *doubts], provenance))


def is_name(source: object) -> bool:
    """Whether it stands for a named data set, and not for a path."""
    if not isinstance(source, str):
        return False
    name = source.casefold()
    return name in NAMES or (name in LOCAL_NAMES and not Path(source).exists())


def _named_fields(given: Provenance) -> list[str]:
    return f"{given.domain_field or ''},{given.group_field or ''}".split(",")


def _unsettled(problems: list[Problem], given: Provenance) -> list[Problem]:
    """A column or a table that the flags put to use holds no labels that were overlooked."""
    named = [*_named_fields(given), str(given.side_csv or "")]
    if given.may_give_domains:
        named.append(DOMAINS_GIVEN)
    keys = set(map(text_files.column_key, named)) - {""}
    return [problem for problem in problems if text_files.column_key(problem.unless) not in keys]


def _described(source: DataSource) -> str:
    if isinstance(source, DomainDataset):
        return source.name
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise UserError(f"A data set is a name, a path or a dg_keras.DomainDataset, not {kind}.")
    path = _absolute(source)
    return str(source if is_name(source) or not os.path.exists(path) else path)  # noqa: PTH110


def _has_schemes(source: DataSource) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    if is_name(source):
        return str(source).casefold() in ("gwhd", *wilds.SETS)
    return gwhd.recognises(_absolute(source)) or bool(wilds.name_of(_absolute(source)))


def _load(
    dataset: DataSource,
    data_dir: Path,
    split_scheme: str | None,
    download: bool,
    read_path: Callable[[Path], DomainDataset],
) -> DomainDataset:
    if isinstance(dataset, DomainDataset):
        return own.checked(dataset, dataset.name)
    name = dataset.casefold() if isinstance(dataset, str) else ""
    path = _absolute(dataset)
    if name == "gwhd":
        return gwhd.load(data_dir, split_scheme, download=download)
    if name in LOCAL_NAMES and is_name(dataset):
        if name in wilds.SETS:
            return wilds.load(name, data_dir, split_scheme)
        return generated.spurious() if name == "spurious" else domainbed.load(name, data_dir)
    if _has_schemes(dataset):
        if held := wilds.name_of(path):
            return wilds.read(held, path, split_scheme)
        return gwhd.read(path, split_scheme)
    if name.startswith(tfds.PREFIX):
        return tfds.load(str(dataset)[len(tfds.PREFIX) :], data_dir)
    if name == "pacs":
        return pacs.load(data_dir, download=download)
    if name == "shapes":
        return generated.shapes()
    if name == "shapes_boxes":
        return generated.shapes_boxes()
    if own.recognises(path):
        return own.read(path, data_dir)
    if not dataset or not os.path.exists(path):  # noqa: PTH110
        if name and not Path(name).suffix and len(Path(name).parts) == 1:
            choices = unknown("data set", str(dataset), [*NAMES, *LOCAL_NAMES, "tfds:NAME"])
            raise UserError(f"{choices} Or give the path of a folder, a zip or an annotation file.")
        raise UserError(f"{dataset}: no such file or folder.")
    return read_path(path)


def _absolute(path: str | Path) -> Path:
    """Links stay unresolved: images lie beside the path that the user gave."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
