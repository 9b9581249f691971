"""A latent log variance of the S&P 500's returns, and a backtest of their value at risk."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arch import arch_model
from arch.data import sp500
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, heads, networks

key, returns = jax.random.key(0), 100 * np.log(sp500.load()["Adj Close"]).diff()
data = ardist.TimeSeries(returns["2017":], freq="rows")  # Each trading day is a step.


@numpyro.handlers.reparam(config={"h": ardist.InnovationReparam()})
def model(data):
    persistence = numpyro.sample("persistence", dist.Beta(20, 1.5))
    scale = numpyro.sample("scale", dist.HalfNormal(0.5))
    network = networks.StationaryAR(persistence, scale, numpyro.sample("mean", dist.Normal(0, 2)))
    h = numpyro.sample("h", AutoregressiveDistribution(network, heads.Gaussian(), len(data)))
    ardist.observe("returns", dist.Normal(0, jnp.exp(h / 2)), data)


mcmc = MCMC(NUTS(model, target_accept_prob=0.995), num_warmup=500, num_samples=1000)
mcmc.run(key, data)
print(ardist.forecast_table(ardist.to_arviz(mcmc, horizon=5), quantiles=[0.01, 0.05]))

# A refit every five days forecasts each of the next five.
result = ardist.backtest(key, mcmc, start="2018-07-01", horizon=5, stride=5)
is_breach = result["observed"] < result["draws"].quantile(0.05, "draw")
print(f"The 5% value at risk was breached on {is_breach.sum():d} of {is_breach.size} days.")
print(ardist.compare_backtests({"stochastic volatility": result}).round(3).to_string())

# The reference is the volatility of arch's GARCH. It reads only the past, so it is a day later.
garch = arch_model(data.values, "Zero", dist="t").fit(disp="off").conditional_volatility[1:]
volatility = np.exp(mcmc.get_samples()["h"] / 2).mean(0)[:-1]
correlation, ratio = np.corrcoef(np.log([volatility, garch]))[0, 1], np.median(volatility / garch)
print(f"The volatility is {ratio:.2f} times GARCH's, with a correlation of {correlation:.2f}.")
assert correlation > 0.8 and 0.8 < ratio < 1.2
