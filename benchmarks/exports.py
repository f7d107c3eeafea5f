"""Each portable file's size, accuracy and speed, beside its run's.

    python benchmarks/exports.py RUN FOLDER [--limit 24] [--split test] [--files onnx litert:int8]

Files that FOLDER lacks are exported into it; it must hold no other run's. Speed is the run's time
in TensorFlow over the file's, from an input that is ready to the outputs, for one image at a time.
They take turns on each image, so a change in the machine's load falls on all alike.
"""

import argparse
import logging
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tabulate import tabulate

import dg_keras as dg
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.prediction import Prediction
from dg_keras.export.exporting import FORMATS
from dg_keras.runs.run_data import dataset_of, split_as_configured
from dg_keras.tasks import task_named

FILES = [name + kind for name in FORMATS for kind in ("", ":float16", ":int8")]
OURS = "the run"
Model = Callable[[np.ndarray], dict[str, np.ndarray]]


def sample(run: dg.Run, split: str, limit: int | None) -> tuple[str, list[Example]]:
    dataset = dataset_of(run.config)
    examples = split_as_configured(dataset, run.config).parts[split]
    chosen = np.random.default_rng(0).permutation(len(examples))[:limit]
    return dataset.task, [examples[at] for at in sorted(chosen)]


def exported(run: dg.Run, folder: Path, file: str) -> Path:
    name, _, quantise = file.partition(":")
    path = folder / f"{quantise or 'float32'}{FORMATS[name].suffix}"
    return path if path.exists() else run.export(name, path, quantise=quantise or None)


def prediction(outputs: dict[str, np.ndarray], shape: np.ndarray, run: dg.Run) -> Prediction:
    from dg_keras.pipeline.preprocessing import to_original_pixels

    if "probabilities" in outputs:
        (chances,) = outputs["probabilities"]
        return Prediction((run.classes[chances.argmax()],), chances.max())
    (boxes,) = to_original_pixels(outputs["boxes"], shape, run.config.image_size).numpy()
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    labels = tuple(run.classes[at] for at in outputs["classes"][0, kept])
    return Prediction(labels, outputs["scores"][0, kept], boxes[kept])


def difference(ours: list[dict], theirs: list[dict]) -> str:
    key = "probabilities" if "probabilities" in ours[0] else "count"
    a, b = (np.concatenate([one[key] for one in side]) for side in (ours, theirs))
    if key == "count":
        return f"total {b.sum()}, {np.sum(a == b)} counts the same, at most {abs(a - b).max()} off"
    same = np.sum(a.argmax(1) == b.argmax(1))
    return f"{same} labels the same, probabilities within {abs(a - b).max():.1g}"


def main(arguments: list[str] | None = None) -> list[dict]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=dg.load_run)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=int, help="A seeded sample of so many images.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--files", nargs="+", default=FILES, choices=FILES)
    parser.add_argument("--threads", type=int, default=2, help="For every runtime alike.")
    options = parser.parse_args(arguments)
    run = options.run

    import tensorflow as tf

    from dg_keras.export.conversion import Conversion, converter_for
    from dg_keras.pipeline.inference_batches import image_batches

    if __name__ == "__main__":  # Within another program, it is too late.
        tf.config.threading.set_intra_op_parallelism_threads(options.threads)
    task_name, examples = sample(run, options.split, options.limit)
    task, side = task_named(task_name), run.config.image_size
    predictor = run.model.whole_predictor
    if predictor.tiling or predictor.feature_width:
        sys.exit("This takes only runs on whole images.")
    graph = tf.function(Conversion(predictor, "onnx", None).outputs, autograph=False)
    models: dict[str, Model] = {OURS: lambda x: {k: v.numpy() for k, v in graph(x).items()}}
    sizes = {OURS: 4 * run.network.count_params()}
    for file in options.files:
        contents = exported(run, options.folder, file).read_bytes()
        converter = converter_for(file.partition(":")[0])
        models[file] = converter.runner(contents, options.threads)
        sizes[file] = len(contents)

    outputs, seconds, predictions = defaultdict(list), defaultdict(list), defaultdict(dict)
    batches = image_batches(images_of(examples), predictor.fit, side, 1)
    for example, (canvas, shape) in zip(examples, batches, strict=True):
        for name, model in models.items():
            start = time.perf_counter()
            outputs[name].append(model(canvas))
            seconds[name].append(time.perf_counter() - start)
            predictions[name][example.name] = prediction(outputs[name][-1], shape, run)
            time.sleep(0.05)  # A runtime's threads spin for a moment after its turn.

    rows = []
    for name in models:
        scored = task.score_split(
            examples, predictions[name], run.classes, count_threshold=predictor.threshold
        )
        # A median, since each runtime's first call is slow.
        speed = statistics.median(np.divide(seconds[OURS], seconds[name]))
        row = {"file": name, "MB": sizes[name] / 1e6, "speed": speed, task.metric: scored["mean"]}
        rows.append({**row, "against the run": difference(outputs[OURS], outputs[name])})
    print(f"{len(examples)} images of {options.split}")
    print(tabulate(rows, "keys", "github", floatfmt=("", ".1f", ".2f", ".4f")))
    return rows


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dg_keras").setLevel(logging.INFO)
    main()
