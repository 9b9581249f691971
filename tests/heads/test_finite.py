"""The heads with finitely many values: their masses, draws and entropies."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

from ardist import AutoregressiveDistribution, heads, networks


def logistic(loc, scale):
    outputs = jnp.array([0, loc / 127.5 - 1, np.log(scale / 127.5)])
    return heads.DiscretizedLogisticMixture(1, 256)(outputs)


def test_the_end_bins_take_the_tails():
    log_probs = logistic(2, 3).log_prob(np.arange(256))
    assert_allclose(log_probs[np.array([0, 1, 255])], [-0.9740770, -2.5146793, -84.1666667], 3e-6)
    assert abs(special.logsumexp(log_probs)) < 1e-6


def test_a_difference_of_cdfs_does_not_cancel():
    assert_allclose(logistic(100, 0.1).log_prob(103), -25.0000454, rtol=3e-6)


def test_draws_follow_the_mass(key):
    d = heads.DiscretizedLogisticMixture(2, 5)(jnp.array([0, 1, -0.8, 0.4, -1, -2]))
    frequencies = np.bincount(d.sample(key, (50_000,))) / 50_000
    assert_allclose(frequencies, np.exp(d.log_prob(np.arange(5))), atol=0.008)


def test_no_index_wraps_or_clamps():
    for head in (heads.Categorical(3), heads.DiscretizedLogisticMixture(1, 3), heads.Bernoulli()):
        assert (head(jnp.zeros(head.num_params)).log_prob([-1, 3, 0.5]) == -np.inf).all()


def test_draws_among_many_classes_follow_their_probabilities(key):
    probs = np.random.default_rng(0).dirichlet(np.full(90, 5))
    draws = heads.Categorical(90)(np.log(probs)).sample(key, (50_000,))
    assert stats.chisquare(np.bincount(draws), 50_000 * probs).pvalue > 1e-3


def test_an_impossible_class_adds_nothing_to_the_entropy():
    d = AutoregressiveDistribution(networks.Markov(np.zeros((3, 3))), heads.Categorical(3), 4)
    stopped = d.replace(stop_token=0).conditionals([1, 0, 0, 0])
    assert_allclose(stopped.entropy(), [np.log(3), np.log(3), 0, 0], atol=1e-6)
    assert_allclose(d.tempered(top_k=2).conditionals([0] * 4).entropy(), np.log(2), rtol=1e-6)
    logits = np.array([[-np.inf], [-200], [1], [np.inf]])
    expected = stats.bernoulli(special.expit(logits[:, 0])).entropy()
    assert_allclose(heads.Bernoulli()(logits).entropy(), expected, atol=1e-6)
