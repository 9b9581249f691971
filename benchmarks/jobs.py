"""Two whole jobs in float32, with their compiling: a backtest, and a panel of counts with gaps."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import seconds, show, table
from tests.filters.models import AIRLINE, airline, of_series

KEY, SIZES = jax.random.key(0), {"num_warmup": 500, "num_samples": 1000, "progress_bar": False}


def seasonal(y):
    ma = (numpyro.sample(name, dist.Uniform(-1, 1)) for name in ("ma", "seasonal_ma"))
    network = airline(numpyro.sample("scale", dist.HalfNormal(0.1)), *ma)
    ardist.observe("y", of_series(network, y, 13), y[13:])


def backtest(first=90, horizon=12):
    def afresh(origin):
        fit = MCMC(NUTS(seasonal), **SIZES)
        fit.run(KEY, AIRLINE[: 13 + origin])
        future = Predictive(ardist.forecast(seasonal, horizon), fit.get_samples())
        return future(KEY, AIRLINE[: 13 + origin])["y_forecast"]

    mcmc, origins = MCMC(NUTS(seasonal), **SIZES), range(first, 131 - horizon + 1)
    mcmc.run(KEY, AIRLINE)
    options = {"min_observations": first, "horizon": horizon, "progress": False}
    ours = seconds(lambda: ardist.backtest(KEY, mcmc, **options)["draws"].values)
    loop = seconds(lambda: [afresh(origin) for origin in origins])
    return f"airline, {len(origins)} origins", show(ours), show(loop), f"{loop / ours:.1f}"


def counts(coef, intercept):
    network = networks.Transformed(networks.AR(coef, intercept), jnp.log1p)
    return AutoregressiveDistribution(network, heads.Poisson(), 200)


def gaps():
    y = np.array(counts([0.6], 0.7).sample(KEY, (50,)), float)
    y[np.random.default_rng(0).random(y.shape) < 0.1] = np.nan

    def model():
        parameters = (numpyro.sample(name, dist.Normal()) for name in ("coef", "intercept"))
        d = counts(*parameters)
        with numpyro.plate("series", 50):
            ardist.observe("y", d, y)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model, dense_mass=True)), **SIZES)
    time = seconds(lambda: (mcmc.run(KEY), mcmc.get_samples()))
    draws = {name: np.asarray(values, float) for name, values in mcmc.get_samples().items()}
    worst = min(float(az.ess(gap[None])) for gap in draws["y_missing"].T)
    coef = draws["coef"]
    return (
        int(np.isnan(y).sum()),
        show(time),
        f"{coef.mean():.3f}",
        f"{az.ess(coef[None]):.0f}",
        f"{worst:.0f}",
    )


def main():
    table(("gaps", "time", "coef (true 0.6)", "its ESS", "least ESS of a gap"), [gaps()])
    table(("backtest", "ardist", "fresh runs", "times faster"), [backtest()])
