"""Time and peak memory at a usual size and at ten times that, each in a fresh process.

Times include compilation. Memory is how far the process's peak rose above that after set-up.
Each process may take 8 GB at most.
"""

import multiprocessing
import resource

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.module import random_eqx_module
from numpyro.infer import MCMC, NUTS, init_to_median

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from benchmarks.neural import KEY, made
from benchmarks.timing import seconds, show, table


def both_ways(d):
    return lambda: d.log_prob(d.sample(KEY))


def steps_of_arma(size):
    return both_ways(AutoregressiveDistribution(networks.ARMA(0.5, 0.3), heads.Gaussian(1.0), size))


def steps_of_a_convolution(size):
    network = networks.CausalConv(2, width=32, dilations=[1, 2, 4, 8], key=KEY)
    return both_ways(AutoregressiveDistribution(network, heads.Gaussian(), size))


def draws_of_made(size):
    return both_ways(made()[0].expand((size,)))


def series_of_garch(size):
    network = networks.GARCH(np.full(size, 0.1), 0.2, 0.7)
    return both_ways(AutoregressiveDistribution(network, heads.Gaussian(), 200))


def neural_posterior_draws_in_to_arviz(size):
    import arviz  # noqa: F401

    template = networks.CausalConv(2, width=16, dilations=[1, 2, 4], key=KEY)

    def model():
        network = random_eqx_module("network", template, dist.Normal(0, 0.3))
        d = AutoregressiveDistribution(network, heads.Gaussian(), 1000)
        numpyro.sample("y", d, obs=np.sin(np.arange(1000)))

    # Only the conversion is measured, so the chain need move but not mix.
    kernel = NUTS(model, step_size=1e-3, max_tree_depth=1, init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=size, progress_bar=False)
    mcmc.run(KEY)
    jax.block_until_ready(mcmc.get_samples())
    return lambda: ardist.to_arviz(mcmc)


def steps_in_check(size):
    d = AutoregressiveDistribution(networks.AR([0.5, 0.2]), heads.Gaussian(1.0), size)
    return lambda: d.check(KEY).raise_if_failed()


def seasonal(steps, period=12, scale=0.5):
    """A level and a season, and their values with a gap."""
    y = np.random.default_rng(0).normal(size=(*np.shape(scale), period + steps)).cumsum(-1)
    y[..., -5] = np.nan
    f = filters.Structural(1.0, level=filters.Trend(scale), season=filters.Seasonal(period, 0.1))
    return AutoregressiveDistribution(f, f.head, steps, prefix=y[..., :period]), y[..., period:]


def filter_job(d, y, draws=10):
    gradient = jax.grad(lambda f: d.replace(network=f, observed=~np.isnan(y)).log_prob(y).sum())
    return lambda: (
        jax.jit(gradient)(d.network),
        d.smooth(y),
        d.impute(KEY, y, ~np.isnan(y), draws),
        d.forecast(y, 24).sample(KEY, (draws,)),
    )


def steps_of_a_filter(size):
    return filter_job(*seasonal(size))


def states_of_a_filter(size):
    return filter_job(*seasonal(500, size))


def series_of_a_filter(size):
    return filter_job(*seasonal(200, scale=np.linspace(0.5, 1, size)))


def draws_of_a_filter(size):
    return filter_job(*seasonal(200), size)


def origins_of_a_backtest(size):
    def model(y):
        f = filters.Trend(numpyro.sample("scale", dist.HalfNormal()))
        ardist.observe("y", AutoregressiveDistribution(f, f.head, 299, prefix=y[:1]), y[1:])

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=500, progress_bar=False)
    mcmc.run(KEY, np.random.default_rng(0).normal(size=300).cumsum())
    options = {"min_observations": 288 - size, "horizon": 12, "progress": False}
    return lambda: ardist.backtest(KEY, mcmc, **options)["crps"].values


def series_in_gap_gibbs(size):
    y = np.random.default_rng(0).poisson(3, (size, 100)).astype(float)
    y[:, 5::10] = np.nan

    def model():
        network = networks.Transformed(
            networks.AR(numpyro.sample("coef", dist.Normal())), jnp.log1p
        )
        with numpyro.plate("series", size):
            ardist.observe("y", AutoregressiveDistribution(network, heads.Poisson(), 100), y)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=50, num_samples=50, progress_bar=False)
    return lambda: (mcmc.run(KEY), mcmc.get_samples())


def series_under_PerSeries(size):
    """From a long frame to a table of forecasts, with 100 draws for each series."""
    import arviz  # noqa: F401

    y = np.random.default_rng(0).normal(size=(size, 60)).cumsum(1)
    frame = pd.DataFrame(y).stack().rename_axis(["id", "step"]).reset_index(name="y")

    def model(data):
        f = filters.Trend(numpyro.sample("scale", dist.HalfNormal()))
        ardist.observe("y", AutoregressiveDistribution(f, data=data), data)

    def run():
        kernel = ardist.PerSeries(NUTS(model))
        mcmc = MCMC(kernel, num_warmup=100, num_samples=100, progress_bar=False)
        mcmc.run(KEY, ardist.TimeSeries(frame, time="step", id="id", value="y", condition_on=1))
        return ardist.forecast_table(ardist.to_arviz(mcmc, horizon=12, progress=False))

    return run


def table_job(rows, columns, draws=2):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    x[np.random.default_rng(1).random(x.shape) < 0.2] = np.nan
    network = networks.AnyOrder(columns, 2, width=64, depth=2, key=KEY)
    d = AutoregressiveDistribution(network, heads.Gaussian(), columns)

    def run():
        fitted, _ = ardist.fit(KEY, d, x, max_epochs=2, progress=False)
        return fitted.impute(KEY, x, ~np.isnan(x), draws)

    return run


def rows_of_AnyOrder(size):
    return table_job(size, 20)


def columns_of_AnyOrder(size):
    return table_job(500, size)


def draws_of_AnyOrder(size):
    return table_job(500, 20, size)


def panel_job(series, steps):
    y = np.random.default_rng(0).normal(size=(series, steps)).cumsum(1)
    network = networks.Scaled(networks.CausalConv(3, width=16, dilations=[1, 2, 4], key=KEY), 12)
    lengths = steps - np.arange(series) % 50
    d = AutoregressiveDistribution(network, heads.StudentT(), steps, lengths=lengths)

    def run():
        fitted, _ = ardist.fit(KEY, d, y, window=48, max_epochs=2, progress=False)
        return fitted.forecast(y, 24).sample(KEY, (100,))

    return run


def series_in_windows(size):
    return panel_job(size, 200)


def steps_in_windows(size):
    return panel_job(10, size)


SIZES = {
    steps_of_arma: 100_000,
    steps_of_a_convolution: 10_000,
    draws_of_made: 640,
    series_of_garch: 10_000,
    neural_posterior_draws_in_to_arviz: 400,
    steps_in_check: 10_000,
    steps_of_a_filter: 2000,
    states_of_a_filter: 12,
    series_of_a_filter: 100,
    draws_of_a_filter: 1000,
    origins_of_a_backtest: 20,
    series_in_gap_gibbs: 20,
    series_under_PerSeries: 1000,
    rows_of_AnyOrder: 5000,
    columns_of_AnyOrder: 30,
    draws_of_AnyOrder: 20,
    series_in_windows: 300,
    steps_in_windows: 10_000,
}


def measure(job, size):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30, 8 * 2**30))
    run = job(size)
    before = peak()
    return f"{show(seconds(run))}, {peak() - before:.0f} MB"


def main():
    def row(job, size):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            cells = [pool.apply(measure, (job, size * factor)) for factor in (1, 10)]
        return job.__name__.replace("_", " ").replace("to arviz", "to_arviz"), f"{size:,}", *cells

    table(
        ("what grows", "usual size", "at that size", "at ten times"),
        map(row, SIZES, SIZES.values()),
    )
