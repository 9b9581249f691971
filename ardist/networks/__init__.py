"""Causal networks, which map the earlier values of one event to outputs for every row.

The *rows* of an event are the values of its prefix, followed by its steps. Row `t` of a network's
outputs depends only on the values `x[:t]`, and a head turns that row into the distribution of
`x[t]`. A network goes with any head whose `num_params` is its number of outputs per row.

Calling a network directly gives its outputs for one series. If its parameters have batch axes, use
it through an `AutoregressiveDistribution`, which maps over them.
"""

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
