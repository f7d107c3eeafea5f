"""PACS (Li, Yang, Song and Hospedales, 2017): seven classes in four styles of depiction."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath

from dg_keras.data.dataset import DomainDataset, Problem
from dg_keras.data.io import archives
from dg_keras.data.named import downloads
from dg_keras.data.readers import folders, hdf5_features

DOMAINS, CLASSES = hdf5_features.PACS_DOMAINS, hdf5_features.PACS_CLASSES
IMAGE_COUNT = 9991
REMOTE = downloads.HubFile(
    "https://huggingface.co/datasets/flwrlabs/pacs/resolve/"
    "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet",
    size=191_395_900,
    algorithm="sha256",
    checksum="4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
)


def load(data_dir: Path, *, download: bool) -> DomainDataset:
    candidates = [data_dir / "pacs", data_dir / "PACS"]  # DomainBed writes it in capitals.
    folder = next(filter(downloads.is_installed, candidates), candidates[0])
    contents = "PACS as domain/class/image (such as sketch/dog/5281.png)"
    downloads.install(REMOTE, folder, _unpack, download, contents)
    dataset = replace(folders.read(folder), name="pacs")
    if len(dataset) == IMAGE_COUNT:
        return dataset
    message = f"holds {len(dataset):,} images, where PACS has {IMAGE_COUNT:,}"
    return replace(dataset, problems=[*dataset.problems, Problem("warning", str(folder), message)])


def _unpack(parquet: Path, folder: Path) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(parquet) as table:
        for batch in table.iter_batches(batch_size=256):
            for row in batch.to_pylist():
                name = PureWindowsPath(row["image"]["path"]).name
                member = f"{row['domain']}/{CLASSES[row['label']]}/{name}"
                target = archives.path_inside(folder, member)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("xb") as file:  # "x": a repeated name must not lose an image.
                    file.write(row["image"]["bytes"])
