"""Any autoregressive model as a NumPyro distribution."""

# ArviZ 1.x registers NumPyro lazily. Importing a subpackage first would then load it twice and
# leave it broken, so the top package goes first.
from numpyro import distributions as _distributions  # noqa: F401

from . import (
    _fused,  # noqa: F401  (which registers its densities)
    datasets,
    filters,
    heads,
    networks,
    orderings,
    plots,
)
from ._arviz.backtest import backtest
from ._arviz.convert import to_arviz
from ._arviz.lfo import lfo
from ._distribution import AutoregressiveDistribution
from ._fit import fit
from ._io.files import load, save
from ._numpyro.forecasts import forecast
from ._numpyro.gaps import observe
from ._numpyro.gibbs import GapGibbs
from ._numpyro.reparam import InnovationReparam
from ._tfp import to_tfp

__all__ = [
    "AutoregressiveDistribution",
    "GapGibbs",
    "InnovationReparam",
    "backtest",
    "datasets",
    "filters",
    "fit",
    "forecast",
    "heads",
    "lfo",
    "load",
    "networks",
    "observe",
    "orderings",
    "plots",
    "save",
    "to_arviz",
    "to_tfp",
]
