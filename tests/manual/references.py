"""What the fits of each page must find, and what its text concludes.

An example needs no function here, because it checks its own answers in its last lines.
Each function takes the page's fits, in their order, and its variables as the last block left them.
"""

from itertools import pairwise

import arviz as az
import numpy as np
from arch import arch_model
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tsa.api import ARIMA, SARIMAX, AutoReg, UnobservedComponents

import ardist


def assert_recovers(chains, site, truth, largest_sd):
    """The truth is within three posterior sds, and those are too small for any value to pass."""
    draws = np.concatenate(chains.draws[site])
    assert (draws.std(0) < largest_sd).all(), (site, draws.std(0))
    assert (abs(draws.mean(0) - truth) < 3 * draws.std(0)).all(), (site, draws.mean(0), truth)


def assert_matches(chains, site, reference):
    """For a reference that was computed from the same data, and so is much nearer than a truth."""
    draws = np.concatenate(chains.draws[site])
    assert (abs(draws.mean(0) - reference) < draws.std(0) / 2).all(), (draws.mean(0), reference)


def assert_tracks_the_wave(log_prob_per_step, within):
    """A network must find the phase from values with noise 0.1, so it is below the truth."""
    truth = -stats.norm(0, 0.1).entropy()
    assert truth - within < log_prob_per_step < truth + 0.03, (log_prob_per_step, truth)


def standard_errors_behind(models, name):
    row = az.compare(models).loc[name]
    return abs(row["elpd_diff"]) / row["dse"]


def readme(fits, variables):
    co2 = ardist.datasets.co2()
    # The maximum is at the edge of the prior, so the reference is the mean on a grid.
    options = {"concentrate_scale": True, "loglikelihood_burn": 24}
    reference = SARIMAX(co2[:"1975"].to_numpy(), None, (0, 1, 1), (0, 1, 1, 12), **options)
    grid = np.mgrid[-0.7:-0.05:0.05, -0.995:-0.7:0.01].reshape(2, -1).T
    mean = special.softmax([reference.loglike(ma) for ma in grid]) @ grid
    assert_matches(fits[0], "ma", mean[0])
    assert_matches(fits[0], "seasonal_ma", mean[1])
    table = ardist.forecast_table(variables["fit"])
    assert_allclose(table["mean"], reference.filter(mean).forecast(24), atol=0.2)


def index(fits, variables):
    for chains, lags in zip(fits, (2, 9), strict=True):
        least_squares = AutoReg(ardist.datasets.sunspots(), lags, hold_back=9).fit()
        assert_matches(chains, "coef", least_squares.params[1:])
    assert 1.5 < standard_errors_behind(variables["fits"], "AR(2)") < 3.5


def compare(fits, variables):
    options = [{}, {"dist": "t"}, {"dist": "t", "o": 1}]
    for chains, keywords in zip(fits, options, strict=True):
        estimates = arch_model(variables["returns"], **keywords).fit(disp="off").params
        assert_recovers(chains, "alpha", estimates["alpha[1]"], 0.06)
        assert_recovers(chains, "beta", estimates["beta[1]"], 0.06)
    assert_recovers(fits[2], "gamma", estimates["gamma[1]"], 0.1)
    assert standard_errors_behind(variables["fits"], "t") > 3
    assert 0 < standard_errors_behind(variables["scores"], "t") < 2
    assert standard_errors_behind(variables["scores"], "normal") > 2.5


def behaviour(fits, variables):
    frame = variables["frame"]
    prices, chosen = frame[variables["prices"]].to_numpy() / 100, np.eye(4)[frame["brand"]]

    def loss(parameters):
        *appeal, price_effect, habit_effect, rate = parameters
        loyalty = np.full(chosen.shape, 0.25)
        for row in np.flatnonzero(frame["purchase"]):
            loyalty[row] = loyalty[row - 1] + rate * (chosen[row - 1] - loyalty[row - 1])
        logits = np.r_[0, appeal] + price_effect * prices + habit_effect * loyalty
        return -(chosen * special.log_softmax(logits, 1))[frame["purchase"] >= 5].sum()

    bounds = [(None, None)] * 5 + [(0, 1)]
    estimates = optimize.minimize(loss, [0, 0, 0, 0, 1, 0.5], bounds=bounds).x
    for site, estimate in zip(variables["effects"], estimates[3:], strict=True):
        assert_matches(fits[1], site, estimate)
    assert standard_errors_behind(variables["fits"], "price alone") > 25


def forecast(fits, variables):
    logs = np.log(variables["frame"]["Employed"].to_numpy())
    reference = SARIMAX(100 * logs, None, (0, 1, 1), (0, 1, 1, 12)).fit(disp=False)
    assert_matches(fits[0], "ma", reference.params[0])
    assert_matches(fits[0], "seasonal_ma", reference.params[1])
    assert_allclose(variables["table"]["q0.5"], np.exp(reference.forecast(24) / 100), rtol=0.002)
    scores = ardist.compare_backtests({"airline": variables["result"]})
    assert scores.loc["airline", "crps"] < 0.6 * scores.loc["seasonal naive", "crps"]
    assert_allclose(scores.loc["airline", ["coverage_80", "coverage_95"]], [0.8, 0.95], atol=0.07)


def scenarios(fits, variables):
    frame = variables["frame"][:-1]
    reference = ARIMA(frame["Consumption"], frame["Income"], (1, 0, 1)).fit()
    assert_matches(fits[0], "slope", reference.params["Income"])
    expected = reference.forecast(8, exog=np.full(8, -2.0))
    assert_allclose(variables["fit"].predictions["consumption"].mean(), expected.mean(), atol=0.05)


def two_seasons(fits, variables):
    future, forecasts = variables["future"].to_numpy(), variables["forecasts"]
    drifting, fixed = (d.sample(variables["key"], (1000,)) for d in forecasts.values())
    assert abs(fixed.mean(0) - future).mean() < abs(drifting.mean(0) - future).mean() < 0.3
    assert fixed.std(0).mean() < drifting.std(0).mean()
    # With so many weeks, a regression with AR errors is close to least squares.
    past = variables["past"].to_numpy()
    angles = 2 * np.pi / 168 * np.outer(np.arange(len(past) + 72), np.arange(1, 43))
    waves = np.c_[np.sin(angles), np.cos(angles), np.ones(len(angles))]
    least_squares = waves[-24:] @ np.linalg.lstsq(waves[:-72], past)[0]
    assert_allclose(fixed.mean(0)[-24:], least_squares, atol=0.15)


def totals(fits, variables):
    counts = variables["frame"].pivot(index=variables["ids"], columns="t", values="count")
    changes = np.diff(np.log(counts.sort_index()))
    variances, quarters = changes.var(1, ddof=1), changes.shape[1]
    growth = changes.sum(1) / (quarters + variances / 0.02**2)
    assert_matches(fits[0], "growth", 100 * growth)
    # The sum of independent log-normal steps, beside a total whose series share their shocks.
    apart, together = (ardist.totals(variables[name])[..., 0] for name in ("fit", "shared"))
    last = counts.sort_index().iloc[:, -1]
    assert_allclose(apart.mean(), last @ np.exp(growth + variances / 2), rtol=0.002)
    assert_allclose(apart.std(), np.sqrt(last**2 @ variances), rtol=0.1)
    assert together.std() > 1.3 * apart.std()


def filters(fits, variables):
    co2 = ardist.datasets.co2()["1959":"1970"].to_numpy()
    options = {"seasonal": 12, "stochastic_seasonal": False, "use_exact_diffuse": True}
    reference = UnobservedComponents(co2, "local linear deterministic trend", **options)
    noise, level = np.sqrt(reference.fit(disp=False).params)
    assert_matches(fits[0], "noise", noise)
    assert_matches(fits[0], "level", level)


def data(fits, variables):
    assert_recovers(fits[0], "ar", 0, 0.2)
    assert_recovers(fits[0], "slope", -1, 0.2)
    assert_recovers(fits[0], "scale", 1, 0.15)


def gaps(fits, variables):
    nile, robust, outbreak = fits
    flow = variables["flow"].mask(variables["flow"].index.isin(range(1891, 1911)))
    reference = UnobservedComponents(flow.to_numpy(), "local level").fit(disp=False)
    assert_recovers(nile, "noise", np.sqrt(reference.params[0]), 20)
    assert_allclose(
        variables["completed"].mean(0)[19:39], reference.smoothed_state[0, 20:40], atol=40
    )
    assert_recovers(robust, "coef", 1, 0.05)

    # The counts were typed, so the reference sums over both gaps, on a grid of the coefficient.
    coef, first, second = np.ogrid[-1:1.5:101j, :40, :40]
    counts = [0, 3, 5, 4, 6, first, second, 2, 1, 3]
    joint = stats.norm.pdf(coef, 0, 0.5)
    for before, count in pairwise(counts):
        joint = joint * stats.poisson.pmf(count, np.exp(0.6 + coef * np.log1p(before)))
    means = [(joint * values).sum() / joint.sum() for values in (coef, first, second)]
    assert_matches(outbreak, "coef", means[0])
    assert_matches(outbreak, "cases_missing", means[1:])


def latent_series(fits, variables):
    cases, guide, _ = fits
    # The counts were typed, so the reference weighs draws of the prior by their likelihood.
    rng, counts = np.random.default_rng(0), [1, 0, 2, np.nan, 3, 2, 5, 4]
    scales = abs(rng.normal(0, 0.5, (200_000, 1)))
    trends = rng.normal(0, np.where(np.arange(8) == 0, 2, scales)).cumsum(1)
    weights = special.softmax(np.nansum(stats.poisson.logpmf(counts, np.exp(trends)), 1))
    assert_matches(cases, "trend", weights @ trends)
    # The target is normalised, so the loss is the guide's divergence from it.
    assert abs(guide.losses[-100:].mean()) < 0.1
    assert_tracks_the_wave(variables["fit"]["log_likelihood"]["y"].mean(), within=0.5)


def table(fits, variables):
    assert variables["is_right"].mean() > 0.85
    assert (variables["probability_of_male"](variables["unsexed"]) < 0.5).mean() > 0.5
    real, synthetic = (
        variables[name].groupby("species")[["bill_length_mm", "bill_depth_mm"]].mean()
        for name in ("penguins", "synthetic")
    )
    assert_allclose(synthetic, real, rtol=0.03)


def tokens(fits, variables):
    # On held-out names, the network must beat a table of letter pairs that has seen every name.
    x = variables["encode"](variables["names"])
    pairs = np.histogram2d(np.c_[0 * x[:, 0], x[:, :-1]].ravel(), x.ravel(), np.arange(28))[0]
    pairs[0, 0] = 0  # A dot after a dot is padding.
    loss_of_pairs = -special.xlogy(pairs, pairs / pairs.sum(1, keepdims=True)).sum() / len(x)
    assert min(fits[0].history["validation"]) < loss_of_pairs

    assert all(name.endswith("ette") for name in variables["masked"] + variables["conditioned"])
    unconstrained = variables["decode"](fits[0].fitted.sample(variables["key"], (100_000,)))
    share = np.mean([name.endswith("ette") for name in unconstrained])
    assert_allclose(np.exp(variables["result"].log_marginal), share, rtol=0.3)
    real, conditioned, masked = map(np.mean, variables["lengths"])
    assert abs(conditioned - real) < 0.4 and masked > 8.7


def training(fits, variables):
    least_squares = AutoReg(ardist.datasets.sunspots(), 2).fit()
    assert_allclose(fits[0].fitted.network.coef, least_squares.params[1:], atol=1e-3)
    table = ardist.forecast_table(fits[1].fitted.forecast(variables["data"], 12))
    means = table["mean"].to_numpy().reshape(100, 12) / variables["sizes"]
    assert_allclose(means.mean(0), [5] * 11 + [6], atol=0.1)


def devices(fits, variables):
    y = variables["y"][:, 1:]
    assert_allclose(fits[0].fitted.log_prob(y).mean(), stats.norm.logpdf(y).sum(1).mean(), atol=0.2)


def own_parts(fits, variables):
    y, network = np.asarray(variables["y"]), fits[0].fitted.network
    follows_low = y[:-1] < network.threshold
    means = y[1:][follows_low].mean(), y[1:][~follows_low].mean()
    assert_allclose([network.low, network.high], means, atol=0.05)
    assert_allclose(means, [1000, 1100], atol=10)


REFERENCES = {
    "README.md": readme,
    "behaviour.md": behaviour,
    "compare.md": compare,
    "data.md": data,
    "devices.md": devices,
    "filters.md": filters,
    "forecast.md": forecast,
    "gaps.md": gaps,
    "index.md": index,
    "latent-series.md": latent_series,
    "own-parts.md": own_parts,
    "scenarios.md": scenarios,
    "table.md": table,
    "tokens.md": tokens,
    "totals.md": totals,
    "training.md": training,
    "two-seasons.md": two_seasons,
}
