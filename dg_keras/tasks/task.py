"""What the rest of the package may ask of a task."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.metrics.pairing import pair_predictions
from dg_keras.metrics.scoring import ExampleScores, by_domain
from dg_keras.pages.attempts import Mistakes
from dg_keras.runs.image_scores import stored_names, with_stored_names, write_image_scores
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.output_files import OutputFiles
from dg_keras.tasks.predictions_csv import prediction_rows

if TYPE_CHECKING:
    from dg_keras.tasks.models import Models


class Task(ABC):
    """Chosen once, by the data. The half that needs TensorFlow is under `models`."""

    name: ClassVar[str]
    metric: ClassVar[str]
    """What `judge` gives each image. `results.metric_for` says what leads a data set's scores."""
    number_columns: ClassVar[tuple[str, ...]]
    """Those of a predictions file, after the image's name and the label."""

    @property
    def models(self) -> "Models":
        return cast("Models", importlib.import_module(f"dg_keras.tasks.{KINDS[self.name]}_models"))

    @property
    def mistakes(self) -> Mistakes:
        return cast(Mistakes, importlib.import_module(f"dg_keras.study.{KINDS[self.name]}"))

    def default_preset(self, own: Config) -> str:
        """The recipe for a user's own data, given what they have set."""
        return self.name

    @abstractmethod
    def require_suitable(self, config: Config, dataset: DomainDataset) -> None:
        """Refuse the settings that are another task's."""

    def least_image_size(self, config: Config, train: Sequence[Example], facts: Facts) -> float:
        """What `image_size: auto` enlarges smaller images to."""
        return 0

    def settled(self, config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
        """The keys that it works out from the training data."""
        return {}

    def require_visible(  # noqa: B027
        self,
        config: Config,
        recorded: Recorded,
        examples: Iterable[Example],
        facts: Facts,
        *,
        is_auto: bool = False,
    ) -> None:
        """Refuse labelled images that the run shrinks until their objects cannot be seen."""

    def epoch(self, config: Config, train: list[Example], facts: Facts) -> list[Example]:
        """The examples of one pass over `train`."""
        return train

    def recorded(self, train: Sequence[Example]) -> dict[str, Any]:
        """What it adds to a run's `Recorded`."""
        return {}

    def caches_backbone(self, config: Config) -> bool:
        """Whether the backbone's output is computed once, and the run trains only what follows."""
        return False

    def uses_backbone(self, config: Config) -> bool:
        """Whether the network is built on the `backbone` that the config names."""
        return True

    def shows_stages(self, config: Config) -> bool:
        """Whether a method can read the output of each of the backbone's stages."""
        return True

    def network_code(self, config: Config) -> Path | None:
        """The user's file that defines the network, without which its model would not open."""
        return None

    def stored_code(self, folder: RunFolder) -> str | None:
        """The user's class that a run's model needs, named in the run's own copy of its file."""
        return None

    @abstractmethod
    def inherited(self, earlier: Config, folder: RunFolder) -> dict[str, Any]:
        """The keys that make a new run's network fit that of the run in `folder`."""

    @abstractmethod
    def judge(
        self,
        examples: Sequence[Example],
        answers: Sequence[Prediction],
        classes: Sequence[str],
        with_ap: bool,
        count_threshold: float,
    ) -> ExampleScores:
        """Score each example's answer."""

    def judgement(
        self,
        examples: Sequence[Example],
        predictions: Mapping[str, Prediction],
        classes: Sequence[str],
        *,
        with_ap: bool = True,
        count_threshold: float = DEFAULT_THRESHOLD,
    ) -> ExampleScores:
        """An image with no prediction scores as an empty one."""
        answers, known = pair_predictions(examples, predictions, classes)
        return self.judge(examples, answers, known, with_ap, count_threshold)

    def score_split(self, examples: Sequence[Example], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A split's entry in `results.json`, from the arguments of `judgement`."""
        return by_domain(examples, self.judgement(examples, *args, **kwargs))

    def counting(self, threshold: float | None) -> dict[str, Any]:
        """What results say of a counting `threshold` that the user may have given."""
        return {}

    @property
    def counts_objects(self) -> bool:
        """Whether its answer for an image is a count, or else a label."""
        return bool(self.counting(None))

    @abstractmethod
    def answer(self, name: str, prediction: Prediction, threshold: float) -> Any:
        """An item of `Run.predict`."""

    @abstractmethod
    def further_files(self, wanted: OutputFiles) -> dict[str, Path]:
        """By kind, what `predict` writes besides the predictions."""

    @abstractmethod
    def read_predictions(self, path: Path) -> dict[str, Prediction]:
        """Each named image's prediction. All bad rows are named in one `UserError`."""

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
        count_threshold: float,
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


KINDS = {"classification": "classifier", "detection": "detector"}
