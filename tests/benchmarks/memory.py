"""Time and peak memory at a usual size and at ten times that, each in a fresh process.

Times include compilation. Memory is how far the process's peak rose above that after set-up.
"""

import multiprocessing
import resource

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import random_eqx_module
from numpyro.infer import MCMC, NUTS, init_to_median

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.benchmarks.neural import KEY, made
from tests.benchmarks.timing import seconds, show, table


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


SIZES = {
    steps_of_arma: 100_000,
    steps_of_a_convolution: 10_000,
    draws_of_made: 640,
    series_of_garch: 10_000,
    neural_posterior_draws_in_to_arviz: 400,
    steps_in_check: 10_000,
}


def measure(job, size):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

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
