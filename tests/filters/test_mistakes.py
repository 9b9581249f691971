import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.arima_process import ArmaProcess

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import ar1, build
from tests.filters.models import AIRLINE, airline, local_level, log_prob, of_series, with_gaps

Y = AIRLINE[:40]


def two_levels(scale):
    return filters.Structural(0.1, a=filters.Trend(scale), b=filters.SARIMA(0.1, d=1))


# Each has no density: a message, a network from a number, a series and a prefix.
IMPROPER = {
    r"`ar` of SARIMA must be stationary, but \[0.5 0.6\]": (
        lambda p: filters.SARIMA(1.0, ar=[p, 0.6]), Y, 0,
    ),
    r"`seasonal_ar` of SARIMA must be stationary.*`seasonal_d`": (
        lambda p: filters.SARIMA(1.0, seasonal_ar=2 * p, period=4), with_gaps(Y, 9), 0,
    ),
    r"`transition` is not stationary.*`diffuse`": (
        lambda p: filters.StateSpace(2 * p, 1.0, p, 1.0), Y, 0,
    ),
    r"needs 13 values, but has 12.*move 1 more": (airline, Y, 12),
    r"needs 1 values, but has 0": (local_level, Y, 0),
    r"needs 16 values, but has 14, with 13 number": (airline, with_gaps(Y, 3), 14),
    r"components \(a, b\) cannot be told apart": (two_levels, Y, 20),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("message", IMPROPER)
def test_a_model_without_a_density_raises_or_under_jit_scores_minus_infinity(message):
    network, y, before = IMPROPER[message]
    with pytest.raises(ValueError, match=message):
        of_series(network(0.5), y, before)
    value, slope = jax.jit(jax.value_and_grad(lambda p: log_prob(network(p), y, before)))(0.5)
    assert value == -np.inf and np.isfinite(slope)


def partly_missing():
    regimes = [(networks.VAR(np.zeros((0, 2, 2))), heads.MultivariateGaussian(2, np.eye(2)))]
    return of_series(filters.Switching([[1]], regimes), np.array([[1, np.nan]]), 0)


def level(**arguments):
    return of_series(local_level(), Y[:5], 1).replace(**arguments)


COUNTS = networks.AR([], 0.0), heads.Poisson()
REALS = networks.AR([], 0.0), heads.Gaussian(1.0)
SEEN = np.ones(4, bool)
MISTAKES = {
    NotImplementedError: {
        r"AR cannot integrate gaps out.*ardist.observe": lambda: ar1(0.5, observed=SEEN),
        r"Switching cannot integrate": lambda: build("Switching", "real regimes", 4, observed=SEEN),
        r"not exact under the head StudentT": lambda: level(
            head=heads.StudentT(4.0), observed=SEEN
        ),
        r"Transformed is not exact": lambda: level(
            network=networks.Transformed(local_level(), jnp.log), observed=SEEN
        ),
        r"`smooth` needs.*AR under Gaussian": lambda: ar1(0.5).smooth(Y[:4]),
        r"`smooth` needs.*under StudentT": lambda: level(head=heads.StudentT(4.0)).smooth(Y[:4]),
        r"1 step\(s\) that are partly missing": partly_missing,
    },
    ValueError: {
        r"1 NaN.*observed=": lambda: level().log_prob([1, np.nan, 1, 1]),
        r"`x` holds 1 NaN": lambda: level().impute(jax.random.key(0), [1, np.nan, 1, 1], SEEN, 1),
        r"`x` holds inf": lambda: level().smooth([1, np.inf, 1, 1]),
        r"`prefix` must be finite, but holds inf": lambda: level(prefix=[1, np.inf]),
        r"`observed` must end in the event shape \(4,\)": lambda: level(observed=SEEN[1:]),
        r"needs 2 values.*Series \(1,\)": lambda: level(prefix=[[1], [np.nan]]),
        r"ignores `covariates`": lambda: level(covariates=np.ones((5, 1))),
        r"SARIMA has `covariate_coef`": lambda: level(network=filters.SARIMA(1, covariate_coef=1)),
        r"is a function, so it needs": lambda: level(network=filters.StateSpace(jnp.exp, 1, 1)),
        r"needs `period`": lambda: filters.SARIMA(1.0, seasonal_d=1),
        r"`scale` of SARIMA.*-1": lambda: filters.SARIMA(-1.0),
        r"no slope to damp": lambda: filters.Trend(1.0, damping=0.9),
        r"52.18 is not a whole number": lambda: filters.Seasonal(52.18, 1.0),
        r"at most 3, half of `period`: got 4": lambda: filters.Seasonal(7, 1.0, harmonics=4),
        r"needs a component": lambda: filters.Structural(1.0),
        r"between -1 and 1, but got \[1\.\]": lambda: filters.from_pacf([1.0]),
        r"`observation`.*\(1, 2\).*has shape \(1, 3\)": lambda: filters.StateSpace(
            np.eye(2), np.ones(3), np.eye(2)
        ),
        r"`state_cov`.*no negative eigenvalue": lambda: filters.StateSpace(
            np.eye(2), np.ones(2), [[1, 2], [2, 1]]
        ),
        r"reads steps of shape \(2,\)": lambda: level(
            network=filters.StateSpace(0.5, [[1], [2]], 1.0, np.eye(2))
        ),
        r"`transition` of Switching.*Simplex": lambda: filters.Switching(
            np.ones((2, 2)), [REALS] * 2
        ),
        r"`transition` must end in the shape \(1, 1\)": lambda: filters.Switching(
            np.eye(2), [REALS]
        ),
        r"several stationary distributions": lambda: filters.Switching(np.eye(2), [REALS] * 2),
        r"one shape and kind": lambda: of_series(
            filters.Switching(np.full((2, 2), 0.5), [REALS, COUNTS]), Y, 0
        ),
    },
    TypeError: {
        r"`observed` must be boolean": lambda: level(observed=[1, 1, 0, 1]),
        r"component `lags` must be a Trend": lambda: filters.Structural(
            1.0, lags=networks.AR([0.5])
        ),
        r"must list pairs": lambda: filters.Switching([[1]], REALS),
    },
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("kind", "message"), [(k, m) for k in MISTAKES for m in MISTAKES[k]])
def test_mistake(kind, message):
    with pytest.raises(kind, match=message):
        MISTAKES[kind][message]()


def test_a_traced_step_that_is_partly_missing_gives_nan():
    network = filters.Switching(
        [[1]], [(networks.VAR(np.zeros((0, 2, 2))), heads.MultivariateGaussian(2, np.eye(2)))]
    )

    @jax.jit
    def score(observed):
        d = AutoregressiveDistribution(network, network.head, (1, 2), observed=observed)
        return d.log_prob(np.zeros((1, 2)))

    assert np.isnan(score(np.array([[True, False]]))) and score(np.zeros((1, 2), bool)) == 0


def test_from_pacf_gives_the_partial_autocorrelations_that_it_was_given(x64):
    pacf = np.random.default_rng(0).uniform(-0.95, 0.95, (3, 4))
    for own, ar in zip(pacf, np.asarray(filters.from_pacf(pacf))):
        process = ArmaProcess.from_coeffs(ar, -ar)
        assert process.isstationary and process.isinvertible
        assert_allclose(ArmaProcess.from_coeffs(ar).pacf(5)[1:], own, atol=1e-8)


def with_prefix(f, y, size, **options):
    data = ardist.TimeSeries(y, condition_on=size, **options)
    return AutoregressiveDistribution(f, data=data)


@pytest.mark.slow
def test_the_prefix_that_is_said_to_be_needed_is_the_shortest_that_does():
    day, week = filters.Seasonal(24, 0.01, harmonics=4), filters.Seasonal(168, 0.0, harmonics=4)
    f = filters.Structural(0.03, level=filters.Trend(0.05), day=day, week=week)
    y = np.random.default_rng(0).normal(size=100)
    with pytest.raises(ValueError, match=r"needs \d+ values") as error:
        with_prefix(f, y, 17)
    needed = int(re.search(r"needs (\d+)", str(error.value))[1])
    assert np.isfinite(with_prefix(f, y, needed).log_prob(y[needed:]))
    with pytest.raises(ValueError, match=f"needs {needed} values"):
        with_prefix(f, y, needed - 1)


def test_a_shared_harmonic_is_named():
    day, week = filters.Seasonal(4, 0.01), filters.Seasonal(12, 0.0, harmonics=4)
    with pytest.raises(ValueError, match=r"3 of `week` is also harmonic 1 of `day`.*harmonics=2"):
        with_prefix(filters.Structural(1.0, day=day, week=week), np.arange(30.0), 20)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "f",
    [
        filters.SARIMA(1.0, seasonal_d=1, period=7),
        filters.Structural(1.0, level=filters.Trend(1.0), week=filters.Seasonal(7, 0.0)),
    ],
)
def test_a_season_that_never_has_a_value_is_named(f):
    days = pd.date_range("2024-01-01", periods=30)
    days = days[days.day_name() != "Sunday"]
    with pytest.raises(ValueError, match="at 2024-01-07, nor at any multiple of 7 steps later"):
        with_prefix(f, np.arange(len(days), dtype=float), 14, time=days)
