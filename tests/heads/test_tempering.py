"""Temperature, top-k and top-p under each head, and under plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import build

PROBS = [0.40, 0.20, 0.12, 0.08, 0.06, 0.05, 0.04, 0.03, 0.01, 0.01]


def constant(x, context):
    return jnp.tile(context, (len(x), 1))


def one_step(head, outputs):
    return AutoregressiveDistribution(
        constant, head, 1, context=np.array(outputs, float), validate_args=False
    )


def probabilities(probs, **settings):
    d = one_step(heads.Categorical(len(probs)), np.log(probs)).tempered(**settings)
    return np.exp(d.log_prob(np.arange(len(probs))[:, None]))


@pytest.mark.parametrize(
    ("settings", "num_kept", "largest", "entropy"),
    [
        ({"temperature": 1}, 10, 0.400, 1.790),
        ({"temperature": 0.5}, 10, 0.697, 1.007),
        ({"temperature": 2}, 10, 0.230, 2.153),
        ({"top_k": 3}, 3, 0.556, 0.981),
        ({"top_p": 0.9}, 6, 0.440, 1.514),
    ],
)
def test_the_worked_table(settings, num_kept, largest, entropy):
    probs = probabilities(PROBS, **settings)
    assert (probs > 0).sum() == num_kept
    assert_allclose([probs.max(), stats.entropy(probs)], [largest, entropy], atol=6e-4)


def test_boundaries_and_ties():
    assert_allclose(
        probabilities([0.125, 0.5, 0.125, 0.25], top_p=0.75), [0, 2 / 3, 0, 1 / 3], 1e-6
    )
    assert_allclose(probabilities([0.25] * 4, top_k=2), [0.5, 0.5, 0, 0])
    assert_allclose(probabilities([0.25] * 4, top_p=0.5), [0.5, 0.5, 0, 0])
    for settings in ({"top_k": 1}, {"temperature": 0}):
        assert_allclose(probabilities([0.1, 0.4, 0.4, 0.1], **settings), [0, 1, 0, 0])
    assert probabilities([1, 1e-20, 1e-20, 1e-20], top_p=1.0).all()


@pytest.mark.parametrize("seed", range(5))
def test_temperature_then_top_k_then_top_p_equals_sorting(seed):
    probs = np.random.default_rng(seed).dirichlet(np.ones(50))
    ranking = np.argsort(-probs)[:20]
    top_probs = probs[ranking] ** (1 / 0.7) / (probs[ranking] ** (1 / 0.7)).sum()
    top_probs[np.searchsorted(top_probs.cumsum(), 0.8) + 1 :] = 0
    expected = np.bincount(ranking, top_probs / top_probs.sum(), 50)
    assert_allclose(probabilities(probs, temperature=0.7, top_k=20, top_p=0.8), expected, 1e-5)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("temperature", [1e-36, 1e-44, 0.0])
def test_a_tiny_temperature_does_not_overflow_even_when_traced(temperature, key):
    def run(temperature):
        d = one_step(heads.Categorical(3), [1000, 2000, 3000]).tempered(temperature)
        return d.sample(key, (20,)), d.log_prob([2])

    for draws, log_prob in (run(temperature), jax.jit(run)(temperature)):
        assert (draws == 2).all() and log_prob == 0


def test_a_gaussians_sd_scales_with_the_root(key):
    d = one_step(heads.Gaussian(), [0, 0])
    assert_allclose(d.tempered(0.25).log_prob([0]), -0.2257914, rtol=1e-6)
    assert_allclose(d.tempered(0.5).tempered(0.5).log_prob([0]), -0.2257914, rtol=1e-6)
    assert_allclose(d.sample(key, (5,), temperature=0.25), d.sample(key, (5,)) / 2, rtol=1e-6)


def test_a_mixture_tempers_its_weights_and_components(key):
    d = one_step(heads.GaussianMixture(2), [np.log(0.25), np.log(0.75), -1, 2, 0, 0])
    expected = 0.1 * stats.norm.pdf(0, -1, 0.5**0.5) + 0.9 * stats.norm.pdf(0, 2, 0.5**0.5)
    assert_allclose(d.tempered(0.5).log_prob([0]), np.log(expected), rtol=1e-5)
    assert d.sample(key, temperature=0) == 2


def test_a_histogram_is_tempered_as_a_density(key):
    d = one_step(heads.Discretized([-np.inf, 0, 1, 1.25, np.inf]), np.log([0.1, 0.5, 0.3, 0.1]))
    points = np.array([-3, -0.5, 0.5, 1.1, 1.5])[:, None]
    assert np.ptp(d.tempered(0.5).log_prob(points) - 2 * d.log_prob(points)) < 1e-5
    assert d.sample(key, temperature=0) == 1.125
    assert jax.jit(lambda t: d.sample(key, temperature=t))(0.0) == 1.125
    assert_allclose(np.exp(d.tempered(top_k=1).log_prob(points)), [0, 0, 0, 4, 0], rtol=1e-6)


def test_bernoulli():
    d = one_step(heads.Bernoulli(), [np.log(3)])
    for settings, expected in [
        ({"temperature": 0.5}, 0.9),
        ({"top_k": 1}, 1),
        ({"top_p": 0.8}, 0.75),
    ]:
        probs = np.exp(d.tempered(**settings).log_prob([[0], [1]]))
        assert_allclose(probs, [1 - expected, expected], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["Categorical", "LogisticMixture"])
def test_the_score_is_that_of_the_distribution_sampled(head, key):
    d = build("Window", head, 2, 1, validate_args=False)
    settings = {"temperature": 0.6, "top_p": 0.6}
    draws = np.asarray(d.sample(key, (20_000,), **settings))
    expected = np.exp(d.tempered(**settings).log_prob(list(np.ndindex(3, 3))))
    assert_allclose(np.bincount(draws @ [3, 1], minlength=9) / 20_000, expected, atol=0.012)
    assert np.abs(expected - np.exp(d.log_prob(list(np.ndindex(3, 3))))).max() > 0.03


@pytest.mark.parametrize("temperature", [0.3, 2.5])
@pytest.mark.parametrize(
    ("name", "shape"), [("StudentT(df)", (1,)), ("MultivariateGaussian", (1, 2))]
)
def test_a_tempered_density_is_proportional_to_a_power(name, shape, temperature):
    d, x = build("module", name, 1), 3 * np.random.default_rng(0).normal(size=(5, *shape))
    differences = d.tempered(temperature).log_prob(x) - d.log_prob(x) / temperature
    assert np.ptp(differences) < 1e-4


def test_student_and_counts_refuse_what_has_no_form(key):
    with pytest.raises(ValueError, match="infinite mass at `temperature` 6"):
        build("module", "StudentT(df)", 1).tempered(6)
    d = AutoregressiveDistribution(networks.AR([0.0], np.log(7.5)), heads.Poisson(), 2)
    assert d.sample(key, temperature=0).tolist() == [7, 7]
    assert d.replace(head=heads.NegativeBinomial(2.0)).sample(key, temperature=0).tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match=r"Poisson .*`temperature` other than 0 and 1"):
        d.tempered(0.5)


PLAIN = {
    "normal": (lambda out: dist.Normal(out, 2), np.linspace(-20, 20, 4001)),
    "Bernoulli": (lambda out: dist.Bernoulli(0.3 + 0 * out), np.arange(2)),
    "t": (lambda out: dist.StudentT(5, out, 2), np.linspace(-60, 60, 4001)),
    "log-normal": (lambda out: dist.LogNormal(out, 0.5), np.linspace(1e-3, 20, 4001)),
    "classes": (lambda out: dist.Categorical(jnp.array([0.2, 0, 0.8]) + 0 * out), np.arange(3)),
    "ordered": (lambda out: dist.OrderedLogistic(out, jnp.array([-1, 0.2])), np.arange(3)),
}


def at_a_half(head, step_shape=()):
    """Returns a one-step model whose network always gives 0.5."""
    network = networks.Window(lambda window: 0.5 + 0 * window[0], 1)
    return AutoregressiveDistribution(network, head, (1, *step_shape))


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("family", PLAIN)
def test_a_plain_function_is_tempered_as_the_head_of_its_family(family):
    head, grid = PLAIN[family]
    d = at_a_half(head).replace(validate_args=False)
    squared = np.exp(2 * np.asarray(d.log_prob(grid[:, None]), float))
    expected = squared / squared.sum() / (grid[1] - grid[0])
    assert_allclose(np.exp(d.tempered(0.5).log_prob(grid[:, None])), expected, atol=1e-4)
    assert_allclose(d.sample(jax.random.key(0), temperature=0), grid[expected.argmax()], atol=0.02)


@pytest.mark.slow
def test_plain_vectors_counts_and_mixtures_are_tempered_too():
    key, x = jax.random.key(0), np.array([[0.0, 2.0]])
    expected = stats.norm.logpdf(x, 0.5, 0.5).sum()
    vectors = (
        lambda out: dist.Normal(out).to_event(1),
        lambda out: dist.MultivariateNormal(out, jnp.eye(2)),
    )
    for head in vectors:
        assert_allclose(at_a_half(head, (2,)).tempered(0.25).log_prob(x), expected, rtol=1e-5)
        assert_allclose(at_a_half(head, (2,)).sample(key, temperature=0), 0.5)
    assert at_a_half(lambda out: dist.Poisson(9 * out)).sample(key, temperature=0) == 4
    assert at_a_half(lambda out: dist.NegativeBinomial2(9 * out, 2)).sample(key, temperature=0) == 2

    def mixture(out):
        weights = dist.Categorical(jnp.array([0.25, 0.75]))
        return dist.MixtureSameFamily(weights, dist.Normal(jnp.array([-out, out])))

    expected = stats.norm.pdf(1, [-0.5, 0.5], np.sqrt(0.5)) @ [0.1, 0.9]
    assert_allclose(np.exp(at_a_half(mixture).tempered(0.5).log_prob([1])), expected, rtol=1e-5)


def test_a_family_that_no_head_tempers_is_refused_by_its_name():
    class Shifted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    for family in dist.Gumbel, Shifted:
        with pytest.raises(NotImplementedError, match=f"gives a {family.__name__}, for which"):
            at_a_half(lambda out, family=family: family(out)).tempered(0.5)
