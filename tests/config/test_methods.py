"""The table of methods, and whose settings a method takes."""

import pytest

import dg_keras as dg
from dg_keras import algorithms
from dg_keras.config import namespaces
from dg_keras.config.methods import METHODS
from dg_keras.training.request import Request


class Steeper(dg.MLDGGN):
    pass


class Declared(dg.MLDGGC):
    def __init__(self, network, num_domains, alpha=0.3, size: int = None, **kwargs):  # noqa: RUF013
        super().__init__(network, num_domains, alpha=alpha, **kwargs)


def settings(**keys):
    request = Request.read(dg.Config(**{"preset": "pacs_finetune", **keys}))
    config = request.without_default_preset
    algorithm = namespaces.algorithm_class(config)
    return namespaces.complete_settings(config, algorithm, {}, request.user_layers)[
        config.algo_name
    ]


def test_the_table_agrees_with_the_classes():
    classes = {c for c in vars(algorithms).values() if isinstance(c, type)} - {dg.Algorithm}
    assert set(namespaces.ALGORITHMS.values()) == classes
    for name, method in METHODS.items():
        algorithm = namespaces.ALGORITHMS[name]
        assert method.sampling == algorithm.sampling
        assert method.defaults.keys() <= namespaces.parameters_of(algorithm).keys()


def test_a_variant_takes_mldgs_settings_but_for_its_own():
    of_mldg = {"alpha": 3, "beta": 2}
    cosine, norm = (settings(algo=name, mldg=of_mldg) for name in ("mldg_gc", "mldg_gn"))
    assert (cosine["alpha"], cosine["beta"], cosine["first_order"]) == (0.05, 2, False)
    assert (norm["alpha"], norm["beta"]) == (3, 0.0001)
    assert settings(algo="mldg_gn", beta=2)["beta"] == 2
    assert settings(algo="mldg_gn", mldg_gn={"beta": 2})["beta"] == 2


def test_a_subclass_takes_its_bases_default_unless_it_declares_one():
    assert settings(algo=Steeper)["beta"] == 0.0001
    assert settings(algo=Steeper, preset="shapes")["beta"] == 0.01
    assert settings(algo=Declared)["alpha"] == 0.3


def test_a_stored_default_is_accepted_whatever_its_annotation():
    assert settings(algo=Declared, size=None)["size"] is None
    with pytest.raises(dg.UserError, match="size cannot be 'big'"):
        settings(algo=Declared, size="big")


@pytest.mark.parametrize(
    ("algo", "written", "meant"),
    [("vrex", "VREx", "vrex"), ("dp", "DomainPenalisation", "dp"), ("mldg_gc", "MLDG", "mldg")],
)
def test_settings_under_a_built_in_methods_class_name_are_not_passed_over(algo, written, meant):
    with pytest.raises(dg.UserError, match=f"under {meant}, not {written}"):
        settings(algo=algo, **{written: {"penalty": 3}})
    assert settings(algo="erm", **{written: {"penalty": 3}}) == {}


def test_an_unknown_key_is_given_the_near_ones_alone():
    with pytest.raises(dg.UserError, match="Did you mean 'batch_size'") as refusal:
        settings(batchsize=3)
    assert len(str(refusal.value)) < 120
