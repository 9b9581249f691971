"""Tests networks that serve every order, against enumeration and known joint distributions."""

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
ORDER = np.array([2, 0, 3, 1])
IS_OBSERVED = np.array([True, True, False, False])
X = np.array([2, 0, 1, 1])


class Sums(networks.AbstractNetwork):
    """A user's network that reads positions, with no cache and no `observed=`."""

    table: jax.Array

    traits = networks.Traits(reads_positions=True)

    def __call__(self, x, positions):
        earlier = jnp.cumsum(shift(self.table[positions, x]), 0)
        return jnp.sin(3 * earlier + self.table[positions, 0])


def token_model(kind="AnyOrder", **arguments):
    if kind == "Sums":
        network = Sums(weights(4, 3, 3))
        return AutoregressiveDistribution(network, heads.Categorical(3), 4, **arguments)
    return build("AnyOrder", "Categorical", 4, before=2, inputs=True, **arguments)


def agrees_with(x, is_observed):
    """Marks the outcomes that equal `x` at every observed position."""
    return (x == OUTCOMES)[:, is_observed].all(1)


each_kind = pytest.mark.parametrize("kind", ["AnyOrder", "Sums"])


@each_kind
def test_each_order_sums_to_one_and_has_a_joint_of_its_own(kind):
    orders = np.array(list(itertools.permutations(range(4))))
    joints = np.asarray(token_model(kind, order=orders).log_prob(OUTCOMES[:, None]))
    assert_allclose(logsumexp(joints, 0), np.zeros(24), atol=1e-5)
    assert np.ptp(joints, axis=1).max() > 0.05


@pytest.mark.slow
@each_kind
def test_every_marginal_is_the_sum_over_the_gaps(kind):
    masks = np.array(list(itertools.product([False, True], repeat=4)))
    orders = orderings.observed_first(masks, ORDER)
    joints = token_model(kind, order=orders).log_prob(OUTCOMES[:, None])
    expected = [
        logsumexp(joint[agrees_with(X, is_observed)])
        for joint, is_observed in zip(np.array(joints).T, masks)
    ]
    d = token_model(kind, order=ORDER, observed=masks)
    assert_allclose(d.log_prob(np.where(masks, X, np.nan)), expected, atol=1e-5)
    assert_array_equal(np.asarray(d.step_log_probs(X)) != 0, masks)


@each_kind
def test_a_gap_s_conditional_is_given_all_that_is_observed(kind):
    probs = token_model(kind, order=ORDER, observed=IS_OBSERVED).conditionals(X).probs
    for gap, order in {2: [0, 1, 2, 3], 3: [0, 1, 3, 2]}.items():
        log_probs = token_model(kind, order=order).log_prob(OUTCOMES)
        joint = np.exp(log_probs) * agrees_with(X, IS_OBSERVED)
        expected = np.bincount(OUTCOMES[:, gap], joint) / joint.sum()
        # After the first gap, `Sums` would read that gap's filler, so it has no conditional.
        is_known = kind == "AnyOrder" or gap == 2
        assert_allclose(probs[gap], expected if is_known else np.full(3, np.nan), atol=1e-5)


@pytest.mark.slow
@each_kind
def test_inpainting_and_draws_follow_the_observed_first_order(kind, key):
    d, is_observed = token_model(kind, order=ORDER), np.array([False, True, False, True])
    joint = np.exp(np.asarray(d.replace(order=[3, 1, 2, 0]).log_prob(OUTCOMES), float))

    def p_value(draws, probs):
        counts = np.bincount(np.asarray(draws) @ 3 ** np.arange(3, -1, -1), minlength=81)
        assert not counts[probs == 0].any()
        return stats.chisquare(counts[probs > 0], probs[probs > 0] / probs.sum() * 4e4)[1]

    imputation = d.impute(key, np.where(is_observed, X, np.nan), is_observed, 40_000)
    assert p_value(imputation.draws, joint * agrees_with(X, is_observed)) > 1e-3
    assert_allclose(
        imputation.log_marginal, np.log(joint[agrees_with(X, is_observed)].sum()), rtol=1e-5
    )
    assert p_value(d.replace(observed=is_observed).sample(key, (40_000,)), joint) > 1e-3
    assert p_value(d.sample(key, (40_000,)), joint) < 1e-6


def test_padding_and_gaps_go_together():
    d = token_model(order=ORDER, observed=[False, True, True, True], lengths=3)
    assert_allclose(
        d.log_prob(X), token_model(order=[2, 3, 0, 1], lengths=2).log_prob(X), rtol=1e-6
    )


@pytest.mark.slow
def test_a_forecast_remembers_the_gaps():
    d = build("AnyOrder", "Categorical", 4, observed=[False, True, True, True])
    past = d.replace(event_shape=2, observed=[False, True])
    log_prob = past.forecast([np.nan, X[1]], 2).log_prob(X[2:])
    assert_allclose(log_prob, d.step_log_probs(X)[2:].sum(), rtol=1e-5)


def test_observe_needs_no_latent_site():
    model = lambda: ardist.observe("x", token_model(), np.where(IS_OBSERVED, X, np.nan))  # noqa: E731
    assert list(numpyro.handlers.trace(model).get_trace()) == ["x"]
    assert_allclose(
        log_density(model, (), {}, {})[0], token_model(observed=IS_OBSERVED).log_prob(X), rtol=1e-6
    )


@pytest.mark.slow
def test_new_masks_and_orders_compile_nothing(key):
    traces, rng = [], np.random.default_rng(0)

    class Counted(networks.AnyOrder):
        def _outputs_from_sums(self, *args):
            traces.append(1)
            return super()._outputs_from_sums(*args)

    d = AutoregressiveDistribution(Counted(5, 2, width=4, depth=1, key=key), heads.Gaussian(), 5)
    counts = []
    for _ in range(3):
        is_observed, x = rng.random((16, 5)) < 0.5, rng.normal(size=(16, 5))
        shuffled = d.replace(order=rng.permutation(5))
        shuffled.replace(observed=is_observed).log_prob(x)
        shuffled.impute(key, x, is_observed, 2)
        counts.append(len(traces))
    assert 0 < counts[0] == counts[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    release_except(["Gaussian", "Poisson", "MultivariateGaussian", "PerPosition"], ANY_NETWORK),
)
def test_every_head_is_marginalised_and_inpainted(head, key):
    d, is_observed = build("AnyOrder", head, 4), np.array([False, True, False, True])

    @jax.jit
    def compute(d):
        x = d.sample(key)
        imputation = d.impute(key, x, is_observed, 1)
        reordered_d = d.replace(order=np.array([1, 3, 0, 2]))
        return x, imputation, reordered_d.step_log_probs(imputation.draws[0])

    x, imputation, terms = jax.device_get(compute(d))
    assert_array_equal(imputation.draws[0][is_observed], x[is_observed])
    assert np.isfinite(terms[~is_observed]).all()
    assert_allclose(imputation.log_marginal, terms[is_observed].sum(), rtol=1e-4)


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
    test_rows = rng.multivariate_normal(np.zeros(4), cov, 500)
    for is_observed in map(np.array, itertools.product([False, True], repeat=4)):
        is_gap = ~is_observed
        cross_cov = cov[is_observed][:, is_gap]
        slopes = np.linalg.solve(cov[is_observed][:, is_observed], cross_cov)
        sds = np.sqrt(np.diag(cov[is_gap][:, is_gap] - cross_cov.T @ slopes))
        conditionals = d.replace(observed=is_observed).conditionals(test_rows * units)
        means = np.asarray(conditionals.mean) / units
        errors = means[:, is_gap] - test_rows[:, is_observed] @ slopes
        # To ignore the observed values would err by 0.5 to 0.9.
        assert (np.sqrt((errors**2).mean(0)) < 0.15).all(), is_observed
        assert_allclose((np.sqrt(conditionals.variance) / units).mean(0)[is_gap], sds, rtol=0.07)


@pytest.mark.release
def test_a_discrete_joint_is_learnt_in_every_order(key):
    rng = np.random.default_rng(0)
    joint = rng.dirichlet(np.ones(81))
    x = OUTCOMES[rng.choice(81, 20_000, p=joint)]
    network = networks.AnyOrder(4, 3, width=64, depth=2, vocab_size=3, key=key)
    d = AutoregressiveDistribution(network, heads.Categorical(3), 4)
    d, _ = ardist.fit(key, d, x, batch_size=256, progress=False)
    orders = np.array(list(itertools.permutations(range(4))))
    log_probs = np.asarray(d.replace(order=orders).log_prob(OUTCOMES[:, None]))
    # The KL divergence sums those of the conditionals. A uniform joint's is about 0.4.
    assert (joint @ (np.log(joint)[:, None] - log_probs)).max() < 0.01


@pytest.mark.slow
def test_check_reports_the_disagreement_and_finds_a_leak_in_another_order(key):
    class ByPosition(Sums):
        """A network that is causal only in the stored order."""

        def __call__(self, x, positions):
            stored = jnp.zeros_like(x).at[positions].set(x)
            return super().__call__(stored, jnp.arange(4))[positions]

    report = token_model().check(key)
    assert report.passed and "nats from this order's" in report["orders"].message
    report = token_model("Sums").replace(network=ByPosition(weights(4, 3, 3))).check(key)
    assert [name for name, result in report.items() if not result.passed] == ["orders"]


def test_observed_first():
    is_observed = [[False, True, False, True], [True, False, False, False]]
    assert_array_equal(orderings.observed_first(is_observed), [[1, 3, 0, 2], [0, 1, 2, 3]])
    assert_array_equal(orderings.observed_first(is_observed[0], ORDER), [3, 1, 2, 0])
    with pytest.raises(ValueError, match="permutation"):
        orderings.observed_first(is_observed, [0, 1, 2])


@pytest.mark.slow
def test_partial_steps_too_many_rows_smoothing_and_bad_tokens_are_refused(key):
    vectors = build("AnyOrder", "MultivariateGaussian", 4)
    with pytest.raises(NotImplementedError, match="partly missing"):
        vectors.replace(observed=np.arange(8).reshape(4, 2) > 0)
    with pytest.raises(ValueError, match="room for 4 rows"):
        vectors.replace(event_shape=(5, 2))
    with pytest.raises(NotImplementedError, match="`smooth` needs"):
        token_model().smooth(X)
    with pytest.raises(ValueError, match="holds 7 at"):
        token_model().impute(key, [7, 0, 0, 0], IS_OBSERVED, 1)
    impute = jax.jit(lambda x: token_model().impute(key, x, IS_OBSERVED, 1).draws)
    assert (impute(X + 5) == -1).all()
