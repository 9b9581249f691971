"""What the fits of each page must find. An example checks its own answers, in its last lines.

Each function takes the page's fits, in their order, and its variables as the last block left them.
"""

from itertools import pairwise

import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tsa.api import SARIMAX, AutoReg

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


def readme(fits, variables):
    sunspots, co2 = ardist.datasets.sunspots(), ardist.datasets.co2()
    assert_matches(fits[0], "coef", AutoReg(sunspots, 2).fit().params[1:])
    # The maximum is at the edge of the prior, so the reference is the mean on a grid.
    options = {"concentrate_scale": True, "loglikelihood_burn": 24}
    theirs = SARIMAX(co2[:"1975"].to_numpy(), None, (0, 1, 1), (0, 1, 1, 12), **options)
    grid = np.mgrid[-0.7:-0.05:0.05, -0.995:-0.7:0.01].reshape(2, -1).T
    mean = special.softmax([theirs.loglike(ma) for ma in grid]) @ grid
    assert_matches(fits[1], "ma", mean[:, None])
    table = ardist.forecast_table(variables["fit"])
    assert_allclose(table["mean"], theirs.filter(mean).forecast(24), atol=0.2)


def index(fits, variables):
    y = np.r_[variables["y"].prefix, variables["y"].values]
    for chains, lags in zip(fits, (2, 9), strict=True):
        assert_matches(chains, "coef", AutoReg(y, lags, "n", hold_back=9).fit().params)


def arviz(fits, variables):
    for chains, coef in zip(fits, ([1, 0, 0, 0], [1]), strict=True):
        assert_recovers(chains, "coef", coef, 0.25)
        assert_recovers(chains, "sigma", 1, 0.1)


def forecasts(fits, variables):
    assert_recovers(fits[0], "scale", 0.01, 0.0015)
    # A random walk's median stays at its last value.
    assert_allclose(variables["again"].predictions["price"].median(), 100 * np.exp(0.1), rtol=0.005)


def totals(fits, variables):
    counts = variables["frame"].pivot(index=variables["ids"], columns="t", values="count")
    changes = np.diff(np.log(counts.sort_index()))
    variances, quarters = changes.var(1, ddof=1), changes.shape[1]
    growth = changes.sum(1) / (quarters + variances / 0.02**2)
    assert_matches(fits[0], "growth", growth / 0.02)
    # The sum of independent log-normal steps, beside a total whose series share their shocks.
    apart, together = (ardist.totals(variables[name])[..., 0] for name in ("fit", "shared"))
    last = counts.sort_index().iloc[:, -1]
    assert_allclose(apart.mean(), last @ np.exp(growth + variances / 2), rtol=0.002)
    assert_allclose(apart.std(), np.sqrt(last**2 @ variances), rtol=0.1)
    assert together.std() > 1.3 * apart.std()


def filters(fits, variables):
    # The true noise and seasonal drift are 0, at the edge of the prior, so they are only small.
    noise, level, season = fits[0].draws["scales"][0].T
    assert abs(level.mean() - 1) < 3 * level.std() < 0.4
    assert noise.mean() < 0.3 and season.mean() < 0.15


def time_series(fits, variables):
    assert_recovers(fits[0], "ar", 0, 0.2)
    assert_recovers(fits[0], "slope", -1, 0.2)
    assert_recovers(fits[0], "scale", 1, 0.15)


def gaps(fits, variables):
    walk, robust, outbreak = fits
    assert_recovers(walk, "scale", 1, 0.15)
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


def numpyro(fits, variables):
    cases, guide, _ = fits
    # The counts were typed, so the reference weighs draws of the prior by their likelihood.
    rng, counts = np.random.default_rng(0), [1, 0, 2, np.nan, 3, 2, 5, 4]
    scales = abs(rng.normal(0, 0.5, (200_000, 1)))
    trends = rng.normal(0, np.where(np.arange(8) == 0, 2, scales)).cumsum(1)
    weights = special.softmax(np.nansum(stats.poisson.logpmf(counts, np.exp(trends)), 1))
    assert_matches(cases, "trend", weights @ trends)
    # The target is normalised, so the loss is the guide's divergence from it.
    assert abs(guide.losses[-100:].mean()) < 0.1
    assert_tracks_the_wave(variables["data"]["log_likelihood"]["y"].mean(), within=0.5)


def density(fits, variables):
    table, columns = (training.fitted for training in fits)
    # A missing plan stands for no class, so the truth is the density of the other two columns.
    test = variables["test"].assign(plan=None)
    visits, spend = test["visits"].to_numpy(), test["spend"].to_numpy()
    truth = np.log(stats.poisson.pmf(visits, 9) / 3 + stats.poisson.pmf(visits, 1) * 2 / 3)
    amounts = stats.lognorm.logpdf(spend, 0.5, scale=np.maximum(visits, 1) * np.exp(3))
    truth += np.where(visits > 0, amounts, 0)
    assert_allclose(table.log_prob(test).mean(), truth.mean(), atol=0.2)

    steps, units = np.random.default_rng(1).normal(size=(2000, 4)), np.array([0.001, 1, 50, 10_000])
    truth = stats.norm.logpdf(steps).sum(1).mean() - np.log(units).sum()
    assert_allclose(columns.log_prob(steps.cumsum(1) * units).mean(), truth, atol=0.2)


def training(fits, variables):
    wave, panel = (training.fitted for training in fits)
    assert_allclose(variables["paths"].mean(0)[:20], np.sin(np.arange(4000, 4020) / 3), atol=0.1)
    assert_tracks_the_wave(wave.log_prob(variables["y"]) / 4000, within=0.15)
    table = ardist.forecast_table(panel.forecast(variables["data"], 6))
    means = table["mean"].to_numpy().reshape(100, 6) / np.logspace(0, 6, 100)[:, None]
    assert_allclose(means, 5, atol=0.3)


def devices(fits, variables):
    y = variables["y"][:, 1:]
    assert_allclose(fits[0].fitted.log_prob(y).mean(), stats.norm.logpdf(y).sum(1).mean(), atol=0.2)


def extending(fits, variables):
    y, network = np.asarray(variables["y"]), fits[0].fitted.network
    follows_low = y[:-1] < network.threshold
    means = y[1:][follows_low].mean(), y[1:][~follows_low].mean()
    assert_allclose([network.low, network.high], means, atol=0.05)
    assert_allclose(means, [1000, 1100], atol=10)


REFERENCES = {
    "README.md": readme,
    "arviz.md": arviz,
    "density.md": density,
    "devices.md": devices,
    "extending.md": extending,
    "filters.md": filters,
    "forecasts.md": forecasts,
    "gaps.md": gaps,
    "index.md": index,
    "numpyro.md": numpyro,
    "time-series.md": time_series,
    "totals.md": totals,
    "training.md": training,
}
