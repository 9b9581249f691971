"""What `to_arviz` costs when it is called again, with and without JAX's persistent cache."""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks.timing import show, table

JOB = """
import json, time
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import arviz
from numpyro.infer import MCMC, NUTS
import ardist
from ardist import AutoregressiveDistribution, filters

def airline(data):
    ma = numpyro.sample("ma", dist.Uniform(-1, 1).expand([2]))
    scale = numpyro.sample("scale", dist.HalfNormal())
    f = filters.SARIMA(scale, ma=ma[:1], d=1, seasonal_ma=ma[1:], seasonal_d=1, period=12)
    ardist.observe("y", AutoregressiveDistribution(f, data=data), data)

def fitted(seed):
    y = np.random.default_rng(seed).normal(size=144).cumsum()
    mcmc = MCMC(NUTS(airline), num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), ardist.TimeSeries(y, condition_on=13))
    return mcmc

def seconds(mcmc):
    jax.block_until_ready(mcmc.get_samples())
    start = time.perf_counter()
    ardist.to_arviz(mcmc, horizon=12)
    return time.perf_counter() - start

first, other = fitted(0), fitted(1)
print(json.dumps([seconds(first), seconds(first), seconds(other)]))
"""


def measure(is_cached):
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        environment = os.environ | settings if is_cached else None
        output = subprocess.check_output([sys.executable, "-c", JOB], env=environment, text=True)
    return "on" if is_cached else "off", *map(show, json.loads(output.splitlines()[-1]))


def main():
    header = "persistent cache", "first call", "the same fit again", "a fit to other data"
    table(header, map(measure, (False, True)))
