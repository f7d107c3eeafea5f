"""Terra Incognita (Beery, Van Horn and Perona, 2018) as its makers ship it, cut as by DomainBed."""

from collections import defaultdict
from pathlib import Path

from dg_keras.data.dataset import Example
from dg_keras.data.domains.groups import DEFAULT_GROUP
from dg_keras.data.readers import parsing
from dg_keras.data.readers.parsing import json_records, json_text
from dg_keras.errors import UserError

IMAGES, ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"
PARTS = ("train", "cis_val", "cis_test", "trans_val", "trans_test")
LOCATIONS = ("100", "38", "43", "46")
CLASSES = (
    *("bird", "bobcat", "cat", "coyote", "dog"),
    *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
)


def recognises(folder: Path) -> bool:
    return (folder / IMAGES).is_dir() and (folder / ANNOTATIONS).is_dir()


def examples_in(folder: Path) -> list[Example]:
    """Named and ordered as in DomainBed's folders, where an image of two species lies twice."""
    examples: dict[tuple[str, ...], Example] = {}
    for file in (folder / ANNOTATIONS / f"{part}_annotations.json" for part in PARTS):
        document = parsing.load_json(file)
        try:
            found = _examples(document, folder / IMAGES, file)
        except UserError as error:
            raise UserError(f"{file}: {error}.") from None
        examples |= {tuple(example.name.split("/")): example for example in found}
    return [examples[place] for place in sorted(examples)]


def _examples(document: parsing.Record, images: Path, file: Path) -> list[Example]:
    names = {
        json_text(each, "id"): json_text(each, "name")
        for each in json_records(document, "categories")
    }
    labels = defaultdict(set)
    for annotation in json_records(document, "annotations"):
        labels[json_text(annotation, "image_id")].add(
            names.get(json_text(annotation, "category_id"))
        )
    examples = []
    for image in json_records(document, "images"):
        if (location := json_text(image, "location")) in LOCATIONS:
            domain, name = f"location_{location}", Path(json_text(image, "file_name")).name
            sequence = str(image.get("seq_id", name))
            fields = {"sequence": sequence, DEFAULT_GROUP: f"sequence {sequence}"}
            examples += [
                Example(
                    f"{domain}/{label}/{name}",
                    domain,
                    images / name,
                    label,
                    origin=str(file),
                    fields=fields,
                )
                for label in labels[json_text(image, "id")].intersection(CLASSES)
            ]
    return examples
