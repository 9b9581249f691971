"""A Bayesian neural autoregression of the sunspot numbers, scored beside a linear one."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import random_eqx_module
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp
from statsmodels.tsa.api import AutoReg

import ardist
from ardist import AutoregressiveDistribution, heads, networks

LAGS, HELD_OUT = 9, 60
roots = np.sqrt(ardist.datasets.sunspots())
standard = (roots - roots[:-HELD_OUT].mean()) / roots[:-HELD_OUT].std()
earlier, whole = (ardist.TimeSeries(y, condition_on=LAGS) for y in (standard[:-HELD_OUT], standard))
template = networks.CausalConv(1, width=3, dilations=[1], kernel_size=LAGS, key=jax.random.key(0))


def linear():
    coef = numpyro.sample("coef", dist.Normal().expand([LAGS]).to_event(1))
    return networks.AR(coef, numpyro.sample("intercept", dist.Normal()))


def neural():
    return random_eqx_module("network", template, dist.Normal(0, 0.5))


def likelihood(network, y):
    head = heads.Gaussian(numpyro.sample("sigma", dist.HalfNormal(1)))
    return AutoregressiveDistribution(network(), head, data=y)


def model(network, y):
    numpyro.sample("y", likelihood(network, y), obs=y)


def held_out_log_density(network, draws):
    """One year can sway so flexible a network, and then `az.loo` is unreliable."""

    def terms(draw):
        d = numpyro.handlers.substitute(likelihood, draw)(network, whole)
        return d.step_log_probs(whole)[-HELD_OUT:]

    return logsumexp(jax.vmap(terms)(draws), 0, b=1 / len(draws["sigma"])).sum()


fits = {}
for name, network in {"linear": linear, "neural": neural}.items():
    mcmc = MCMC(NUTS(model, target_accept_prob=0.9), num_warmup=500, num_samples=1000)
    mcmc.run(jax.random.key(1), network, earlier)
    fits[name], score = ardist.to_arviz(mcmc), held_out_log_density(network, mcmc.get_samples())
    print(f"The {name} model gives the last {HELD_OUT} years a log density of {score:.1f}.")

# The weights are not identified, since units can swap places. Each year's likelihood is.
r_hat = split_gelman_rubin(fits["neural"]["log_likelihood"]["y"].values).max()
print(f"The largest R-hat of a year's likelihood under the network is {r_hat:.3f}.")
assert r_hat < 1.05

# The reference is least squares. The linear model must match it, and the network must fit better.
least_squares = AutoReg(standard[:-HELD_OUT], LAGS).fit()
coef = fits["linear"]["posterior"]["coef"].mean(["chain", "draw"])
np.testing.assert_allclose(coef, least_squares.params[1:], atol=0.03)
assert fits["neural"]["posterior"]["sigma"].mean() < np.sqrt(least_squares.sigma2)
