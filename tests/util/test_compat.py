"""If one of these fails, another library has moved a name that `_util/compat.py` reads."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import AIES, ESS, HMCECS, MCMC, NUTS, SA, BarkerMH
from numpyro.infer.util import initialize_model

from ardist._util import compat


def test_jax_finds_unused_arguments():
    assert compat.trace_dependence(lambda a, b: 2 * b, 1.0, 2.0)[1] == (False, True)


def test_numpyro_lists_its_bijectors():
    assert compat.has_unconstrained_form(dist.constraints.positive)
    assert not compat.has_unconstrained_form(dist.constraints.boolean)


def test_a_distribution_keeps_its_mask_and_its_batch_shape():
    assert compat.mask_of(dist.Normal().mask(np.array([True, False]))).tolist() == [1, 0]
    compat.set_batch_shape(normal := dist.Normal(), (3,))
    assert normal.batch_shape == (3,)


def test_a_run_keeps_its_arguments(key):
    kernel = NUTS(lambda a, b: numpyro.sample("x", dist.Normal(a, b)), max_tree_depth=(3, 4))
    mcmc = MCMC(kernel, num_warmup=1, num_samples=1, progress_bar=False)
    assert not compat.has_run(mcmc)
    mcmc.run(key, 1.0, b=2.0)
    assert compat.has_run(mcmc)
    assert compat.model_arguments(mcmc) == ((1.0,), {"b": 2.0})
    assert compat.max_tree_depth(kernel) == 4


def test_eager_code_is_told_from_traced_code():
    seen = [compat.is_eager()]
    for transform in (jax.jit, jax.grad, jax.vmap):
        transform(lambda x: (seen.append(compat.is_eager()), x.sum())[1])(np.ones(2))
    assert seen == [True, False, False, False]


def test_hmcecs_keeps_its_proxy():
    inner = NUTS(lambda: None)
    assert compat.has_proxy(HMCECS(inner, proxy=HMCECS.taylor_proxy({})))
    assert not compat.has_proxy(HMCECS(inner))


def test_kernels_without_wrap_model_take_another_model():
    for kernel in (BarkerMH(print), SA(print), AIES(print), ESS(print)):
        assert compat.with_model(kernel, len).model is len and kernel.model is print


def test_numpyro_lists_its_active_handlers():
    with (outer := numpyro.handlers.scale()), (inner := numpyro.handlers.mask()):
        assert compat.active_handlers() == [outer, inner]


@pytest.mark.parametrize("may_move", [True, False])
def test_numpyro_finds_bounds_again_only_if_they_are_said_to_move(may_move, key):
    def model():
        low = numpyro.sample("low", dist.Normal())
        flat = dist.ImproperUniform(dist.constraints.real, (), (1,))
        flat.support = compat.independent_support(dist.constraints.greater_than(low), 1, may_move)
        numpyro.sample("x", flat)

    constrain = initialize_model(key, model).postprocess_fn
    assert (constrain({"low": 7.0, "x": np.zeros(1)})["x"] == 8) == may_move
