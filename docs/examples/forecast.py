"""From a frame with missing months to a dated forecast. This is `make demo`."""

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, filters

frame = ardist.datasets.co2()[:"1975"].dropna().reset_index()  # with the columns month and co2
# The model reads the first 24 months to get started, and scores the rest.
co2 = ardist.TimeSeries(frame, time="month", value="co2", condition_on=24)


def model(data):
    ma = numpyro.sample("ma", dist.Uniform(-1, 1))
    seasonal_ma = numpyro.sample("seasonal_ma", dist.Uniform(-1, 1))
    scale = numpyro.sample("scale", dist.LogNormal(-1, 1))  # of a month's error, in ppm
    sarima = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12)
    ardist.observe("co2", AutoregressiveDistribution(sarima, data=data), data)


mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500)
mcmc.run(jax.random.key(0), co2)
fit = ardist.to_arviz(mcmc, horizon=24)
print(ardist.forecast_table(fit).head(3))
ardist.plots.forecast(co2, fit.predictions["co2"]).figure.savefig("forecast.png")
