"""Gaussian, mixture and discretized heads on a noisy limit cycle.

All three are densities on the real line, so their log-likelihoods share one scale.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ardist
from ardist import AutoregressiveDistribution, heads, networks

key = jax.random.key(0)


def oscillator(window):
    a, b = window
    return 1.9 * a - 0.95 * b + 0.15 * (a - a**3)


truth = AutoregressiveDistribution(
    networks.Window(oscillator, 2), heads.Gaussian(0.02), 80_000, prefix=[1.0, 0.95]
)
windows = np.asarray(truth.sample(key)).reshape(-1, 10)
train, validation, test = np.split(windows, [6000, 7000])


def on(d, rows):
    """Each row is two known values and eight to score."""
    return d.replace(prefix=rows[:, :2]), rows[:, 2:]


def report(name, d):
    d, values = on(d, test)
    loss = -d.step_log_probs(values).mean()
    print(f"{name:>15}: test NLL per step {loss:.3f}")
    return loss


def build(head):
    mlp = eqx.nn.MLP(2, head.num_params, 64, 2, jnp.tanh, key=key)
    return AutoregressiveDistribution(networks.Window(mlp, 2), head, 8)


true_loss = report("the truth", truth.replace(event_shape=8))
edges = np.r_[-np.inf, np.linspace(train.min(), train.max(), 129), np.inf]
for head in (heads.Gaussian(), heads.GaussianMixture(3), heads.Discretized(edges)):
    d = build(head)
    fitted, _ = ardist.fit(key, *on(d, train), validation=on(d, validation), max_epochs=300)
    loss = report(type(head).__name__, fitted)
    # A histogram's bins are wider than the noise, and that costs it a little more.
    assert abs(loss - true_loss) < (0.15 if isinstance(head, heads.Discretized) else 0.02)
