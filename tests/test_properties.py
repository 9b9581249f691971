"""Laws that hold for any network and head, under any of the other arguments and any tempering."""

import itertools
from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from tests.catalog import ANY_NETWORK, HEADS, NETWORKS, PAIRS, build

KEY = jax.random.key(0)
ANY_HEAD = ("MADE", "CausalConv", "PixelCNN", "Transformer", "GRU", "Recurrent", "Shifted")
CHOICES = sorted({*PAIRS, *itertools.product(ANY_HEAD, ANY_NETWORK)})


@dataclass
class Case:
    network: str
    head: str
    steps: int
    before: int
    batch: tuple
    arguments: dict
    tempering: dict

    def build(self):
        d = build(
            self.network, self.head, self.steps, self.before, True, self.batch, **self.arguments
        )
        return d.expand(self.batch).tempered(**self.tempering)


@st.composite
def cases(draw):
    network = draw(st.sampled_from(sorted(NETWORKS)))
    head = draw(st.sampled_from([head for name, head in CHOICES if name == network]))
    least = int(network in ("MADE", "Table"))  # These need a size.
    steps = 4 if head == "PerPosition" else draw(st.sampled_from([3, 2, 1, 0][: 4 - least]))
    shortest = NETWORKS[network].least_prefix
    before, batch = (
        draw(st.integers(shortest, 3)),
        draw(st.sampled_from([(), (3,), (1,), (3, 3), (0,)])),
    )

    def lengths(limit, low=0):
        size = int(np.prod(batch))
        return np.array(
            draw(st.lists(st.integers(low, limit), min_size=size, max_size=size)), int
        ).reshape(batch)

    arguments, tempering = {}, {}
    if draw(st.booleans()):
        arguments["order"] = draw(st.permutations(range(steps)))
    if draw(st.booleans()):
        arguments["lengths"] = lengths(steps)
    if before and draw(st.booleans()):
        arguments["prefix_lengths"] = lengths(before, shortest)
    if draw(st.booleans()):
        flags = draw(st.lists(st.booleans(), min_size=steps, max_size=steps))
        arguments["scored"] = np.array(flags, bool)
    can_stop = head == "Categorical" and "order" not in arguments and network != "AnyOrder"
    if can_stop and "scored" not in arguments and "lengths" not in arguments:
        arguments["stop_token"] = draw(st.sampled_from([None, 1, [2, 0]]))
    if HEADS[head].classes or head == "Discretized":
        tempering["top_k"] = draw(st.sampled_from([None, 1, 2]))
        tempering["top_p"] = draw(st.sampled_from([None, 0.6]))
    if head.endswith("regimes"):
        tempering = {}
    elif not head.startswith(
        (
            "lambda",
            "Poisson",
            "NegativeBinomial",
            "Zero",
            "Hurdle",
            "Gamma",
            "PerPosition",
            "StudentT",
        )
    ):
        tempering["temperature"] = draw(st.sampled_from([1, 0.3, 1.5]))
    return Case(network, head, steps, before, batch, arguments, tempering)


def close(found, expected):
    assert_allclose(found, expected, rtol=2e-4, atol=2e-4, equal_nan=False)


@pytest.mark.slow
@given(cases())
@example(Case("GARCH", "Gaussian", 0, 1, (3,), {"lengths": [0, 0, 0]}, {}))
@example(Case("MADE", "Categorical", 3, 3, (3, 3), {"order": [2, 0, 1]}, {"top_k": 2}))
@example(Case("ARMA", "Bernoulli", 1, 0, (0,), {}, {"temperature": 0.3}))
@example(Case("Structural", "Gaussian", 3, 3, (3,), {"prefix_lengths": [1, 3, 2]}, {}))
@example(Case("SARIMA", "Gaussian", 0, 1, (1,), {}, {"temperature": 0.3}))
@example(Case("hidden Markov", "binary regimes", 3, 2, (3,), {"lengths": [0, 3, 1]}, {}))
@example(Case("GRU", "Joint", 3, 1, (3,), {"scored": [False, True, True]}, {"temperature": 0.3}))
@example(Case("Markov(lags)", "Categorical", 3, 2, (3,), {"stop_token": [2, 0]}, {"top_k": 2}))
@example(
    Case("AR", "Bernoulli", 3, 0, (3,), {"scored": [True, False, True], "lengths": [3, 2, 0]}, {})
)
def test_the_laws(case):
    d = case.build()
    x = d.sample(KEY, (3,))
    total = d.log_prob(x)
    assert x.shape == (3, *case.batch, *d.event_shape) and total.shape == (3, *case.batch)
    assert np.isfinite(total).all()

    @eqx.filter_jit
    def compiled(d, x):
        bare = d.replace(network=lambda x, **inputs: d.network(x, **inputs))
        gradient = eqx.filter_grad(lambda network: d.replace(network=network).log_prob(x).sum())
        scores = jax.vmap(d.log_prob)(x), d.step_log_probs(x).sum(-1)
        # NumPyro's own constraints fail on an empty batch.
        return 0 in case.batch or d.support(x), bare.sample(KEY, (3,)), scores, gradient(d.network)

    inside, without_cache, scores, gradient = compiled(d, x)
    assert np.all(inside)
    close(without_cache, x)
    for score in scores:
        close(score, total)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))

    if classes := HEADS[case.head].classes:
        outcomes = np.array(list(itertools.product(range(classes), repeat=case.steps)), int)
        mass = logsumexp(
            d.log_prob(np.expand_dims(outcomes, tuple(range(1, 1 + len(case.batch))))), 0
        )
        # Each filling of the steps without a term has a mass of 1.
        close(mass, np.broadcast_to((~d.counted).sum(-1) * np.log(classes), case.batch))
