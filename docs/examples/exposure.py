"""Claims under a changing exposure, which the head reads as a covariate. The data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import statsmodels.api as sm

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
print(d.forecast(y, 6, covariates=policies[400:]).sample(key, (1000,)).mean(0))

# The same model is a Poisson regression on the last count, which statsmodels fits.
estimates = np.r_[d.network.network.intercept, d.network.network.coef]
lagged = sm.add_constant(np.log1p(np.r_[0, y[:-1]]))
reference = sm.GLM(np.asarray(y), lagged, sm.families.Poisson(), exposure=policies[:400, 0]).fit()
print(f"The truth is -3.5 and 0.2. The fit gives {estimates}, and statsmodels' {reference.params}.")
np.testing.assert_allclose(estimates, reference.params, atol=1e-3)
assert (abs(estimates - [-3.5, 0.2]) < 3 * reference.bse).all()
