"""Tests exponential smoothing against statsmodels and against the textbook's equations."""

import itertools
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.datasets import elec_equip
from statsmodels.tsa.api import ETSModel

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import release_except

KEY = jax.random.key(0)
Y = elec_equip.load_pandas().data.iloc[:120, 0].to_numpy()
WEIGHTS = {"beta": 0.05, "damping": 0.9, "gamma": 0.2, "level": 70.0, "trend": 0.5}
SEASONS = {"add": Y[:12] - Y[:12].mean(), "mul": Y[:12] / Y[:12].mean()}
FORMS = list(itertools.product(["add", "mul"], repeat=2))


def model(network, steps=120):
    return AutoregressiveDistribution(network, heads.Gaussian(), steps)


def full_model(error, seasonality, scale, unit=1.0):
    """Builds an ETS with a damped trend and a season, for data multiplied by `unit`."""
    arguments = WEIGHTS | {"level": 70 * unit, "trend": unit / 2, "error": error}
    season = SEASONS[seasonality] * (unit if seasonality == "add" else 1)
    scale *= unit if error == "add" else 1
    return model(
        networks.ETS(0.5, **arguments, season=season, scale=scale, seasonality=seasonality)
    )


@pytest.mark.parametrize("error", ["add", "mul"])
def test_additive_seasons_have_statsmodels_likelihood_and_forecast(error):
    states = {"initial_level": 70, "initial_trend": 0.5, "initial_seasonal": SEASONS["add"]}
    reference = ETSModel(
        pd.Series(Y), error, "add", True, "add", 12, initialization_method="known", **states
    ).smooth(np.array([0.5, 0.05, 0.2, 0.9]))
    d = full_model(error, "add", np.mean(reference.resid**2) ** 0.5)
    assert_allclose(d.log_prob(Y), reference.llf, rtol=1e-5)
    assert_allclose(d.forecast(Y, 30).sample(KEY, temperature=0), reference.forecast(30), rtol=1e-5)


def textbook_log_prob(error, scale):
    """Follows tables 2.2 and 2.3 of Hyndman and others (2008), for a multiplicative season."""
    level, trend, seasons, total = 70, 0.5, list(SEASONS["mul"]), 0
    for y in Y:
        base, season = level + 0.9 * trend, seasons.pop(0)
        if error == "add":
            e = y - base * season
            level, trend = base + 0.5 * e / season, 0.9 * trend + 0.05 * e / season
            seasons.append(season + 0.2 * e / base)
        else:
            e = y / (base * season) - 1
            level, trend = base * (1 + 0.5 * e), 0.9 * trend + 0.05 * base * e
            seasons.append(season * (1 + 0.2 * e))
            total -= np.log(base * season)
        total += stats.norm.logpdf(e, scale=scale)
    return total


@pytest.mark.parametrize(("error", "scale"), [("add", 3.0), ("mul", 0.03)])
def test_multiplicative_seasons_follow_the_textbook_in_any_unit(error, scale):
    for unit in 1e-12, 1.0, 1e12:
        log_prob = float(full_model(error, "mul", scale, unit).log_prob(unit * Y)) + len(
            Y
        ) * np.log(unit)
        assert_allclose(log_prob, textbook_log_prob(error, scale), atol=5e-3)


def test_what_is_left_out_is_absent_or_fixed():
    y = np.array([1.0, 3, 2])

    def means(**arguments):
        return model(networks.ETS(0.5, level=2, **arguments), 3).conditionals(y).mean

    assert_allclose(means(), [2, 1.5, 2.25])
    assert_allclose(means(trend=1), [3, 3, 4])
    assert_allclose(means(season=[1, -1]), [3, 0, 3.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "seasonality"), release_except([("add", "add"), ("mul", "mul")], FORMS)
)
def test_fit_reaches_statsmodels_maximum_in_the_usual_region(error, seasonality):
    with warnings.catch_warnings(action="ignore"):
        reference = ETSModel(pd.Series(Y), error, "add", True, seasonality, 12).fit(disp=False)
    forms, maxima = {"error": error, "seasonality": seasonality}, []
    start = dict.fromkeys(WEIGHTS, 0.5) | {"season": np.ones(12), "scale": 1.0}
    for unit in 1e-6, 1e9:
        d, _ = ardist.fit(KEY, model(networks.ETS(0.5, **start, **forms)), unit * Y)
        maxima.append(float(d.log_prob(unit * Y)) + len(Y) * np.log(unit))
        assert d.network.beta <= d.network.alpha <= 1 - d.network.gamma + 1e-9
    assert np.ptp(maxima) < 0.05
    # statsmodels updates a multiplicative season from the new level.
    assert min(maxima) > reference.llf - (0.05 if seasonality == "add" else 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 0.1}, "needs `season`"),
        ({"season": 12}, "needs `season`.*got 12"),
        ({"season": [1, 0], "seasonality": "mul"}, "`season` of ETS"),
        ({"error": "multiplicative"}, "`error`.*'multiplicative'"),
        ({"damping": 0.9}, "no trend to damp"),
        ({"beta": 1.5}, "`beta` of ETS"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        networks.ETS(0.5, level=1.0, **options)


def test_a_file_is_not_loaded_into_another_form(tmp_path):
    ardist.save(tmp_path / "d", full_model("mul", "add", 0.03))
    with pytest.raises(ValueError, match="error"):
        ardist.load(tmp_path / "d", full_model("add", "add", 0.03))


def test_the_first_seasons_are_never_moved_to_other_dates():
    months, y = pd.date_range("2020", periods=12, freq="MS"), np.tile([1.0, -1, 2, -2], 3)

    def build(values, season):
        network = networks.ETS(0.5, level=0.0, season=season)
        data = ardist.TimeSeries(values, time=months)
        return AutoregressiveDistribution(network, heads.Gaussian(), data=data), data

    def panel(delay):
        return np.stack([y, np.where(np.arange(12) < delay, np.nan, y)])

    for delay, season in ((4, y[:4]), (1, [y[:4], y[1:5]])):
        d, data = build(panel(delay), season)
        assert_allclose(d.log_prob(data), -np.log(2 * np.pi) / 2 * data.lengths, rtol=1e-6)
    with pytest.raises(ValueError, match="share one `season`"):
        build(panel(1), y[:4])
    d, data = build(y, y[:4])
    future = d.forecast(data.before("2020-07"), 2)
    assert_allclose(future.sample(KEY, temperature=0), y[6:8])
    assert_allclose(future.log_prob(ardist.TimeSeries(y[6:8], time=months[6:8])), -1.837877, 1e-6)
    with pytest.raises(ValueError, match=r"data is at 2020-02-01, .* to be at 2020-01-01"):
        d.forecast(ardist.TimeSeries(y[1:], time=months[1:]), 2)
    d, data = build(np.where(np.arange(12) == 5, np.nan, y), y[:4])
    with pytest.raises(ValueError, match="gap before step 6"):
        ardist.fit(KEY, d, data, window=4)
