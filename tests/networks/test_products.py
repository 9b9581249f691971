"""A step's product is the plain one, however it is batched, split or differentiated."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ardist.networks._products import step_product


@pytest.mark.parametrize("inputs", [6, 600, 601])
@pytest.mark.parametrize("draws", [0, 3])
def test_rows_and_weights_may_each_be_batched(inputs, draws, x64):
    rng = np.random.default_rng(0)
    h, weight = rng.normal(size=(draws, 2, 1, inputs)), rng.normal(size=(2, inputs, 700))
    by_row, by_weight = jax.vmap(step_product, (0, None)), jax.vmap(step_product, (None, 0))
    assert_allclose(jax.vmap(by_row, (0, None))(h, weight[0]), h @ weight[0], atol=1e-10)
    assert_allclose(jax.vmap(by_weight, (0, None))(h[:, 0], weight), h[:, :1] @ weight, atol=1e-10)
    assert_allclose(jax.vmap(jax.vmap(step_product), (0, None))(h, weight), h @ weight, atol=1e-10)


def test_the_gradient_is_that_of_a_product(x64):
    rng = np.random.default_rng(0)
    h, weight = rng.normal(size=(3, 1, 600)), rng.normal(size=(600, 700))
    loss = lambda *both: (jax.vmap(step_product, (0, None))(*both) ** 2).sum() / 2  # noqa: E731
    by_rows, by_weight = jax.jit(jax.grad(loss, (0, 1)))(h, weight)
    assert_allclose(by_rows, h @ weight @ weight.T, atol=1e-8)
    assert_allclose(by_weight, h[:, 0].T @ h[:, 0] @ weight, atol=1e-8)
