"""Rolling-origin forecasts, against a conjugate model's closed form."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from ardist._util.compat import is_eager
from tests.catalog import ar1, nuts
from tests.conjugate import at_point, exact

KEY, TRACES = jax.random.key(0), []
PANEL = np.asarray(ar1(0.8, 10).sample(KEY, (2,)), float) + 2
PRICES = np.random.default_rng(0).normal(size=(10, 1))


def model(y, lengths=None):
    """AR(0.8) with a normal prior on the intercept, so that the data are jointly normal."""
    TRACES.extend([1] * (not is_eager()))
    network = networks.AR([0.8], numpyro.sample("intercept", dist.Normal()), covariate_coef=[1.0])
    d = AutoregressiveDistribution(
        network, heads.Gaussian(1.0), 10, lengths=lengths, covariates=PRICES
    )
    with numpyro.plate("series", len(y)):
        ardist.observe("y", d, y)


def closed_form(y, origin):
    """The mean and sd of every value, given those before the origin."""
    factor = np.kron(np.eye(len(y)), np.linalg.inv(np.eye(10) - 0.8 * np.eye(10, k=-1)))
    mean, cov = factor @ np.tile(PRICES[:, 0], len(y)), factor @ (np.eye(y.size) + 1) @ factor.T
    seen = (~np.isnan(y) & (np.arange(10) < origin)).ravel()
    weights = cov[:, seen] @ np.linalg.inv(cov[np.ix_(seen, seen)])
    mean, cov = mean + weights @ (y.ravel() - mean)[seen], cov - weights @ cov[seen]
    return mean.reshape(y.shape), np.sqrt(np.abs(cov.diagonal())).reshape(y.shape)


def test_a_ragged_panel_with_gaps_and_a_future_that_would_show(capsys):
    y = PANEL.copy()
    y[0, [3, 7]] = y[1, 7:] = np.nan
    y[0, 8:] += 50  # A posterior that saw these would be far off.
    days = pd.date_range("2024", periods=10)
    mcmc = exact(model, pd.DataFrame(y, columns=days), np.array([10, 7]))
    result = ardist.backtest(KEY, mcmc, min_observations=2, horizon=2, stride=2)
    assert result["draws"].dims == ("draw", "origin", "lead", "series")
    assert (
        result["origin"].values.tolist() == [2, 4, 6, 8] and "backtest" in capsys.readouterr().err
    )
    assert_array_equal(result["time"].sel(origin=4), days[4:6])
    for origin in (2, 4, 6, 8):
        own = result.sel(origin=origin)
        mean, sd, seen = (a[:, origin : origin + 2].T for a in (*closed_form(y, origin), y))
        mean[origin + np.arange(2) >= 7, 1] = np.nan  # That series has ended.
        assert_allclose(own["observed"], seen, rtol=1e-6)
        assert_allclose(own["draws"].mean("draw"), mean, atol=0.13)
        z = (seen - mean) / sd
        crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
        assert_allclose(own["crps"], crps, atol=0.1)
        assert_allclose(own["pit"], stats.norm.cdf(z), atol=0.04)


@pytest.mark.parametrize("name", ["backtest", "lfo"])
def test_a_mistyped_keyword_is_named(name):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'horizn'"):
        getattr(ardist, name)(KEY, exact(model, PANEL), min_observations=2, horizn=2)


def test_only_an_svi_takes_its_keywords():
    mcmc = MCMC(NUTS(model), num_warmup=1, num_samples=1)
    with pytest.raises(TypeError, match=r"`SVI`.*\['num_steps'\]"):
        ardist.backtest(KEY, mcmc, min_observations=2, num_steps=10)


@pytest.mark.release
def test_more_origins_trace_no_more():
    mcmc, counts = nuts(model, PANEL, draws=10), []
    for first in (8, 2):
        TRACES.clear()
        ardist.backtest(KEY, mcmc, min_observations=first, progress=False)
        counts.append(len(TRACES))
    assert counts[0] == counts[1]


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The refits had")
def test_a_forecast_is_the_same_whatever_its_future_holds():
    """With a scale from the first values, a filter of vector steps, and a second series."""

    def honest(table):
        y, scale = table[["a", "b"]], numpyro.sample("scale", dist.LogNormal())
        f = filters.StateSpace(1.0, [[1], [1]], scale**2, np.eye(2), diffuse=[True])
        transform = AffineTransform(y[:3].mean(), y[:3].std())
        ardist.observe(
            "y",
            AutoregressiveDistribution(f, f.head, (9, 2), prefix=y[:1], transform=transform),
            y[1:],
        )
        numpyro.sample("other", ar1(0.5, 10).replace(head=heads.Gaussian(scale)), obs=table["c"])

    table = pd.DataFrame({"a": PANEL[0], "b": PANEL[1], "c": PRICES[:, 0], "note": "text"})
    table.loc[[4, 8], "a"] = np.nan
    other = table.copy()
    other.loc[7:, ["a", "b", "c"]] *= -3
    first, second = (
        ardist.backtest(
            KEY, nuts(honest, t, draws=50), min_observations=6, site="y", progress=False
        )
        for t in (table, other)
    )
    assert_array_equal(first["draws"].sel(origin=6), second["draws"].sel(origin=6))
    assert (first["draws"].sel(origin=8) != second["draws"].sel(origin=8)).all()
    assert first["crps"].sel(origin=7, lead=1).isnull().values.tolist() == [True, False]


@pytest.mark.slow
def test_counts_with_gaps():
    def counts(y):
        network = networks.AR([], numpyro.sample("level", dist.Normal(1, 1)))
        ardist.observe("y", AutoregressiveDistribution(network, heads.Poisson(), len(y)), y)

    y = np.array([2, np.nan, 3, 2, np.nan, 40, 50])
    mcmc = MCMC(ardist.GapGibbs(NUTS(counts)), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, y)
    result = ardist.backtest(KEY, mcmc, min_observations=5, stride=5, progress=False)
    grid = np.linspace(-3, 4, 400)
    weights = stats.norm.pdf(grid, 1) * np.exp(7 * grid - 3 * np.exp(grid))
    assert_allclose(result["draws"].mean(), weights @ np.exp(grid) / weights.sum(), atol=0.2)
    with pytest.raises(ValueError, match="need 8 steps, but 'y' has 7"):
        ardist.backtest(KEY, mcmc, min_observations=5, horizon=3)


def test_a_window_is_refused_for_sequences_that_stop(key):
    def model(data):
        network = networks.AR([], numpyro.sample("logit", dist.Normal()))
        d = AutoregressiveDistribution(network, heads.Bernoulli(), data=data, stop_token=1)
        ardist.observe("y", d, data)

    data = ardist.TimeSeries(np.array([[0] * 6, [0, 1, 1, 1, 1, 1]]), condition_on=1)
    with pytest.raises(ValueError, match="`stop_token`, so it cannot take `window`"):
        ardist.backtest(key, at_point(model, data), min_observations=4, window=2)
