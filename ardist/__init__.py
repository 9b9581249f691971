"""Any autoregressive model as a NumPyro distribution.

`AutoregressiveDistribution` joins a causal network, from `ardist.networks` or `ardist.filters`, to
a head from `ardist.heads`. It has an exact `log_prob` and an ancestral `sample`. Use it as a
likelihood or a prior in a NumPyro model, or train it by maximum likelihood with `fit`.
"""

# ArviZ 1.x registers NumPyro as a lazy module. Importing one of NumPyro's subpackages first would
# then load NumPyro twice and leave it broken, so the top package is imported first.
from numpyro import distributions as _distributions  # noqa: F401

from . import datasets, features, filters, heads, networks, orderings, plots, transforms
from ._arviz.convert import to_arviz
from ._arviz.forecast_table import forecast_table
from ._checks.report import Report, Result
from ._data.timeseries.record import TimeSeries
from ._evaluation.backtest import backtest
from ._evaluation.comparison import compare_backtests
from ._evaluation.lfo import lfo
from ._evaluation.totals import totals
from ._fit import fit
from ._io.files import load, save
from ._numpyro.gibbs import GapGibbs
from ._numpyro.observations import observe
from ._numpyro.reparam import InnovationReparam
from ._posterior.forecasts import forecast
from ._posterior.per_series.kernel import PerSeries
from ._sampling.imputation import Imputation
from ._tabular import tabular
from ._tfp import to_tfp
from .distribution import AutoregressiveDistribution

__all__ = [
    "AutoregressiveDistribution",
    "GapGibbs",
    "Imputation",
    "InnovationReparam",
    "PerSeries",
    "Report",
    "Result",
    "TimeSeries",
    "backtest",
    "compare_backtests",
    "datasets",
    "features",
    "filters",
    "fit",
    "forecast",
    "forecast_table",
    "heads",
    "lfo",
    "load",
    "networks",
    "observe",
    "orderings",
    "plots",
    "save",
    "tabular",
    "to_arviz",
    "to_tfp",
    "totals",
    "transforms",
]
