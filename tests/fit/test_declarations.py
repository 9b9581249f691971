"""What parts declare of their parameters, be they a user's own or built in, is put to use."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks

NOISE = np.random.default_rng(0).normal(size=400)


class Band(networks.AbstractNetwork):
    """A level after a value below `threshold`, and one that may be no lower after any other."""

    threshold: float
    low: float
    high: float

    arg_constraints: ClassVar = dict.fromkeys(("threshold", "low", "high"), constraints.real)
    dependent_bounds: ClassVar = {"high": ("low", constraints.greater_than)}

    def starting_values(self, moments, attempt):
        level, sd = moments.level[..., 0], moments.sd[..., 0]
        return {"threshold": level, "low": level - sd, "high": level + sd}

    def __call__(self, x):
        # The likelihood has no gradient in `threshold`, so only a start can move that.
        return jnp.where(jnp.pad(x, (1, 0))[:-1] < self.threshold, self.low, self.high)


def fit(network, y, head=None, **options):
    d = AutoregressiveDistribution(network, head or heads.Gaussian(1.0), len(y) - 1, prefix=y[:1])
    return ardist.fit(jax.random.key(0), d, y[1:], progress=False, **options)[0].network


def two_levels(steps_at_each):
    return 100 + 10 * (np.arange(400) // steps_at_each % 2) + NOISE


@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_the_declared_start_is_in_the_units_of_the_data(unit):
    y = unit * two_levels(20)
    band, is_low = fit(Band(0.0, 0.0, 1.0), y), y[:-1] < y[1:].mean()
    expected = y[1:].mean(), y[1:][is_low].mean(), y[1:][~is_low].mean()
    assert_allclose([band.threshold, band.low, band.high], expected, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"optimizer": optax.adam(0.3), "max_epochs": 100}])
def test_the_dependent_bound_holds_where_the_data_would_break_it(options):
    class Unbounded(Band):
        dependent_bounds: ClassVar = {}

    y = two_levels(1)  # A high value is followed by a low one.
    unbounded = fit(Unbounded(105.0, 104.0, 106.0), y, **options)
    assert unbounded.high < unbounded.low - 1
    band = fit(Band(105.0, 104.0, 106.0), y, **options)
    assert band.high >= band.low
    assert_allclose([band.low, band.high], y[1:].mean(), atol=0.5 if options else 0.01)


def test_a_part_inside_another_starts_from_the_moments_that_it_is_handed():
    levels = []

    class Recorded(Band):
        def starting_values(self, moments, attempt):
            levels.append(moments.level.item())
            return super().starting_values(moments, attempt)

    y = two_levels(20)
    regimes = [(Recorded(0.0, 0.0, 1.0), heads.Gaussian(1.0))] * 2
    switching = filters.Switching([[0.9, 0.1], [0.1, 0.9]], regimes)
    with pytest.warns(UserWarning, match="not converged"):
        fit(switching, y, switching.head, max_epochs=1)
    expected = y[1:].mean() + y[1:].std() * np.array([0, 0, -1, 1, -1, 1])
    assert_allclose(levels, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ({"starting_values": lambda *_: {"lo": 0.0}}, r"names 'lo'.*\['threshold', 'low', 'high'"),
        ({"inner_moments": lambda *_: {"parts[0]": None}}, r"`inner_moments` of Wrong names 'p"),
        ({"dependent_bounds": {"high": ("lo", constraints.greater_than)}}, "names 'lo', which"),
        (
            {"dependent_bounds": Band.dependent_bounds | {"low": ("high", constraints.less_than)}},
            "'high' depends on 'low', which has such a bound too",
        ),
    ],
)
def test_a_declaration_that_would_be_ignored_is_refused(declarations, message):
    wrong = type("Wrong", (Band,), declarations)
    with pytest.raises(ValueError, match=message):
        fit(wrong(0.0, 0.0, 1.0), two_levels(20))


def test_series_that_share_alpha_each_keep_gamma_above_minus_alpha():
    variances, y = np.ones(2), []
    for noise in np.random.default_rng(1).normal(size=(600, 2)):
        y.append(noise * variances**0.5)
        variances = 0.3 + 0.6 * np.maximum(y[-1], 0) ** 2 + 0.4 * variances * (y[-1] > -1)
    network = networks.GARCH(1.0, 0.1, 0.1, gamma=np.zeros((2, 1)))
    d = AutoregressiveDistribution(network, heads.Gaussian(), 600)
    fitted = ardist.fit(jax.random.key(0), d, np.transpose(y), progress=False)[0].network
    assert 0 <= np.min(fitted.alpha + fitted.gamma) < 1e-3


def test_a_subclass_with_other_traits_is_still_fitted_as_its_parent_is():
    class Uncached(networks.GRU):
        traits = networks.Traits()

    with pytest.raises(ValueError, match="a neural network cannot learn from values so far"):
        fit(Uncached(1, width=2, key=jax.random.key(0)), 10 * two_levels(20))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (networks.AR, {"coef": [0.1]}),
        (networks.ARMA, {"ar": [0.1], "ma": [0.1]}),
        (networks.StationaryAR, {"pacf": [0.1], "scale": 1.0}),
        (networks.GARCH, {"omega": 1.0, "alpha": 0.1, "beta": 0.1}),
        (networks.EGARCH, {"omega": 1.0, "alpha": 0.1, "gamma": 0.1, "beta": 0.1}),
        (filters.SARIMA, {"scale": 1.0}),
        (filters.Structural, {"noise": 1.0, "errors": filters.SARIMA(1.0)}),
        (filters.StateSpace, {"transition": 0.5, "observation": 1.0, "state_cov": 1.0}),
    ],
)
def test_each_regression_declares_that_its_coefficients_list_the_covariates(kind, arguments):
    network = kind(**arguments, covariate_coef=pd.Series({"b": 2.0, "a": 1.0}))
    head = heads.Gaussian(1.0 if kind in (networks.AR, networks.ARMA) else None)
    d = AutoregressiveDistribution(network, head, 1, covariates=pd.DataFrame({"a": [1], "b": [0]}))
    assert_allclose(d.network.covariate_coef.ravel(), [1, 2])
