"""What must hold for every network with every head."""

import inspect
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from ardist import AutoregressiveDistribution, heads, networks
from ardist._checks.consistency import _full_and_cached
from ardist.heads._adapter import as_head
from tests.catalog import ANY_NETWORK, HEADS, NETWORKS, PAIRS, Y, build

ORDER = np.array([2, 0, 3, 1])
FIRST_PAIRS = [(name, case.heads[0]) for name, case in NETWORKS.items()]
# Every network and every head, but not their product: they meet only in the outputs.
COVERING_PAIRS = FIRST_PAIRS + [
    ("module", head) for head in ANY_NETWORK if head not in dict(FIRST_PAIRS).values()
]
SUMMING = "Gaussian(scale)", "MultivariateGaussian(tril)", "MultivariateGaussian(wide)"
UNCACHED = {"module", "Shifted"}
SCORED = np.array([True, False, False, True])
QUICK = {"AR", "GARCH", "VAR", "MADE", "Markov", "Recurrent"}


def cases(pairs):
    return [pytest.param(*p, marks=() if p[0] in QUICK else pytest.mark.slow) for p in pairs]


def by_the_definition(d, value):
    """The chain rule written out: one pass per step, with the future overwritten."""
    x = jnp.concatenate([d.prefix.astype(d.dtype), value[ORDER]])
    before, inputs = len(d.prefix), {}
    if d.covariates is not None:
        inputs["covariates"] = d.covariates[np.r_[:before, before + ORDER]]
    if d.context is not None:
        inputs["context"] = d.context
    if isinstance(d.network, networks.AnyOrder):
        inputs["positions"] = np.r_[:before, before + ORDER]

    def term(t):
        known = jnp.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 1)) < before + t
        outputs = d.network(jnp.where(known, x, 1), **inputs)
        row = jax.tree.map(lambda rows: jnp.squeeze(rows[before + t]), outputs)
        asks = "position" in inspect.signature(d.head).parameters
        conditional = d.head(row, position=jnp.asarray(ORDER)[t]) if asks else d.head(row)
        return conditional.log_prob(x[before + t])

    return jax.lax.map(term, jnp.arange(4))[ORDER.argsort()]


@pytest.mark.parametrize(("network", "head"), cases(COVERING_PAIRS))
def test_scores_follow_the_definition(network, head, key):
    d = build(network, head, 4, before=2, inputs=True, order=ORDER)

    @jax.jit
    def compute(d):
        x = d.sample(key)
        scores = d.step_log_probs(x), d.conditionals(x).log_prob(x), d.log_prob(x)
        partly = d.replace(scored=SCORED)
        scores += partly.step_log_probs(x), partly.log_prob(x)
        return x, d.support(x), by_the_definition(d, x), scores

    x, inside, expected, (terms, from_conditionals, total, some_terms, subtotal) = compute(d)
    assert inside and x.dtype == d.dtype and x.shape == d.event_shape
    assert np.isfinite(expected).all()
    assert_allclose(terms, expected, rtol=1e-4, atol=1e-5)
    assert_allclose(from_conditionals, expected, rtol=1e-4, atol=1e-5)
    assert_allclose(total, expected.sum(), rtol=1e-4)
    assert_allclose(some_terms, expected * SCORED, rtol=1e-4, atol=1e-5)
    assert_allclose(subtotal, expected @ SCORED, rtol=1e-4, atol=1e-5)


def sums_its_own_terms(name):
    case = HEADS[name]
    given = np.zeros((1, case.outputs)), np.zeros((1, *case.step_shape)), np.ones(1, bool)
    return jax.eval_shape(lambda *a: as_head(case.head).total_log_prob(*a), *given) is not None


def test_the_heads_with_a_shared_scale_sum_their_own_terms():
    assert set(filter(sums_its_own_terms, HEADS)) == set(SUMMING)


def test_a_subclass_with_another_distribution_does_not_inherit_the_sum():
    class Laplace(heads.Gaussian):
        def distribution(self, outputs):
            return dist.Laplace(outputs[..., 0], self.scale)

    d = AutoregressiveDistribution(networks.AR([0.0]), Laplace(2.0), 4)
    assert d.log_prob(Y) == pytest.approx(stats.laplace.logpdf(Y, scale=2).sum())


@pytest.mark.parametrize("head", SUMMING)
@pytest.mark.parametrize("lengths", [None, [4, 2, 0]])
def test_a_heads_own_sum_is_the_plain_sum(head, lengths):
    d = build("module", head, 4, before=2, batch=(3,), lengths=lengths)
    x = np.random.default_rng(0).normal(size=d.shape())
    if lengths:
        x[1, 2:], x[2] = np.nan, np.inf

    @eqx.filter_jit
    def slopes(score, parts):
        total = lambda parts: score(d.replace(**parts), x).sum()  # noqa: E731
        return eqx.filter_value_and_grad(total)(parts)

    parts = jax.tree.map(jnp.asarray, {"head": d.head}) | {"network": d.network}
    own, plain = (slopes(score, parts) for score in (type(d).log_prob, type(d).step_log_probs))
    for found, expected in zip(*map(jax.tree.leaves, (own, plain)), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("network", "head"), cases(p for p in PAIRS if HEADS[p[1]].classes))
def test_mass_is_one(network, head):
    outcomes = list(itertools.product(range(HEADS[head].classes), repeat=4))
    d = build(network, head, 4, before=2, inputs=True, order=ORDER)
    assert abs(logsumexp(d.log_prob(outcomes))) < 1e-5


@pytest.mark.parametrize(("network", "head"), cases(p for p in FIRST_PAIRS if p[0] not in UNCACHED))
def test_the_cache_gives_the_outputs_of_the_full_pass(network, head):
    """From the shortest prefix, and from a longer one."""
    d = build(network, head, 5, before=NETWORKS[network].least_prefix, inputs=True)
    x = np.random.default_rng(0).integers(HEADS[head].classes or 3, size=d.event_shape)
    full, *cached = d._events.map(_full_and_cached, (x.astype(d.dtype), d.event_dim))
    for outputs in cached:
        assert_allclose(outputs, np.asarray(full)[-len(outputs) :], 1e-4, 1e-5, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(("network", "head"), FIRST_PAIRS)
def test_ragged_series_equal_the_short_series(network, head, key):
    full = build(network, head, 4, before=3, inputs=True)
    x = np.random.default_rng(0).integers(HEADS[head].classes or 3, size=full.event_shape) * 1.0
    prefix, covariates = np.array(full.prefix, float), None
    short = {"prefix": prefix[:1], "event_shape": x[:2].shape}
    if full.covariates is not None:
        covariates = np.array(full.covariates)
        short["covariates"] = covariates[[0, 3, 4]]
        covariates[[1, 2, 5, 6]] = np.nan
    short = full.replace(**short)
    prefix[1:], x[2], x[3] = np.nan, np.inf, np.nan
    ragged = full.replace(prefix=prefix, covariates=covariates, prefix_lengths=1, lengths=2)

    @jax.jit
    def score(d, x):
        return eqx.filter_value_and_grad(lambda n: d.replace(network=n).log_prob(x))(d.network)

    for got, expected in zip(*(jax.tree.leaves(score(*a)) for a in ((ragged, x), (short, x[:2])))):
        assert np.isfinite(expected).all()
        assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    bare = ragged.replace(network=lambda x, **inputs: full.network(x, **inputs))
    assert_allclose(ragged.sample(key), bare.sample(key), rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["Poisson", "Discretized", "Hurdle(amounts)", "Joint"])
def test_what_a_distribution_lacks_is_named(head, key):
    d = build("module", head, 4)
    for own in d, d.conditionals(np.ones(d.event_shape)):
        with pytest.raises(NotImplementedError, match="entropy"):
            own.entropy()
        with pytest.raises(NotImplementedError, match="does not list its values"):
            own.enumerate_support()
    with pytest.raises(NotImplementedError, match="no closed form for its cdf"):
        d.cdf(np.ones(d.event_shape))
