"""Defines the TFP distribution that `to_tfp` returns. Importing this module loads TFP."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import biject_to
from tensorflow_probability.substrates.jax import bijectors as tfb
from tensorflow_probability.substrates.jax import distributions as tfd

from .._data.containers import Data
from ..distribution import AutoregressiveDistribution


class Autoregressive(tfd.Distribution):
    """A TFP distribution that delegates to an `AutoregressiveDistribution`."""

    def __init__(
        self, distribution: AutoregressiveDistribution, name: str = "Autoregressive"
    ) -> None:
        self.distribution = distribution
        if distribution.has_rsample:
            reparameterization_type = tfd.FULLY_REPARAMETERIZED
        else:
            reparameterization_type = tfd.NOT_REPARAMETERIZED
        super().__init__(
            dtype=distribution.dtype,
            reparameterization_type=reparameterization_type,
            validate_args=False,
            allow_nan_stats=True,
            parameters={"distribution": distribution, "name": name},
            name=name,
        )

    def __reduce__(self) -> tuple[type, tuple[AutoregressiveDistribution]]:
        return Autoregressive, (self.distribution,)

    def _event_shape(self) -> tuple[int, ...]:
        return self.distribution.event_shape

    def _batch_shape(self) -> tuple[int, ...]:
        return self.distribution.batch_shape

    def _sample_n(self, n: int, seed: PRNGKeyArray) -> Array:
        return self.distribution.sample(seed, (int(n),))

    def log_prob(self, value: Data, name: str = "log_prob") -> Array:
        # TFP's `log_prob` casts to the dtype first, which would make 0.5 a valid integer.
        return self.distribution.log_prob(value)

    _log_prob = log_prob

    def _default_event_space_bijector(self) -> tfb.Bijector | None:
        d = self.distribution
        if d.is_discrete:
            return None
        transform = biject_to(d.support)
        return tfb.Inline(
            forward_fn=transform,
            inverse_fn=transform.inv,
            forward_log_det_jacobian_fn=lambda x: transform.log_abs_det_jacobian(x, transform(x)),
            forward_event_shape_fn=lambda shape: transform.forward_shape(tuple(shape)),
            inverse_event_shape_fn=lambda shape: transform.inverse_shape(tuple(shape)),
            forward_event_shape_tensor_fn=lambda shape: jnp.array(
                transform.forward_shape(tuple(shape))
            ),
            inverse_event_shape_tensor_fn=lambda shape: jnp.array(
                transform.inverse_shape(tuple(shape))
            ),
            forward_min_event_ndims=transform.domain.event_dim,
            inverse_min_event_ndims=transform.codomain.event_dim,
        )


jax.tree_util.register_pytree_node(
    Autoregressive,
    lambda wrapper: ((wrapper.distribution,), wrapper.parameters["name"]),
    lambda name, children: Autoregressive(*children, name),
)
