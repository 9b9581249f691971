"""An AR model as a likelihood, then a long frame to a dated forecast. This is `make demo`."""

import arviz as az
import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks


def ar2(y):
    coef = numpyro.sample("coef", dist.Normal().expand([2]).to_event(1))
    network = networks.AR(coef, numpyro.sample("intercept", dist.Normal(0, 20)))
    head = heads.Gaussian(numpyro.sample("scale", dist.HalfNormal(30)))
    numpyro.sample("y", AutoregressiveDistribution(network, head, data=y), obs=y)


mcmc = MCMC(NUTS(ar2), num_warmup=300, num_samples=500)
mcmc.run(jax.random.key(0), ardist.TimeSeries(ardist.datasets.sunspots(), condition_on=2))
print(az.loo(ardist.to_arviz(mcmc)))  # from one term for each year

frame = ardist.datasets.co2()[:"1975"].dropna().rename_axis("month").reset_index()
co2 = ardist.TimeSeries(frame, time="month", value="co2", condition_on=24)


def airline(data):
    ma, seasonal_ma = numpyro.sample("ma", dist.Uniform(-1, 1).expand([2, 1]).to_event(2))
    scale = numpyro.sample("scale", dist.LogNormal(-1, 1))
    f = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12)
    ardist.observe("co2", AutoregressiveDistribution(f, data=data), data)


mcmc = MCMC(NUTS(airline), num_warmup=300, num_samples=500)
mcmc.run(jax.random.key(0), co2)
fit = ardist.to_arviz(mcmc, horizon=24)
print(ardist.forecast_table(fit))  # month, mean, q0.1, q0.5, q0.9
ardist.plots.forecast(co2, fit.predictions["co2"]).figure.savefig("forecast.png")
