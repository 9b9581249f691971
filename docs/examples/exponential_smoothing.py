"""A damped trend with multiplicative seasons and errors, under NUTS, to a table of forecasts."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median
from statsmodels.datasets import elec_equip
from statsmodels.tsa.api import ETSModel

import ardist
from ardist import AutoregressiveDistribution, heads, networks

orders = ardist.TimeSeries(elec_equip.load_pandas().data)


def model(y):
    first = np.log(y.values[:12])  # The priors of the first states are in the data's units.
    level = numpyro.sample("level", dist.LogNormal(first.mean(), 0.2))
    season = numpyro.sample("season", dist.LogNormal(first - first.mean(), 0.2).to_event(1))
    # As shares, `beta` and `gamma` stay in the usual region.
    alpha, beta, gamma = numpyro.sample("shares", dist.Beta(2, 2).expand([3]).to_event(1))
    network = networks.ETS(
        alpha,
        level=level,
        beta=beta * alpha,
        damping=numpyro.sample("damping", dist.Uniform(0.8, 0.98)),
        gamma=gamma * (1 - alpha),
        season=season / season.mean(),
        scale=numpyro.sample("scale", dist.HalfNormal(0.1)),
        error="mul",
        seasonality="mul",
    )
    ardist.observe("orders", AutoregressiveDistribution(network, heads.Gaussian(), data=y), y)


mcmc = MCMC(NUTS(model, init_strategy=init_to_median), num_warmup=500, num_samples=2000)
mcmc.run(jax.random.key(0), orders)
mcmc.print_summary()
table = ardist.forecast_table(ardist.to_arviz(mcmc, horizon=12))
print(table)

# The reference is the forecast of statsmodels' maximum-likelihood fit.
reference = ETSModel(orders.values, "mul", "add", True, "mul", 12).fit(disp=False).forecast(12)
print("statsmodels forecasts", reference.round(1))
np.testing.assert_allclose(table["mean"], reference, rtol=0.015)
