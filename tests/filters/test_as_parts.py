"""A filter is a part like any other, so all that serves the class serves it."""

import pickle

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from statsmodels.tsa.api import SARIMAX, MarkovRegression

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import NETWORKS, build, nuts, release_except
from tests.filters.dense import Dense
from tests.filters.models import NILE, local_level, log_prob, of_series, with_gaps

FILTERS = ["Structural", "hidden Markov", "StateSpace", "SARIMA", "Trend", "Seasonal", "Switching"]
WALK = np.random.default_rng(0).normal(size=16).cumsum()
GAPPY = with_gaps(WALK, 1, 6, 7, 15)


@pytest.mark.slow
@pytest.mark.parametrize("name", release_except(["Structural"], FILTERS))
def test_it_passes_every_check(name, key):
    d = build(name, NETWORKS[name].heads[0], 6, before=3, inputs=True)
    if name != "Switching":
        prefix = np.array(d.prefix, float)
        prefix[1] = np.nan
        d = d.replace(prefix=prefix, observed=np.arange(6) != 2)
    report = d.check(key)
    assert report.passed and not any(result.skipped for result in report.values()), report


def seasonal(scale):
    return filters.Structural(0.5, level=filters.Trend(scale), season=filters.Seasonal(3, 0.2))


@pytest.mark.slow
def test_a_ragged_panel_is_its_series_one_by_one(key, x64):
    scales, starts, ends = np.array([0.3, 1.0]), [6, 5], [10, 7]
    prefix, x = np.full((2, 6), np.inf), np.full((2, 10), np.inf)
    for i, (start, end) in enumerate(zip(starts, ends)):
        prefix[i, :start], x[i, :end] = GAPPY[:start], GAPPY[start : start + end]
    arguments = {"prefix": prefix, "prefix_lengths": starts, "lengths": ends}
    d = AutoregressiveDistribution(seasonal(scales), heads.Gaussian(), 10, **arguments)
    d = d.replace(observed=~np.isnan(x))
    level, future = d.smooth(x)["level"], d.forecast(x, 2)
    drawn, greedy = d.impute(key, x, ~np.isnan(x), 4000).draws, future.sample(key, temperature=0)
    for i, (start, end) in enumerate(zip(starts, ends)):
        own = of_series(seasonal(scales[i]), GAPPY[: start + end], start)
        assert_allclose(d.log_prob(x)[i], own.log_prob(x[i, :end]), rtol=1e-9)
        found = level.mean[i, np.r_[:start, 6 : 6 + end]]
        assert_allclose(found, own.smooth(x[i, :end])["level"].mean, rtol=1e-8)
        expected = own.forecast(x[i, :end], 2).sample(key, temperature=0)
        assert_allclose(greedy[i], expected, rtol=1e-8, equal_nan=False)
    assert np.isnan(level.mean[1, 5])
    assert_allclose(drawn[:, 1, 7:9].mean(0), greedy[1], atol=0.1)  # The padding is a forecast.


@pytest.mark.slow
def test_what_stands_in_a_gap_is_never_read(key):
    d = of_series(seasonal(1.0), GAPPY, 5)
    score = jax.jit(
        jax.value_and_grad(lambda x, observed: d.replace(observed=observed).log_prob(x))
    )
    for filling in (np.nan, np.inf, 1e30):
        value, slopes = score(np.where(d.observed, GAPPY[5:], filling), d.observed)
        assert_allclose(value, d.log_prob(WALK[5:]), rtol=1e-6)
        assert np.isfinite(slopes).all() and (slopes[~d.observed] == 0).all()
    assert_array_equal(d.step_log_probs(GAPPY[5:]) == 0, np.isnan(GAPPY[5:]))
    assert d.support(GAPPY[5:]) and not d.support(np.full(11, np.nan))
    assert_array_equal(d.sample(key), d.replace(observed=None).sample(key))
    assert d.sample(key, temperature=0).shape == (11,)
    assert pickle.loads(pickle.dumps(d)).log_prob(GAPPY[5:]) == d.log_prob(GAPPY[5:])


@pytest.mark.slow
def test_flags_for_whole_steps_serve_vector_steps():
    d, x = build("StateSpace", "MultivariateGaussian", 3), np.arange(6.0).reshape(3, 2)
    flags = np.array([True, False, True])
    by_entry = d.replace(observed=np.c_[flags, flags])
    assert d.replace(observed=flags).log_prob(x) == by_entry.log_prob(x) != d.log_prob(x)


def drifting(y):
    """A local level with a normal prior on its drift, so that all is jointly normal."""
    drift = numpyro.sample("drift", dist.Normal())
    network = filters.Structural(0.5, level=filters.SARIMA(1.0, d=1, mean=drift))
    with numpyro.plate("series", 1):
        ardist.observe(
            "y", AutoregressiveDistribution(network, network.head, 14, prefix=y[:2]), y[2:]
        )


def with_drift_as_a_state(rows):
    T, Z, Q = [[1, 1], [0, 1]], np.tile([1.0, 0], (rows, 1, 1)), np.diag([1.0, 0])
    return Dense([T] * rows, Z, [Q] * rows, [[[0.25]]] * rows, [0, 0], np.diag([0, 1.0]), [1, 0])


@pytest.fixture(scope="module")
def mcmc():
    return nuts(drifting, pd.Series(GAPPY).astype("Float64"), draws=3000)


@pytest.mark.slow
def test_observe_adds_no_site_and_the_posterior_and_the_forecast_are_right(mcmc, key):
    (states, state_cov), (values, cov) = with_drift_as_a_state(17).given(np.r_[GAPPY, np.nan])
    ((name, drift),) = mcmc.get_samples().items()
    assert name == "drift"
    assert_allclose([drift.mean(), drift.std()], [states[1], state_cov[1, 1] ** 0.5], atol=0.025)
    future = Predictive(ardist.forecast(drifting, 1), mcmc.get_samples())(key, GAPPY)["y_forecast"]
    assert_allclose([future.mean(), future.std()], [values[-1], cov[-1, -1] ** 0.5], atol=0.1)


@pytest.mark.slow
def test_observe_takes_traced_data():
    density = lambda y: log_density(drifting, (y,), {}, {"drift": 0.3})[0]  # noqa: E731
    assert_allclose(jax.jit(density)(GAPPY), density(GAPPY), rtol=1e-6, equal_nan=False)


@pytest.mark.slow
def test_arviz_gets_the_observed_steps_alone(mcmc):
    data = ardist.to_arviz(mcmc)
    assert_allclose(data["observed_data"]["y"][0], GAPPY[2:][~np.isnan(GAPPY[2:])], rtol=1e-6)
    assert az.loo(data).n_data_points == 11


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_agrees_with_the_closed_form(mcmc, key):
    result = ardist.lfo(key, mcmc, min_observations=7, progress=False)
    times = 2 + result.elpd_i["time"].values
    expected = [with_drift_as_a_state(t + 1).log_prob(GAPPY[: t + 1], t) for t in times]
    assert times[0] == 9  # The first fit sees 7 steps, two of which are gaps.
    assert_allclose(result.elpd_i, expected, atol=0.06)


@pytest.mark.slow
def test_a_latent_series_is_non_centred(key):
    d = of_series(seasonal(1.0), GAPPY[:6], 5).replace(event_shape=3)
    model = handlers.reparam(lambda: numpyro.sample("h", d), {"h": ardist.InnovationReparam()})
    base = jax.random.normal(key, (3,))
    h = log_density(model, (), {}, {"h_base": base})[1]["h"]["value"]
    steps = d.conditionals(h)
    assert_allclose((h - steps.loc) / steps.scale, base, atol=1e-5)


@pytest.mark.slow
def test_under_another_head_it_still_reads_the_gaps_of_its_prefix():
    d = of_series(seasonal(1.0), GAPPY[:6], 5)
    heavy = d.replace(head=heads.StudentT(4.0)).conditionals(GAPPY[5:6])
    assert_allclose(
        [heavy.loc, heavy.scale], [(n := d.conditionals(GAPPY[5:6])).loc, n.scale], 1e-6
    )


@pytest.mark.slow
def test_fit_takes_gaps_and_reaches_the_maximum_likelihood(key):
    y = with_gaps(NILE, slice(20, 40))
    start = of_series(local_level(np.array(100.0), np.array(100.0)), NILE, 1)
    fitted, _ = ardist.fit(key, start, y[1:], progress=False)
    theirs = SARIMAX(y, order=(0, 1, 1), use_exact_diffuse=True).fit(disp=False)
    assert fitted.observed is None
    assert_allclose(log_prob(fitted.network, y, 1), theirs.llf_obs[1:].sum(), atol=0.005)


@pytest.mark.slow
def test_fit_stays_stationary_and_invertible(key):
    y = 1.05 ** np.arange(60) + np.diff(np.random.default_rng(0).normal(size=61))
    start = of_series(filters.SARIMA(np.array(1.0), ar=[0.0, 0.0], ma=[2.0]), y, 0)
    fitted, _ = ardist.fit(key, start, y, progress=False, max_epochs=100)
    network = fitted.network
    assert np.abs(np.roots(np.r_[1, -network.ar])).max() < 1 and abs(network.ma[0]) < 1
    assert fitted.log_prob(y) > start.log_prob(y) + 100


@pytest.mark.slow
def test_fit_trains_a_chain_and_a_covariance(key):
    rng = np.random.default_rng(0)
    y = rng.normal(size=300) + 3 * (np.arange(300) // 20 % 2)
    regimes = [(networks.AR([], np.array(m)), heads.Gaussian(np.array(2.0))) for m in (1.0, 2.0)]
    start = of_series(filters.Switching(np.full((2, 2), 0.5), regimes), y, 0)
    theirs = MarkovRegression(y, 2, switching_variance=True).fit(disp=False)
    assert_allclose(ardist.fit(key, start, y, progress=False)[0].log_prob(y), theirs.llf, atol=0.01)

    x = rng.normal(size=(500, 2)) @ [[1, 0.5], [0, 2]]
    start = of_series(filters.StateSpace(np.zeros((2, 2)), np.eye(2), np.eye(2)), x, 0)
    fitted, _ = ardist.fit(key, start, x, trainable="network.state_cov", progress=False)
    assert_allclose(fitted.network.state_cov, x.T @ x / 500, rtol=5e-3)


def test_a_file_of_other_settings_is_refused(tmp_path):
    ardist.save(tmp_path / "d", of_series(filters.SARIMA(1.0, ma=0.5, d=1), WALK, 2))
    with pytest.raises(ValueError, match=r"network.d: 1 in the file, 2 in `like`"):
        ardist.load(tmp_path / "d", of_series(filters.SARIMA(1.0, ma=0.5, d=2), WALK, 2))
