"""Claims under a changing exposure, which the head reads as a covariate. The data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import ardist
from ardist import AutoregressiveDistribution, networks

key, policies = jax.random.key(0), np.linspace(100, 900, 406)[:, None]


def claims(log_rate, covariates):
    return dist.Poisson(covariates[0] * jnp.exp(log_rate))


def model(coef, intercept):
    network = networks.Transformed(networks.AR([coef], intercept), jnp.log1p)
    return AutoregressiveDistribution(network, claims, 400, covariates=policies[:400])


y = model(0.2, -3.5).sample(key)
d, _ = ardist.fit(key, model(0.0, 0.0), y)
print("The truth is 0.2 and -3.5:", d.network.network.coef, d.network.network.intercept)
print(d.forecast(y, 6, covariates=policies[400:]).sample(key, (1000,)).mean(0))
