"""Stochastic volatility beside R's stochvol, and a backtest of a panel. All of it is in float32.

Both sides have stochvol's default priors, with an sd of 10 for the mean. The variable `RSCRIPT`
names an `Rscript` that has the package.
"""

import io
import os
import subprocess

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arch.data import sp500
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from benchmarks.timing import seconds, show, table

KEY, RETURNS = jax.random.key(0), 100 * np.diff(np.log(sp500.load()["Adj Close"]))[-1000:]
RETURNS -= RETURNS.mean()
STOCHVOL = """
set.seed(0)
y <- scan("stdin", quiet = TRUE)
fit <- stochvol::svsample(y, 50000, 5000, priormu = c(0, 10), keeptime = "last", quiet = TRUE)
draws <- as.matrix(fit$para)[, c("mu", "phi", "sigma")]
write.table(cbind(draws, fit$runtime[["elapsed"]]), row.names = FALSE, col.names = FALSE)
"""


@numpyro.handlers.reparam(config={"h": ardist.InnovationReparam()})
def volatility(data):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    phi = 2 * numpyro.sample("half", dist.Beta(5, 1.5)) - 1
    network = networks.StationaryAR(phi[None], numpyro.sample("sigma", dist.HalfNormal()), mu)
    h = numpyro.sample("h", AutoregressiveDistribution(network, heads.Gaussian(), len(data)))
    ardist.observe("returns", dist.Normal(0, jnp.exp(h / 2)), data)


@jax.jit
def chain(key):
    mcmc = MCMC(NUTS(volatility), num_warmup=500, num_samples=5000, progress_bar=False)
    mcmc.run(key, ardist.TimeSeries(RETURNS))
    draws = mcmc.get_samples()
    return jnp.stack([draws["mu"], 2 * draws["half"] - 1, draws["sigma"]])


def row(name, draws, running, compiling):
    least = min(float(az.ess(np.asarray(own, float)[None])) for own in draws)
    means = ", ".join(f"{mean:.3f}" for mean in np.mean(draws, 1))
    rates = (f"{least / time:.0f}" for time in (running, running + compiling))
    return name, means, f"{least:.0f}", show(running), show(compiling), *rates


def samplers():
    first, running = (seconds(lambda: chain(KEY)) for _ in range(2))
    yield row("ardist", chain(KEY), running, first - running)
    if rscript := os.environ.get("RSCRIPT"):
        given = "\n".join(map(str, RETURNS))
        text = subprocess.check_output([rscript, "-e", STOCHVOL], input=given, text=True)
        *draws, times = np.loadtxt(io.StringIO(text)).T
        yield row("stochvol", draws, times[0], 0)


def panel(data):
    typical = numpyro.sample("typical", dist.Normal(0, 1).expand([2]).to_event(1))
    with numpyro.plate("series", 100):
        scales = numpyro.sample("scales", dist.LogNormal(typical, 0.5).to_event(1))
        f = filters.Structural(scales[:, 0], level=filters.Trend(scales[:, 1]))
        ardist.observe("y", AutoregressiveDistribution(f, data=data), data)


def backtest():
    walks, noise = np.random.default_rng(0).normal(size=(2, 100, 120))
    mcmc = MCMC(NUTS(panel), num_warmup=500, num_samples=1000, progress_bar=False)
    data = ardist.TimeSeries(walks.cumsum(1) / 2 + noise, condition_on=1)
    fitting = seconds(lambda: (mcmc.run(KEY, data), mcmc.get_samples()))
    options = {"min_observations": 102, "horizon": 6, "refit_every": 4, "progress": False}
    testing = seconds(lambda: ardist.backtest(KEY, mcmc, **options)["draws"].values)
    return "100 local levels of 120 steps, 12 origins", show(fitting), show(testing)


def main():
    header = "sampler", "means", "least ESS", "running", "compiling", "ESS/s", "with compiling"
    table(header, samplers())
    table(("backtest", "the first fit", "3 refits and 12 forecasts"), [backtest()])
