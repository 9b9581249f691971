"""How sampling and its compilation grow with the steps."""

import jax
import jax.numpy as jnp

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import race, seconds, show, table

PARTS = {
    "`AR`": (networks.AR([0.5, 0.2]), heads.Gaussian(1.0)),
    "`Window`": (networks.Window(lambda w: jnp.tanh(w).mean(), 5), heads.Gaussian(1.0)),
    "`Recurrent`": (networks.Recurrent(jnp.tanh, lambda s, x: (s + x) / 2, 0), heads.Gaussian(1.0)),
    "`Markov`": (networks.Markov(jnp.eye(4)), heads.Categorical(4)),
    "plain function": (lambda x: jnp.pad(x, (1, 0))[:-1] / 2, heads.Gaussian(1.0)),
}


def measure(name):
    key, first, later = jax.random.key(0), [], []
    for steps in (100, 100_000, 1_000_000):
        d = AutoregressiveDistribution(*PARTS[name], steps)
        first.append(seconds(lambda d=d: d.sample(key)))
        later.append(race({"": lambda d=d: d.sample(key)})[""])
    return name, show(first[0]), show(first[1]), f"{first[1] / first[0]:.1f}", *map(show, later[1:])


def main():
    AutoregressiveDistribution(*PARTS["`AR`"], 7).sample(jax.random.key(0))  # starts the compiler
    header = (
        "`sample`",
        "first call, 100 steps",
        "first, 100,000",
        "ratio",
        "later, 100,000",
        "later, 1,000,000",
    )
    table(header, map(measure, PARTS))
