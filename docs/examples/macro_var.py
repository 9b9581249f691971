"""US growth, inflation and unemployment as a VAR with a full covariance: one lag or three?"""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from statsmodels.datasets import macrodata

import ardist
from ardist import AutoregressiveDistribution, heads, networks

KNOWN, HORIZON, key = 3, 12, jax.random.key(0)
table = macrodata.load_pandas().data
table["growth"] = 400 * np.log(table["realgdp"]).diff()
columns = {"growth": "GDP growth (%)", "infl": "inflation (%)", "unemp": "unemployment (%)"}
data = table[list(columns)][1:].to_numpy()
# Scaled by the first years alone, so that the forecasts that are scored know nothing later.
centre, spread = data[:100].mean(0), data[:100].std(0)
y = (data - centre) / spread


def prior_sds(lags):
    return 0.7 / np.arange(1, lags + 1)[:, None, None] * np.ones((3, 3))


def model(lags):
    coef = numpyro.sample("coef", dist.Normal(0, prior_sds(lags)).to_event(3))
    intercept = numpyro.sample("intercept", dist.Normal(0, 0.5).expand([3]).to_event(1))
    scales = numpyro.sample("scales", dist.HalfNormal(1).expand([3]).to_event(1))
    factor = scales[:, None] * numpyro.sample("correlation", dist.LKJCholesky(3, 2.0))
    network, head = networks.VAR(coef, intercept), heads.MultivariateGaussian(3, factor)
    d = AutoregressiveDistribution(network, head, (len(y) - KNOWN, 3), prefix=y[:KNOWN])
    numpyro.sample("y", d, obs=y[KNOWN:])


def closed_form(lags, factor):
    """The reference: the coefficients' posterior mean, given the noise's Cholesky factor."""
    lagged = [y[KNOWN - lag : -lag] for lag in range(1, lags + 1)]
    design = np.column_stack([*lagged, np.ones(len(y) - KNOWN)])
    noise_precision = np.linalg.inv(factor @ factor.T)
    sds = np.c_[*prior_sds(lags), np.full(3, 0.5)].ravel()
    precision = np.kron(noise_precision, design.T @ design) + np.diag(sds**-2)
    mean = np.linalg.solve(precision, (noise_precision @ y[KNOWN:].T @ design).ravel())
    return mean.reshape(3, -1)[:, :-1]  # without the intercepts


scores = {}
for lags in (1, 3):
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
    mcmc.run(key, lags)
    scores[f"VAR({lags})"] = ardist.lfo(key, mcmc, min_observations=120)
    draws = mcmc.get_samples()
    expected = closed_form(lags, (draws["scales"][..., None] * draws["correlation"]).mean(0))
    np.testing.assert_allclose(np.hstack(draws["coef"].mean(0)), expected, atol=0.04)
print(az.compare(scores).to_string(float_format="%.2f"))

paths = Predictive(ardist.forecast(model, HORIZON), mcmc.get_samples())(key, 3)["y_forecast"]
paths, years = paths * spread + centre, 1959.25 + np.arange(len(y) + HORIZON) / 4
figure, axes = plt.subplots(3, figsize=(9, 6), sharex=True, layout="constrained")
for i, (ax, label) in enumerate(zip(axes, columns.values())):
    ardist.plots.forecast(data[120:, i], paths[..., i], time=years[120:], ax=ax).set_ylabel(label)
figure.savefig("macro_var.png", dpi=100)
