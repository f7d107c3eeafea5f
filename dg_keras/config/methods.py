"""The built-in methods, by the name that `algo` takes. Importing this needs no TensorFlow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dg_keras.pipeline.sampling import Sampling


class Method(NamedTuple):
    class_name: str
    """The method's class in `dg_keras.algorithms`, whose constructor declares its settings."""
    sampling: Sampling = "balanced"
    """The method's way of filling a batch, for reports, which do not import its class."""
    defaults: Mapping[str, Any] = {}
    """Settings that mean something else here than in its base class, so are never inherited."""


METHODS = {
    "erm": Method("ERM", "uniform"),
    "mldg": Method("MLDG"),
    # Its alpha weighs a cosine, so it is no step size and suits any network.
    "mldg_gc": Method("MLDGGC", defaults={"alpha": 0.05}),
    # Its beta weighs a squared norm, which at 0.01 already holds a whole backbone back.
    "mldg_gn": Method("MLDGGN", defaults={"beta": 0.0001}),
    "dp": Method("DomainPenalisation", "uniform"),
    "groupdro": Method("GroupDRO", "inverse_size"),
    "coral": Method("CORAL"),
    "irm": Method("IRM"),
    "dmtae": Method("DMTAE"),
    "dsn": Method("DSN"),
    "lowrank": Method("LowRank"),
    "mmd": Method("MMD"),
    "vrex": Method("VREx"),
    "mixup": Method("Mixup"),
    "dann": Method("DANN"),
    "cdann": Method("CDANN"),
    "fish": Method("Fish"),
    "fishr": Method("Fishr"),
    "rsc": Method("RSC"),
    "miro": Method("MIRO"),
}
