"""Test log-likelihood of `MADE` and `AnyOrder` on binary density benchmarks.

Each file holds the arrays `train`, `valid` and `test`. The validation split alone chooses the
settings and stops the training.
"""

import itertools

import jax
import numpy as np
from scipy.special import logsumexp

import ardist
from ardist import AutoregressiveDistribution, heads, networks, orderings
from benchmarks.timing import data_file, table

WIDTHS, VOCAB_SIZES, ORDERS = (64, 256, 512), (None, 2), 8
# The width and the depth of `AnyOrder`, each the best of a few on the validation split.
ANY_ORDER, MANY_ORDERS = {"nltcs": (64, 2), "mushrooms": (128, 2), "dna": (32, 1)}, 64


def train(data, width, vocab_size, seed=0):
    """Seed 0 keeps the stored order. Each other seed shuffles it."""
    size, key = data["train"].shape[1], jax.random.key(seed)
    network = networks.MADE(size, 1, width=width, depth=1, vocab_size=vocab_size, key=key)
    order = orderings.random(key, size) if seed else None
    d = AutoregressiveDistribution(network, heads.Bernoulli(), size, order=order)
    return ardist.fit(key, d, data["train"], validation=data["valid"], progress=False)[0]


def measure(path):
    data = np.load(path)
    fits = {choice: train(data, *choice) for choice in itertools.product(WIDTHS, VOCAB_SIZES)}
    best = max(fits, key=lambda choice: fits[choice].log_prob(data["valid"]).mean())
    members = [fits[best], *(train(data, *best, seed) for seed in range(1, ORDERS))]
    scores = np.stack([d.log_prob(data["test"]) for d in members])
    mixture = logsumexp(scores, axis=0, b=1 / ORDERS)
    return path.stem, *best, f"{scores[0].mean():.3f}", f"{mixture.mean():.3f}"


def measure_any_order(path):
    data, key, (width, depth) = np.load(path), jax.random.key(0), ANY_ORDER[path.stem]
    size = data["train"].shape[1]
    network = networks.AnyOrder(size, 1, width=width, depth=depth, key=key)
    d = AutoregressiveDistribution(network, heads.Bernoulli(), size)
    d, _ = ardist.fit(key, d, data["train"], validation=data["valid"], progress=False)
    orders = (orderings.random(key, size) for key in jax.random.split(key, MANY_ORDERS))
    rows = np.array_split(data["test"], 16)
    members = (d.replace(order=order) for order in orders)
    scores = np.stack([np.concatenate(list(map(member.log_prob, rows))) for member in members])
    mixture = logsumexp(scores, axis=0, b=1 / MANY_ORDERS)
    return path.stem, width, depth, f"{scores.mean():.3f}", f"{mixture.mean():.3f}"


def main():
    paths = [data_file(f"{name}.npz") for name in ("nltcs", "mushrooms", "dna")]
    header = "data", "`width`", "`vocab_size`", "one order", f"mixture of {ORDERS} orders"
    table(header, map(measure, paths))
    header = "data", "`width`", "`depth`", "a random order", f"mixture of {MANY_ORDERS} orders"
    table(header, map(measure_any_order, paths))
