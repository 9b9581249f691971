"""The airline model of the euro area's equipment orders: a forecast, residuals and a backtest."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import elec_equip
from statsmodels.tsa.api import SARIMAX

import ardist
from ardist import AutoregressiveDistribution, filters

key, orders = jax.random.key(0), ardist.TimeSeries(elec_equip.load_pandas().data, condition_on=13)


def likelihood(y):
    ma, seasonal_ma = numpyro.sample("ma", dist.Uniform(-1, 1).expand([2, 1]).to_event(2))
    scale = numpyro.sample("scale", dist.HalfNormal(0.1))
    f = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12)
    logs = dist.transforms.ExpTransform()
    return AutoregressiveDistribution(f, data=y, transform=logs)


def model(y):
    ardist.observe("orders", likelihood(y), y)


mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500)
mcmc.run(key, orders)
figure = plt.figure(figsize=(11, 8), layout="constrained")
axes = figure.subplot_mosaic("AAAAAA;BBCCDD;EEEFFF")
future = ardist.to_arviz(mcmc, horizon=24).predictions["orders"]
ardist.plots.forecast(orders, future, ax=axes["A"]).set(ylabel="new orders (2005 = 100)")
means = {site: draws.mean(0) for site, draws in mcmc.get_samples().items()}
d = numpyro.handlers.substitute(likelihood, means)(orders)
ardist.plots.residuals(key, d, orders, axes=[axes[k] for k in "BCD"])
result = ardist.backtest(key, mcmc, min_observations=60, horizon=12, stride=5)
ardist.plots.backtest(result, axes=[axes[k] for k in "EF"])
figure.savefig("seasonal.png", dpi=90)

# The reference is statsmodels' maximum-likelihood fit to the logs, and its forecast.
log_orders = np.log(np.r_[orders.prefix, orders.values])
reference = SARIMAX(log_orders, order=(0, 1, 1), seasonal_order=(0, 1, 1, 12)).fit(disp=False)
print(
    f"The MA coefficients are {means['ma'].ravel()}, and statsmodels' are {reference.params[:2]}."
)
np.testing.assert_allclose(means["ma"].ravel(), reference.params[:2], atol=0.03)
np.testing.assert_allclose(
    future.median(["chain", "draw"]), np.exp(reference.forecast(24)), rtol=0.025
)
