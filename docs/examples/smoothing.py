"""Holt-Winters exponential smoothing as a recurrent network of one's own, against statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from statsmodels.datasets import elec_equip
from statsmodels.tsa.api import ETSModel

import ardist
from ardist import AutoregressiveDistribution, heads, networks

orders = elec_equip.load_pandas().data.iloc[:, 0].asfreq("MS")
level = orders[:12].mean()
first_seasons = orders[:12].to_numpy() - level


class HoltWinters(networks.AbstractNetwork):
    """A level and twelve seasons. Each error moves the level and this month's season."""

    alpha: jax.Array
    share: jax.Array  # of what the level leaves, which goes to the season
    arg_constraints = dict.fromkeys(("alpha", "share"), constraints.unit_interval)

    def __call__(self, x):
        def update(state, value):
            error, seasons = value - emit(state), jnp.roll(state[1], -1)
            gamma = self.share * (1 - self.alpha)
            return state[0] + self.alpha * error, seasons.at[-1].add(gamma * error)

        def emit(state):
            return state[0] + state[1][0]

        return networks.Recurrent(emit, update, (level, first_seasons))(x)


key, network = jax.random.key(0), HoltWinters(jnp.array(0.5), jnp.array(0.5))
d = AutoregressiveDistribution(network, heads.Gaussian(np.array(5.0)), len(orders))
d, _ = ardist.fit(key, d, orders)
start = {"initial_level": level, "initial_seasonal": first_seasons}
theirs = ETSModel(orders, seasonal="add", initialization_method="known", **start).fit(disp=False)
alpha, share = d.network.alpha, d.network.share
print(f"ardist:      alpha {alpha:.3f}, gamma {share * (1 - alpha):.3f}, {d.log_prob(orders):.2f}")
print(f"statsmodels: alpha {theirs.alpha:.3f}, gamma {theirs.gamma:.3f}, {theirs.llf:.2f}")
forecasts = d.forecast(orders, 24).sample(key, temperature=0), theirs.forecast(24).to_numpy()
print(f"The forecasts differ by at most {np.abs(np.subtract(*forecasts)).max():.3f}")
