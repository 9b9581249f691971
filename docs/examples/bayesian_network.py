"""A Bayesian neural autoregression of the sunspot numbers, ranked beside a linear one."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import random_eqx_module
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, heads, networks

LAGS = 9
y = np.sqrt(ardist.datasets.sunspots())
y = ardist.TimeSeries((y - y.mean()) / y.std(), condition_on=LAGS)
template = networks.CausalConv(1, width=3, dilations=[1], kernel_size=LAGS, key=jax.random.key(0))


def linear():
    coef = numpyro.sample("coef", dist.Normal().expand([LAGS]).to_event(1))
    return networks.AR(coef, numpyro.sample("intercept", dist.Normal()))


def neural():
    return random_eqx_module("network", template, dist.Normal(0, 0.5))


def model(network):
    head = heads.Gaussian(numpyro.sample("sigma", dist.HalfNormal(1)))
    numpyro.sample("y", AutoregressiveDistribution(network(), head, data=y), obs=y)


fits = {}
for network in (linear, neural):
    mcmc = MCMC(NUTS(model, target_accept_prob=0.9), num_warmup=500, num_samples=1000)
    mcmc.run(jax.random.key(1), network)
    fits[network.__name__] = ardist.to_arviz(mcmc)
# The weights are not identified, since units can swap places. The predictions are.
print(az.compare(fits).to_string(float_format="%.2f"))
