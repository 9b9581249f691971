"""Weekly CO2 at Mauna Loa: a trend, a season, autoregressive errors, and real gaps."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from statsmodels.datasets import co2

import ardist
from ardist import AutoregressiveDistribution, heads, networks

KNOWN, HORIZON, key = 52, 104, jax.random.key(0)
record = co2.load_pandas().data["co2"]
series = record["1960":"1968"]  # Most of the gaps are in these years.
level = series[:KNOWN].mean()
y = series.to_numpy() - level
print(f"{np.isnan(y).sum()} of {len(y)} weeks are missing")

years = np.arange(len(y) + HORIZON) * 7 / 365.25
waves = [wave(2 * np.pi * k * years) for k in (1, 2) for wave in (np.sin, np.cos)]
covariates, future = np.split(np.column_stack([years / 4 - 1, *waves]), [len(y)])


def model(lags):
    coef = numpyro.sample("coef", dist.Normal(0, 0.5).expand([len(lags)]).to_event(1))
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([5]).to_event(1))
    intercept = numpyro.sample("intercept", dist.Normal(0, 2))
    network = networks.AR(coef, intercept, lags=lags, covariate_coef=slopes)
    head = heads.Gaussian(numpyro.sample("sigma", dist.HalfNormal(1)))
    d = AutoregressiveDistribution(
        network, head, len(y) - KNOWN, prefix=y[:KNOWN], covariates=covariates
    )
    ardist.observe("y", d, y[KNOWN:])


def least_squares(lags):
    """The coefficients of the lags, from the weeks that no gap touches."""
    rows = np.column_stack([*(np.roll(y, lag) for lag in lags), covariates, np.ones(len(y)), y])
    rows = rows[KNOWN:][~np.isnan(rows[KNOWN:]).any(1)]
    return np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0][: len(lags)]


scores = {}
for lags in ([1], [1, 2, 3, 52]):
    mcmc = MCMC(
        NUTS(model, dense_mass=[("coef", "slopes", "intercept")]), num_warmup=500, num_samples=1000
    )
    mcmc.run(key, lags)
    scores[f"lags {lags}"] = ardist.lfo(key, mcmc, min_observations=200, horizon=4)
    coef = mcmc.get_samples()["coef"]
    print(
        f"Lags {lags} have the coefficients {coef.mean(0)}, or {least_squares(lags)} without gaps."
    )
    assert (abs(coef.mean(0) - least_squares(lags)) < 2 * coef.std(0)).all()
print(az.compare(scores).to_string(float_format="%.2f"))

forecaster = Predictive(ardist.forecast(model, HORIZON, covariates=future), mcmc.get_samples())
paths = forecaster(key, lags)["y_forecast"]
ax = ardist.plots.forecast(series, paths + level, time=1960 + years)
gaps, filled = np.flatnonzero(np.isnan(y)), mcmc.get_samples()["y_missing"] + level
ax.errorbar(1960 + years[gaps], filled.mean(0), 2 * filled.std(0), fmt="none", color="C1")
ax.set(xlabel="year", ylabel="CO2 (ppm)", title="Gaps filled (orange, ± 2 sd), and a forecast")
ax.figure.savefig("co2.png", dpi=110)

happened = record["1969":].to_numpy()[:HORIZON]
error = np.nanmean(abs(paths.mean(0) + level - happened))
print(f"The forecast of 1969 and 1970 is off by {error:.2f} ppm on average.")
assert error < 1.5
