"""The distribution inside NumPyro's own machinery."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.distributions.batch_util import vmap_over
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import stats

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import Dense, Y, ar1, build, shift

PANEL = np.random.default_rng(0).normal(size=(6, 20)).cumsum(1) / 3


def conjugate_posterior(y):
    precision = 1 + (y[..., :-1] ** 2).sum()
    return (y[..., :-1] * y[..., 1:]).sum() / precision, precision**-0.5


def nuts(model, key, *args, **options):
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False, **options)
    mcmc.run(key, *args)
    return mcmc.get_samples()


def test_nuts_with_a_closure_finds_the_conjugate_posterior(key):
    def model():
        phi = numpyro.sample("phi", dist.Normal())
        d = AutoregressiveDistribution(lambda x: phi * shift(x), dist.Normal, 20)
        with numpyro.plate("series", 6):
            numpyro.sample("y", d, obs=PANEL)

    phi, (mean, sd) = nuts(model, key)["phi"], conjugate_posterior(PANEL)
    assert abs(phi.mean() - mean) < 0.15 * sd and abs(phi.std() / sd - 1) < 0.1


@pytest.mark.slow
def test_a_positive_latent_series_passed_as_a_jitted_argument(key):
    network = networks.Transformed(networks.AR([0.8]), jnp.log)
    d = AutoregressiveDistribution(network, dist.LogNormal, 3)
    x = nuts(lambda d: numpyro.sample("x", d), key, d, jit_model_args=True)["x"]
    assert_allclose(np.log(x).var(0), [1, 1.64, 2.0496], rtol=0.2)


@pytest.mark.slow
def test_svi_with_subsampled_series(key):
    def model():
        phi = numpyro.sample("phi", dist.Normal())
        with numpyro.plate("series", 6, subsample_size=3):
            numpyro.sample("y", ar1(phi, 20), obs=numpyro.subsample(jnp.asarray(PANEL), 1))

    optimizer = numpyro.optim.Adam(lambda i: 0.05 / (1 + i / 50))
    params = (
        SVI(model, AutoNormal(model), optimizer, Trace_ELBO())
        .run(key, 4000, progress_bar=False)
        .params
    )
    mean, sd = conjugate_posterior(PANEL)
    assert abs(params["phi_auto_loc"] - mean) < 0.3 * sd
    assert abs(params["phi_auto_scale"] / sd - 1) < 0.15


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("network", [networks.AR, lambda phi: lambda x: phi * shift(x)])
def test_as_a_guide_it_learns_a_correlated_target(network, key):
    def model():
        covariance = jnp.array([[1, 0.8], [0.8, 1.64]])
        numpyro.sample("z", dist.MultivariateNormal(jnp.zeros(2), covariance))

    def guide():
        numpyro.sample("z", ar1(0.0, 2).replace(network=network(numpyro.param("phi", 0.0))))

    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO(64))
    assert abs(svi.run(key, 300, progress_bar=False).params["phi"] - 0.8) < 0.08


@pytest.mark.slow
def test_a_mixture_guide_converges_under_the_plain_elbo(key):
    def guide():
        outputs = numpyro.param("outputs", jnp.array([0, 0, -1, 1, 0, 0.0]))
        network = lambda x: outputs + jnp.zeros((1, 1))  # noqa: E731
        numpyro.sample("z", AutoregressiveDistribution(network, heads.GaussianMixture(2), 1))

    target = lambda: numpyro.sample("z", dist.Normal(jnp.full(1, 3.0), 0.5).to_event(1))  # noqa: E731
    result = SVI(target, guide, numpyro.optim.Adam(0.03), Trace_ELBO(32)).run(
        key, 600, progress_bar=False
    )
    mixture = heads.GaussianMixture(2)(result.params["outputs"])
    assert_allclose([mixture.mean, mixture.variance**0.5], [3, 0.5], atol=0.06)


def test_predictive_draws_each_series_of_a_plate_apart(key):
    def model():
        with numpyro.plate("series", 4):
            numpyro.sample("y", ar1(0.8))

    y = Predictive(model, num_samples=4000)(key)["y"]
    assert y.shape == (4000, 4, 4)
    assert_allclose(np.corrcoef(y[:, :, -1].T), np.eye(4), atol=0.06)


def test_a_mask_drops_whole_series_even_of_nan():
    x = np.stack([Y, np.full(4, np.nan)])
    masked = ar1(0.5).mask([True, False])
    assert_allclose(masked.log_prob(x), [ar1(0.5).log_prob(Y), 0])
    assert_allclose(jax.jit(lambda d: d.log_prob(x))(masked), masked.log_prob(x))


def test_a_mixture_of_padded_series():
    members = [ar1(phi, lengths=3) for phi in (0.5, -0.5)]
    mixture = dist.MixtureGeneral(dist.Categorical(jnp.array([0.3, 0.7])), members)
    a, b = (np.exp(ar1(phi, 3).log_prob(Y[:3])) for phi in (0.5, -0.5))
    got = jax.jit(lambda d: d.log_prob(jnp.array([*Y[:3], np.nan])))(mixture)
    assert_allclose(got, np.log(0.3 * a + 0.7 * b), rtol=1e-6)


@pytest.mark.parametrize("wrap", ["plain", "plate", "masked plate"])
@pytest.mark.parametrize("part", [networks.AR, lambda w: Dense(w[None]), lambda w: shift])
def test_inside_scan(wrap, part):
    phis, data = jnp.array([0.1, 0.5, 0.9]), PANEL[:, :12].reshape(3, 3, -1)[..., :3]
    data, mask = (data[:, 0] if wrap == "plain" else data), jnp.array([True, False, True])

    def make(phi):
        d = AutoregressiveDistribution(part(phi), heads.Gaussian(1.0), 3)
        return d.mask(mask) if wrap == "masked plate" else d

    def body(_, inputs):
        with numpyro.handlers.scope() if wrap == "plain" else numpyro.plate("series", 3):
            numpyro.sample("y", make(inputs[0]), obs=inputs[1])
        return None, None

    total, _ = log_density(lambda: scan(body, None, (phis, jnp.asarray(data))), (), {}, {})
    assert_allclose(total, sum(make(p).log_prob(y).sum() for p, y in zip(phis, data)), rtol=1e-5)


def over_time(tool):
    keep = np.array([True, False, True, True])
    if tool == "plate":
        with numpyro.plate("time", 4):
            numpyro.sample("y", ar1(0.5), obs=Y)
    elif tool == "mask":
        numpyro.sample("y", ar1(0.5).mask(keep), obs=Y)
    else:
        numpyro.sample("y", ar1(0.5), obs=Y, obs_mask=keep)


@pytest.mark.parametrize("tool", ["plate", "mask", "obs_mask"])
def test_time_taken_for_a_batch_axis_is_refused(tool):
    with pytest.raises(ValueError, match="counted once for each step"):
        log_density(numpyro.handlers.seed(partial(over_time, tool), 0), (), {}, {})


def test_a_square_panel_does_not_warn():
    def model():
        with numpyro.plate("series", 4):
            numpyro.sample("y", ar1(0.5).mask(np.ones(4, bool)), obs=np.tile(Y, (4, 1)))

    with warnings.catch_warnings(action="error"):
        assert_allclose(log_density(model, (), {}, {})[0], 4 * ar1(0.5).log_prob(Y), rtol=1e-6)


def test_a_latent_with_padding_is_refused():
    with pytest.raises(ValueError, match="improper"):
        dist.biject_to(ar1(0.5, lengths=2).support)


class TestNumPyrosGenericChecks:
    def test_expand(self, key):
        d = ar1([[0.1], [0.5]]).expand((3, 2, 1)).expand((3, 2, 5))
        assert type(d) is AutoregressiveDistribution and d.batch_shape == (3, 2, 5)
        assert d.log_prob(d.sample(key, (2,))).shape == (2, 3, 2, 5)
        assert d.tempered(0.5).batch_shape == d.forecast(Y, 1).batch_shape == (3, 2, 5)
        for shape in [(5,), (3, 3, 5)]:
            with pytest.raises(ValueError, match="Cannot broadcast distribution of shape"):
                d.expand(shape)

    def test_infer_shapes_does_not_guess(self):
        with pytest.raises(NotImplementedError):
            AutoregressiveDistribution.infer_shapes((), (), ())

    @pytest.mark.parametrize("head", ["Gaussian", "Bernoulli"])
    def test_has_rsample_agrees_through_wrappers(self, head, key):
        d = build("Window", head, 3).expand((2,))
        assert {x.has_rsample for x in (d, d.mask(False), d.to_event(1))} == {head == "Gaussian"}
        if not d.has_rsample:
            with pytest.raises(NotImplementedError):
                d.rsample(key)

    def test_log_prob_gradient(self, x64):
        check_grads(lambda phi, x: ar1(phi).log_prob(x), (0.5, Y), order=2)

    def test_bad_values_warn(self):
        with pytest.warns(UserWarning, match="Out-of-support"):
            assert build("Markov", "Categorical", 2).log_prob([0, 7]) == -np.inf

    def test_pytree_round_trip(self, key):
        d = build("module", "Gaussian", 4, 2, inputs=True, lengths=3).expand((2,))
        back = jax.tree.unflatten(*jax.tree.flatten(d)[::-1])
        assert_allclose(back.sample(key), d.sample(key))
        assert_allclose(back.log_prob(Y, None), d.log_prob(Y))

    def test_vmap_over(self):
        prefixes = jnp.array([[1.0, 2.0, 3.0]])
        axes = vmap_over(ar1(0.5, prefix=[0.0]), prefix=1)
        batched = jax.vmap(lambda p: ar1(0.5, prefix=p), 1, axes)(prefixes)
        got = jax.vmap(lambda d: d.step_log_probs(Y)[0], (axes,))(batched)
        assert_allclose(got, stats.norm.logpdf(1, prefixes[0] / 2), rtol=1e-6)


def test_a_nan_under_grad_is_left_to_numpyros_search_for_a_start():
    """A threshold has no gradient, so the density is concrete there."""

    def log_prob(threshold):
        def head(loc):
            return dist.Normal(loc, jnp.where(threshold < 0, jnp.nan, 1), validate_args=False)

        return ar1(0.5).replace(head=head).log_prob(Y)

    assert np.isnan(jax.value_and_grad(log_prob)(-1.0)[0])
    with pytest.raises(ValueError, match="log densities are NaN"):
        log_prob(-1.0)
