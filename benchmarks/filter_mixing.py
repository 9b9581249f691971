"""Effective draws per second under NUTS in float64: one chain of 1,000 warm-up and 4,000 draws.

The seconds include compiling. The effective draws are the least of any parameter's bulk ESS.
"""

import importlib.util
import time

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from benchmarks.timing import show, table
from tests.filters.models import AIRLINE, airline, of_series

WARMUP, DRAWS = 1000, 4000


def by_nuts(model):
    mcmc = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return [np.asarray(v) for name, v in mcmc.get_samples().items() if name != "y_missing"]


def our_airline():
    ma = (numpyro.sample(name, dist.Uniform(-1, 1)) for name in ("ma", "seasonal_ma"))
    network = airline(numpyro.sample("scale", dist.HalfNormal(0.1)), *ma)
    ardist.observe("y", of_series(network, AIRLINE, 13), AIRLINE[13:])


def by_pymc():
    """Its state-space SARIMA under the same NumPyro NUTS. Differencing first halves its states."""
    import pymc as pm
    from pymc_extras.statespace import BayesianSARIMAX

    orders = {"order": (0, 0, 1), "seasonal_order": (0, 0, 1, 12)}
    sarima = BayesianSARIMAX(**orders, stationary_initialization=True, mode="JAX", verbose=False)
    with pm.Model(coords=sarima.coords):
        names = ["ma_params", "seasonal_ma_params", "sigma_state"]
        for name in names[:2]:
            pm.Uniform(name, -1, 1, shape=1)
        pm.HalfNormal(names[2], 0.1)
        sarima.build_statespace_graph(np.diff(AIRLINE[12:] - AIRLINE[:-12])[:, None])
        data = pm.sample(DRAWS, tune=WARMUP, chains=1, nuts_sampler="numpyro", progressbar=False)
    return [data["posterior"][name].values.ravel() for name in names]


def gappy(exactly):
    rng, y = np.random.default_rng(0), np.zeros(3000)
    for t, noise in enumerate(rng.normal(size=len(y))):
        y[t] = 0.8 * y[t - 1] + noise
    y[rng.random(len(y)) < 0.3] = np.nan

    def model():
        phi, scale = (
            numpyro.sample("phi", dist.Uniform(-1, 1)),
            numpyro.sample("s", dist.HalfNormal()),
        )
        network = filters.SARIMA(scale, ar=phi) if exactly else networks.StationaryAR(phi, scale)
        ardist.observe("y", AutoregressiveDistribution(network, heads.Gaussian(), len(y)), y)

    return by_nuts(model)


def measure(name, run):
    start = time.perf_counter()
    draws = run()
    seconds = time.perf_counter() - start
    least = min(float(az.ess(values[None])) for values in draws)
    means = ", ".join(f"{values.mean():.3f}" for values in draws)
    return name, means, f"{least:,.0f}", show(seconds), f"{least / seconds:.0f}"


def main():
    numpyro.enable_x64()
    runs = {
        "airline": lambda: by_nuts(our_airline),
        "AR(1), 30% of 3,000 missing: filter": lambda: gappy(True),
        "the same: latent gaps": lambda: gappy(False),
    }
    if importlib.util.find_spec("pymc_extras"):
        runs["airline, pymc-extras"] = by_pymc
    table(("model", "means", "ESS", "time", "ESS/s"), (measure(*run) for run in runs.items()))
