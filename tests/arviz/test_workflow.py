"""Forecasting again without a refit, backtests as people run them, and their comparison."""

import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.infer import HMC, MCMC, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats
from statsmodels.api import OLS

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.catalog import ROOT
from tests.conjugate import exact

KEY, DAYS = jax.random.key(0), pd.date_range("2024-01-01", periods=21, name="day")
# The drift jumps, so a posterior that has seen other days is far off.
CHANGES = np.random.default_rng(0).normal(size=21) + 4 * (np.arange(21) > 9)
Y = pd.Series(CHANGES.cumsum(), DAYS, name="y")


def series(y):
    return TimeSeries(y, condition_on=1)


def walk(data, spread=lambda data: 1.0):
    """A random walk whose drift has a conjugate prior."""
    network = networks.AR([1.0], numpyro.sample("drift", dist.Normal(0, spread(data))))
    ardist.observe("y", AutoregressiveDistribution(network, heads.Gaussian(1.0), data=data), data)


def drift(first, end):
    """The posterior mean, given the changes into the rows from `first` to before `end`."""
    return CHANGES[first:end].sum() / (end - first + 1)


@pytest.fixture(scope="module")
def mcmc():
    return exact(walk, series(Y), draws=2000)


AGAIN = """
import sys
from tests.arviz.test_workflow import Y, ardist, az, series, walk
data = ardist.to_arviz(az.from_netcdf(sys.argv[1]), model=walk, model_args=(series(Y),), horizon=2)
ardist.forecast_table(data).to_csv(sys.argv[2])
"""


@pytest.mark.slow
def test_a_new_process_forecasts_from_the_new_end_without_a_refit(tmp_path):
    ardist.to_arviz(exact(walk, series(Y[:14]), draws=4000)).to_netcdf(tmp_path / "fit.nc")
    paths = tmp_path / "fit.nc", tmp_path / "table.csv"
    subprocess.run([sys.executable, "-c", AGAIN, *paths], check=True, cwd=ROOT)
    table = pd.read_csv(paths[1])
    assert table["day"].tolist() == ["2024-01-22", "2024-01-23"]
    assert_allclose(table["mean"], Y.iloc[-1] + drift(1, 14) * np.array([1, 2]), atol=0.1)


def test_draws_are_not_used_on_another_past(mcmc):
    earlier = ardist.to_arviz(mcmc)
    with pytest.raises(TypeError, match="Pass it as `model=`"):
        ardist.to_arviz(earlier)
    for other in (Y[3:], Y.where(DAYS.day != 5, 9.0)):
        with pytest.raises(ValueError, match="steps of 'y' that were fitted"):
            ardist.to_arviz(earlier, model=walk, model_args=(series(other),))
    with pytest.raises(ValueError, match="has no forecast"):
        ardist.forecast_table(earlier)


def test_a_fit_without_its_log_likelihood_is_not_used_on_another_past():
    earlier = ardist.to_arviz(exact(walk, series(Y[:14]), draws=10), log_likelihood=False)
    grown = ardist.to_arviz(earlier, model=walk, model_args=(series(Y),))
    assert grown["observed_data"]["y"].values[-1] == pytest.approx(Y.iloc[-1])
    for other in (Y[3:], Y.where(DAYS.day != 5, 9.0)):
        with pytest.raises(ValueError, match="steps of 'y' that were fitted"):
            ardist.to_arviz(earlier, model=walk, model_args=(series(other),))


def check(result, drifts):
    """The origins forecast the rows 8, 11, 14, 17 and 20."""
    assert result["time"].dt.day.values.ravel().tolist() == [9, 12, 15, 18, 21]
    assert_allclose(result["draws"].mean("draw")[:, 0], Y.values[7:20:3] + drifts, atol=0.12)


SCHEDULES = {
    "refit_every": ({"refit_every": 3}, [drift(1, 8)] * 3 + [drift(1, 17)] * 2),
    "window": ({"window": 4}, [drift(end - 4, end) for end in range(8, 21, 3)]),
    "both": ({"window": 4, "refit_every": 3}, [drift(4, 8)] * 3 + [drift(13, 17)] * 2),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_backtest_refits_when_and_on_what_it_is_told(mcmc, name):
    options, drifts = SCHEDULES[name]
    check(ardist.backtest(KEY, mcmc, start="2024-01-09", stride=3, **options), drifts)


@pytest.mark.slow
@pytest.mark.parametrize("numpy", [jnp, np])
def test_between_refits_a_prior_from_the_data_stays(numpy):
    def model(data):
        walk(
            data, lambda data: 1 + 0 * numpy.nanstd(data.values) + 1e-4 * numpy.nanmax(data.values)
        )

    options, drifts = SCHEDULES["refit_every"]
    mcmc = exact(model, series(Y), draws=2000)
    check(ardist.backtest(KEY, mcmc, start="2024-01-09", stride=3, **options), drifts)


@pytest.mark.slow
def test_a_backtest_by_svi_starts_afresh_at_each_origin():
    optimizer = numpyro.optim.Adam(lambda step: 0.1 * 0.995**step)
    svi = SVI(walk, AutoNormal(walk), optimizer, Trace_ELBO(8))
    given = {"svi_result": svi.run(KEY, 500, series(Y)), "model_args": (series(Y),)}
    result = ardist.backtest(KEY, svi, start="2024-01-09", stride=3, num_steps=1000, **given)
    check(result, [drift(1, end) for end in range(8, 21, 3)])
    if hasattr(az, "lfo_cv"):
        elpds = ardist.lfo(KEY, svi, start="2024-01-19", num_steps=1000, **given).elpd_i
        means, sds = [drift(1, end) for end in (18, 19, 20)], np.sqrt(1 + 1 / np.arange(18, 21))
        assert_allclose(elpds, stats.norm.logpdf(CHANGES[18:], means, sds), atol=0.25)
    with pytest.raises(TypeError, match="num_steps"):
        ardist.backtest(KEY, svi, start="2024-01-09", **given)


def test_a_start_outside_the_data_is_refused(mcmc):
    with pytest.raises(ValueError, match=r"`start` must be after the first.*2025"):
        ardist.backtest(KEY, mcmc, start="2025-01-01")
    with pytest.raises(TypeError, match="either `start`"):
        ardist.backtest(KEY, mcmc)


@pytest.fixture(scope="module")
def results(mcmc):
    options = {"start": "2024-01-09", "horizon": 3}
    return {
        "often": ardist.backtest(KEY, mcmc, **options),
        "once": ardist.backtest(KEY, mcmc, **options, refit_every=99),
    }


@pytest.mark.slow
def test_the_comparison_agrees_with_scoringrules_and_the_textbook(results, tmp_path):
    import scoringrules

    results["once"].to_netcdf(tmp_path / "once.nc")
    table = ardist.compare_backtests(results | {"once": xr.load_dataset(tmp_path / "once.nc")}, 2)
    ends, leads, y = np.arange(8, 19)[:, None], np.arange(3), Y.values
    observed = y[ends + leads]
    changes = [y[2:end] - y[: end - 2] for end in ends[:, 0]]
    sd, unit = (np.array([[f(c)] for c in changes]) for f in (rms, lambda c: abs(c).mean()))
    naive = y[ends - 2 + leads % 2], sd * np.sqrt(leads // 2 + 1)
    crps = {"seasonal naive": scoringrules.crps_normal(observed, *naive)}
    assert_allclose(table["mase"]["seasonal naive"], (abs(observed - naive[0]) / unit).mean())
    for name, result in results.items():
        draws = result["draws"].transpose(..., "draw").values
        crps[name] = scoringrules.crps_ensemble(observed, draws, estimator="qd")
        low, median, high = np.quantile(draws, [0.1, 0.5, 0.9], axis=-1)
        expected = (abs(observed - median) / unit).mean(), ((low < observed) & (observed < high))
        assert_allclose(table.loc[name, ["mase", "coverage_80"]], [expected[0], expected[1].mean()])
    assert table.index.tolist() == sorted(crps, key=lambda name: crps[name].mean())
    assert_allclose(table["crps"], [crps[name].mean() for name in table.index], rtol=1e-5)
    # Diebold and Mariano's variance has uniform weights, here with Harvey's factor for 11 origins.
    differences = (crps[table.index[-1]] - crps[table.index[0]]).mean(1)
    options = {"maxlags": 2, "kernel": "uniform", "use_correction": False}
    fitted = OLS(differences, np.ones(11)).fit(cov_type="HAC", cov_kwds=options)
    assert_allclose(table["dse"].iloc[-1], fitted.bse[0] / np.sqrt((6 + 6 / 11) / 11), rtol=1e-4)
    assert table["dse"].iloc[-1] > 1.2 * differences.std(ddof=1) / np.sqrt(11)


@pytest.mark.slow
def test_the_baseline_has_the_calendars_season_or_is_called_naive(results):
    daily = {"model": results["once"]}
    pd.testing.assert_frame_equal(
        ardist.compare_backtests(daily), ardist.compare_backtests(daily, 7)
    )
    undated = {"model": results["once"].assign_attrs(season=1)}
    plain = ardist.compare_backtests(daily, 1).rename({"seasonal naive": "naive"})
    pd.testing.assert_frame_equal(ardist.compare_backtests(undated), plain)


@pytest.mark.slow
def test_data_that_repeat_are_refused_with_the_calendars_season(results):
    history = results["once"]["history"]
    weekly = results["once"].assign(history=history.copy(data=np.arange(history.size) % 7.0))
    with pytest.raises(ValueError, match="repeat every 7 steps"):
        ardist.compare_backtests({"model": weekly})


def rms(values):
    return np.sqrt((values**2).mean())


@pytest.mark.slow
def test_results_on_other_origins_or_values_are_not_compared(results):
    first = results["often"]
    with pytest.raises(ValueError, match="different origins"):
        ardist.compare_backtests({"a": first.isel(origin=slice(1, None)), "b": first})
    with pytest.raises(ValueError, match="forecast different values"):
        ardist.compare_backtests({"a": first.assign(observed=first["observed"] + 1), "b": first})


SHOPS = pd.DataFrame(
    {"shop": ["York"] * 5 + ["Bath"] * 3, "day": [*DAYS[:5], *DAYS[:3]], "y": np.arange(8.0)}
)


@pytest.mark.parametrize("condition_on", [0, 1])
def test_a_distributions_own_forecast_gives_a_dated_table(condition_on):
    data = TimeSeries(SHOPS, time="day", id="shop", condition_on=condition_on)
    d = AutoregressiveDistribution(networks.AR([1.0], 10.0), heads.Gaussian(0.1), data=data)
    table = ardist.forecast_table(d.replace(validate_args=False).forecast(data, 2))
    assert list(table["shop"]) == ["Bath", "Bath", "York", "York"]
    assert list(table["day"]) == list(DAYS[3:7])
    assert_allclose(table["mean"], [17, 27, 14, 24], atol=0.02)
    assert_allclose(table["q0.9"] - table["q0.1"], 0.2563 * np.sqrt([1, 2, 1, 2]), rtol=0.1)


def test_a_prefix_with_too_few_values_names_the_series_and_the_argument():
    data = TimeSeries(SHOPS.drop(1), time="day", id="shop", condition_on=2)
    with pytest.raises(ValueError, match=r"'York'.*needs 3 values.*`condition_on`"):
        AutoregressiveDistribution(filters.Trend(1.0, 1.0), data=data)


@pytest.mark.slow
def test_a_chain_that_is_still_moving_draws_a_warning():
    kernel = HMC(walk, step_size=0.003, num_steps=2, trajectory_length=None, adapt_step_size=False)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=200, progress_bar=False)
    mcmc.run(KEY, series(Y), init_params={"drift": 30.0})
    with pytest.warns(UserWarning, match="R-hat of 'drift'"):
        ardist.to_arviz(mcmc)
