"""Counts with extra zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import log_sigmoid, sigmoid
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._base.arrays import Shape, is_concrete
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ._adapter import as_head
from ._interface import AbstractHead, Head, Position, Tempering, Traits, name_of
from ._tails import Tails, tails
from ._tempering import require_temper


class WithZeros(Tails, Distribution):
    """0 with the chance `gate`, and otherwise a draw of `base`."""

    pytree_data_fields = ("base", "gate", "log_rest")

    def __init__(self, base: Distribution, gate: Array, log_rest: Array) -> None:
        self.base, self.gate, self.log_rest = base, gate, log_rest  # the log of 1 - gate
        shape = jnp.broadcast_shapes(base.batch_shape, jnp.shape(gate))
        super().__init__(shape, validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self.base.support

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_rest) * self.base.mean

    @property
    def variance(self) -> Array:
        return jnp.exp(self.log_rest) * (self.base.variance + self.gate * self.base.mean**2)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        from_base = self.log_rest + self.base.log_prob(value)
        # With a gate of 0 the log would be -inf, and its gradient NaN.
        log_gate = jnp.log(jnp.where(self.gate > 0, self.gate, 1))
        is_extra = (value == 0) & (self.gate > 0)
        return jnp.where(is_extra, jnp.logaddexp(log_gate, from_base), from_base)

    def tails(self, value: Array) -> tuple[Array, Array]:
        below, above = (jnp.exp(self.log_rest) * side for side in tails(self.base, value))
        return below + self.gate * (value >= 0), above + self.gate * (value < 0)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        gate_key, base_key = jax.random.split(key)
        draws = self.base.expand(self.batch_shape).sample(base_key, sample_shape)
        is_extra = jax.random.uniform(gate_key, draws.shape) < self.gate
        return jnp.where(jnp.isnan(self.gate) | (draws == -1), -1, jnp.where(is_extra, 0, draws))


class ZeroInflated(AbstractHead):
    """Counts with extra zeros. Outputs: those of `head`, then the logit of an extra zero.

    Args:
        head: A head of scalar counts. A plain function reads one output.
        gate: A fixed chance of an extra zero, of shape `(...)`. The network then gives no logit.
    """

    head: Head
    gate: Scalar | None

    def __init__(self, head: Head, gate: Data | None = None) -> None:
        if not callable(head) or isinstance(head, type):
            raise TypeError(f"`head` must be a head, such as `Poisson()`, but got {head!r:.80}.")
        self.head, self.gate = head, as_parameter("gate", gate)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"gate": constraints.unit_interval}

    @property
    def traits(self) -> Traits:
        return as_head(self.head).traits

    @property
    def num_params(self) -> int:
        return (as_head(self.head).num_params or 1) + (self.gate is None)

    def distribution(self, outputs: Array, position: Position | None = None) -> Distribution:
        head = as_head(self.head)
        own = outputs[..., 0] if head.num_params is None else outputs[..., : head.num_params]
        base = head(own, position)
        with jax.ensure_compile_time_eval():
            is_count = base.event_shape == () and base.support.is_discrete
            has_zero = is_count and (not is_concrete(base.support) or np.all(base.support(0)))
        if not has_zero:
            raise ValueError(
                f"ZeroInflated needs a head of scalar counts that can be 0, but {name_of(head)} "
                f"has the support {base.support}."
            )
        if self.gate is None:
            return WithZeros(base, sigmoid(outputs[..., -1]), log_sigmoid(-outputs[..., -1]))
        return WithZeros(base, jnp.asarray(self.gate), jnp.log1p(-self.gate))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_temper(self.head)
        if not settings.greedy:
            raise NotImplementedError(
                "ZeroInflated has no tempered form, so it cannot do `top_k`, `top_p`, or a "
                "`temperature` other than 0 and 1."
            )
        if isinstance(distribution, dist.DiscreteUniform):
            return distribution
        rival = as_head(self.head).temper(distribution.base, settings).sample(jax.random.key(0))
        mode = jnp.where(distribution.log_prob(0) >= distribution.log_prob(rival), 0, rival)
        mode = jnp.where(rival == -1, -1, mode)
        return dist.DiscreteUniform(mode, mode, validate_args=False)
