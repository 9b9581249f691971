"""Simulation-based calibration of NUTS (Talts et al., 2018).

Parameters and data are drawn from the model. If the sampler and the density agree, each true
value's rank among its posterior draws is uniform. The last row is a fault that must show.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from benchmarks.timing import table

RUNS, STEPS, KEPT, THINNING = 1000, 40, 99, 8
GAPS = np.isin(np.arange(STEPS), [3, 10, 11, 12, 20, 25, 26, 33, 39])


def arma():
    ar, ma = (numpyro.sample(name, dist.Uniform(-0.8, 0.8)) for name in ("ar", "ma"))
    head = heads.Gaussian(numpyro.sample("sigma", dist.LogNormal(0, 0.5)))
    return AutoregressiveDistribution(networks.ARMA(ar, ma), head, STEPS)


def counts():
    coef = numpyro.sample("coef", dist.Uniform(-0.5, 0.8))
    network = networks.AR(coef, numpyro.sample("intercept", dist.Normal(1, 0.5)))
    head = heads.NegativeBinomial(numpyro.sample("concentration", dist.LogNormal(1, 0.5)))
    return AutoregressiveDistribution(networks.Transformed(network, jnp.log1p), head, STEPS)


def structural():
    noise, level, season = (numpyro.sample(name, dist.LogNormal(-1, 0.5)) for name in "abc")
    f = filters.Structural(noise, level=filters.Trend(level), season=filters.Seasonal(4, season))
    return given_the_start(f, [1.0, 3, 2, 0])


def seasonal():
    ar, seasonal_ma = (numpyro.sample(name, dist.Uniform(-0.8, 0.8)) for name in ("ar", "ma"))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.5))
    f = filters.SARIMA(scale, ar=ar, seasonal_ma=seasonal_ma, seasonal_d=1, period=4)
    return given_the_start(f, [1.0, 3, 2, 0])


def non_centred(network, head=None):
    with handlers.reparam(config={"h": ardist.InnovationReparam()}):
        return numpyro.sample("h", AutoregressiveDistribution(network, head, STEPS))


def poisson_trend():
    trend = filters.Trend(numpyro.sample("scale", dist.LogNormal(-2, 0.5)), initial_scale=0.5)
    return dist.Poisson(3 * jnp.exp(non_centred(trend)))


def volatility():
    persistence = numpyro.sample("persistence", dist.Beta(10, 2))
    network = networks.StationaryAR(persistence, numpyro.sample("scale", dist.LogNormal(-1, 0.5)))
    return dist.Normal(0, jnp.exp(non_centred(network, heads.Gaussian()) / 2))


def by_step(build, y):
    return lambda: ardist.observe("y", build(), jnp.where(GAPS, jnp.nan, y))


def given_the_start(f, prefix):
    return AutoregressiveDistribution(f, f.head, STEPS, prefix=prefix, observed=~GAPS)


def whole(build, y):
    return lambda: numpyro.sample("y", build(), obs=y)


def with_latent_gaps(build, y):
    """`observe` needs concrete data, so traced values go in after it has placed the gaps."""

    def insert(site):
        return jnp.where(GAPS, site["value"], y) if site["name"] == "y" else None

    def model():
        ardist.observe("y", build(), np.where(GAPS, np.nan, 0))

    return handlers.substitute(model, substitute_fn=insert)


def with_gaps_set_to_zero(build, y):
    return whole(build, jnp.where(GAPS, 0, y))


def measure(name, build, conditioned):
    @jax.jit
    def ranks(key):
        prior_key, fit_key = jax.random.split(key)
        trace = handlers.trace(handlers.seed(whole(build, None), prior_key)).get_trace()
        truth = {site: found["value"] for site, found in trace.items()}
        truth["y_missing"] = truth["y"][GAPS]
        sizes = {"num_warmup": 300, "num_samples": KEPT * THINNING, "thinning": THINNING}
        mcmc = MCMC(NUTS(conditioned(build, truth["y"])), **sizes, progress_bar=False)
        mcmc.run(fit_key)
        found = {site: (draws < truth[site]).sum(0) for site, draws in mcmc.get_samples().items()}
        return jnp.hstack([own for site, own in found.items() if site != "h_base"])

    found = np.stack([ranks(key) for key in jax.random.split(jax.random.key(0), RUNS)])
    p_values = [stats.chisquare(np.bincount(r // 10, minlength=10)).pvalue for r in found.T]
    return (
        name,
        len(p_values),
        f"{min(p_values):.2g}",
        f"{min(1, min(p_values) * len(p_values)):.2g}",
    )


def main():
    cases = [
        ("ARMA(1, 1)", arma, whole),
        ("negative binomial AR(1)", counts, whole),
        ("ARMA(1, 1) with 9 gaps", arma, with_latent_gaps),
        ("level and season, with 9 gaps", structural, whole),
        ("seasonal ARIMA, with 9 gaps", seasonal, whole),
        ("Poisson trend, with 9 gaps", poisson_trend, by_step),
        ("stochastic volatility, with 9 gaps", volatility, by_step),
        ("ARMA(1, 1), its gaps set to 0 (a fault)", arma, with_gaps_set_to_zero),
    ]
    table(("model", "quantities", "smallest p", "Bonferroni p"), (measure(*case) for case in cases))
