"""What would inflation and unemployment do if the bill rate climbed? A VAR, and `impute`."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import macrodata

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks

key, names = jax.random.key(0), ["infl", "unemp", "tbilrate"]
y = macrodata.load_pandas().data[names].to_numpy()[1:-7]  # up to the end of 2007

network = networks.VAR(np.zeros((2, 3, 3)), np.zeros(3))
d = AutoregressiveDistribution(
    network, heads.MultivariateGaussian(3, np.eye(3)), y[2:].shape, prefix=y[:2]
)
d, _ = ardist.fit(key, d, y[2:])
future = d.forecast(y[2:], 12)

scenario = np.full((12, 3), np.nan)
scenario[:, 2] = np.linspace(3.5, 7, 12)
free, conditioned = future.sample(key, (20_000,)), future.impute(key, scenario, num_draws=20_000)
print("The means after three years:", free[:, -1].mean(0))
print("The same under the scenario:", conditioned.draws[:, -1].mean(0))

years = 2002 + np.arange(36) / 4
figure, axes = plt.subplots(3, 2, figsize=(11, 7), sharex=True, sharey="row", layout="constrained")
for column, (title, draws) in zip(
    axes.T, {"forecast": free, "scenario": conditioned.draws}.items()
):
    for i, ax in enumerate(column):
        ardist.plots.forecast(y[-24:, i], draws[..., i], time=years, ax=ax)
        ax.set(ylabel=names[i], title=title if i == 0 else "")
figure.savefig("conditional_forecast.png", dpi=90)

# The reference is the same VAR in companion form, whose simulation smoother is exact.
tril = np.asarray(d.head.scale_tril)
companion = filters.StateSpace(
    transition=np.vstack([np.hstack(d.network.coef), np.eye(3, 6)]),
    observation=np.eye(3, 6),
    state_cov=np.pad(tril @ tril.T, (0, 3)),
    state_intercept=np.pad(d.network.intercept, (0, 3)),
)
exact = AutoregressiveDistribution(companion, event_shape=(12, 3), prefix=y)
expected = exact.impute(key, scenario, num_draws=20_000)
np.testing.assert_allclose(conditioned.draws.mean(0), expected.draws.mean(0), atol=0.12)
np.testing.assert_allclose(conditioned.draws.std(0), expected.draws.std(0), atol=0.1)
np.testing.assert_allclose(conditioned.log_marginal, expected.log_marginal, atol=0.03)
