"""What a sweep knows of methods: which of them suit a recipe, and what their trials draw."""

from collections.abc import Iterator

from dg_keras.algorithms import ALGORITHMS, Algorithm
from dg_keras.config import namespaces, presets
from dg_keras.config.keys import RUN, Config
from dg_keras.data.dataset import DomainDataset
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.study.design import Range
from dg_keras.study.naming import flat
from dg_keras.tasks import task_named, text_head
from dg_keras.training.request import Request

LEARNING_RATES = "around(5)"


def suitable_methods(config: Config, dataset: DomainDataset) -> list[str]:
    """The built-in ones that can train the network which `config` describes."""
    task = task_named(dataset.task)
    has_stages = learns_features = True
    if task.caches_backbone(config) or not dataset.has_images:
        # A hidden layer is added for a method that needs one, unless the config rules it out.
        learns_features = bool(config.hidden) or "hidden" not in config.model_fields_set
    elif not task.uses_backbone(config):
        has_stages = task.shows_stages(config) and config.freeze != "all"
    elif config.freeze == "all":
        has_stages, learns_features = False, bool(backbone_spec(config.backbone).tapped_blocks)

    def suits(algorithm: type[Algorithm]) -> bool:
        return (
            all(hasattr(task.models.NETWORK, method) for method in algorithm.needs)
            and (learns_features or not algorithm.shapes_features)
            and (has_stages or "learning_stages" not in algorithm.needs)
            and (config.text_pull == "none" or text_head.suits(algorithm))
        )

    return [name for name, algorithm in ALGORITHMS.items() if suits(algorithm)]


def own_ranges(given: Config, dataset: DomainDataset, default: presets.Default) -> Iterator[Range]:
    """The learning rate's and the method's own, but for the keys that are `given`."""
    request = Request.read(given)
    config = request.over(default)
    algorithm, name = namespaces.algorithm_class(config), config.algo_name
    owners = task_named(dataset.task).models.setting_owners(config)
    settings = namespaces.complete_settings(config, algorithm, owners, request)[name]
    if "lr" not in given.model_fields_set:
        yield Range.about(f"{RUN}.lr" if "lr" in settings else "lr", LEARNING_RATES, config.lr)
    spaces = ("", *(f"{owner}." for owner in (name, *namespaces.base_names(algorithm))))
    for key, declared in algorithm.search_ranges:
        if key in settings and not any(space + key in flat(given.settings) for space in spaces):
            yield Range.about(f"{name}.{key}", declared, settings[key])
