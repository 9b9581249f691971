"""Passes per sample: the time of `sample` over that of `log_prob` on the same batch."""

import jax
import numpy as np

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import race, seconds, show, table

KEY = jax.random.key(0)


def made():
    network = networks.MADE(784, 2, width=784, depth=2, key=KEY)
    return AutoregressiveDistribution(network, heads.Gaussian(), 784), 64


def conv():
    network = networks.CausalConv(2, width=32, dilations=[2**i for i in range(8)], key=KEY)
    return AutoregressiveDistribution(network, heads.Gaussian(), 1024), 16


def transformer():
    sizes = {"width": 128, "depth": 4, "num_heads": 4, "max_steps": 256, "vocab_size": 256}
    network = networks.Transformer(256, **sizes, key=KEY)
    return AutoregressiveDistribution(network, heads.Categorical(256), 256), 16


def pixelcnn():
    network = networks.PixelCNN((28, 28), 1, width=32, depth=4, key=KEY)
    return AutoregressiveDistribution(network, heads.Bernoulli(), (28, 28)), 16


def gru():
    network = networks.GRU(2, width=128, key=KEY)
    return AutoregressiveDistribution(network, heads.Gaussian(), 1024), 16


def any_order():
    network = networks.AnyOrder(64, 2, width=128, depth=2, key=KEY)
    return AutoregressiveDistribution(network, heads.Gaussian(), 64), 256


def made_as_a_plain_function():
    d, draws = made()
    return d.replace(network=jax.tree_util.Partial(networks.MADE.__call__, d.network)), draws


WORKLOADS = made, conv, transformer, pixelcnn, gru, any_order, made_as_a_plain_function


def measure(workload):
    d, draws = workload()
    sample, log_prob = (
        jax.jit(lambda d: d.sample(KEY, (draws,))),
        jax.jit(lambda d, x: d.log_prob(x)),
    )
    first = seconds(lambda: d.sample(KEY, (draws,)))
    x = sample(d)
    assert jax.numpy.isfinite(log_prob(d, x)).all()
    times = race({"sample": lambda: sample(d), "log_prob": lambda: log_prob(d, x)}, rounds=31)
    passes = times["sample"] / times["log_prob"]
    name = workload.__name__.replace("_", " ")
    return name, show(times["log_prob"]), show(times["sample"]), f"{passes:.2f}", show(first)


def gru_of_tokens():
    network = networks.GRU(256, width=128, vocab_size=256, key=KEY)
    return AutoregressiveDistribution(network, heads.Categorical(256), 256), 16


def constrain(workload):
    (d, draws), rng = workload(), np.random.default_rng(0)
    cut = d.constrained(np.maximum(rng.integers(-64, 64, (64, 256)), -1), rng.random(64) < 0.2)
    sample = jax.jit(lambda d: d.sample(KEY, (draws,)))
    times = race({"free": lambda: sample(d), "cut": lambda: sample(cut)}, rounds=31)
    name = workload.__name__.replace("_", " ")
    return name, *map(show, times.values()), f"{times['cut'] / times['free']:.2f}"


def main():
    table(
        ("workload", "`log_prob`", "`sample`", "passes", "first `sample`"), map(measure, WORKLOADS)
    )
    header = "256 tokens", "`sample`", "under an automaton of 64 states", "ratio"
    table(header, map(constrain, (transformer, gru_of_tokens)))
