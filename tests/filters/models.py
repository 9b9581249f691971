"""What the filters' tests share."""

import jax
import numpy as np
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.tests.results.results_sarimax import air2_data

from ardist import AutoregressiveDistribution, filters

AIRLINE = np.log(air2_data)  # the passengers of Box and Jenkins
NILE = nile.load_pandas().data["volume"].to_numpy()


def with_gaps(y, *gaps):
    y = np.array(y, float)
    y[np.r_[gaps]] = np.nan
    return y


def of_series(network, y, before, **arguments):
    """The distribution of `y[before:]`, with the gaps of `y`."""
    if np.isnan(y[before:]).any():
        arguments["observed"] = ~np.isnan(y[before:])
    return AutoregressiveDistribution(
        network, network.head, y[before:].shape, prefix=y[:before], **arguments
    )


def log_prob(network, y, before, **arguments):
    return of_series(network, y, before, **arguments).log_prob(y[before:])


def by_kalman(fn, d):
    """`fn(d)` by the Kalman filter, which serves gaps that are traced and so cannot be counted."""
    observed = np.ones(d.event_shape, bool) if d.observed is None else d.observed
    return jax.jit(lambda observed: fn(d.replace(observed=observed)))(observed)


def airline(scale=0.037, ma=-0.4, seasonal_ma=-0.56):
    return filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12)


def local_level(level=1469.1**0.5, noise=15099**0.5):
    return filters.Structural(noise, level=filters.Trend(level))


def gap_pattern(name, rows, before, period, rng):
    """Row numbers. `before` leaves room for a few in the prefix."""
    return {
        "none": [],
        "start": [0, 1],
        "prefix": [1, before - 2],
        "end": [rows - 2, rows - 1],
        "season": list(range(before + 2, before + 2 + period)),
        "scattered": rng.choice(np.arange(before, rows), (rows - before) // 3, replace=False),
    }[name]


PATTERNS = ("none", "start", "prefix", "end", "season", "scattered")
