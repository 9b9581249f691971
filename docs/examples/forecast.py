"""From a dated series with gaps to ranked models and a dated forecast. This is `make demo`."""

import arviz as az
import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, filters

co2 = ardist.datasets.co2()[:"1975"]  # a monthly pandas Series in ppm, with gaps


def model(y, seasonal_d, transform):
    ma, seasonal_ma = numpyro.sample("ma", dist.Uniform(-1, 1).expand([2, 1]).to_event(2))
    scale = numpyro.sample("scale", dist.LogNormal(-3, 3))
    f = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=seasonal_d, period=12)
    d = AutoregressiveDistribution(f, f.head, len(y) - 24, prefix=y[:24], transform=transform)
    ardist.observe("co2", d, y[24:])


logs = dist.transforms.ExpTransform()
fits = {}
for name, options in {"no season": (0, None), "levels": (1, None), "logs": (1, logs)}.items():
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500)
    mcmc.run(jax.random.key(0), co2, *options)
    fits[name] = ardist.to_arviz(mcmc, horizon=24)

print(ranking := az.compare(fits))
future = fits[ranking.index[0]].predictions["co2"]
print(future.sel(time="1977-05").quantile([0.05, 0.5, 0.95]).to_series())
ardist.plots.forecast(co2["1963":], future).figure.savefig("forecast.png")
