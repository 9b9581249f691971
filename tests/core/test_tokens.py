"""Stop tokens, min-p and automata, held to enumeration in plain NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import FIXTURES, build, nuts, release_except

KEY, STEPS, STOP = jax.random.key(0), 4, 2
LOGITS = np.random.default_rng(0).normal(size=(3, 3))
ALL = np.array(list(itertools.product(range(3), repeat=STEPS)))
# No two 1s in a row, and an odd number of 0s. A 2 ends a run of 1s only in the even states.
TABLE = np.array([[1, 2, 0], [0, 3, 1], [1, -1, 0], [0, -1, 3]])
ACCEPTING = np.array([False, True, False, True])


def markov(cached=True, **arguments):
    table = networks.Markov(LOGITS)
    network = table if cached else lambda x: table(x)
    return AutoregressiveDistribution(network, heads.Categorical(3), STEPS, **arguments)


def accepts(x):
    state = 0
    for value in x:
        state = TABLE[state, value] if state >= 0 else -1
    return state >= 0 and ACCEPTING[state]


def masses(stop=None, first=0, kept=None, temperature=1):
    """Of all the outcomes. Each step is cut to the values that begin a possible one of `kept`."""
    possible = [x for x in ALL if not any((x[:-1] == stop) & (x[1:] != stop))]
    starts = {tuple(x[: t + 1]) for x in possible for t in range(STEPS) if not kept or kept(x)}

    def mass(x, t):
        probs = special.softmax(LOGITS[x[t - 1] if t else first] / temperature)
        probs *= [(*x[:t], value) in starts for value in range(3)]
        return probs[x[t]] / probs.sum()

    return np.array([(tuple(x) in starts) and np.prod([mass(x, t) for t in range(4)]) for x in ALL])


def scores(d):
    return np.exp(d.replace(validate_args=False).log_prob(ALL))


def assert_drawn_from(draws, expected):
    counts = np.bincount(np.asarray(draws) @ 3 ** np.arange(STEPS)[::-1], minlength=len(ALL))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], len(draws) * expected[expected > 0]).pvalue > 1e-3


@pytest.mark.slow(after=3)
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(("stop", "kept"), [(STOP, None), (None, accepts), (STOP, accepts)])
def test_scores_and_draws_follow_the_enumeration(stop, kept, cached):
    d = markov(cached, stop_token=stop, prefix=[1])
    d = (d.constrained(TABLE, ACCEPTING) if kept else d).tempered(0.7)
    expected = masses(stop, 1, kept, 0.7)
    assert_allclose(scores(d), expected, atol=1e-6)
    assert_drawn_from(d.sample(KEY, (20_000,)), expected)


def test_beam_search_ranks_sequences_of_every_length():
    values, log_probs = markov(stop_token=STOP).beam_search(81)
    assert_array_equal(values[:5], ALL[np.argsort(-masses(STOP))[:5]])
    assert_allclose(np.exp(log_probs), np.sort(masses(STOP))[::-1], atol=1e-6)


def test_only_the_stop_token_may_follow_itself():
    d = markov(stop_token=STOP)
    assert_array_equal(d.support(ALL), masses(STOP) > 0)
    assert np.isnan(d.residuals(KEY, [0, 2, 2, 2])).tolist() == [False, False, True, True]
    with pytest.raises(ValueError, match=r"holds 0 at \(2,\), after the stop token.*with 2"):
        ardist.fit(KEY, d, [1, 2, 0, 0])
    future = d.forecast([[0, 1, 2, 2], [0, 1, 0, 1]], STEPS)
    assert_allclose(np.exp(future.log_prob([2] * 4)), [1, masses(STOP, 1)[-1]], rtol=1e-5)
    assert (future.sample(KEY, (50,))[:, 0] == STOP).all()


def test_sampling_ends_when_every_sequence_has_stopped():
    calls = []

    def step(window):
        jax.debug.callback(lambda _: calls.append(1), window)
        return jnp.zeros(3)

    d = AutoregressiveDistribution(networks.Window(step, 1), heads.Categorical(3), 500)
    draws = jax.block_until_ready(d.replace(stop_token=STOP).sample(KEY, (2, 3)))
    jax.effects_barrier()
    assert len(calls) == 6 * (1 + (draws != STOP).sum(-1).max())


@pytest.mark.slow
def test_fit_and_arviz_see_only_the_steps_up_to_the_stop():
    x = np.array(markov(stop_token=STOP).sample(KEY, (200,)))
    before = np.c_[np.zeros(200, int), x[:, :-1]]
    counts = np.histogram2d(before.ravel(), x.ravel(), np.arange(4))[0][:2]
    for window in (None, 2):
        fitted, _ = ardist.fit(KEY, markov(stop_token=STOP), x, window=window, progress=False)
        found = special.softmax(fitted.network.logits, 1)[:2]
        assert_allclose(found, counts / counts.sum(1, keepdims=True), atol=2e-3)

    def model():
        network = networks.Markov(numpyro.sample("logits", dist.Normal(0 * LOGITS).to_event()))
        numpyro.sample("x", markov(stop_token=STOP).replace(network=network), obs=x)

    terms = ardist.to_arviz(nuts(model, draws=10))["log_likelihood"]["x"]
    assert terms.shape == (1, 10, counts.sum())


@pytest.mark.slow
@pytest.mark.parametrize("network", release_except(["module"], ["Transformer", "module"]))
def test_it_passes_every_check(network):
    d = build(network, "Categorical", STEPS, before=2, inputs=True, stop_token=STOP)
    d.replace(prefix=[2, 1]).constrained(TABLE, ACCEPTING).check(KEY).raise_if_failed()


def test_masking_is_not_conditioning():
    bits, table = (
        AutoregressiveDistribution(networks.AR([0.0]), heads.Bernoulli(), 3),
        [[0, 1], [0, -1]],
    )
    assert_allclose(np.exp(bits.constrained(table).log_prob([1, 0, 0])), 0.25, rtol=1e-6)
    given = bits.sample_given(KEY, table, None, 20_000)
    found = given.draws[:, 0].mean(), (given.draws == np.array([1, 0, 0])).all(1).mean()
    assert_allclose([*found, np.exp(given.log_marginal)], [0.4, 0.2, 5 / 8], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, STOP])
def test_draws_given_acceptance_follow_the_enumeration(stop):
    d = markov(stop_token=stop, prefix=[[1], [0]]).tempered(0.5)
    given = d.sample_given(KEY, TABLE, ACCEPTING, 4000, num_particles=200_000)
    for i, first in enumerate([1, 0]):
        joint = masses(stop, first, temperature=0.5) * list(map(accepts, ALL))
        assert_allclose(given.log_marginal[i], np.log(joint.sum()), atol=0.02)
        assert_drawn_from(given.draws[:, i], joint / joint.sum())


@pytest.mark.slow
def test_a_dead_end_of_the_model_fails_a_masked_draw_but_only_a_particle():
    logits = np.log([[0.5, 0.5, 1e-99], [1e-99, 1, 1e-99], [1, 1, 1]]).round(3)
    d = markov().replace(network=networks.Markov(np.where(logits < -99, -np.inf, logits)))
    with pytest.raises(ValueError, match="gave no mass to any value that the automaton allows"):
        d.constrained(TABLE, ACCEPTING).sample(KEY, (100,))
    given = d.sample_given(KEY, TABLE, ACCEPTING, 100, num_particles=20_000)
    assert (given.draws == np.array([0, 0, 0, 1])).all()
    assert_allclose(np.exp(given.log_marginal), 1 / 16, rtol=0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: d.constrained([[1, 1, 1], [-1] * 3]), "accepts no sequence of 4 steps"),
        (lambda d: d.constrained([[0, 0]]), "a column for each of the head's 3 values"),
        (lambda d: d.constrained([[0, 0, 1]]), "states from 0 to 0, or -1, but holds 1"),
        (lambda d: d.constrained(TABLE, [1, 3]), "one boolean for each of the 4 states"),
        (lambda d: d.constrained(TABLE).constrained(TABLE), "constrained already"),
        (lambda d: d.constrained(TABLE).replace(lengths=2), "cannot take `lengths`"),
        (lambda d: d.constrained(TABLE).forecast([0] * 4, 2), "Call `forecast` first"),
        (lambda d: d.replace(stop_token=3), "at most 2"),
        (lambda d: d.replace(stop_token=0, order=[1, 0, 2, 3]), "cannot take `order`"),
        (lambda d: build("AR", "Gaussian(scale)", 3, stop_token=0), "such as `Categorical`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        mistake(markov())


class OwnHead(heads.Categorical):
    def temper(self, distribution, settings):
        return dist.Categorical(logits=distribution.logits / settings.temperature)


@pytest.mark.parametrize("head", [heads.Categorical(4), OwnHead(4)])
@pytest.mark.parametrize(
    ("min_p", "kept"), [(0.5, [0, 2, 0, 1]), (0.25, [1, 4, 1, 2]), (1, [0, 1, 0, 0])]
)
def test_min_p_keeps_the_values_with_that_share_of_the_largest_mass(head, min_p, kept):
    d = AutoregressiveDistribution(networks.Markov(np.log([1, 4, 1, 2.0])), head, 1)
    found = np.exp(d.tempered(min_p=min_p).log_prob(np.arange(4)[:, None]))
    assert_allclose(found, np.array(kept) / sum(kept), atol=1e-6)
    assert set(np.ravel(d.sample(KEY, (200,), min_p=min_p))) == set(np.flatnonzero(kept))


def masses_with_two_stops(kept=None):
    """Both 1 and 2 stop a sequence, and the prefix is a 2."""
    possible = [x for x in ALL if not any((x[:-1] > 0) & (x[1:] != x[:-1]))]
    starts = {tuple(x[: t + 1]) for x in possible for t in range(STEPS) if not kept or kept(x)}

    def mass(x, t):
        probs = special.softmax(LOGITS[x[t - 1] if t else 2])
        probs *= [(*x[:t], value) in starts for value in range(3)]
        return probs[x[t]] / probs.sum()

    return np.array([(tuple(x) in starts) and np.prod([mass(x, t) for t in range(4)]) for x in ALL])


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("kept", "cached"), [(None, True), (None, False), (accepts, True)])
def test_each_of_several_stop_tokens_repeats_itself_and_a_prompt_stops_nothing(kept, cached):
    d = markov(cached, stop_token=[2, 1], prefix=[2])
    d, expected = d.constrained(TABLE, ACCEPTING) if kept else d, masses_with_two_stops(kept)
    assert d.stop_token == (2, 1)
    assert_allclose(scores(d), expected, atol=1e-6)
    assert_drawn_from(d.sample(KEY, (20_000,)), expected)
    assert_array_equal(d.support(ALL), masses_with_two_stops() > 0)


@pytest.mark.slow
def test_a_forecast_stays_stopped_until_it_gets_a_new_prompt(tmp_path):
    d = markov(stop_token=[2, 1], prefix=[2], lengths=[4, 4, 0, 1])
    future = d.forecast([[0, 1, 1, 1], [2, 2, 2, 2], [1, 1, 1, 1], [0, 1, 1, 1]], STEPS)
    ardist.save(tmp_path / "d", future)
    for own in future, ardist.load(tmp_path / "d"), jax.jit(lambda d: d)(future):
        draws = np.asarray(own.sample(KEY, (200,)))
        assert (draws[:, 0] == 1).all() and (draws[:, 1] == 2).all()
        assert all(len(np.unique(draws[:, series, 0])) == 3 for series in (2, 3))
    assert (future.forecast(draws[0], 2).sample(KEY)[:2] == np.array([[1], [2]])).all()
    prompted = future.replace(prefix=[2], prefix_lengths=None)
    assert_allclose(np.exp(prompted.log_prob([0] * 4)), masses_with_two_stops()[0], rtol=1e-5)


def test_a_sequence_that_had_stopped_in_an_old_file_stays_stopped():
    d = ardist.load(FIXTURES / "format_3/more/stopped.safetensors")
    assert_allclose(np.exp(d.log_prob([2] * 4)), [1, masses(STOP, 1)[-1]], rtol=1e-5)
