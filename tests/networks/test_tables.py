"""Tests `Table` and `Markov` against probabilities that are read off their tables."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import ardist
from ardist import AutoregressiveDistribution, heads, networks

THREE_BIT_PROBS = [
    0.12754847,
    0.19126629,
    0.00371553,
    0.00042570,
    0.10323886,
    0.30576064,
    0.12635747,
    0.14168703,
]


def table_model(joint, order):
    head = heads.Categorical(max(joint.shape))
    return AutoregressiveDistribution(networks.Table(joint, order), head, joint.ndim, order=order)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_gives_the_same_joint(order, x64):
    joint = np.reshape(THREE_BIT_PROBS, (2, 2, 2)) / sum(THREE_BIT_PROBS)
    log_probs = table_model(joint, order).log_prob(list(np.ndindex(2, 2, 2)))
    assert_allclose(np.exp(log_probs), joint.ravel(), rtol=0, atol=1e-12)
    assert_allclose(log_probs[5], -1.184953, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unequal_axes_and_impossible_histories(key):
    joint = np.array([[0.1, 0, 0.3], [0.2, 0, 0.4]])
    for order in ([0, 1], [1, 0]):
        d = table_model(joint, order)
        expected = np.pad(joint, [(0, 1), (0, 0)]).ravel()
        assert_allclose(np.exp(d.log_prob(list(np.ndindex(3, 3)))), expected, rtol=1e-6)
        assert (joint[tuple(np.asarray(d.sample(key, (200,))).T)] > 0).all()


def test_markov_indexes_the_oldest_value_first():
    logits = np.random.default_rng(0).normal(size=(3, 3, 3))
    d = AutoregressiveDistribution(networks.Markov(logits), heads.Categorical(3), 3)
    table = log_softmax(logits, -1)
    expected = [table[0, 0, 2], table[0, 2, 1], table[2, 1, 0]]
    assert_allclose(d.step_log_probs([2, 1, 0]), expected, rtol=1e-6)


def test_with_lags_a_markov_table_has_batch_axes():
    probs = np.array([[[0.9, 0.1], [0.5, 0.5]], [[0.2, 0.8], [1, 0]]])
    with np.errstate(divide="ignore"):
        network = networks.Markov(np.log(probs), lags=1)
    d = AutoregressiveDistribution(network, heads.Categorical(2), 3)
    assert d.batch_shape == (2,)
    assert_allclose(np.exp(d.log_prob([1, 0, 0])), [0.1 * 0.5 * 0.9, 0.8 * 0.2], rtol=1e-5)
    assert d.replace(network=networks.Markov(np.zeros((2, 2, 2)))).batch_shape == ()
    with pytest.raises(ValueError, match=r"shape \(5, 2, 2\). If its first axes are for series"):
        networks.Markov(np.zeros((5, 2, 2)))
    with pytest.raises(ValueError, match=r"shape \(2, 2\) for 2 lag"):
        networks.Markov(np.zeros((2, 2)), lags=2)


@pytest.mark.slow
def test_each_series_table_is_fitted_to_its_own_frequencies():
    x = np.random.default_rng(0).binomial(1, [[0.2], [0.5], [0.8]], (3, 80))
    d = AutoregressiveDistribution(
        networks.Markov(np.zeros((3, 2, 2)), 1), heads.Categorical(2), 80
    )
    fitted, _ = ardist.fit(jax.random.key(0), d, x, progress=False)
    previous = np.pad(x, [(0, 0), (1, 0)])[:, :-1]
    expected = [
        [series[series_previous == value].mean() for value in (0, 1)]
        for series, series_previous in zip(x, previous)
    ]
    assert_allclose(jax.nn.softmax(fitted.network.logits)[..., 1], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lags", [None, 1])
def test_an_impossible_transition_stays_so_through_a_fit(lags):
    network = networks.Markov([[0, 0], [0, -np.inf]], lags)
    d = AutoregressiveDistribution(network, heads.Categorical(2), 6)
    fitted, _ = ardist.fit(jax.random.key(0), d, [0, 1, 0, 0, 0, 1], progress=False)
    assert fitted.network.logits[1, 1] == -np.inf
    assert_allclose(jax.nn.softmax(fitted.network.logits[0]), [0.6, 0.4], atol=1e-3)
