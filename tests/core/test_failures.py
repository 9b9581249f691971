"""A concrete result that would stand for a failure raises with its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from numpyro.infer import MCMC, NUTS, init_to_median

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, shift

KEY = jax.random.key(0)


@pytest.mark.slow
def test_counts_past_the_integers_raise_and_under_jit_end_the_path():
    network = networks.AR([], np.log(1.5e9))
    d = AutoregressiveDistribution(network, heads.NegativeBinomial(5.0), 20)
    for draw in (
        lambda: d.sample(KEY, (50,)),
        lambda: d.impute(KEY, np.ones(20), np.arange(20) < 1, 50),
        lambda: d.replace(network=networks.AR([], 23.0)).sample(KEY, temperature=0),
    ):
        with pytest.raises(ValueError, match=r"draws failed, the first with -1.*enable_x64"):
            draw()
    failed = np.asarray(jax.jit(lambda key: d.sample(key, (50,)))(KEY)) == -1
    assert failed.any() and (np.maximum.accumulate(failed, 1) == failed).all()
    with jax.enable_x64():
        assert abs(d.replace().sample(KEY, (500,)).mean() / 1.5e9 - 1) < 0.03


def test_an_overflow_raises_unless_it_is_in_the_padding():
    with pytest.raises(ValueError, match=r"100.00% of the draws failed.*overflows"):
        ar1(3.0, 200).sample(KEY)
    assert np.isfinite(ar1(3.0, 200, lengths=20).sample(KEY)[:20]).all()


@pytest.mark.parametrize("method", ["log_prob", "step_log_probs"])
def test_a_score_of_nan_raises(method):
    d = ar1(0).replace(network=lambda x: jnp.sqrt(shift(x)))
    with pytest.raises(ValueError, match="log densities are NaN"):
        getattr(d, method)([1, -2, 3, 1])


class Square(transforms.ParameterFreeTransform):
    """It does not declare that it needs positive numbers."""

    def __call__(self, x):
        return x**2

    def _inverse(self, y):
        return jnp.sqrt(y)

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.log(2 * x)


@pytest.mark.slow
@pytest.mark.parametrize("power", [-1, 0.5, 0.3, None])
def test_a_transform_that_cannot_give_a_draw_back_is_refused(power):
    parts = [Square()]
    if power is not None:
        parts = [transforms.AffineTransform(1, power), transforms.PowerTransform(1 / power)]
    d = ar1(1.0, prefix=[1.0], transform=transforms.ComposeTransform(parts))
    with pytest.raises(ValueError, match=r"cannot map and map back.*BoxCox"):
        d.sample(KEY, (200,))


def test_a_transform_that_only_saturates_is_no_failure():
    d = ar1(0.0, transform=transforms.SigmoidTransform()).replace(head=heads.Gaussian(100.0))
    assert 0.4 < d.sample(KEY, (200,)).mean() < 0.6


@pytest.mark.slow
def test_numpyro_may_still_search_for_a_start_through_failed_draws():
    def model(y):
        h = numpyro.sample("h", ar1(numpyro.sample("coef", dist.Normal(0, 20)), 200))
        numpyro.sample("y", dist.Normal(h, validate_args=False).to_event(1), obs=y)

    mcmc = MCMC(NUTS(model, init_strategy=init_to_median), num_warmup=1, num_samples=1)
    mcmc.run(jax.random.key(1), np.zeros(200))
    assert np.isfinite(mcmc.get_samples()["h"]).all()


@pytest.mark.parametrize("name", ["mean", "variance", "entropy"])
def test_a_moment_of_the_whole_series_says_what_to_use(name):
    with pytest.raises(NotImplementedError, match=rf"The {name} of a whole series.*conditionals"):
        getattr(ar1(0.5), name)()
