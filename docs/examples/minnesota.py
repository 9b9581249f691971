"""A Bayesian VAR with a Minnesota prior, and its responses to a rise in the interest rate."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import macrodata

import ardist
from ardist import AutoregressiveDistribution, heads, networks

LAGS, HORIZON, key = 4, 20, jax.random.key(0)
y = macrodata.load_pandas().data[["infl", "unemp", "tbilrate"]][1:]
# On this scale one prior suits every variable. The data stay in their own units.
units = dist.transforms.AffineTransform(y[:40].mean(), y[:40].diff().std())
# Each variable is near a random walk. Far lags, and other variables' lags, are shrunk more.
walk = np.eye(3) * (np.arange(LAGS) == 0)[:, None, None]
spread = 0.2 * (0.5 + 0.5 * np.eye(3)) / np.arange(1, LAGS + 1)[:, None, None]


def likelihood(draw, steps, prefix):
    network = networks.VAR(draw["coef"], draw["intercept"])
    head = heads.MultivariateGaussian(3, draw["scales"][:, None] * draw["correlation"])
    return AutoregressiveDistribution(network, head, (steps, 3), prefix=prefix, transform=units)


def model(y):
    priors = {
        "coef": dist.Normal(walk, spread).to_event(3),
        "intercept": dist.Normal(0, 1).expand([3]).to_event(1),
        "scales": dist.HalfNormal(3).expand([3]).to_event(1),
        "correlation": dist.LKJCholesky(3, 2.0),
    }
    draw = {name: numpyro.sample(name, prior) for name, prior in priors.items()}
    ardist.observe("y", likelihood(draw, len(y) - LAGS, y[:LAGS]), y[LAGS:])


def response(draw):
    """The mean path after one point more of the rate, less the path without it.

    The rate is ordered last: within the quarter, it moves nothing else.
    """
    prefixes = np.stack([y[-LAGS:], y[-LAGS:] + np.outer(np.arange(LAGS) == LAGS - 1, [0, 0, 1])])
    usual, shocked = likelihood(draw, HORIZON, prefixes).sample(key, temperature=0)
    return shocked - usual


mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=1000, num_samples=1000)
mcmc.run(key, y)
responses = jax.vmap(response)(mcmc.get_samples())
figure, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
for i, (ax, name) in enumerate(zip(axes, ["inflation", "unemployment", "interest rate"])):
    ardist.plots.forecast([i == 2], responses[..., i], ax=ax).get_legend().remove()
    ax.axhline(0, color="grey", linewidth=1)
    ax.set(title=name, xlabel="quarters after the rise")
figure.savefig("minnesota.png", dpi=90)

# The reference is the coefficients' normal posterior given the noise's covariance, in closed form.
draws, z = mcmc.get_samples(), ((y - y[:40].mean()) / y[:40].diff().std()).to_numpy()
factor = (draws["scales"][..., None] * draws["correlation"]).mean(0)
noise_precision = np.linalg.inv(factor @ factor.T)
lagged = np.column_stack(
    [*(z[LAGS - lag : -lag] for lag in range(1, LAGS + 1)), np.ones(len(z) - LAGS)]
)
prior_mean, prior_sd = np.c_[*walk, np.zeros(3)].ravel(), np.c_[*spread, np.ones(3)].ravel()
precision = np.kron(noise_precision, lagged.T @ lagged) + np.diag(prior_sd**-2)
weighted = (noise_precision @ z[LAGS:].T @ lagged).ravel() + prior_mean / prior_sd**2
expected = np.linalg.solve(precision, weighted).reshape(3, -1)
np.testing.assert_allclose(np.hstack(draws["coef"].mean(0)), expected[:, :-1], atol=0.015)
# After one quarter, the response is the first lag's coefficient of the rate, in the data's units.
sds = y[:40].diff().std().to_numpy()
np.testing.assert_allclose(responses[:, 0], draws["coef"][:, 0, :, 2] * sds / sds[2], atol=1e-4)
