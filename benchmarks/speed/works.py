"""The rows of the table."""

from dataclasses import dataclass

from benchmarks.speed import sizes
from dg_keras.backend.startup import processor_flags

PACS = f"--dataset=pacs --unseen={sizes.UNSEEN} --algo=mldg"
ENDLESS = "--steps=1000000 --set=validate_every=1000000"
DETECTION = (
    f"--config=gwhd_fcos --backbone=resnet18 --image_size={sizes.DETECTION_SIZE} "
    f"--batch_size={sizes.DETECTION_BATCH} --set=augment=flip {ENDLESS} "
    f"--set=log_every={sizes.DETECTION_STEPS} --dataset=DATA/peopleart/manifest.csv"
)
FINE_TUNING = (
    f"--config=detection --dataset=DATA/peopleart/manifest.csv {ENDLESS} --set=log_every=1"
)
DETECTORS = {"fcos": "FCOS", "faster_rcnn": "Faster R-CNN"}
NATIVE = "bf16" if "avx512_bf16" in processor_flags() else "float32"


@dataclass(frozen=True)
class Work:
    title: str
    unit: str
    per_unit: int
    peer: str
    """A module of `peers` and its argument, or else the flags of our own `train`."""
    flags: str = ""
    """Of our `train`. Without them, `ours.py` does the work."""
    precision: str = "float32"
    our_precision: str = ""
    """If it is not the peer's."""
    target: float | None = None
    turns: int = 5


def in_each_precision(key: str, *arguments: object, target: float, **keys: object) -> dict:
    """The target is for the fastest."""
    works = {key: Work(*arguments, **keys, precision=NATIVE, target=target)}
    return works | ({f"{key}_float32": Work(*arguments, **keys)} if NATIVE != "float32" else {})


def by_default_and_in_float32(key: str, *arguments: object, **keys: object) -> dict:
    """Our default is int8. The peers' int8 loses accuracy, so theirs is the fastest float."""
    default = Work(*arguments, **keys, precision=NATIVE, our_precision="int8", target=2)
    return {key: default, f"{key}_float32": Work(*arguments, **keys)}


def _features(name: str) -> tuple[str, int, str]:
    return "image", sizes.FEATURE_IMAGES[name], f"features {name}"


WORKS = {
    **by_default_and_in_float32(
        "dinov2", "Features from files, DINOv2-small", *_features("dinov2_small")
    ),
    **by_default_and_in_float32(
        "siglip", "Features from files, SigLIP", *_features("siglip_base"), turns=3
    ),
    **by_default_and_in_float32(
        *("counts", "The default detector, photos to counts"),
        *("image", sizes.PREDICTION_BATCH, "frozen predict"),
    ),
    "step": Work(
        *("A step of the default detector", "step", sizes.DEFAULT_STEPS, "frozen train"),
        "--config=detection_frozen --dataset=DATA/wheat_sample/annotations.csv --unseen=none "
        f"--set=val_fraction=0 --image_size={sizes.PREDICTION_SIZE} {ENDLESS} "
        f"--set=log_every={sizes.DEFAULT_STEPS}",
        precision=NATIVE,
        target=1.5,
    ),
    **in_each_precision(
        *("authors", "Second-order MLDG, `pacs_authors`", "step", sizes.AUTHORS_STEPS, "mldg head"),
        f"{PACS} --config=pacs_authors --set=log_every={sizes.AUTHORS_STEPS}",
        target=1.5,
        turns=3,
    ),
    "mldg": Work(
        *("Second-order MLDG through ResNet-18", "step", 1, "mldg resnet18"),
        f"{PACS} --backbone=resnet18 --set=freeze=none --batch_size={sizes.MLDG_BATCH} "
        f"{ENDLESS} --set=log_every=1",
        precision=NATIVE,
        turns=3,
    ),
    **{
        f"train_{name}": Work(
            *(f"Training, {title}", "step", sizes.DETECTION_STEPS, f"detection train_{name}"),
            f"{DETECTION} --detector={name}",
            precision=NATIVE,
            turns=3,
        )
        for name, title in DETECTORS.items()
    },
    "resnet18": Work("Features from files, ResNet-18", *_features("resnet18")),
    **{
        f"predict_{name}": Work(
            *(f"Detection from files, {title}", "image", sizes.PREDICTION_BATCH),
            f"detection predict_{name}",
            turns=3,
        )
        for name, title in DETECTORS.items()
    },
    "ada": Work("ADA on the wheat test split", "split", 1, "ada test", precision=""),
    "dp": Work(
        *("`dp`", "step", 1, f"{FINE_TUNING} --algo=erm", f"{FINE_TUNING} --algo=dp"),
        precision=NATIVE,
        turns=31,
    ),
}
