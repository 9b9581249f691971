"""Causal networks: each maps the earlier values of one event to outputs for every row."""

from ._any_order import AnyOrder
from ._arma import ARMA
from ._conv import CausalConv
from ._dcc import DCC
from ._ets import ETS
from ._gru import GRU
from ._interface import AbstractNetwork, Traits
from ._linear import AR, VAR, StationaryAR
from ._made import MADE
from ._pixelcnn import PixelCNN
from ._scaled import Scaled
from ._tables import Markov, Table
from ._transformer import Transformer
from ._volatility import EGARCH, GARCH
from ._wrappers import Recurrent, Reordered, Shifted, Transformed, Window

__all__ = [
    "AR",
    "ARMA",
    "DCC",
    "EGARCH",
    "ETS",
    "GARCH",
    "GRU",
    "MADE",
    "VAR",
    "AbstractNetwork",
    "AnyOrder",
    "CausalConv",
    "Markov",
    "PixelCNN",
    "Recurrent",
    "Reordered",
    "Scaled",
    "Shifted",
    "StationaryAR",
    "Table",
    "Traits",
    "Transformed",
    "Transformer",
    "Window",
]
