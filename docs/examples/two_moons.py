"""Simulation-based inference: a learnt likelihood of the two-moons simulator, sampled by NUTS."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import MCMC, NUTS
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier

import ardist
from ardist import AutoregressiveDistribution, heads, networks

key, rng = jax.random.key(0), np.random.default_rng(0)
ROTATION = np.array([[1, -1], [1, 1]]) / np.sqrt(2)


def crescent(size):
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, size), rng.normal(0.1, 0.01, size)
    return np.c_[radius * np.cos(angle) + 0.25, radius * np.sin(angle)]


theta = rng.uniform(-1, 1, (10_000, 2))
turned = theta @ ROTATION
x = crescent(len(theta)) + np.c_[-np.abs(turned[:, 0]), turned[:, 1]]

head, scale = heads.Spline(12), AffineTransform(x.mean(0), x.std(0))
network = networks.MADE(2, head.num_params, width=64, depth=2, context_size=2, key=key)
d = AutoregressiveDistribution(network, head, 2, order=[1, 0], context=theta, transform=scale)
# So sharp a density needs large weights, which the default's weight decay would hold back.
optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 400 * 36))
d, _ = ardist.fit(key, d, x, optimizer=optimizer, batch_size=256, max_epochs=400, patience=400)


def model(observed):
    theta = numpyro.sample("theta", dist.Uniform(-1, 1).expand([2]).to_event(1))
    numpyro.sample("x", d.replace(context=theta), obs=observed)


# No chain crosses between the two modes. So many start from the prior's draws, by their likelihood.
observed, chains = np.zeros(2), 200
starts = theta[jax.random.categorical(key, d.log_prob(observed), shape=(chains,))]
options = {"num_chains": chains, "thinning": 30, "chain_method": "vectorized"}
mcmc = MCMC(NUTS(model, max_tree_depth=5), num_warmup=60, num_samples=300, **options)
mcmc.run(key, observed, init_params={"theta": 2 * np.arctanh(starts)})
learnt = np.asarray(mcmc.get_samples()["theta"])

# The simulator can be inverted, which gives the exact posterior.
count = len(learnt)
exact = (observed - crescent(count)) * np.c_[rng.choice([-1, 1], count), np.ones(count)]
both, is_learnt = np.r_[exact @ ROTATION.T, learnt], np.repeat([0, 1], len(learnt))
classifier = MLPClassifier((20, 20), max_iter=1000, random_state=0)
shuffled = rng.permutation(len(both))
scores = cross_val_score(classifier, (both / both.std(0))[shuffled], is_learnt[shuffled])
print(f"The classifier two-sample score is {scores.mean():.3f}, where 0.5 is perfect.")
assert scores.mean() < 0.6
