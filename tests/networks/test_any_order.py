"""One set of weights for every order, against enumeration and known joints."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import logsumexp

import ardist
from ardist import AutoregressiveDistribution, heads, networks, orderings
from tests.catalog import ANY_NETWORK, build, release_except, shift, weights

OUTCOMES = np.array(list(itertools.product(range(3), repeat=4)))
ORDER, SEEN = np.array([2, 0, 3, 1]), np.array([True, True, False, False])
X = np.array([2, 0, 1, 1])


class Sums(networks.AbstractNetwork):
    """A user's network that reads positions, with no cache and no `observed=`."""

    table: jax.Array

    traits = networks.Traits(reads_positions=True)

    def __call__(self, x, positions):
        earlier = jnp.cumsum(shift(self.table[positions, x]), 0)
        return jnp.sin(3 * earlier + self.table[positions, 0])


def tokens(kind="AnyOrder", **arguments):
    if kind == "Sums":
        network = Sums(weights(4, 3, 3))
        return AutoregressiveDistribution(network, heads.Categorical(3), 4, **arguments)
    return build("AnyOrder", "Categorical", 4, before=2, inputs=True, **arguments)


def agree(x, seen):
    return (x == OUTCOMES)[:, seen].all(1)


BOTH = pytest.mark.parametrize("kind", ["AnyOrder", "Sums"])


@BOTH
def test_each_order_sums_to_one_and_has_a_joint_of_its_own(kind):
    orders = np.array(list(itertools.permutations(range(4))))
    joints = np.asarray(tokens(kind, order=orders).log_prob(OUTCOMES[:, None]))
    assert_allclose(logsumexp(joints, 0), np.zeros(24), atol=1e-5)
    assert np.ptp(joints, axis=1).max() > 0.05


@pytest.mark.slow
@BOTH
def test_every_marginal_is_the_sum_over_the_gaps(kind):
    masks = np.array(list(itertools.product([False, True], repeat=4)))
    joints = tokens(kind, order=orderings.observed_first(masks, ORDER)).log_prob(OUTCOMES[:, None])
    expected = [logsumexp(joint[agree(X, seen)]) for joint, seen in zip(np.array(joints).T, masks)]
    d = tokens(kind, order=ORDER, observed=masks)
    assert_allclose(d.log_prob(np.where(masks, X, np.nan)), expected, atol=1e-5)
    assert_array_equal(np.asarray(d.step_log_probs(X)) != 0, masks)


@BOTH
def test_a_gap_s_conditional_is_given_all_that_is_observed(kind):
    found = tokens(kind, order=ORDER, observed=SEEN).conditionals(X).probs
    for gap, order in {2: [0, 1, 2, 3], 3: [0, 1, 3, 2]}.items():
        joint = np.exp(tokens(kind, order=order).log_prob(OUTCOMES)) * agree(X, SEEN)
        expected = np.bincount(OUTCOMES[:, gap], joint) / joint.sum()
        is_known = kind == "AnyOrder" or gap == 2  # `Sums` would read the first gap's filler.
        assert_allclose(found[gap], expected if is_known else np.full(3, np.nan), atol=1e-5)


@pytest.mark.slow
@BOTH
def test_inpainting_and_draws_follow_the_observed_first_order(kind, key):
    d, seen = tokens(kind, order=ORDER), np.array([False, True, False, True])
    joint = np.exp(np.asarray(d.replace(order=[3, 1, 2, 0]).log_prob(OUTCOMES), float))

    def p_value(draws, chances):
        counts = np.bincount(np.asarray(draws) @ 3 ** np.arange(3, -1, -1), minlength=81)
        assert not counts[chances == 0].any()
        return stats.chisquare(counts[chances > 0], chances[chances > 0] / chances.sum() * 4e4)[1]

    found = d.impute(key, np.where(seen, X, np.nan), seen, 40_000)
    assert p_value(found.draws, joint * agree(X, seen)) > 1e-3
    assert_allclose(found.log_marginal, np.log(joint[agree(X, seen)].sum()), rtol=1e-5)
    assert p_value(d.replace(observed=seen).sample(key, (40_000,)), joint) > 1e-3
    assert p_value(d.sample(key, (40_000,)), joint) < 1e-6


def test_padding_and_gaps_go_together():
    d = tokens(order=ORDER, observed=[False, True, True, True], lengths=3)
    assert_allclose(d.log_prob(X), tokens(order=[2, 3, 0, 1], lengths=2).log_prob(X), rtol=1e-6)


@pytest.mark.slow
def test_a_forecast_remembers_the_gaps():
    whole = build("AnyOrder", "Categorical", 4, observed=[False, True, True, True])
    past = whole.replace(event_shape=2, observed=[False, True])
    found = past.forecast([np.nan, X[1]], 2).log_prob(X[2:])
    assert_allclose(found, whole.step_log_probs(X)[2:].sum(), rtol=1e-5)


def test_observe_needs_no_latent_site():
    model = lambda: ardist.observe("x", tokens(), np.where(SEEN, X, np.nan))  # noqa: E731
    assert list(numpyro.handlers.trace(model).get_trace()) == ["x"]
    assert_allclose(log_density(model, (), {}, {})[0], tokens(observed=SEEN).log_prob(X), rtol=1e-6)


@pytest.mark.slow
def test_new_masks_and_orders_compile_nothing(key):
    traces, rng = [], np.random.default_rng(0)

    class Counted(networks.AnyOrder):
        def _finish(self, *args):
            traces.append(1)
            return super()._finish(*args)

    d = AutoregressiveDistribution(Counted(5, 2, width=4, depth=1, key=key), heads.Gaussian(), 5)
    counts = []
    for _ in range(3):
        seen, x = rng.random((16, 5)) < 0.5, rng.normal(size=(16, 5))
        shuffled = d.replace(order=rng.permutation(5))
        shuffled.replace(observed=seen).log_prob(x), shuffled.impute(key, x, seen, 2)
        counts.append(len(traces))
    assert 0 < counts[0] == counts[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    release_except(["Gaussian", "Poisson", "MultivariateGaussian", "PerPosition"], ANY_NETWORK),
)
def test_every_head_is_marginalised_and_inpainted(head, key):
    d, seen = build("AnyOrder", head, 4), np.array([False, True, False, True])

    @jax.jit
    def compute(d):
        x = d.sample(key)
        found, first = d.impute(key, x, seen, 1), d.replace(order=np.array([1, 3, 0, 2]))
        return x, found, first.step_log_probs(found.draws[0])

    x, found, terms = jax.device_get(compute(d))
    assert_array_equal(found.draws[0][seen], x[seen])
    assert np.isfinite(terms[~seen]).all()
    assert_allclose(found.log_marginal, terms[seen].sum(), rtol=1e-4)


@pytest.mark.slow
def test_a_gaussian_s_conditionals_are_learnt_from_a_table_with_holes(key):
    rng, units = np.random.default_rng(0), np.array([1e-3, 1, 1e4, 30])
    cov = 0.8 ** np.abs(np.subtract.outer(range(4), range(4)))
    x = rng.multivariate_normal(np.zeros(4), cov, 6000) * units
    x[rng.random(x.shape) < 0.2] = np.nan
    network = networks.AnyOrder(4, 2, width=32, depth=2, key=key)
    transform = AffineTransform(np.nanmean(x, 0), np.nanstd(x, 0))
    d = AutoregressiveDistribution(network, heads.Gaussian(), 4, transform=transform)
    d, _ = ardist.fit(key, d, x, progress=False)
    new = rng.multivariate_normal(np.zeros(4), cov, 500)
    for seen in map(np.array, itertools.product([False, True], repeat=4)):
        slopes = np.linalg.solve(cov[seen][:, seen], cov[seen][:, ~seen])
        sds = np.sqrt(np.diag(cov[~seen][:, ~seen] - cov[~seen][:, seen] @ slopes))
        found = d.replace(observed=seen).conditionals(new * units)
        errors = (np.asarray(found.mean) / units)[:, ~seen] - new[:, seen] @ slopes
        # To ignore the observed values would err by 0.5 to 0.9.
        assert (np.sqrt((errors**2).mean(0)) < 0.15).all(), seen
        assert_allclose((np.sqrt(found.variance) / units).mean(0)[~seen], sds, rtol=0.07)


@pytest.mark.release
def test_a_discrete_joint_is_learnt_in_every_order(key):
    rng = np.random.default_rng(0)
    joint = rng.dirichlet(np.ones(81))
    x = OUTCOMES[rng.choice(81, 20_000, p=joint)]
    network = networks.AnyOrder(4, 3, width=64, depth=2, vocab_size=3, key=key)
    d = AutoregressiveDistribution(network, heads.Categorical(3), 4)
    d, _ = ardist.fit(key, d, x, batch_size=256, progress=False)
    orders = np.array(list(itertools.permutations(range(4))))
    found = np.asarray(d.replace(order=orders).log_prob(OUTCOMES[:, None]))
    # The KL divergence sums those of the conditionals. A uniform joint's is about 0.4.
    assert (joint @ (np.log(joint)[:, None] - found)).max() < 0.01


@pytest.mark.slow
def test_check_reports_the_disagreement_and_finds_a_leak_in_another_order(key):
    class ByPosition(Sums):
        """Causal in the stored order alone."""

        def __call__(self, x, positions):
            stored = jnp.zeros_like(x).at[positions].set(x)
            return super().__call__(stored, jnp.arange(4))[positions]

    report = tokens().check(key)
    assert report.passed and "nats from this order's" in report["orders"].message
    report = tokens("Sums").replace(network=ByPosition(weights(4, 3, 3))).check(key)
    assert [name for name, result in report.items() if not result.passed] == ["orders"]


def test_observed_first():
    seen = [[False, True, False, True], [True, False, False, False]]
    assert_array_equal(orderings.observed_first(seen), [[1, 3, 0, 2], [0, 1, 2, 3]])
    assert_array_equal(orderings.observed_first(seen[0], ORDER), [3, 1, 2, 0])
    with pytest.raises(ValueError, match="permutation"):
        orderings.observed_first(seen, [0, 1, 2])


@pytest.mark.slow
def test_what_it_refuses(key):
    vectors = build("AnyOrder", "MultivariateGaussian", 4)
    with pytest.raises(NotImplementedError, match="partly missing"):
        vectors.replace(observed=np.arange(8).reshape(4, 2) > 0)
    with pytest.raises(ValueError, match="room for 4 rows"):
        vectors.replace(event_shape=(5, 2))
    with pytest.raises(NotImplementedError, match="`smooth` needs"):
        tokens().smooth(X)
    with pytest.raises(ValueError, match="holds 7 at"):
        tokens().impute(key, [7, 0, 0, 0], SEEN, 1)
    assert (jax.jit(lambda x: tokens().impute(key, x, SEEN, 1).draws)(X + 5) == -1).all()
