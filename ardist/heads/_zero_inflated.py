"""Zero-inflated and hurdle heads, and the distributions that they return."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import log_sigmoid
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._tails.families import log_tails
from .._tails.log_space import LogTails, log_add, safe_log, with_extra_zeros, without_zero
from .._tails.quantiles import Tails, level_of, quantile
from .._util.arrays import Shape, as_floats, is_concrete
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.parameters import Scalar
from .._util.supports import zero_or_positive
from ._adapter import as_head
from ._interface import AbstractHead, Head, Position, Tempering, Traits, name_of
from ._tempering import require_temper


class ZeroInflatedCounts(Tails, ExplainedDistribution):
    """0 with the probability `gate`, and otherwise a draw of `base`."""

    pytree_data_fields = ("base", "log_gate", "log_rest")

    def __init__(self, base: Distribution, log_gate: Array, log_rest: Array) -> None:
        self.base, self.log_gate, self.log_rest = base, log_gate, log_rest  # of `1 - gate`
        shape = jnp.broadcast_shapes(base.batch_shape, jnp.shape(log_gate))
        super().__init__(shape, validate_args=False)

    @property
    def gate(self) -> Array:
        return jnp.exp(self.log_gate)

    @constraints.dependent_property(event_dim=0)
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
        return jnp.where(value == 0, log_add(self.log_gate, from_base), from_base)

    def log_tails(self, value: Array) -> LogTails:
        base = log_tails(self.base, value)
        return with_extra_zeros(self.log_gate, self.log_rest, value, base)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        gate_key, base_key = jax.random.split(key)
        draws = self.base.expand(self.batch_shape).sample(base_key, sample_shape)
        is_extra = jax.random.uniform(gate_key, draws.shape) < self.gate
        failure = jnp.nan if jnp.issubdtype(draws.dtype, jnp.floating) else -1
        failed = jnp.isnan(self.gate) | jnp.isnan(draws) | (draws == -1)
        return jnp.where(failed, failure, jnp.where(is_extra, 0, draws))


class ZeroOrAmount(ZeroInflatedCounts):
    """0 with the probability `gate`, and otherwise a draw of a positive `base`."""

    support = zero_or_positive
    has_rsample = False

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = as_floats(value)
        amount = self.log_rest + self.base.log_prob(jnp.where(value > 0, value, self._safe_value))
        return jnp.where(value > 0, amount, jnp.where(value == 0, self.log_gate, -jnp.inf))

    @property
    def _safe_value(self) -> Array:
        """A stand-in for masked values: the base's mean, where `log_prob` has a finite gradient."""
        return jax.lax.stop_gradient(jnp.nan_to_num(getattr(self.base, "mean", 1.0), posinf=1))

    def icdf(self, q: ArrayLike) -> Array:
        return jnp.where(q <= self.gate, 0, quantile(self, level_of(q)))


class ZeroTruncated(Tails, ExplainedDistribution):
    """The count distribution `base`, conditioned on being nonzero."""

    pytree_data_fields = ("base",)

    def __init__(self, base: Distribution) -> None:
        self.base = base
        super().__init__(base.batch_shape, validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self.base.support

    @property
    def _log_nonzero(self) -> Array:
        """`log(1 - P(0))`. Where that underflows, `log P(1)` is a close approximation."""
        at_zero, at_one = (self.base.log_prob(jnp.array(k)) for k in (0, 1))
        is_tiny = at_zero > -(jnp.finfo(at_zero.dtype).tiny ** 0.5)
        return jnp.where(is_tiny, at_one, jnp.log(-jnp.expm1(jnp.where(is_tiny, -1, at_zero))))

    @property
    def mean(self) -> Array:
        return self.base.mean * jnp.exp(-self._log_nonzero)

    @property
    def variance(self) -> Array:
        return (self.base.variance + self.base.mean**2) * jnp.exp(-self._log_nonzero) - self.mean**2

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        return jnp.where(value == 0, -jnp.inf, self.base.log_prob(value) - self._log_nonzero)

    def log_tails(self, value: Array) -> LogTails:
        return without_zero(value, lambda count: log_tails(self.base, count))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """Redraws each 0 by the inverse CDF, since rejection sampling could take very long."""
        first_key, second_key = jax.random.split(key)
        first = self.base.sample(first_key, sample_shape)
        rest = jax.random.uniform(second_key, first.shape, minval=1e-7, maxval=1 - 1e-7)
        second = jax.lax.stop_gradient(quantile(self, level_of(rest).swapped()))
        fits = second < 0.99 * jnp.iinfo(first.dtype).max
        return jnp.where(first == 0, jnp.where(fits, second, -1).astype(first.dtype), first)


class _WithGate(AbstractHead):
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
    def num_params(self) -> int:
        return (as_head(self.head).num_params or 1) + (self.gate is None)

    def _base(self, outputs: Array, position: Position | None) -> tuple[Distribution, bool]:
        """The inner head's distribution, and whether it is scalar, discrete and can be 0."""
        head = as_head(self.head)
        params = outputs[..., 0] if head.num_params is None else outputs[..., : head.num_params]
        base = head(params, position)
        with jax.ensure_compile_time_eval():
            is_count = base.event_shape == () and base.support.is_discrete
            return base, is_count and (
                not is_concrete(base.support) or bool(np.all(base.support(0)))
            )

    def _log_gate_and_rest(self, outputs: Array) -> tuple[Array, Array]:
        if self.gate is None:
            return log_sigmoid(outputs[..., -1]), log_sigmoid(-outputs[..., -1])
        log_gate = jnp.where(jnp.asarray(self.gate) < 0, jnp.nan, safe_log(self.gate))
        return log_gate, jnp.log1p(-self.gate)


class Hurdle(_WithGate):
    """A hurdle model: 0 with some probability, and otherwise a positive draw from `head`.

    The network outputs the parameters of `head`, and then the logit of the probability of 0.

    Args:
        head: A head of counts, which is zero-truncated, or of positive amounts such as `Gamma()`.
            For amounts, `log_prob` is a log mass at 0 and a log density above 0. A head that is a
            plain function is passed one output.
        gate: A fixed probability of 0, of shape `(...)`. The network then gives no logit.
    """

    _hints = Hints(link="log")

    @property
    def traits(self) -> Traits:
        return replace(as_head(self.head).traits, tempers=False)

    def distribution(self, outputs: Array, position: Position | None = None) -> Distribution:
        base, is_count = self._base(outputs, position)
        lower = getattr(base.support, "lower_bound", None)
        if base.event_shape or not (is_concrete(lower) and np.all(lower == 0)):
            raise ValueError(
                f"Hurdle needs a head of scalar counts from 0, or of amounts above 0, but "
                f"{name_of(self.head)} has the support {base.support}."
            )
        if is_count:
            return ZeroInflatedCounts(ZeroTruncated(base), *self._log_gate_and_rest(outputs))
        return ZeroOrAmount(base, *self._log_gate_and_rest(outputs))


class ZeroInflated(_WithGate):
    """Counts with extra zeros.

    The network outputs the parameters of `head`, then the logit of an extra zero's probability.

    Args:
        head: A head of scalar counts. A head that is a plain function is passed one output.
        gate: A fixed probability of an extra zero, of shape `(...)`. The network then gives no
            logit.
    """

    @property
    def traits(self) -> Traits:
        return as_head(self.head).traits

    def distribution(self, outputs: Array, position: Position | None = None) -> Distribution:
        base, is_count = self._base(outputs, position)
        if not is_count:
            raise ValueError(
                f"ZeroInflated needs a head of scalar counts that can be 0, but "
                f"{name_of(self.head)} has the support {base.support}. For amounts, use `Hurdle`."
            )
        return ZeroInflatedCounts(base, *self._log_gate_and_rest(outputs))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_temper(self.head)
        if not settings.greedy:
            raise NotImplementedError(
                "ZeroInflated has no tempered form, so it cannot do `top_k`, `top_p`, or a "
                "`temperature` other than 0 and 1."
            )
        if isinstance(distribution, dist.DiscreteUniform):
            return distribution
        base_mode = as_head(self.head).temper(distribution.base, settings).sample(jax.random.key(0))
        mode = jnp.where(distribution.log_prob(0) >= distribution.log_prob(base_mode), 0, base_mode)
        mode = jnp.where(base_mode == -1, -1, mode)
        return dist.DiscreteUniform(mode, mode, validate_args=False)
