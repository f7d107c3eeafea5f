"""The methods, which turn a network's losses into an update. `config.methods` names them."""

# ruff: noqa: F401
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.coral import CORAL
from dg_keras.algorithms.dann import CDANN, DANN
from dg_keras.algorithms.dmtae import DMTAE
from dg_keras.algorithms.domain_penalisation import DomainPenalisation
from dg_keras.algorithms.dsn import DSN
from dg_keras.algorithms.erm import ERM
from dg_keras.algorithms.fish import Fish
from dg_keras.algorithms.fishr import Fishr
from dg_keras.algorithms.groupdro import GroupDRO
from dg_keras.algorithms.irm import IRM
from dg_keras.algorithms.lowrank import LowRank
from dg_keras.algorithms.miro import MIRO
from dg_keras.algorithms.mixup import Mixup
from dg_keras.algorithms.mldg import MLDG, MLDGGC, MLDGGN
from dg_keras.algorithms.mmd import MMD
from dg_keras.algorithms.rsc import RSC
from dg_keras.algorithms.vrex import VREx
