"""A finished run, as Python programs use it. Opening one needs no TensorFlow."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.config import trust
from dg_keras.predict.model import Location, Model
from dg_keras.predict.predicting import BrokenImages
from dg_keras.predict.reading import ReadingOptions
from dg_keras.runs.results import Results

if TYPE_CHECKING:
    from dg_keras.assess.assessing import Assessment
    from dg_keras.networks.network import Network

log = logging.getLogger(__name__)


class Run(Model):
    """A finished run. Each of its methods does what the command of that name does.

    Attributes:
        path: its folder.
        classes: the names of its classes, in the network's order.
        config: every setting, as a `Config`.
        results: its results.json.
        unfamiliar: how many images of the latest `predict` were unlike the training images; None
            if the run has nothing to compare them with until it is first assessed.
        plots: the rows of FILE.plots.csv as dictionaries, after a `predict` with `plots`.
    """

    def assess(
        self,
        images: Any,
        *,
        out: Location = None,
        checked: Location = None,
        side_csv: Location = None,
        total_by: str | Sequence[str] | None = None,
        margin: float | None = None,
        seed: int = 0,
        threshold: float | None = None,
        dataset: Any = None,
        neighbours: bool = False,
        bands: Any = None,
        value_range: Any = None,
        scale: float | str | None = None,
        training_pixel_size: float | None = None,
    ) -> "Assessment":
        """Whether to trust the model on `images`, which are given as to `predict`.

        The other arguments are the command's flags. Without `out`, no file is written.

        Returns:
            The command's JSON as a dictionary, with `each_image()` for the rows of images.csv.

        Raises:
            BrokenImages: after all the others have been assessed; it holds their `assessment`.
        """
        from dg_keras.assess.assessing import assess, assessment_page

        with trust.granted(self.trust_code):
            nearest_to = self.neighbour_finder(dataset) if neighbours else None
            assessment = assess(
                self,
                images,
                reading=ReadingOptions(bands, value_range, scale, training_pixel_size),
                out=out,
                threshold=threshold,
                dataset=dataset,
                page_of=partial(assessment_page, run=self.path, site=images, nearest_to=nearest_to),
                checked=checked,
                side_csv=side_csv,
                total_by=total_by,
                margin=margin,
                seed=seed,
            )
        if assessment["broken"]:
            error = BrokenImages.naming(assessment["broken"])
            error.assessment = assessment
            raise error
        return assessment

    def adapt(
        self, images: Any = None, *, out: str | Path, dataset: Any = None, **flags: Any
    ) -> Results:
        """Fit a copy of the model to a new site, and write it to `out` as a run of its own.

        Args:
            images: the site's, as `predict` takes them. They need no labels.
            dataset: five or more labelled images, or a table of counts or labels of some `images`.
            **flags: `seed`, `score`, `bands` and `value_range`, as the command has them.

        Returns:
            The new run's results.json, with its folder under `"run"`. `"adaptation"` says what was
            kept, and holds the scores before and after.
        """
        from dg_keras.adapt.adapting import adapt

        with trust.granted(self.trust_code):
            return adapt(self, images, dataset=dataset, out=out, **flags)


def load_run(run_folder: str | Path, *, trust_code: bool = False) -> Run:
    """Open a finished run, to predict, assess, adapt, evaluate or export with it.

    `trust_code` runs the Python files that the run names, though you did not train it here.
    """
    return Run(run_folder, trust_code=trust_code)


def load_model(run_folder: str | Path, *, trust_code: bool = False) -> "Network":
    """A finished run's selected network, whole: a frozen backbone is joined to its head.

    It takes RGB images of the run's `image_size` with values 0-255, or feature vectors if the
    run's data was such. For photos, use `load_run(run_folder).predict`. `trust_code` is as in
    `load_run`.
    """
    run = Run(run_folder, trust_code=trust_code)
    if run.config.tile:
        log.warning(
            "Warning: this run works in tiles, which its bare network knows nothing of. For "
            "photos, use dg_keras.load_run(...).predict."
        )
    return run.network
