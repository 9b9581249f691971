"""Shops with promotions and stock-outs, from a long frame to forecasts. The data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, init_to_median

import ardist
from ardist import AutoregressiveDistribution, filters

rng, weeks = np.random.default_rng(0), pd.date_range("2024-01-07", periods=56, freq="W")
frame = pd.MultiIndex.from_product([list("ABCDEF"), weeks], names=["shop", "week"]).to_frame(False)
frame["promotion"] = rng.random(len(frame)) < 0.2
log_demand = rng.normal(3, 0.3, (6, 1)) + rng.normal(0, 0.03, 56).cumsum()
demand = rng.poisson(np.exp(log_demand.ravel() + 0.5 * frame["promotion"]))
frame["sales"] = pd.Series(np.minimum(demand, 35)).where(frame["week"] < "2025")
frame["sold_out"] = frame["sales"] == 35
frame = frame.drop(range(20))  # The first shop opened late.
names = {"time": "week", "id": "shop", "value": "sales"}
data = ardist.TimeSeries(frame, **names, covariates=["promotion", "sold_out"])


@numpyro.handlers.reparam(config={"trend": ardist.InnovationReparam()})
def model(data):
    promotion, sold_out = np.moveaxis(np.nan_to_num(data.covariates), -1, 0)
    f = filters.Trend(numpyro.sample("scale", dist.HalfNormal(0.1)), initial_scale=0.1)
    trend = numpyro.sample("trend", AutoregressiveDistribution(f, event_shape=len(data.time)))
    uplift = numpyro.sample("uplift", dist.Normal())
    with numpyro.plate("shop", len(data.ids)):
        level = numpyro.sample("level", dist.Normal(3, 1))
        rate = jnp.exp(level[:, None] + trend[data.time_index] + uplift * promotion)
        at_least = np.where(sold_out, data.values, np.nan)
        ardist.observe("demand", dist.Poisson(rate), data, upper=at_least)


kernel = NUTS(model, init_strategy=init_to_median, target_accept_prob=0.9)
mcmc = MCMC(kernel, num_warmup=500, num_samples=2000)
mcmc.run(jax.random.key(0), data)
table = ardist.forecast_table(ardist.to_arviz(mcmc, horizon=4))
print(table.to_string())

# The reference is the simulation's uplift, and its demand in the weeks that were forecast.
uplift = mcmc.get_samples()["uplift"]
print(f"The uplift is 0.5, and is estimated as {uplift.mean():.2f} ± {uplift.std():.2f}.")
assert abs(uplift.mean() - 0.5) < 3 * uplift.std() < 0.15
happened = demand.reshape(6, 56)[:, -4:].ravel()
coverage = np.mean((table["q0.1"] <= happened) & (happened <= table["q0.9"]))
print(f"The 80% intervals hold {coverage:.0%} of the demand that followed.")
assert coverage > 0.65
