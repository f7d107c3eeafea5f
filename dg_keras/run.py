"""A finished run, as Python programs use it. Opening one needs no TensorFlow."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.errors import counted
from dg_keras.export.exporting import export_model
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import BrokenImages, PredictionSummary, predict_each
from dg_keras.runs.results import Results

if TYPE_CHECKING:
    from dg_keras.assess.verdict import Assessment
    from dg_keras.networks.network import Network

log = logging.getLogger(__name__)
Location = str | Path | None


class Run:
    """A finished run, whose methods do what the commands of the same names do.

    Args:
        path: the folder that `train`, `adapt` or `combine` wrote.
        trust_code: run the Python files that the run names, though someone else trained it.
        before_model: called just before TensorFlow is first needed.

    Attributes:
        path: its folder.
        classes: the names of its classes, in the network's order.
        config: every setting, as a `Config`.
        results: its results.json.

    Example:
        >>> import dg_keras as dg
        >>> run = dg.Run(run_folder)
        >>> run.config.dataset
        'shapes'
    """

    def __init__(
        self,
        path: str | Path,
        *,
        trust_code: bool = False,
        before_model: Callable[[], None] = lambda: None,
    ) -> None:
        self.model = model = Model(path, trust_code=trust_code, before_model=before_model)
        self.path, self.classes = model.path, model.classes
        self.config, self.results = model.config, model.results
        self.latest = PredictionSummary()

    def __repr__(self) -> str:
        what = f"{self.config.algo_name} on {self.model.recorded.dataset}"
        return f"<Run {self.path}: {what}, {counted(len(self.classes), 'class', 'classes')}>"

    def _repr_html_(self) -> str:
        return self.results.as_html()

    @property
    def network(self) -> "Network":
        """The selected Keras network, a frozen backbone included. It knows no tiles or names."""
        return self.model.network_for_program()

    @property
    def copies(self) -> dict[str, str]:
        """The name of each copy's original, among the images of the latest `predict`."""
        return self.latest.copies

    @property
    def unfamiliar(self) -> int | None:
        """The number of images in the latest `predict` that were unlike the training images.

        It is None for a run that has nothing to compare them with until it is first assessed.
        """
        return self.latest.unfamiliar

    @property
    def plots(self) -> list[dict[str, Any]]:
        """The rows of FILE.plots.csv as dictionaries, after a `predict` with `plots`."""
        return self.latest.plots

    def label(self, images: Any, *, out: str | Path, **flags: Any) -> Path:
        """Write a page on which to correct the model's answers, with the most useful images first.

        Args:
            images: as `predict` takes them.
            out: the folder for label.html.
            **flags: as `dg.label` takes them, such as `marks="points"` and `threshold`.

        Returns:
            The page's path. It saves a CSV that `adapt` and `train` read as it is.

        Example:
            >>> import numpy as np
            >>> import dg_keras as dg
            >>> photos = np.random.default_rng(0).integers(0, 256, (3, 40, 60, 3), "uint8")
            >>> dg.load_run(run_folder).label(photos, out="to_correct").name
            'label.html'
        """
        from dg_keras.labelling.marking import label_with

        return label_with(self.model, images, out=out, **flags)

    def predict(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        precision: str = "auto",
        **flags: Any,
    ) -> list[Any]:
        """Label each image, or find and count its objects.

        Answers are kept in the cache as they come, so a second call costs only the images that the
        first did not reach.

        Args:
            images: a folder, a path, a text file of paths, a uint8 RGB array or a Pillow image; or
                a list of these.
            threshold: a box counts if it scores above it. By default, the run's own.
            precision: a frozen DINOv2's or SigLIP's: the run's own, `float32`, `bf16` or `int8`.
            **flags: the command's other flags. `out`, `draw`, `coco`, `side_csv`, `total_by`,
                `geojson` and `plots` ask for files. `bands`, `value_range`, `scale` and
                `training_pixel_size` say how to read the images. By default a detector finds each
                image's scale; `scale="off"` reads every photo whole, or in the run's tiles.
                `min_confidence` is the score from which a familiar image's label is accepted.
                `cluster` is a Dask scheduler's address or a `Client`, whose workers do the work.

        Returns:
            An item for each image, with its `image_name`. A classifier's has a `label` and its
            `score`, the `runner_up` and `runner_up_score`, whether it is `unfamiliar`, and with
            `min_confidence` whether it is `accepted`. A detector's has the `count`, `boxes`,
            `labels` and `scores` of its objects; the `scale` at which it was read; and `copy_of`
            if the image repeats an earlier one, and so must be left out of a sum.

        Raises:
            BrokenImages: after all the other images; it holds their `predictions`.

        Example:
            >>> import numpy as np
            >>> import dg_keras as dg
            >>> run = dg.load_run(run_folder)
            >>> (item,) = run.predict(np.zeros((40, 60, 3), "uint8"), out="found.csv")
            >>> item.label in run.classes
            True
        """
        flags |= {"threshold": threshold, "precision": precision}
        answers = self._answers(images, flags, pauses=False)
        items: list[Any] = []
        try:
            items.extend(answers)
        except BrokenImages as error:
            error.predictions = items
            raise
        finally:
            if self.unfamiliar:
                log.warning("Warning: %s", self.latest.familiarity(len(items)))
        return items

    def predict_each(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        precision: str = "auto",
        **flags: Any,
    ) -> Iterator[Any]:
        """Predict one image at a time, so that memory does not grow with the answers.

        Files are whole by the time of the last item. If you stop before that, the rows so far are
        kept, with the counts in FILE.partial.counts.csv, and nothing is totalled.

        Args:
            images, threshold, precision, **flags: as `predict` takes them.

        Example:
            >>> import numpy as np
            >>> import dg_keras as dg
            >>> frames = np.zeros((2, 40, 60, 3), "uint8")
            >>> [item.image_name for item in dg.load_run(run_folder).predict_each(frames)]
            ['0', '1']
        """
        flags |= {"threshold": threshold, "precision": precision}
        return self._answers(images, flags, pauses=True)

    def _answers(self, images: Any, flags: dict[str, Any], pauses: bool) -> Iterator[Any]:
        self.latest = PredictionSummary()  # A refused call leaves nothing of the one before.
        answers, self.latest = predict_each(self.model, images, pauses, **flags)
        return answers

    def evaluate(self, dataset: Any = None, split: str | None = None, **keys: Any) -> Results:
        """Score the model on labelled data, domain by domain.

        Args:
            dataset: as `load_dataset` takes it. By default, the run's own.
            split: the one to score. By default, all but train.
            **keys: how to read and divide the data, such as `unseen` and `domain_pattern`;
                `draw`, a folder for a gallery of truth against prediction; `scale`, as `predict`
                takes it; `match_distance`, for points; and `shifts=True`, to score changed copies
                of the validation images.

        Returns:
            The scores, in the shape of results.json.

        Example:
            >>> import dg_keras as dg
            >>> scores = dg.load_run(run_folder).evaluate(split="val")
            >>> 0 <= scores["splits"]["val"]["mean"] <= 1
            True
        """
        from dg_keras.evaluation import evaluate

        return evaluate(self.model, dataset, split, **keys)

    def assess(
        self,
        images: Any,
        *,
        out: Location = None,
        checked: Location | Sequence[str | Path] = None,
        side_csv: Location = None,
        total_by: str | Sequence[str] | None = None,
        plots: Location = None,
        margin: float | None = None,
        max_error: float | None = None,
        seed: int = 0,
        threshold: float | None = None,
        dataset: Any = None,
        neighbours: bool = False,
        bands: Any = None,
        value_range: Any = None,
        scale: float | str | None = None,
        training_pixel_size: float | None = None,
        cluster: Any = None,
    ) -> "Assessment":
        """Say whether to trust the model at a new site, and correct its totals by a hand check.

        Args:
            images: the site's, as `predict` takes them. They need no labels.
            out: a folder for the pages and the sheet to fill in. Without it, no file is written.
            checked: the CSV that check.html saved, or to_check.csv filled in; or a list of such.
            side_csv: a table with a row for each image, and columns such as site, date and plot.
            total_by: the columns of `side_csv` to total by, or names for the levels of folders.
            plots: a GIS layer of plots on a mosaic, each of which gets its corrected count.
            margin: the precision wanted of a total, such as 0.1, which sizes the hand check.
            max_error: with a classifier's `checked`, the share of accepted labels that may be
                wrong, such as 0.05. `"accept"` then has the `min_confidence` to give `predict`.
            seed: decides which images are drawn for the hand check.
            threshold: a box counts if it scores above it. By default, the run's own.
            dataset: where the run's training data is now, if it has moved and is needed.
            neighbours: show the nearest training images on the page.
            bands, value_range, scale, training_pixel_size, cluster: as `predict` takes them.

        Returns:
            The command's JSON as a dictionary, with `each_image()` for the rows of images.csv.

        Raises:
            BrokenImages: after all the other images; it holds their `assessment`.

        Example:
            >>> import numpy as np
            >>> import dg_keras as dg
            >>> night = np.random.default_rng(0).integers(0, 9, (12, 32, 32, 3), "uint8")
            >>> dg.load_run(run_folder).assess(night)["verdict"]
            'unfamiliar'
        """
        from dg_keras.assess.assessing import assess

        return assess(
            self.model,
            images,
            out=out,
            checked=checked,
            side_csv=side_csv,
            total_by=total_by,
            plots=plots,
            margin=margin,
            max_error=max_error,
            seed=seed,
            threshold=threshold,
            dataset=dataset,
            neighbours=neighbours,
            bands=bands,
            value_range=value_range,
            scale=scale,
            training_pixel_size=training_pixel_size,
            cluster=cluster,
        )

    def adapt(
        self, images: Any = None, *, out: str | Path, dataset: Any = None, **flags: Any
    ) -> Results:
        """Fit a copy of the model to a new site, and write it as a run of its own.

        A change is kept only if cross-validation on the labelled images shows a gain. A detector
        first settles the site's scale: from boxes, from counts, or from `images` alone. The new
        run predicts and exports at it.

        Args:
            images: the site's, as `predict` takes them. They need no labels.
            out: a new folder. This run is never changed.
            dataset: five or more labelled images, or a table of counts or labels of some `images`.
                A classifier learns the label `other`, for none of its classes, as a further class.
            **flags: the command's: `columns`, `new_classes`, `seed`, `score`, `bands` and
                `value_range`.

        Returns:
            The new run's results.json, with its folder under `"run"`. `"adaptation"` says what was
            kept, and holds the scores before and after.

        Example:
            >>> import dg_keras as dg
            >>> site = dg.DomainDataset(
            ...     "site", "classification", dg.load_dataset("shapes").examples[-20:]
            ... )
            >>> results = dg.load_run(run_folder).adapt(dataset=site, out="adapted", score=False)
            >>> dg.load_run(results["run"])
            <Run adapted: ...>
        """
        from dg_keras.adapt.adapting import adapt

        return adapt(self.model, images, dataset=dataset, out=out, **flags)

    def export(
        self,
        format: str = "saved_model",
        out: Location = None,
        *,
        quantise: str | None = None,
        images: Any = None,
        max_detections: int | None = None,
    ) -> Path:
        """Write a model that needs no dg_keras, and return its path.

        Args:
            format: `saved_model`; or `onnx` or `litert`, one file that needs no TensorFlow and is
                checked against the run before it is written.
            out: where to write it. By default, a place in the run's folder.
            quantise: `int8` or `float16`, to store that file's weights in fewer bits.
            images: what to check that file on, as `predict` takes them. By default, the run's data.
            max_detections: the most objects that a detector's file can count in one input.

        Example:
            >>> import dg_keras as dg
            >>> path = dg.load_run(run_folder).export(out="served")
            >>> (path / "saved_model.pb").exists()
            True
        """
        return export_model(self.model, format, out, quantise, images, max_detections)


def load_run(run_folder: str | Path, *, trust_code: bool = False) -> Run:
    """Open a finished run, to predict, evaluate, assess, adapt or export with it.

    Args:
        run_folder: the folder that `train`, `adapt` or `combine` wrote.
        trust_code: run the Python files that the run names, though someone else trained it.

    Example:
        >>> import dg_keras as dg
        >>> dg.load_run(run_folder)
        <Run ...: erm on shapes, ... classes>
    """
    return Run(run_folder, trust_code=trust_code)


def load_model(run_folder: str | Path, *, trust_code: bool = False) -> "Network":
    """Load a finished run's bare Keras network, with any frozen backbone joined to its head.

    It takes RGB images of the run's `image_size` with values 0-255, or feature vectors if the
    run's data was such. For photos, use `load_run(run_folder).predict`.

    Args:
        run_folder: the folder that `train`, `adapt` or `combine` wrote.
        trust_code: run the Python files that the run names, though someone else trained it.

    Example:
        >>> import numpy as np
        >>> import dg_keras as dg
        >>> side = dg.load_run(run_folder).config.image_size
        >>> network = dg.load_model(run_folder)
        >>> len(network(np.zeros((2, side, side, 3), "float32")))
        2
    """
    run = Run(run_folder, trust_code=trust_code)
    if run.model.whole_predictor.tiling:
        log.warning(
            "Warning: this run works in tiles, which its bare network knows nothing of. For "
            "photos, use dg_keras.load_run(...).predict."
        )
    return run.model.whole_predictor.network
