"""A MADE distribution as an SVI guide follows correlations that `AutoNormal` cannot."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.contrib.module import eqx_module
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from ardist import AutoregressiveDistribution, heads, networks

SIZE, key = 6, jax.random.key(0)
rng = np.random.default_rng(0)
predictors = rng.normal(size=(30, 1)) + 0.2 * rng.normal(size=(30, SIZE))  # nearly collinear
y = predictors @ rng.normal(size=SIZE) + rng.normal(size=30)
made = networks.MADE(SIZE, 2, width=24, depth=1, key=key)


def model():
    coef = numpyro.sample("coef", dist.Normal().expand([SIZE]).to_event(1))
    numpyro.sample("y", dist.Normal(predictors @ coef).to_event(1), obs=y)


def made_guide():
    network = eqx_module("made", made)
    numpyro.sample("coef", AutoregressiveDistribution(network, heads.Gaussian(), SIZE))


elbos = {}
for name, guide in {"AutoNormal": AutoNormal(model), "MADE": made_guide}.items():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 3000))
    params = SVI(model, guide, optimizer, Trace_ELBO(16)).run(key, 3000, progress_bar=False).params
    elbos[name] = -Trace_ELBO(20_000).loss(key, params, model, guide)
    print(f"{name}: ELBO {elbos[name]:.2f}")

# The posterior is normal, so the best ELBO of each kind of guide has a closed form.
evidence = dist.MultivariateNormal(np.zeros(30), predictors @ predictors.T + np.eye(30)).log_prob(y)
print(f"The log evidence, which no ELBO can exceed: {evidence:.2f}")
precision = predictors.T @ predictors + np.eye(SIZE)
cost_of_independence = (np.log(precision.diagonal()).sum() - np.linalg.slogdet(precision)[1]) / 2
np.testing.assert_allclose(elbos["MADE"], evidence, atol=0.05)
np.testing.assert_allclose(elbos["AutoNormal"], evidence - cost_of_independence, atol=0.1)
