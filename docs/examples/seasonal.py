"""The airline model forecasts the euro area's monthly orders of electrical equipment."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, Predictive
from statsmodels.datasets import elec_equip

import ardist
from ardist import AutoregressiveDistribution, filters

key, orders = jax.random.key(0), elec_equip.load_pandas().data.iloc[:, 0]
y = np.log(orders.to_numpy())


def model():
    ma, seasonal_ma = numpyro.sample("ma", dist.Uniform(-1, 1).expand([2, 1]).to_event(2))
    scale = numpyro.sample("scale", dist.HalfNormal(0.1))
    f = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12)
    ardist.observe("y", AutoregressiveDistribution(f, f.head, len(y) - 13, prefix=y[:13]), y[13:])


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
mcmc.run(key)
mcmc.print_summary()
paths = np.exp(Predictive(ardist.forecast(model, 24), mcmc.get_samples())(key)["y_forecast"])
months = pd.date_range(orders.index[-96], periods=120, freq="MS")
ax = ardist.plots.forecast(orders[-96:], paths, time=months)
ax.set(ylabel="new orders (2005 = 100)")
ax.figure.savefig("seasonal.png", dpi=100)
