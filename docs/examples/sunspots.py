"""Fit, check, compare and forecast: three models of the yearly sunspot numbers."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from statsmodels.tsa.api import AutoReg

import ardist
from ardist import AutoregressiveDistribution, heads, networks

numpyro.set_host_device_count(2)

LAGS, HORIZON, FIRST_YEAR = 9, 30, 1700
sunspots = ardist.datasets.sunspots()
roots = np.sqrt(sunspots)  # The square root evens out the noise.
# Every model is given the same first years, so that all are scored on the same steps.
y = ardist.TimeSeries((roots - roots.mean()) / roots.std(), condition_on=LAGS)


def linear(lags):
    def parts():
        coef = numpyro.sample("coef", dist.Normal(0, 1).expand([lags]).to_event(1))
        intercept = numpyro.sample("intercept", dist.Normal(0, 1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        return networks.AR(coef, intercept), heads.Gaussian(scale=sigma)

    return parts


def two_regimes():
    """Cycles rise fast and fall slowly, so the level two years ago picks between two ARs."""
    shared = numpyro.sample("shared", dist.Normal(0, 1).expand([LAGS]).to_event(1))
    gate = numpyro.sample("gate", dist.Normal(0, 1))
    sharpness = numpyro.sample("sharpness", dist.LogNormal(1, 0.3))
    with numpyro.plate("regime", 2):
        extra = numpyro.sample("extra", dist.Normal(0, 0.3).expand([2]).to_event(1))
        intercept = numpyro.sample("intercept", dist.Normal(0, 0.5))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 0.5))

    def step(window):
        logits = jnp.array([0.0, gate + sharpness * window[1]])
        return logits, intercept + shared @ window + extra @ window[:2], jnp.log(sigma)

    return networks.Window(step, LAGS), heads.GaussianMixture(2)


def likelihood(parts):
    return AutoregressiveDistribution(*parts(), data=y)


def model(parts):
    numpyro.sample("y", likelihood(parts), obs=y)


def plot_forecast(name, draws, key):
    paths = Predictive(ardist.forecast(model, HORIZON), draws)(key, models[name])["y_forecast"]
    paths = np.maximum(paths * roots.std() + roots.mean(), 0) ** 2
    years = FIRST_YEAR + np.arange(200, len(sunspots) + HORIZON)
    ax = ardist.plots.forecast(sunspots[200:], paths, time=years)
    ax.set(xlabel="year", ylabel="sunspot number", title=f"Forecast by the model '{name}'")
    ax.figure.savefig("sunspots.png", dpi=110)


models = {"AR(2)": linear(2), "AR(9)": linear(9), "two regimes": two_regimes}
fit_key, check_key, forecast_key = jax.random.split(jax.random.key(0), 3)
fits, data = {}, {}
for name, parts in models.items():
    print(f"\n== {name}", flush=True)
    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=1000, num_samples=1000, num_chains=2)
    mcmc.run(fit_key, parts)
    fits[name], data[name] = mcmc.get_samples(), ardist.to_arviz(mcmc)
    r_hat = max(float(r.max()) for r in az.rhat(data[name]).data_vars.values())
    divergences = int(mcmc.get_extra_fields()["diverging"].sum())
    print(f"largest R-hat {r_hat:.3f}, {divergences} divergences")
    means = {site: draws.mean(0) for site, draws in fits[name].items()}
    report = numpyro.handlers.substitute(likelihood, means)(parts).check(check_key)
    print(report)
    report.raise_if_failed()

table = az.compare(data)
print("\nLOO on one-step terms, which compares fits and does not test forecasts:")
print(table.to_string(float_format="%.2f"))
best = table.index[0]
plot_forecast(best, fits[best], forecast_key)
print("\nThe forecast is in sunspots.png")

# The reference is least squares. The linear models must match it, and the regimes must fit better.
for lags in (2, 9):
    least_squares = AutoReg(np.r_[y.prefix, y.values], lags, hold_back=LAGS).fit()
    coef = fits[f"AR({lags})"]["coef"].mean(0)
    np.testing.assert_allclose(coef, least_squares.params[1:], atol=0.03)
assert best == "two regimes"
assert data[best]["log_likelihood"]["y"].sum("time").mean() > least_squares.llf + 10
