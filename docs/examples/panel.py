"""Eleven firms' investment, each with its own level and noise, under one prior."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from statsmodels.datasets import grunfeld

import ardist
from ardist import AutoregressiveDistribution, filters

key = jax.random.key(0)
table = grunfeld.load_pandas().data.pivot(index="firm", columns="year", values="invest")
y = np.log(table.to_numpy())
y[::2, 7:11] = np.nan  # Suppose that half of the firms did not report during the war.


def model():
    typical = numpyro.sample("typical", dist.Normal(-2, 1).expand([2]).to_event(1))
    growth = numpyro.sample("growth", dist.Normal(0, 0.1))
    with numpyro.plate("firm", len(y)):
        scales = numpyro.sample("scales", dist.LogNormal(typical, 0.4).to_event(1))
        f = filters.Structural(scales[:, 0], level=filters.SARIMA(scales[:, 1], d=1, mean=growth))
        ardist.observe("y", AutoregressiveDistribution(f, f.head, 19, prefix=y[:, :1]), y[:, 1:])


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
mcmc.run(key)
paths = Predictive(ardist.forecast(model, 5), mcmc.get_samples())(key)["y_forecast"]
figure, axes = plt.subplots(2, 2, figsize=(11, 5), sharex=True, layout="constrained")
for i, ax in enumerate(axes.flat):
    ardist.plots.forecast(y[i], paths[:, i], time=np.arange(1935, 1960), ax=ax)
    ax.set(title=table.index[i], ylabel="log investment")
figure.savefig("panel.png", dpi=90)
