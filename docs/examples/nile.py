"""The level of the Nile, through two gaps of twenty years."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import nile
from statsmodels.tsa.api import UnobservedComponents

import ardist
from ardist import AutoregressiveDistribution, filters

years, flow = nile.load_pandas().data.to_numpy().T
y = flow.copy()
y[20:40] = y[60:80] = np.nan


def likelihood(scales):
    f = filters.Structural(scales[0], level=filters.Trend(scales[1]))
    return AutoregressiveDistribution(f, f.head, len(y) - 1, prefix=y[:1])


def model():
    scales = numpyro.sample("scales", dist.HalfNormal(200).expand([2]).to_event(1))
    ardist.observe("y", likelihood(scales), y[1:])


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
mcmc.run(jax.random.key(0))
mcmc.print_summary()
parts = jax.vmap(lambda scales: likelihood(scales).smooth(y[1:]))(mcmc.get_samples()["scales"])
(ax,) = ardist.plots.components(parts, time=years)
ax.plot(years, y, "k.", label="observed")
ax.plot(years[np.isnan(y)], flow[np.isnan(y)], "x", color="C1", label="held out")
ax.legend(ncols=3, frameon=False)
ax.figure.savefig("nile.png", dpi=100)

# The reference is the posterior mean on a grid, from statsmodels' likelihood of the same model.
reference = UnobservedComponents(y, "llevel", use_exact_diffuse=True)
grid = np.mgrid[80:200:4, 1:140:3].reshape(2, -1).T
log_posterior = [reference.loglike(scales**2.0) - scales @ scales / (2 * 200**2) for scales in grid]
expected = np.average(grid, 0, np.exp(log_posterior - np.max(log_posterior)))
print("On the grid, the scales have the means", expected.round(1))
np.testing.assert_allclose(mcmc.get_samples()["scales"].mean(0), expected, atol=2.5)
