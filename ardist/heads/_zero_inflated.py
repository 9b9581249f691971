"""The zero-inflated and hurdle heads, and the distributions that they return."""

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
    """A mixture that is 0 with the probability `gate`, and otherwise a draw from `base`.

    Args:
        base: The distribution of the other draws.
        log_gate: `log(gate)`.
        log_rest: `log(1 - gate)`.
    """

    pytree_data_fields = ("base", "log_gate", "log_rest")

    def __init__(self, base: Distribution, log_gate: Array, log_rest: Array) -> None:
        self.base = base
        self.log_gate = log_gate
        self.log_rest = log_rest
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
        log_mass_from_base = self.log_rest + self.base.log_prob(value)
        return jnp.where(value == 0, log_add(self.log_gate, log_mass_from_base), log_mass_from_base)

    def log_tails(self, value: Array) -> LogTails:
        base_tails = log_tails(self.base, value)
        return with_extra_zeros(self.log_gate, self.log_rest, value, base_tails)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        gate_key, base_key = jax.random.split(key)
        draws = self.base.expand(self.batch_shape).sample(base_key, sample_shape)
        is_extra_zero = jax.random.uniform(gate_key, draws.shape) < self.gate
        # A draw that failed is NaN, or -1 if it is an integer. An extra zero must not hide it.
        failure_marker = jnp.nan if jnp.issubdtype(draws.dtype, jnp.floating) else -1
        has_failed = jnp.isnan(self.gate) | jnp.isnan(draws) | (draws == -1)
        return jnp.where(has_failed, failure_marker, jnp.where(is_extra_zero, 0, draws))


class ZeroOrAmount(ZeroInflatedCounts):
    """A mixture that is 0 with the probability `gate`, and otherwise a positive `base` draw."""

    support = zero_or_positive
    has_rsample = False

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = as_floats(value)
        amount = jnp.where(value > 0, value, self._safe_value)
        log_density = self.log_rest + self.base.log_prob(amount)
        return jnp.where(value > 0, log_density, jnp.where(value == 0, self.log_gate, -jnp.inf))

    @property
    def _safe_value(self) -> Array:
        """The mean of `base`. It replaces a masked value, since the gradient there is finite."""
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
        """`log(1 - P(0))` under `base`. Where that underflows, `log P(1)` approximates it well."""
        log_p0 = self.base.log_prob(jnp.array(0))
        log_p1 = self.base.log_prob(jnp.array(1))
        is_tiny = log_p0 > -(jnp.finfo(log_p0.dtype).tiny ** 0.5)
        return jnp.where(is_tiny, log_p1, jnp.log(-jnp.expm1(jnp.where(is_tiny, -1, log_p0))))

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
        """Draws from `base`, and replaces each 0 with a draw by the inverse CDF.

        Rejection sampling could take very long if `base` is nearly always 0.
        """
        base_key, redraw_key = jax.random.split(key)
        draws = self.base.sample(base_key, sample_shape)
        upper_tail = jax.random.uniform(redraw_key, draws.shape, minval=1e-7, maxval=1 - 1e-7)
        redraws = jax.lax.stop_gradient(quantile(self, level_of(upper_tail).swapped()))
        is_representable = redraws < 0.99 * jnp.iinfo(draws.dtype).max
        return jnp.where(
            draws == 0, jnp.where(is_representable, redraws, -1).astype(draws.dtype), draws
        )


class _WithGate(AbstractHead):
    """The base class of the heads that add a probability of 0, the gate, to another head."""

    head: Head
    gate: Scalar | None

    def __init__(self, head: Head, gate: Data | None = None) -> None:
        if not callable(head) or isinstance(head, type):
            raise TypeError(f"`head` must be a head, such as `Poisson()`, but got {head!r:.80}.")
        self.head = head
        self.gate = as_parameter("gate", gate)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"gate": constraints.unit_interval}

    @property
    def num_params(self) -> int:
        num_inner_params = as_head(self.head).num_params or 1
        return num_inner_params + 1 if self.gate is None else num_inner_params

    def _base(self, outputs: Array, position: Position | None) -> tuple[Distribution, bool]:
        """Returns the inner head's distribution, and whether it is a scalar count that can be 0."""
        head = as_head(self.head)
        params = outputs[..., 0] if head.num_params is None else outputs[..., : head.num_params]
        base = head(params, position)
        with jax.ensure_compile_time_eval():
            if base.event_shape != () or not base.support.is_discrete:
                return base, False
            # A support whose bounds are traced cannot be tested, and is trusted.
            can_be_zero = not is_concrete(base.support) or bool(np.all(base.support(0)))
            return base, can_be_zero

    def _log_gate_and_rest(self, outputs: Array) -> tuple[Array, Array]:
        """Returns `log(gate)` and `log(1 - gate)`."""
        if self.gate is None:
            return log_sigmoid(outputs[..., -1]), log_sigmoid(-outputs[..., -1])
        log_gate = jnp.where(jnp.asarray(self.gate) < 0, jnp.nan, safe_log(self.gate))
        return log_gate, jnp.log1p(-self.gate)


class Hurdle(_WithGate):
    """A hurdle model: 0 with the probability `gate`, and otherwise a positive draw from `head`.

        P(x = 0) = gate
        p(x) = (1 - gate) * p_head(x | x > 0)    for x > 0

    Unlike in `ZeroInflated`, every zero comes from the gate. The network gives the outputs of
    `head`, and then the logit of `gate`. This head cannot be tempered, and its model cannot have a
    `transform`.

    Args:
        head: A head of counts, which is truncated at zero, or a head of positive amounts such as
            `Gamma()`. For amounts, `log_prob` is a log mass at 0 and a log density above 0. A head
            that is a plain function is passed one output.
        gate: A fixed probability of 0. The network then gives no logit. The axes of an array are
            batch axes.

    Examples:
        Rainfall that is 0 on three days in four, and has a mean of 8 on the others:

        >>> from ardist import heads
        >>> step = heads.Hurdle(heads.Gamma(2.0), gate=0.75)(jnp.log(8.0))
        >>> print(f"{jnp.exp(step.log_prob(0.0)):.2f} {step.mean:.2f}")
        0.75 2.00
    """

    _hints = Hints(link="log")

    @property
    def traits(self) -> Traits:
        return replace(as_head(self.head).traits, tempers=False)

    def distribution(self, outputs: Array, position: Position | None = None) -> Distribution:
        base, is_count = self._base(outputs, position)
        lower_bound = getattr(base.support, "lower_bound", None)
        if base.event_shape or not (is_concrete(lower_bound) and np.all(lower_bound == 0)):
            raise ValueError(
                f"Hurdle needs a head of scalar counts from 0, or of amounts above 0, but "
                f"{name_of(self.head)} has the support {base.support}."
            )
        if is_count:
            return ZeroInflatedCounts(ZeroTruncated(base), *self._log_gate_and_rest(outputs))
        return ZeroOrAmount(base, *self._log_gate_and_rest(outputs))


class ZeroInflated(_WithGate):
    """Counts with extra zeros: 0 with the probability `gate`, and otherwise a draw from `head`.

        P(x = 0) = gate + (1 - gate) * P_head(0)
        P(x = k) = (1 - gate) * P_head(k)    for k > 0

    The network gives the outputs of `head`, and then the logit of `gate`. Temperature 0 gives the
    mode, and there is no other tempered form. For positive amounts with zeros, use `Hurdle`.

    Args:
        head: A head of scalar counts, such as `Poisson()`. A head that is a plain function is
            passed one output.
        gate: A fixed probability of an extra zero. The network then gives no logit. The axes of an
            array are batch axes.

    Examples:
        A Poisson with a mean of 1 and a gate of 1/2, so that `P(0) = 0.5 + 0.5 * exp(-1)`:

        >>> from ardist import heads
        >>> step = heads.ZeroInflated(heads.Poisson())(jnp.array([0.0, 0.0]))
        >>> print(f"{jnp.exp(step.log_prob(0)):.2f} {step.mean:.2f}")
        0.68 0.50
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
        if isinstance(distribution, dist.DiscreteUniform):  # It was made greedy before.
            return distribution
        greedy_base = as_head(self.head).temper(distribution.base, settings)
        base_mode = greedy_base.sample(jax.random.key(0))  # A point mass ignores the key.
        mode = jnp.where(distribution.log_prob(0) >= distribution.log_prob(base_mode), 0, base_mode)
        mode = jnp.where(base_mode == -1, -1, mode)  # -1 marks a draw that failed.
        return dist.DiscreteUniform(mode, mode, validate_args=False)
