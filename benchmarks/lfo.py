"""`lfo` beside a wrapper that refits a shorter series each time, on an AR(2) of 200 steps."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import seconds, show, table

KEY = jax.random.key(0)
Y = np.asarray(
    AutoregressiveDistribution(networks.AR([0.6, 0.2]), heads.Gaussian(1.0), 200).sample(KEY)
)


def series(coef, sigma, steps):
    return AutoregressiveDistribution(networks.AR(coef), heads.Gaussian(sigma), steps)


def model(y):
    coef = numpyro.sample("coef", dist.Normal().expand([2]).to_event(1))
    numpyro.sample("y", series(coef, numpyro.sample("sigma", dist.HalfNormal()), len(y)), obs=y)


def fit(y):
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(KEY, y)
    return mcmc


class Naive(getattr(az, "SamplingWrapper", object)):
    def sel_observations(self, idx):
        return Y[: idx[0]], idx

    def sample(self, y):
        return fit(y)

    def get_inference_data(self, mcmc):
        return az.from_numpyro(mcmc)

    def log_likelihood__i(self, excluded, data):
        draws = [data["posterior"][name].values for name in ("coef", "sigma")]
        terms = series(*draws, len(Y)).step_log_probs(Y)
        return xr.DataArray(np.asarray(terms)[..., excluded], dims=["chain", "draw", "time"])


def measure(method, first):
    mcmc, results = fit(Y), []
    data = ardist.to_arviz(mcmc)
    options = {"min_observations": first, "method": method}
    ours = seconds(lambda: results.append(ardist.lfo(KEY, mcmc, **options, progress=False)))
    naive = seconds(
        lambda: results.append(az.lfo_cv(data, Naive(None), forecast_horizon=1, **options))
    )
    np.testing.assert_allclose(results[0].elpd, results[1].elpd, atol=1)
    fits = " / ".join(str(result.n_refits + (method == "approx")) for result in results)
    return (
        f"`{method}`, {len(Y) - first} origins",
        fits,
        show(ours),
        show(naive),
        f"{naive / ours:.1f}",
    )


def main():
    if not hasattr(az, "lfo_cv"):
        print("\nNot run: `lfo` needs ArviZ 1.3.")
        return
    header = "`lfo`", "fits (ours / naive)", "ardist", "naive", "times faster"
    table(header, (measure(*case) for case in (("exact", 170), ("approx", 20))))
