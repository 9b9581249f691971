"""A nowcast from a ragged edge, and a forecast given one variable's path. Both are `impute`."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import macrodata
from statsmodels.tsa.api import VARMAX

import ardist
from ardist import AutoregressiveDistribution, filters

key, table = jax.random.key(0), macrodata.load_pandas().data
names = ["GDP growth", "consumption growth", "change in unemployment"]
changes = [*(400 * np.log(table[k]).diff() for k in ("realgdp", "realcons")), table["unemp"].diff()]
truth = np.column_stack(changes)[1:-3]  # up to the end of 2008
y = truth.copy()
y[-2:, 0] = y[-1, 1] = np.nan  # GDP is published last, and unemployment first.

# A VAR(1) is a state-space model whose state is observed without noise.
f = filters.StateSpace(np.zeros((3, 3)), np.eye(3), np.cov(y[:-2].T), intercept=np.nanmean(y, 0))
trainable = [f"network.{name}" for name in ("transition", "state_cov", "intercept")]
d, _ = ardist.fit(key, AutoregressiveDistribution(f, f.head, y.shape), y, trainable=trainable)

ahead = np.vstack([y, np.full((8, 3), np.nan)])
scenario = ahead.copy()
scenario[-8:, 2] = 0.5  # Unemployment goes on rising by half a point each quarter.
years, longer = 1959.25 + np.arange(len(ahead)) / 4, d.replace(event_shape=ahead.shape)
figure, axes = plt.subplots(3, 2, figsize=(11, 7), sharex=True, sharey="row", layout="constrained")
for column, (title, x) in zip(axes.T, {"forecast": ahead, "scenario": scenario}.items()):
    draws = longer.impute(key, x, ~np.isnan(x), 2000).draws
    for i, ax in enumerate(column):
        ardist.plots.forecast(y[-24:-2, i], draws[:, -10:, i], time=years[-32:], ax=ax)
        ax.plot(years[-10:-8], truth[-2:, i], "x", color="C1")
        ax.set(ylabel=names[i], title=f"nowcast and {title}" if i == 0 else "")
print(
    "GDP growth in the last two quarters:", truth[-2:, 0], "nowcast:", draws[:, -10:-8, 0].mean(0)
)
figure.savefig("nowcast.png", dpi=90)

# The reference is statsmodels' fit of the same VAR, and its smoother on the scenario.
reference = VARMAX(y, order=(1, 0)).fit(maxiter=1000, disp=False)
np.testing.assert_allclose(d.replace(observed=~np.isnan(y)).log_prob(y), reference.llf, atol=0.01)
np.testing.assert_allclose(draws.mean(0), reference.apply(scenario).smoothed_state.T, atol=0.25)
