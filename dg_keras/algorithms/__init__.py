"""The methods, which turn a network's losses into an update. `config.methods` names them."""

# ruff: noqa: F401
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.alignment import CORAL, MMD
from dg_keras.algorithms.dann import CDANN, DANN
from dg_keras.algorithms.domain_penalisation import DomainPenalisation
from dg_keras.algorithms.erm import ERM
from dg_keras.algorithms.fish import Fish
from dg_keras.algorithms.groupdro import GroupDRO
from dg_keras.algorithms.invariance import IRM, Fishr, VREx
from dg_keras.algorithms.lowrank import LowRank
from dg_keras.algorithms.miro import MIRO
from dg_keras.algorithms.mixup import Mixup
from dg_keras.algorithms.mldg import MLDG, MLDGGC, MLDGGN
from dg_keras.algorithms.reconstruction import DMTAE, DSN
from dg_keras.algorithms.rsc import RSC
