"""The level of the Nile, through two gaps of twenty years."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import nile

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
