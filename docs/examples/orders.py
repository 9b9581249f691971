"""Every order is exact, but some are harder to learn. A mixture over orders hedges the choice.

In the data each value depends on the square of the one before. Forwards each conditional is a
Gaussian. Backwards it has two modes, since the square forgets the sign.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import ardist
from ardist import AutoregressiveDistribution, heads, networks, orderings

SIZE, key = 4, jax.random.key(0)


def step(window):
    return 2 * jnp.tanh(window[0] ** 2 - 0.5), jnp.where(window[0] == 0, 0, np.log(0.3))


truth = AutoregressiveDistribution(networks.Window(step, 1), heads.Gaussian(), SIZE)
train, validation, test = np.split(truth.sample(key, (6000,)), [4000, 5000])
print(f"the truth: {truth.log_prob(test).mean():.2f} nats per row")

members = []
for order in (np.arange(SIZE), orderings.reverse(SIZE), np.array([2, 0, 3, 1])):
    network = networks.MADE(SIZE, 2, width=64, depth=2, key=key)
    d = AutoregressiveDistribution(network, heads.Gaussian(), SIZE, order=order)
    members.append(ardist.fit(key, d, train, validation=validation, progress=False)[0])
    print(f"order {order}: {members[-1].log_prob(test).mean():.2f}")

# Mix the densities. An average of the networks' outputs would not be a distribution.
mixture = dist.MixtureGeneral(dist.Categorical(logits=np.zeros(len(members))), members)
print(f"their mixture: {mixture.log_prob(test).mean():.2f}")

# The true order recovers the truth, and the reverse cannot. A mixture loses at most log(3).
forwards, backwards, _ = (member.log_prob(test).mean() for member in members)
np.testing.assert_allclose(forwards, truth.log_prob(test).mean(), atol=0.1)
assert backwards < forwards - 0.5
assert forwards - np.log(3) < mixture.log_prob(test).mean() < forwards
