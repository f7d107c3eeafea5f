"""What the rest of the package may ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.metrics.pairing import pair_predictions
from dg_keras.metrics.scoring import ExampleScores, by_domain
from dg_keras.runs.results import stored_names, with_stored_names, write_image_scores
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.predictions_csv import prediction_rows

Thresholds = float | Mapping[str, float]
"""The score above which a box counts: for every image, or by its domain."""


class Task(ABC):
    """Classification or detection. The data chooses it, once."""

    name: ClassVar[str]
    metric: ClassVar[str]
    """The metric that `judge` gives each image."""
    number_columns: ClassVar[tuple[str, ...]]
    """The columns of a predictions file that follow the image's name and the label."""
    counts_objects: ClassVar[bool]
    """True if the answer for an image is a count, and false if it is a label."""

    def configured(self, config: Config) -> "Task":
        """Give the task as a run with this config scores it."""
        return self

    # Its settings and its networks.

    @property
    @abstractmethod
    def models(self) -> ModuleType:
        """`classifier_models` or `detector_models`, which offer the same names, with TensorFlow."""

    def default_preset(self, own: Config) -> str:
        """Name the preset for a user's own data, given the keys that they have set."""
        return self.name

    @abstractmethod
    def require_suitable(self, config: Config, dataset: DomainDataset) -> None:
        """Refuse the settings that this task cannot use."""

    @abstractmethod
    def inherited(self, earlier: Config, folder: RunFolder) -> dict[str, Any]:
        """Return the keys that make a new run's network fit that of the run in `folder`."""

    def caches_backbone(self, config: Config) -> bool:
        """Tell whether the backbone's features are computed once, so that only a head trains."""
        return False

    def uses_backbone(self, config: Config) -> bool:
        """Tell whether the network is built on the `backbone` that the config names."""
        return True

    def shows_stages(self, config: Config) -> bool:
        """Tell whether a method can read the output of each of the backbone's stages."""
        return True

    def network_code(self, config: Config) -> Path | None:
        """Return the user's file that defines the network, which its model needs to open."""
        return None

    def stored_code(self, folder: RunFolder) -> str | None:
        """Name the user's class that a run's model needs, in the run's own copy of its file."""
        return None

    # What it takes from the training data.

    def for_marks(self, own: Config, dataset: DomainDataset) -> dict[str, Any]:
        """Give the keys that replace a preset's for this kind of label, beside a user's `own`."""
        return {}

    def sizes(self, config: Config, sources: Sequence[Example]) -> dict[str, Any]:
        """Work out what the labels of training and validation leave open of the objects' size."""
        return {}

    def least_image_size(self, config: Config, train: Sequence[Example], facts: Facts) -> float:
        """Return the size that `image_size: auto` enlarges smaller images to."""
        return 0

    @abstractmethod
    def settled(self, config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
        """Work out the config keys that depend on the training data."""

    def epoch(self, config: Config, train: list[Example], facts: Facts) -> list[Example]:
        """List the examples of one pass over `train`."""
        return train

    def recorded(self, config: Config, train: Sequence[Example]) -> dict[str, Any]:
        """Return the task's own fields of a run's `Recorded`."""
        return {}

    # Its metrics.

    @abstractmethod
    def judge(
        self,
        examples: Sequence[Example],
        answers: Sequence[Prediction],
        classes: Sequence[str],
        with_ap: bool,
        count_threshold: Thresholds,
    ) -> ExampleScores:
        """Score each example's answer. `answers` are in the order of `examples`."""

    def judgement(
        self,
        examples: Sequence[Example],
        predictions: Mapping[str, Prediction],
        classes: Sequence[str],
        *,
        with_ap: bool = True,
        count_threshold: Thresholds = DEFAULT_THRESHOLD,
    ) -> ExampleScores:
        """Score predictions that go by image name. A missing one scores as an empty one."""
        answers, known = pair_predictions(examples, predictions, classes)
        return self.judge(examples, answers, known, with_ap, count_threshold)

    def score_split(self, examples: Sequence[Example], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Make a split's entry in `results.json`, from the arguments of `judgement`."""
        return by_domain(examples, self.judgement(examples, *args, **kwargs))

    def scoring(self) -> dict[str, Any]:
        """Give the keys of results.json that say how answers were matched with labels."""
        return {}

    @abstractmethod
    def counting(self, threshold: float | None) -> dict[str, Any]:
        """Check a counting threshold that the user may have given, and word it for the results."""

    # Its rows in a predictions file.

    @abstractmethod
    def read_predictions(self, path: Path) -> dict[str, Prediction]:
        """Read each image's prediction. One `UserError` names all the bad rows."""

    def write_predictions(self, path: Path, predictions: Iterable[tuple[str, Prediction]]) -> None:
        with prediction_rows(path, self.number_columns) as write:
            for name, prediction in predictions:
                write(name, prediction)

    def store_split(
        self,
        folder: RunFolder,
        split: str,
        dataset: DomainDataset,
        examples: Sequence[Example],
        found: Mapping[str, Prediction],
        count_threshold: Thresholds,
    ) -> dict[str, Any]:
        """Write a split's predictions and scores into a run, and give its entry in the results."""
        names = stored_names(dataset)
        named = ((names.get(name, name), prediction) for name, prediction in found.items())
        self.write_predictions(folder.predictions / f"{split}.csv", named)
        judged = self.judgement(examples, found, dataset.classes, count_threshold=count_threshold)
        write_image_scores(folder, split, with_stored_names(examples, dataset), judged)
        return by_domain(examples, judged)

    def stored_predictions(
        self, folder: RunFolder, split: str, dataset: DomainDataset
    ) -> dict[str, Prediction]:
        """Read what `store_split` wrote, by the names that the images have in `dataset`."""
        names = {stored: name for name, stored in stored_names(dataset).items()}
        said = self.read_predictions(folder.predictions / f"{split}.csv")
        return {names.get(stored, stored): prediction for stored, prediction in said.items()}
