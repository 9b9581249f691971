"""`fit(window=)`: the windows add up to the series, and one model learns a whole panel."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import AffineTransform
from scipy import signal

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, release_except, seasonal

KEY, STILL = jax.random.key(0), optax.sgd(0.0)


def fit(d, data, **options):
    return ardist.fit(KEY, d, data, progress=False, **options)


def ragged(network, head):
    """Three series, with NaN in all their padding."""
    whole = build(network, head, 9, before=3, inputs=True, batch=(3,))
    y, prefix = np.array(whole.sample(KEY), float), np.array(whole.prefix, float)
    y[1, 4:], y[2], prefix[0, 2:] = np.nan, np.nan, np.nan
    covariates = np.array(whole.covariates)
    covariates[1, 7:], covariates[0, 2] = np.nan, np.nan
    padding = {"lengths": [9, 4, 0], "prefix_lengths": [2, 3, 3]}
    return whole.replace(prefix=prefix, covariates=covariates, **padding), y


CASES = [
    ("AR", "Bernoulli"),
    ("CausalConv", "Gaussian"),
    ("Scaled", "StudentT"),
    ("ARMA(covariates)", "Gaussian(scale)"),
    ("VAR(covariates)", "MultivariateGaussian(tril)"),
    ("SARIMA", "Gaussian"),
]
IN_CI = [case for case in CASES if case[0] in ("CausalConv", "VAR(covariates)", "SARIMA")]


@pytest.mark.slow
@pytest.mark.parametrize(("network", "head"), release_except(IN_CI, CASES))
def test_the_windows_add_up_to_the_whole_series(network, head):
    d, y = ragged(network, head)
    if network == "SARIMA":
        y[0, [2, 5]] = np.nan
    options = {"window": 4, "batch_size": 2, "optimizer": STILL, "max_epochs": 1}
    _, history = fit(d, y, validation=0, **options)
    whole = d.replace(observed=~np.isnan(y)) if network == "SARIMA" else d
    assert_allclose(history["train"], -whole.log_prob(y).mean(), rtol=1e-4)


@pytest.mark.slow
def test_each_series_keeps_its_own_parameters_and_transform():
    transform = AffineTransform(0, np.array([1, 100, 1e4])[:, None])
    d = ar1([[0.9], [-0.5]], 10, transform=transform)
    y = d.sample(KEY)
    history = fit(d, y, window=3, optimizer=STILL, max_epochs=1, validation=0.3)[1]
    assert_allclose(history["validation"], -d.step_log_probs(y)[..., 7:].sum(-1).mean(), rtol=1e-5)


def test_random_windows_score_each_step_equally_often():
    """Under N(0, 1) a lone 10 costs 50 more, however near it is to an end."""
    d = ar1(np.zeros(()), 7, lengths=[7, 5])
    for step in (0, 3, 4, 6):
        y = np.zeros((2, 7)) + 10 * (np.arange(7) == step)
        options = {"window": 3, "optimizer": STILL, "max_epochs": 600, "patience": 600}
        running = fit(d, y, validation=(d, y), **options)[1]["train"]
        assert_allclose(np.mean(running), -d.log_prob(y).mean(), rtol=0.08)


def test_a_long_series_reaches_least_squares():
    y = np.asarray(ar1(0.7, 20_000).sample(KEY), float)
    fitted, _ = fit(ar1(np.zeros(()), len(y)), y, window=32)
    assert_allclose(fitted.network.coef, y[1:] @ y[:-1] / (y[:-1] @ y[:-1]), atol=2e-3)
    assert fitted.event_shape == y.shape and fitted.prefix is None


@pytest.mark.release
def test_a_panel_on_all_scales_is_forecast_in_its_own_units():
    rng, steps, horizon = np.random.default_rng(0), 70, 7
    units, lengths = np.logspace(0, 6, 200)[:, None], rng.integers(25, steps + 1, 200)
    days = rng.integers(7, size=(200, 1)) + np.arange(steps + horizon)
    means = units * (1 + 0.5 * (days % 7 >= 5))
    y = (means + 0.05 * units * rng.normal(size=means.shape))[:, :steps]
    y[np.arange(steps) >= lengths[:, None]] = np.nan
    head, calendar = heads.StudentT(), np.eye(7)[days % 7]
    network = networks.Scaled(networks.GRU(3, width=16, covariate_size=7, key=KEY), 14)
    d = AutoregressiveDistribution(
        network, head, steps, lengths=lengths, covariates=calendar[:, :steps]
    )
    d, _ = fit(d, y, window=14, max_epochs=40)
    future = np.arange(200)[:, None], lengths[:, None] + np.arange(horizon)
    paths = d.forecast(y, horizon, covariates=calendar[future]).sample(KEY, (200,))
    low, median, high = (np.quantile(paths, [0.16, 0.5, 0.84], 0) - means[future]) / units
    for part in np.split(np.arange(200), 4):  # from the smallest series to the largest
        assert np.abs(median[part]).mean() < 0.025
        assert_allclose((high - low)[part].mean() / 2, 0.055, atol=0.012)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"order": [1, 0, 2, 3]}, "it has an `order`"),
        ({"event_shape": (2, 2)}, r"positions have shape \(2, 2\)"),
        ({"head": seasonal}, "reads `position=`"),
        ({"transform": AffineTransform(np.arange(4), 1)}, "varies by position"),
    ],
)
def test_what_has_no_windows(arguments, message):
    d = ar1(np.zeros(())).replace(**arguments)
    with pytest.raises(NotImplementedError, match=message):
        fit(d, np.zeros(d.event_shape), window=2)


def test_windows_avoid_gaps_and_reach_least_squares_on_the_pairs_that_exist(key):
    rng = np.random.default_rng(0)
    y = signal.lfilter([1], [1, -0.6], rng.normal(size=(3, 60)))
    y[:, 1:-1][rng.random((3, 58)) < 0.15] = np.nan
    data = ardist.TimeSeries(y, condition_on=1)
    d = AutoregressiveDistribution(networks.AR([0.0]), heads.Gaussian(1.0), data=data)
    fitted, _ = ardist.fit(key, d, data, window=8, progress=False)
    pairs = np.isfinite(y[:, :-1] * y[:, 1:])
    before, after = y[:, :-1][pairs], y[:, 1:][pairs]
    assert_allclose(fitted.network.coef, coef := before @ after / (before @ before), rtol=1e-3)
    assert_allclose(fitted.head.scale, np.sqrt(np.mean((after - coef * before) ** 2)), rtol=1e-3)
    with pytest.raises(ValueError, match=r"holds \d+ NaN.*`window=`"):
        ardist.fit(key, d, data)


@pytest.mark.slow
def test_a_neural_network_learns_from_a_long_frame_with_skipped_rows(key):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(20).repeat(80), "t": np.tile(np.arange(80), 20)})
    frame["x"] = rng.normal(size=1600)
    frame["y"] = frame["x"] + 0.1 * rng.normal(size=1600)
    data = ardist.TimeSeries(
        frame.sample(frac=0.9, random_state=0), time="t", id="id", covariates=["x"], condition_on=4
    )
    network = networks.CausalConv(2, width=8, dilations=[1, 2], covariate_size=1, key=key)
    d = AutoregressiveDistribution(network, heads.Gaussian(), data=data)
    fitted, _ = ardist.fit(key, d, data, window=8, max_epochs=60, progress=False)
    whole = ardist.TimeSeries(frame, time="t", id="id", covariates=["x"], condition_on=4)
    assert fitted.log_prob(whole).sum() / whole.values.size > 0.6  # The truth has 0.88.
