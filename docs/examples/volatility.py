"""The S&P 500's daily returns under GARCH, with normal and with Student-t noise."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from arch import arch_model
from arch.data import sp500
from numpyro.infer import MCMC, NUTS, Predictive

import ardist
from ardist import AutoregressiveDistribution, heads, networks

key = jax.random.key(0)
returns = (100 * np.log(sp500.load()["Adj Close"]).diff())["2015":]


def likelihood(heavy_tails):
    # Shares of the variance: the last squared error, the last variance, and the long run.
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    omega = numpyro.sample("omega", dist.HalfNormal(0.5))
    mean = numpyro.sample("mean", dist.Normal(0, 0.5))
    network = networks.GARCH(omega, shares[0], shares[1], mean, initial_variance=1.0)
    head = heads.Gaussian()
    if heavy_tails:
        head = heads.StudentT(2 + numpyro.sample("extra_df", dist.Gamma(2, 0.1)), standardized=True)
    return AutoregressiveDistribution(network, head, len(returns))


def model(heavy_tails):
    numpyro.sample("returns", likelihood(heavy_tails), obs=returns.to_numpy())


figure = plt.figure(figsize=(9, 8), layout="constrained")
axes = figure.subplot_mosaic("AA;BC;DE")
scores = {}
for name, panels in {"normal": "BC", "Student-t": "DE"}.items():
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
    mcmc.run(key, heavy_tails := name != "normal")
    scores[name] = ardist.lfo(key, mcmc, min_observations=500)
    means = {site: draws.mean(0) for site, draws in mcmc.get_samples().items()}
    d = numpyro.handlers.substitute(likelihood, means)(heavy_tails)
    ardist.plots.calibration(key, d, returns, axes=[axes[p] for p in panels])[0].set_title(name)
    # The reference is arch's maximum-likelihood estimate.
    theirs = arch_model(returns, dist="t" if heavy_tails else "normal").fit(disp="off").params
    theirs, shares = theirs[["alpha[1]", "beta[1]"]].to_numpy(), mcmc.get_samples()["shares"][:, :2]
    print(f"Under {name} noise alpha and beta are {shares.mean(0)}, and arch's are {theirs}.")
    assert (abs(shares.mean(0) - theirs) < 1.5 * shares.std(0)).all()
print(az.compare(scores).to_string(float_format="%.2f"))

paths = Predictive(ardist.forecast(model, 60), mcmc.get_samples())(key, True)["returns_forecast"]
ardist.plots.forecast(returns[-250:], paths, time=np.arange(-249, 61), ax=axes["A"])
axes["A"].set(xlabel="trading days after 2018", ylabel="return (%)")
figure.savefig("volatility.png", dpi=100)
