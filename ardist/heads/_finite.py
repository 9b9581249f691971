"""Heads with finitely many values, and helpers that the other heads' distributions share."""

from __future__ import annotations

import math
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import log_sigmoid, log_softmax, logsumexp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._tails import closed_forms
from .._tails.log_space import LogTails, mixture_tails, of_classes, of_counts
from .._tails.quantiles import Tails
from .._util.arrays import Shape, as_count, is_concrete, matmul
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.special import floored_exp
from .._util.supports import finite_range
from . import _noise
from ._interface import AbstractHead, Noise, Tempering, Traits
from ._logits import temper_logits

_FEW_CLASSES = 64  # With more classes than this, a draw is made in two stages.


def log_prob_on_support(
    support: constraints.Constraint, value: ArrayLike, log_prob: Array
) -> Array:
    """Returns `log_prob`, or -inf outside the support, even if NumPyro's validation is off."""
    return jnp.where(support(value), log_prob, -jnp.inf)


def pick(table: Array, index: Array) -> Array:
    """Returns `table[..., index]`, with the batch axes of the two broadcast against each other."""
    shape = jnp.broadcast_shapes(table.shape[:-1], index.shape)
    table = jnp.broadcast_to(table, (*shape, table.shape[-1]))
    index = jnp.broadcast_to(index.astype(int), shape)
    return jnp.take_along_axis(table, index[..., None], -1, mode="clip")[..., 0]


def _entropy(log_masses: Array) -> Array:
    """Returns the entropy along the last axis. A class that is impossible adds nothing to it."""
    return -(jnp.exp(log_masses) * jnp.where(log_masses == -jnp.inf, 0, log_masses)).sum(-1)


def logits_of(feature: str, distribution: Distribution) -> Float[Array, " classes"]:
    """Returns the logits of the values 0, 1, ... under one step's finite distribution.

    Any other distribution raises an error that names `feature`, the option that needs the logits.
    """
    if isinstance(distribution, dist.CategoricalLogits):
        return distribution.logits
    bounds = None if distribution.event_shape else finite_range(distribution.support)
    if bounds is None or not is_concrete(bounds) or bounds[0] != 0:
        raise NotImplementedError(
            f"{feature} needs a head of the scalar values 0, 1 and so on up to a last one, such as "
            f"`Categorical`, but got a {type(distribution).__name__}."
        )
    return jax.vmap(distribution.log_prob)(jnp.arange(int(bounds[1]) + 1))


class Classes(Tails, dist.CategoricalLogits):
    """NumPyro's categorical distribution, but with logits of -inf allowed.

    A value outside the support has the log probability -inf, where a negative index would wrap.
    """

    def __init__(self, logits: Array) -> None:
        super().__init__(logits, validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        if self.logits.shape[-1] <= _FEW_CLASSES:
            draws = super().sample(key, sample_shape)
        else:
            draws = self._sample_by_groups(key, sample_shape)
        # An integer cannot be NaN, so NaN logits give a value outside the support.
        return jnp.where(jnp.isfinite(jnp.max(self.logits, -1)), draws, -1)

    def _sample_by_groups(self, key: PRNGKeyArray, sample_shape: Shape) -> Array:
        """Draws a group and then a class in it, so K classes need only 2 sqrt(K) random numbers."""
        num_classes = self.logits.shape[-1]
        group_size = math.isqrt(num_classes - 1) + 1  # This is also the number of groups.
        padding = [(0, 0)] * len(self.batch_shape) + [(0, group_size**2 - num_classes)]
        padded_logits = jnp.pad(self.logits, padding, constant_values=-jnp.inf)
        grouped_logits = padded_logits.reshape(*self.batch_shape, group_size, group_size)
        noise_shape = (2, *self.shape(sample_shape), group_size)
        noise = jax.random.gumbel(key, noise_shape, grouped_logits.dtype)
        group = (logsumexp(grouped_logits, -1) + noise[0]).argmax(-1)
        logits_in_group = pick(grouped_logits.swapaxes(-1, -2), group[..., None])
        return group * group_size + (logits_in_group + noise[1]).argmax(-1)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        return log_prob_on_support(self.support, value, pick(log_softmax(self.logits), value))

    def log_tails(self, value: Array) -> LogTails:
        return of_classes(log_softmax(self.logits), value)

    def entropy(self) -> Array:
        return _entropy(log_softmax(self.logits))


class Bit(Tails, dist.BernoulliLogits):
    """NumPyro's Bernoulli distribution, but with infinite logits allowed."""

    def __init__(self, logits: Array) -> None:
        super().__init__(logits, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        logits = jnp.where(value == 1, self.logits, -self.logits)
        return log_prob_on_support(self.support, value, log_sigmoid(logits))

    def log_tails(self, value: Array) -> LogTails:
        return closed_forms.bernoulli(self.logits, value)

    def entropy(self) -> Array:
        return _entropy(log_sigmoid(jnp.stack([-self.logits, self.logits], -1)))


class Categorical(AbstractHead):
    """A categorical distribution, for classes or tokens coded as `0, ..., num_classes - 1`.

    The network gives one logit for each class:

        P(x = k) = softmax(logits)[k]

    A logit of -inf makes its class impossible. `temperature`, `top_k`, `top_p` and `min_p` are all
    exact.

    Args:
        num_classes: The number of classes.

    Examples:
        >>> from ardist import heads
        >>> step = heads.Categorical(3)(jnp.log(jnp.array([1.0, 1.0, 2.0])))
        >>> print(step.probs.round(2))
        [0.25 0.25 0.5 ]
    """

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
    """A Bernoulli distribution, for values that are 0 or 1.

    The network gives one output for each step, the logit of a 1:

        P(x = 1) = sigmoid(logit)

    `temperature`, `top_k`, `top_p` and `min_p` are all exact.

    Examples:
        The odds of a 1 are even after a 0, and 3 to 1 after a 1:

        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([np.log(3)]), heads.Bernoulli(), 3)
        >>> print(d.conditionals([1, 0, 1]).mean.round(2))
        [0.5  0.75 0.5 ]
    """

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 1

    def distribution(self, outputs: Array) -> Distribution:
        return Bit(outputs[..., 0])

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        logit = distribution.logits
        # The larger of the two logits is 0, so that an infinite `logit` does not give a NaN.
        logit_of_0 = jnp.where(logit > 0, -logit, 0)
        logit_of_1 = jnp.where(logit > 0, 0, logit)
        tempered_logits = temper_logits(jnp.stack([logit_of_0, logit_of_1], -1), settings)
        return Bit(tempered_logits[..., 1] - tempered_logits[..., 0])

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
        self.log_weights = log_weights
        self.locs = locs
        self.scales = scales
        self.levels = levels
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
        level = value[..., None].astype(self.locs.dtype)
        last = self.levels - 1
        # In units of half a level the bin edges are whole numbers, and so free of rounding.
        offset = (2 * level - last) - self.locs * last
        scales = self.scales * last
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which never cancels.
        log_masses = (
            jnp.where(level == last, 0.0, log_sigmoid((offset + 1) / scales))
            + jnp.where(level == 0, 0.0, log_sigmoid((1 - offset) / scales))
            + jnp.where((level == 0) | (level == last), 0.0, jnp.log(-jnp.expm1(-2 / scales)))
        )
        return log_prob_on_support(
            self.support, value, logsumexp(self.log_weights + log_masses, -1)
        )

    def log_tails(self, value: Array) -> LogTails:
        last = self.levels - 1

        def tails_at_upper_edge(level: Array) -> LogTails:
            z = (2 * level[..., None] + 1 - last - self.locs * last) / (self.scales * last)
            return mixture_tails(self.log_weights, closed_forms.logistic(z))

        return of_counts(value, tails_at_upper_edge, last)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        component_key, noise_key = jax.random.split(key)
        component = Classes(self.log_weights).sample(component_key, sample_shape)
        noise = jax.random.logistic(noise_key, component.shape, self.locs.dtype)
        unrounded = pick(self.locs, component) + pick(self.scales, component) * noise
        level = jnp.clip(jnp.round((unrounded + 1) * (self.levels - 1) / 2), 0, self.levels - 1)
        return jnp.where(jnp.isnan(level) | (component < 0), -1, level).astype(int)


class DiscretizedLogisticMixture(AbstractHead):
    """A rounded mixture of logistic distributions, for ordered levels such as pixel intensities.

    The values are the integers `0, ..., levels - 1`, which stand for evenly spaced points from -1
    to 1. A draw from the mixture is rounded to the nearest point, so the first and the last level
    take the tails.

    With `K` components, the network gives `3 * K` outputs for each step: `K` logits, then `K` locs,
    then `K` log scales. The locs and the scales are in the units of that range from -1 to 1.
    `temperature`, `top_k`, `top_p` and `min_p` are all exact.

    Args:
        components: The number of logistic distributions, `K`.
        levels: The number of values, at least 2. For 8-bit pixels it is 256.

    Examples:
        Three levels stand for -1, 0 and 1, so the first takes all the mass below -1/2. Under a
        standard logistic distribution that is `sigmoid(-0.5)`:

        >>> from ardist import heads
        >>> step = heads.DiscretizedLogisticMixture(components=1, levels=3)(jnp.zeros(3))
        >>> print(jnp.exp(step.log_prob(jnp.arange(3))).round(2))
        [0.38 0.24 0.38]
    """

    components: int = eqx.field(static=True, converter=partial(as_count, "components"))
    levels: int = eqx.field(static=True, converter=partial(as_count, "levels", minimum=2))

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 3 * self.components

    def distribution(self, outputs: Array) -> Distribution:
        logits, locs, log_scales = jnp.split(outputs, 3, -1)
        return LogisticLevels(log_softmax(logits), locs, floored_exp(log_scales), self.levels)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return Classes(temper_logits(distribution.logits, settings))
