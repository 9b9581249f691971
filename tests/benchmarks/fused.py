"""What each fused density pays: the gradient's time without it, over that with it."""

from unittest.mock import patch

import jax

from ardist._core.fused import REGISTRY
from tests.benchmarks.gradients import MODELS, looped, repeats_for
from tests.benchmarks.timing import race, table

MODEL_OF = {
    "shared_scale": "AR(5)",
    "stationary": "stationary AR(5)",
    "arma": "ARMA(1, 1)",
    "normal": "GARCH(1, 1)",
    "student": "Student-t GARCH(1, 1)",
    "whitened": "VAR(2) of 3",
    "poisson": "Poisson AR(5)",
    "negative_binomial": "negative binomial AR(5)",
}


def gain(entry, steps):
    size, rivals = MODELS[MODEL_OF[entry.density.__name__]](steps)
    runs = {name: looped(rivals["ardist"], size, repeats_for(steps, size)) for name in "ab"}
    with patch("ardist._core.fused.REGISTRY", [other for other in REGISTRY if other != entry]):
        runs["a"]()  # which traces it
    times = race(runs)
    return f"{times['a'] / times['b']:.2f}"


def main():
    rows = ((MODEL_OF[e.density.__name__], gain(e, 200), gain(e, 10_000)) for e in REGISTRY)
    with jax.enable_x64():
        table(("times faster when fused", "200 steps", "10,000 steps"), rows)
