"""The `Noise` of the families whose draws are a simple function of standard noise."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._util.arrays import matmul
from ._interface import Noise


def _shift_and_scale(distribution: Distribution, noise: Array) -> Array:
    return distribution.loc + distribution.scale * noise


def _shift_and_correlate(distribution: Distribution, noise: Array) -> Array:
    return distribution.loc + matmul(distribution.scale_tril, noise)


def _threshold(distribution: Distribution, noise: Array) -> Array:
    """Returns a Bernoulli draw from logistic `noise`, or -1 for a logit that is NaN."""
    return jnp.where(jnp.isnan(distribution.logits), -1, noise < distribution.logits)


NORMAL: Noise = jax.random.normal, _shift_and_scale
MULTIVARIATE_NORMAL: Noise = jax.random.normal, _shift_and_correlate
BERNOULLI: Noise = jax.random.logistic, _threshold
