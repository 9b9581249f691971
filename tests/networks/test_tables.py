import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from ardist import AutoregressiveDistribution, heads, networks

BITS = [
    0.12754847,
    0.19126629,
    0.00371553,
    0.00042570,
    0.10323886,
    0.30576064,
    0.12635747,
    0.14168703,
]


def of_table(joint, order):
    head = heads.Categorical(max(joint.shape))
    return AutoregressiveDistribution(networks.Table(joint, order), head, joint.ndim, order=order)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_gives_the_same_joint(order, x64):
    joint = np.reshape(BITS, (2, 2, 2)) / sum(BITS)
    log_probs = of_table(joint, order).log_prob(list(np.ndindex(2, 2, 2)))
    assert_allclose(np.exp(log_probs), joint.ravel(), rtol=0, atol=1e-12)
    assert_allclose(log_probs[5], -1.184953, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unequal_axes_and_impossible_histories(key):
    joint = np.array([[0.1, 0, 0.3], [0.2, 0, 0.4]])
    for order in ([0, 1], [1, 0]):
        d = of_table(joint, order)
        expected = np.pad(joint, [(0, 1), (0, 0)]).ravel()
        assert_allclose(np.exp(d.log_prob(list(np.ndindex(3, 3)))), expected, rtol=1e-6)
        assert (joint[tuple(np.asarray(d.sample(key, (200,))).T)] > 0).all()


def test_markov_indexes_the_oldest_value_first():
    logits = np.random.default_rng(0).normal(size=(3, 3, 3))
    d = AutoregressiveDistribution(networks.Markov(logits), heads.Categorical(3), 3)
    table = log_softmax(logits, -1)
    expected = [table[0, 0, 2], table[0, 2, 1], table[2, 1, 0]]
    assert_allclose(d.step_log_probs([2, 1, 0]), expected, rtol=1e-6)
