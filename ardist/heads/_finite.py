"""Heads with finitely many values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import log_sigmoid, log_softmax, logsumexp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._tails import closed_forms
from .._tails.log_space import LogTails, mixed, of_classes, of_counts
from .._tails.quantiles import Tails
from .._util.arrays import Shape, as_count, is_concrete, matmul
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.special import positive
from .._util.supports import finite_range
from . import _noise
from ._interface import AbstractHead, Noise, Tempering, Traits
from ._logits import temper_logits

_FEW_CLASSES = 64


def inside(support: constraints.Constraint, value: Any, log_prob: Array) -> Array:
    """-inf outside the support, whether or not NumPyro's validation is on."""
    return jnp.where(support(value), log_prob, -jnp.inf)


def pick(table: Array, index: Array) -> Array:
    """`table[..., index]`, with the batch axes of the two broadcast."""
    shape = jnp.broadcast_shapes(table.shape[:-1], index.shape)
    table = jnp.broadcast_to(table, (*shape, table.shape[-1]))
    index = jnp.broadcast_to(index.astype(int), shape)
    return jnp.take_along_axis(table, index[..., None], -1, mode="clip")[..., 0]


def _entropy(log_masses: Array) -> Array:
    """A class that is impossible adds nothing."""
    return -(jnp.exp(log_masses) * jnp.where(log_masses == -jnp.inf, 0, log_masses)).sum(-1)


def logits_of(user: str, distribution: Distribution) -> Float[Array, " classes"]:
    """Those of the values 0, 1 and so on, of one step's distribution."""
    if isinstance(distribution, dist.CategoricalLogits):
        return distribution.logits
    bounds = None if distribution.event_shape else finite_range(distribution.support)
    if bounds is None or not is_concrete(bounds) or bounds[0] != 0:
        raise NotImplementedError(
            f"{user} needs a head of the scalar values 0, 1 and so on up to a last one, such as "
            f"`Categorical`, but got a {type(distribution).__name__}."
        )
    return jax.vmap(distribution.log_prob)(jnp.arange(int(bounds[1]) + 1))


class Classes(Tails, dist.CategoricalLogits):
    """NumPyro's categorical, with logits of -inf allowed and no index that wraps."""

    def __init__(self, logits: Array) -> None:
        super().__init__(logits, validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        if self.logits.shape[-1] <= _FEW_CLASSES:
            drawn = super().sample(key, sample_shape)
        else:
            drawn = self._sample_by_groups(key, sample_shape)
        # An integer cannot be NaN, so NaN logits give a value outside the support.
        return jnp.where(jnp.isfinite(jnp.max(self.logits, -1)), drawn, -1)

    def _sample_by_groups(self, key: PRNGKeyArray, sample_shape: Shape) -> Array:
        """A group and then a class in it: K classes need 2 sqrt(K) random numbers, not K."""
        size = math.isqrt(self.logits.shape[-1] - 1) + 1
        padding = [(0, 0)] * len(self.batch_shape) + [(0, size**2 - self.logits.shape[-1])]
        groups = jnp.pad(self.logits, padding, constant_values=-jnp.inf)
        groups = groups.reshape(*self.batch_shape, size, size)
        noise = jax.random.gumbel(key, (2, *self.shape(sample_shape), size), groups.dtype)
        group = (logsumexp(groups, -1) + noise[0]).argmax(-1)
        members = pick(groups.swapaxes(-1, -2), group[..., None])
        return group * size + (members + noise[1]).argmax(-1)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        return inside(self.support, value, pick(log_softmax(self.logits), value))

    def log_tails(self, value: Array) -> LogTails:
        return of_classes(log_softmax(self.logits), value)

    def entropy(self) -> Array:
        return _entropy(log_softmax(self.logits))


class Bit(Tails, dist.BernoulliLogits):
    """NumPyro's Bernoulli, with infinite logits allowed."""

    def __init__(self, logits: Array) -> None:
        super().__init__(logits, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        logits = jnp.where(value == 1, self.logits, -self.logits)
        return inside(self.support, value, log_sigmoid(logits))

    def log_tails(self, value: Array) -> LogTails:
        return closed_forms.bernoulli(self.logits, value)

    def entropy(self) -> Array:
        return _entropy(log_sigmoid(jnp.stack([-self.logits, self.logits], -1)))


class Categorical(AbstractHead):
    """The integers `0..num_classes-1`. Outputs: `num_classes` logits."""

    num_classes: int = eqx.field(static=True, converter=partial(as_count, "num_classes"))

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return self.num_classes

    @property
    def _hints(self) -> Hints:
        return Hints(num_classes=self.num_classes)

    def distribution(self, outputs: Array) -> Distribution:
        return Classes(outputs)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return Classes(temper_logits(distribution.logits, settings))


class Bernoulli(AbstractHead):
    """0 or 1. Output: the logit of 1."""

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 1

    def distribution(self, outputs: Array) -> Distribution:
        return Bit(outputs[..., 0])

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        logit = distribution.logits
        both = jnp.stack([jnp.where(logit > 0, -logit, 0), jnp.where(logit > 0, 0, logit)], -1)
        both = temper_logits(both, settings)
        return Bit(both[..., 1] - both[..., 0])

    def noise(self, distribution: Distribution) -> Noise:
        return _noise.BERNOULLI


class LogisticLevels(Tails, ExplainedDistribution):
    """A mixture of logistics, rounded to the nearest of the levels that span [-1, 1]."""

    arg_constraints: ClassVar = {
        "log_weights": constraints.real_vector,
        "locs": constraints.real_vector,
        "scales": constraints.independent(constraints.positive, 1),
    }
    pytree_aux_fields = ("levels",)

    def __init__(self, log_weights: Array, locs: Array, scales: Array, levels: int) -> None:
        self.log_weights, self.locs, self.scales, self.levels = log_weights, locs, scales, levels
        super().__init__(locs.shape[:-1], validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.levels - 1)

    @property
    def logits(self) -> Float[Array, "*batch levels"]:
        return jax.vmap(self.log_prob, out_axes=-1)(jnp.arange(self.levels))

    @property
    def mean(self) -> Array:
        return matmul(jnp.exp(self.logits), jnp.arange(self.levels))

    def entropy(self) -> Array:
        return _entropy(self.logits)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        level, last = value[..., None].astype(self.locs.dtype), self.levels - 1
        # In units of half a level the bin edges are whole numbers, and so free of rounding.
        offset, scales = (2 * level - last) - self.locs * last, self.scales * last
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which never cancels.
        terms = (
            jnp.where(level == last, 0.0, log_sigmoid((offset + 1) / scales))
            + jnp.where(level == 0, 0.0, log_sigmoid((1 - offset) / scales))
            + jnp.where((level == 0) | (level == last), 0.0, jnp.log(-jnp.expm1(-2 / scales)))
        )
        return inside(self.support, value, logsumexp(self.log_weights + terms, -1))

    def log_tails(self, value: Array) -> LogTails:
        last = self.levels - 1

        def at(level: Array) -> LogTails:
            z = (2 * level[..., None] + 1 - last - self.locs * last) / (self.scales * last)
            return mixed(self.log_weights, closed_forms.logistic(z))

        return of_counts(value, at, last)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        choice_key, noise_key = jax.random.split(key)
        choice = Classes(self.log_weights).sample(choice_key, sample_shape)
        noise = jax.random.logistic(noise_key, choice.shape, self.locs.dtype)
        point = pick(self.locs, choice) + pick(self.scales, choice) * noise
        level = jnp.clip(jnp.round((point + 1) * (self.levels - 1) / 2), 0, self.levels - 1)
        return jnp.where(jnp.isnan(level) | (choice < 0), -1, level).astype(int)


class DiscretizedLogisticMixture(AbstractHead):
    """Mass on the integers `0..levels-1`, of which the first and last take the tails.

    Outputs: `components` logits, then as many locs, then as many log scales. Locs and scales are
    in units where the levels span [-1, 1].
    """

    components: int = eqx.field(static=True, converter=partial(as_count, "components"))
    levels: int = eqx.field(static=True, converter=partial(as_count, "levels", minimum=2))

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 3 * self.components

    def distribution(self, outputs: Array) -> Distribution:
        logits, locs, log_scales = jnp.split(outputs, 3, -1)
        return LogisticLevels(log_softmax(logits), locs, positive(log_scales), self.levels)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return Classes(temper_logits(distribution.logits, settings))
