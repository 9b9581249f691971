"""From starting Python to an AR(5)'s first posterior draw, with imports and compilation."""

import subprocess
import sys
from functools import partial

from benchmarks.timing import race, show, table

PROGRAM = """
import jax, numpy as np, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
{imports}
y = np.random.default_rng(0).normal(size=205)

def model():
    coef = numpyro.sample("coef", dist.Normal().expand([5]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.sample("y", {likelihood}, obs=y[5:])

mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1, progress_bar=False)
mcmc.run(jax.random.key(0))
jax.block_until_ready(mcmc.get_samples())
"""
PROGRAMS = {
    "ardist": PROGRAM.format(
        imports="from ardist import AutoregressiveDistribution as D, heads, networks",
        likelihood="D(networks.AR(coef), heads.Gaussian(sigma), 200, prefix=y[:5])",
    ),
    "by hand": PROGRAM.format(
        imports="",
        likelihood="dist.Normal(coef @ np.stack([y[5 - k : -k] for k in range(1, 6)]), sigma)",
    ),
}


def main():
    runs = {
        k: partial(subprocess.check_call, [sys.executable, "-c", v]) for k, v in PROGRAMS.items()
    }
    ours, theirs = race(runs, rounds=5, budget=120).values()
    header = "", "ardist", "NumPyro by hand", "ratio"
    table(header, [("start to first draw", show(ours), show(theirs), f"{ours / theirs:.2f}")])
