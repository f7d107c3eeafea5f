"""From what a user calls a data set, a name or a path, to a `DomainDataset`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras import files
from dg_keras.data.box_faults import with_fitting_boxes
from dg_keras.data.checks import suspicious_names
from dg_keras.data.dataset import DomainDataset, with_problems
from dg_keras.data.domains.provenance import Provenance, with_provenance
from dg_keras.data.joining import join
from dg_keras.data.named import domainbed, generated, wilds
from dg_keras.data.readers import formats, own, tfds
from dg_keras.data.splits.schemes import GAP_SCHEMES, gap_scheme_named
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
    parts = []
    for source, called in zip(sources, given, strict=True):
        if isinstance(source, DomainDataset):
            part = own.checked(source, source.name)
        elif is_name(source):
            part = _load_named(called, root, split_scheme, download)
        else:
            part = _read(source, root, split_scheme, provenance, splits_as_domains)
        if not part.examples and not part.problems:
            raise UserError(f"{called} holds no examples.")
        parts.append(part)
    whole, prefixes = join(parts, given)
    if gap_scheme and whole.split_scheme != gap_scheme:
        whole = replace(whole, split_scheme=gap_scheme, draws_scheme=True)
    whole = with_fitting_boxes(with_provenance(whole, provenance, prefixes))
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
) -> DomainDataset:
    path, text = _absolute(source), source if isinstance(source, str) else ""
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
    return str(source if is_name(source) or not os.path.exists(path) else path)  # noqa: PTH110


def _has_schemes(source: DataSource) -> bool:
    if isinstance(source, DomainDataset):
        return False
    if is_name(source):
        return str(source).casefold() in wilds.NAMES
    return bool(wilds.name_of(_absolute(source)))


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute. Links stay unresolved: images lie beside the path that was given."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
