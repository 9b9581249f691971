import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, shift

NAN = np.nan


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_a_gap_is_integrated_out(cached, key):
    d = ar1(0.8, 3) if cached else ar1(0.8, 3).replace(network=lambda x: 0.8 * shift(x))
    draws, log_marginal, _ = d.impute(key, [1, NAN, 2], [True, False, True], 40_000)
    assert_allclose(log_marginal, -3.1491276, atol=0.015)
    assert_allclose([draws[:, 1].mean(), draws[:, 1].var()], [1.4634146, 0.6097561], atol=0.02)
    assert (draws[:, ::2] == np.array([1, 2])).all()


def test_observed_values_that_come_first_give_exact_draws(key):
    d = ar1(0.8, 3, order=[2, 0, 1])
    result = d.impute(key, [NAN, NAN, 30], [False, False, True], 20_000)
    assert_allclose(result.log_marginal, -450.9189385, rtol=1e-6)
    assert_allclose(result.draws.mean(0), [24, 19.2, 30], atol=0.03)


def test_discrete_gaps_in_a_ragged_panel_agree_with_enumeration(key):
    d = build("GRU", "Categorical", 5, before=2, lengths=[5, 3])
    d = d.replace(network=jax.tree.map(lambda weight: 6 * weight, d.network))
    x = np.array([[NAN, 2, NAN, 1, 0], [1, NAN, 2, 1, 1]])
    result = d.impute(key, x, ~np.isnan(x), 20_000)
    outcomes = np.array(list(itertools.product(range(3), repeat=5)))
    joint = np.asarray(d.replace(lengths=None).log_prob(outcomes))
    for series, length in enumerate([5, 3]):
        fits = ((outcomes == x[series]) | np.isnan(x[series]))[:, :length].all(1)
        marginal = logsumexp(joint[fits])
        assert_allclose(result.log_marginal[series], marginal, atol=0.03)
        found = (np.asarray(result.draws)[:, series, None] == outcomes[fits]).all(2).mean(0)
        assert_allclose(found, np.exp(joint[fits] - marginal), atol=0.015)


@pytest.mark.slow
def test_many_gaps_resample_and_agree_with_the_closed_form(key):
    d, observed = ar1(0.9, 40), np.arange(40) % 4 == 3
    x = np.asarray(d.sample(key))
    factor = np.linalg.inv(np.eye(40) - 0.9 * np.eye(40, k=-1))
    cov = factor @ factor.T
    means = cov[:, observed] @ np.linalg.solve(cov[np.ix_(observed, observed)], x[observed])
    result = d.impute(key, x, observed, 4000, num_particles=60_000)
    assert_allclose(result.draws.mean(0), means, atol=0.1)


@pytest.mark.slow
def test_one_draw_still_uses_many_particles(key):
    draws = jax.vmap(
        lambda key: ar1(0.8, 3).impute(key, [1, NAN, 2], [True, False, True], 1).draws
    )(jax.random.split(key, 500))
    assert abs(draws[:, 0, 1].mean() - 1.4634146) < 0.12


def test_a_collapse_is_refused_and_under_jit_is_nan(key):
    def impute(x):
        return ar1(0.8, 3).impute(key, x, [True, False, True], 100)

    with pytest.raises(ValueError, match=r"particles collapsed.*Raise `num_particles`"):
        impute([1, NAN, 40])
    result = jax.jit(impute)(np.array([[1, NAN, 40], [1, NAN, 2]]))
    assert np.isnan(result.draws[:, 0]).all() and np.isfinite(result.draws[:, 1]).all()
    assert np.isnan(result.log_marginal).tolist() == [True, False]


def test_bad_arguments(key):
    with pytest.raises(ValueError, match="NaN where `observed` is true"):
        ar1(0.8, 2).impute(key, [1, NAN], [True, True], 5)
    with pytest.raises(TypeError, match="`observed` must be boolean"):
        ar1(0.8, 2).impute(key, [1, 2], [0, 1], 5)
    with pytest.raises(ValueError, match=r"positions' shape \(2,\)"):
        ar1(0.8, 2).impute(key, [1, 2], [True], 5)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("network", ["module", "Transformer", "Markov"])
def test_a_wide_beam_ranks_every_outcome(network):
    d = build(network, "Categorical", 3, before=1, order=[2, 0, 1])
    values, log_probs = d.beam_search(100)
    assert len({tuple(value) for value in values.tolist()}) == len(values) == 27
    assert_allclose(log_probs, d.log_prob(values), rtol=1e-5)
    assert (np.diff(log_probs) <= 0).all()


def test_a_beam_of_one_is_greedy_for_each_series(key):
    d = build("Markov", "Categorical", 6, before=2, batch=(4,), lengths=[6, 2, 0, 5])
    values, log_probs = d.beam_search(1)
    assert_array_equal(values[0], d.sample(key, temperature=0))
    assert_allclose(log_probs, d.log_prob(values), rtol=1e-5)


def test_beams_that_cannot_finish_are_refused():
    with pytest.raises(NotImplementedError, match="finitely many"):
        ar1(0.5).beam_search(2)
    with pytest.raises(ValueError, match=r"the limit is 2.7e\+08"):
        build("Markov", "Categorical", 100).beam_search(10**9)


def test_impute_needs_only_a_key_and_values_with_gaps(key):
    d, x = ar1(0.8, 3), np.array([1, NAN, 2])
    result = d.impute(key, x)
    assert result.draws.shape == (1000, 3)
    assert_allclose(result.draws[:, 1].mean(), 1.4634146, atol=0.1)
    assert_array_equal(result.draws, d.impute(key, x, ~np.isnan(x), 1000).draws)
    assert d.impute(key, x, num_draws=200).draws.shape == (200, 3)


def test_sample_given_needs_only_a_key_and_transitions(key):
    coins = AutoregressiveDistribution(networks.Markov(np.zeros((2, 2))), heads.Categorical(2), 4)
    no_two_ones = [[0, 1], [0, -1]]
    result = coins.sample_given(key, no_two_ones)
    assert result.draws.shape == (1000, 4)
    assert not (result.draws[:, 1:] & result.draws[:, :-1]).any()
    assert_allclose(np.exp(result.log_marginal), 8 / 16, atol=0.04)
    assert_array_equal(result.draws, coins.sample_given(key, no_two_ones, None, 1000).draws)
