"""The benchmarks that are a folder for each domain, as DomainBed or their makers leave them.

PACS (Li, Yang, Song and Hospedales, 2017) is downloaded, and users fetch the others. Of those, only
Office-Caltech has been read from the real files; the rest are tested on copies of their layouts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from dg_keras.data.dataset import DomainDataset, Example, Problem, classes_of, domains_of, images_of
from dg_keras.data.domains.groups import DEFAULT_GROUP
from dg_keras.data.io import archives, image_facts, layout, text_files, walking
from dg_keras.data.named import downloads
from dg_keras.data.named.downloads import count_warnings, plain_name
from dg_keras.data.readers import folders
from dg_keras.data.readers.hdf5_features import PACS_CLASSES
from dg_keras.data.readers.parsing import json_records, json_text, load_json
from dg_keras.errors import UserError

PACS_ARCHIVE = downloads.HubFile(
    "https://huggingface.co/datasets/flwrlabs/pacs/resolve/"
    "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet",
    size=191_395_900,
    algorithm="sha256",
    checksum="4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
)
_SCRIPT = "DomainBed's download script (github.com/facebookresearch/DomainBed)"
_CUT_SHORT = re.compile("cut short|truncated")
_DUPLICATES = "domain_net_duplicates.txt"
_VLCS_CLASSES = dict(zip("01234", ("bird", "car", "chair", "dog", "person"), strict=True))
# Terra Incognita (Beery, Van Horn and Perona, 2018) as it is shipped, and what DomainBed keeps.
TERRA_IMAGES, TERRA_ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"
TERRA_PARTS = ("train", "cis_val", "cis_test", "trans_val", "trans_test")
_TERRA_CLASSES = (
    "bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel",
)  # fmt: skip


@dataclass(frozen=True)
class Benchmark:
    """What a whole copy of a benchmark holds, and where users get it."""

    title: str
    counts: Mapping[str, int]
    """The number of images in each domain, under DomainBed's name for its folder."""
    classes: int
    source: str
    folders: Sequence[str] = ()  # Other names of its folder.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other names of the domains' folders.
    papers_counts: Mapping[str, int] | None = None
    """The counts in DomainBed's paper, where the download has others."""

    def domains_in(self, folder: Path) -> dict[str, Path]:
        names = {plain_name(name): name for name in self.counts} | dict(self.aliases)
        found: dict[str, Path] = {}
        for place in walking.folders_in(folder):
            domain = names.get(plain_name(place.name))
            if domain and found.setdefault(domain, place) != place:
                raise UserError(f"{found[domain]} and {place} are both {domain}. Move one away.")
        return dict(sorted(found.items()))


BENCHMARKS = {
    "vlcs": Benchmark(
        "VLCS",
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        _SCRIPT,
        aliases={"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"},
    ),
    "office_home": Benchmark(
        "Office-Home",
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        65,
        f"hemanthdv.org/OfficeHome-Dataset, or {_SCRIPT}",
        ["OfficeHomeDataset_10072016"],
    ),
    "terra_incognita": Benchmark(
        "Terra Incognita",
        {"location_100": 4741, "location_38": 9736, "location_43": 3970, "location_46": 5883},
        10,
        f"lila.science/datasets/caltech-camera-traps (the ECCV 2018 files), or {_SCRIPT}",
        papers_counts={"location_100": 4879, "location_38": 9767}
        | {"location_43": 4020, "location_46": 6122},
    ),
    "domain_net": Benchmark(
        "DomainNet",
        {"clipart": 48_129, "infograph": 51_605, "painting": 72_266}
        | {"quickdraw": 172_500, "real": 172_947, "sketch": 69_128},
        345,
        f"ai.bu.edu/M3SDA, or {_SCRIPT}",
    ),
    "office_caltech": Benchmark(
        "Office-Caltech",
        {"amazon": 958, "caltech": 1123, "dslr": 157, "webcam": 295},
        10,
        "Office-31 and Caltech-256, keeping the ten classes that they share",
        ["office_caltech_10"],
        {"caltech10": "caltech"},
    ),
}
NAMES = ("pacs", *BENCHMARKS)


def load(name: str, data_dir: Path, download: bool) -> DomainDataset:
    """Read a benchmark from under `data_dir`, and warn if the copy is not the usual one."""
    if name == "pacs":
        return _load_pacs(data_dir, download)
    benchmark = BENCHMARKS[name]

    def is_uncut(folder: Path) -> bool:
        has_parts = (folder / TERRA_IMAGES).is_dir() and (folder / TERRA_ANNOTATIONS).is_dir()
        return name == "terra_incognita" and has_parts

    def holds_it(folder: Path) -> bool:  # One domain is no sign: many sets have a `sketch`.
        return is_uncut(folder) or len(benchmark.domains_in(folder)) > 1

    missing = (
        f"{benchmark.title} is not in {data_dir}, and is not downloaded for you. Get it from "
        f"{benchmark.source}. It holds {', '.join(benchmark.counts)}."
    )
    folder = downloads.find_copy(data_dir, [name, *benchmark.folders], holds_it, missing)
    problems: list[Problem] = []
    if is_uncut(folder):
        examples = _terra_examples(folder)
    else:
        labels = _VLCS_CLASSES if name == "vlcs" else {}
        examples = _examples(benchmark.domains_in(folder), labels, problems)
    if not examples and not problems:
        raise UserError(f"{folder} holds none of {benchmark.title}'s images. Unpack it again.")
    hint, notes = "", []
    if name == "domain_net":
        before = len(examples)
        examples = _without_duplicates(examples, folder)
        if dropped := before - len(examples):
            notes.append(f"{dropped:,} images are left out, as in DomainNet's cleaned version.")
        if len(examples) > sum(benchmark.counts.values()):
            hint = (
                "To leave out the duplicates, put its makers' lists, such as real_train.txt, or "
                f"DomainBed's {_DUPLICATES} beside the domains"
            )
    domains = [example.domain for example in examples]
    if Counter(domains) != benchmark.papers_counts:
        problems += count_warnings(folder, benchmark.title, domains, benchmark.counts, hint)
    if (classes := len(classes_of(examples))) != benchmark.classes:
        message = f"holds {classes} classes, where {benchmark.title} has {benchmark.classes}"
        problems.append(Problem("warning", str(folder), message))
    if name == "vlcs":
        examples = _without_cut_short(examples, problems)
    return DomainDataset(name, "classification", examples, problems, notes)


def _examples(
    domains: Mapping[str, Path], labels: Mapping[str, str], problems: list[Problem]
) -> list[Example]:
    """Read the domains' folders. A domain's own splits are pooled, as DomainBed has them."""
    examples = []
    for domain, root in domains.items():
        repeats_others = "full" if (root / "train").is_dir() else None
        for path in walking.image_files(root):
            place = layout.folders_of(path, root)
            if not place or layout.own_folders([f for f in place[:-1] if f != "full"]):
                message = "this image is not at domain/class/image; move it there, or out"
                problems.append(Problem("error", str(path), message))
            elif len(place) == 1 or place[0] != repeats_others:
                name = layout.image_name("/".join([domain, *place, path.name]))
                label = labels.get(place[-1], place[-1])
                examples.append(Example(name, domain, path, label, origin=str(path)))
    return examples


def _without_duplicates(examples: list[Example], folder: Path) -> list[Example]:
    """Drop DomainNet's duplicates, which its makers' lists omit and DomainBed deletes."""
    present = {example.name for example in examples}
    listed: dict[str, set[str]] = defaultdict(set)
    for domain in domains_of(examples):
        lists = [folder / f"{domain}_{split}.txt" for split in ("train", "test")]
        for file in lists if all(map(Path.is_file, lists)) else []:
            names = _names_in(file)
            if present.isdisjoint(names):  # Its whole split would pass for duplicates.
                raise UserError(
                    f"{file} names none of the images beside it. Each line should begin with "
                    "domain/class/image and a space. Get the list again, or move it away."
                )
            listed[domain] |= names
    repeated = _names_in(folder / _DUPLICATES) if (folder / _DUPLICATES).is_file() else set()
    kept = [e for e in examples if e.domain not in listed or e.name in listed[e.domain]]
    return [example for example in kept if example.name not in repeated]


def _names_in(file: Path) -> set[str]:
    """Read a list whose lines are each a path, and perhaps its class's number."""
    lines = map(str.split, text_files.read_text(file).splitlines())
    return {layout.image_name(words[0]) for words in lines if words}


def _without_cut_short(examples: list[Example], problems: list[Problem]) -> list[Example]:
    """Drop JPEGs that end early, as one of VLCS's does. DomainBed has Pillow pad it."""
    facts = image_facts.decode_all(images_of(examples))
    cut = {str(file) for file, found in facts.items() if _CUT_SHORT.search(found.error or "")}
    problems += [Problem("warning", file, "is cut short, and left out") for file in sorted(cut)]
    return [example for example in examples if str(example.source) not in cut]


def _terra_examples(folder: Path) -> list[Example]:
    """Name and order Terra Incognita's images as DomainBed does: once for each species shown."""
    found: dict[str, Example] = {}
    for part in TERRA_PARTS:
        file = folder / TERRA_ANNOTATIONS / f"{part}_annotations.json"
        document = load_json(file)
        try:
            categories, labels = json_records(document, "categories"), defaultdict(set)
            names = {json_text(each, "id"): json_text(each, "name") for each in categories}
            for each in json_records(document, "annotations"):
                labels[json_text(each, "image_id")].add(names.get(json_text(each, "category_id")))
            for image in json_records(document, "images"):
                domain = f"location_{json_text(image, 'location')}"
                if domain not in BENCHMARKS["terra_incognita"].counts:
                    continue
                source = folder / TERRA_IMAGES / Path(json_text(image, "file_name")).name
                sequence, origin = str(image.get("seq_id", source.name)), str(file)
                fields = {"sequence": sequence, DEFAULT_GROUP: f"sequence {sequence}"}
                for label in labels[json_text(image, "id")].intersection(_TERRA_CLASSES):
                    name = f"{domain}/{label}/{source.name}"
                    found[name] = Example(name, domain, source, label, origin=origin, fields=fields)
        except UserError as error:
            raise UserError(f"{file}: {error}.") from None
    return sorted(found.values(), key=lambda example: example.name.split("/"))


def _load_pacs(data_dir: Path, download: bool) -> DomainDataset:
    candidates = [data_dir / "pacs", data_dir / "PACS"]  # DomainBed writes it in capitals.
    folder = next(filter(downloads.is_installed, candidates), candidates[0])
    contents = "PACS as domain/class/image (such as sketch/dog/5281.png)"
    downloads.install(PACS_ARCHIVE, folder, _unpack_pacs, download, contents)
    dataset = folders.read(folder)
    message = f"holds {len(dataset):,} images, where PACS has 9,991"
    warnings = [] if len(dataset) == 9991 else [Problem("warning", str(folder), message)]
    return replace(dataset, name="pacs", problems=[*dataset.problems, *warnings])


def _unpack_pacs(parquet: Path, folder: Path) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(parquet) as table:
        for batch in table.iter_batches(batch_size=256):
            for row in batch.to_pylist():
                name = PureWindowsPath(row["image"]["path"]).name
                member = f"{row['domain']}/{PACS_CLASSES[row['label']]}/{name}"
                target = archives.path_inside(folder, member)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("xb") as file:  # "x": a repeated name must not lose an image.
                    file.write(row["image"]["bytes"])
