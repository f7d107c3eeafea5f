"""The half of a task that needs TensorFlow. Each task has a module of these names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Inputs, Loader
from dg_keras.predict.predictor import Predictor


class Models(Protocol):
    """Every `config` is a settled one. Networks are made under the global dtype policy."""

    NETWORK: type[Network]
    """It has the optional methods that an algorithm may need."""

    def setting_owners(self, config: Config) -> dict[str, Callable[..., Any]]:
        """By namespace, what takes settings besides the algorithm."""

    def new_network(self, config: Config, num_classes: int, inputs: Inputs) -> Network:
        """`inputs` are the training split's."""

    def continued_network(
        self,
        config: Config,
        num_classes: int,
        inputs: Inputs,
        source: Network,
        earlier: Config,
        kept: Mapping[int, int],
    ) -> Network:
        """With the weights of an `earlier` run's network. `kept` maps class ids to its ids."""

    def loader(
        self,
        config: Config,
        examples: Sequence[Example],
        inputs: Inputs,
        classes: Sequence[str],
        facts: Facts,
        augment: Collection[str],
    ) -> Loader:
        """Batches for training, or for the validation loss."""

    def predictor(self, config: Config, network: Network, classes: Sequence[str]) -> Predictor:
        """The network, answering in a user's terms."""
