"""The tails of NumPyro's distributions, whose own `cdf` has neither logs nor an upper tail."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.nn import log_sigmoid, log_softmax, logsumexp
from jaxtyping import Array
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import ComposeTransform

from .._util.arrays import as_floats, is_concrete
from .._util.supports import finite_range
from . import closed_forms, integrals
from .log_space import (
    LogTails,
    between,
    certain,
    either,
    from_the_smaller,
    log_difference,
    mixed,
    normal,
    of_amounts,
    of_classes,
    of_counts,
    safe_log,
    stacked,
    with_extra_zeros,
    without_zero,
)

Rule = Callable[[Any, Array], LogTails]
# A finite support is summed. If its size is traced, it must be within the second limit.
MOST_SUMMED, _MOST_SUMMED_IF_TRACED = 2**16, 2**10


def log_tails(d: Distribution, value: Any) -> LogTails:
    """For a family without a rule, they are only as accurate as its `cdf`."""
    if (rule := _rule_for(d)) is not None:
        return rule(d, as_floats(value))
    if type(d).cdf is Distribution.cdf:
        raise NotImplementedError(
            f"This call needs a `cdf`, but {type(d).__name__} has none. Add that method."
        )
    below = d.cdf(value)
    return LogTails(safe_log(below), safe_log(1 - below))


def is_normal(d: Distribution) -> bool:
    return _rule_for(d) is _RULES[dist.Normal]


def without_accurate_tails(d: Distribution) -> Distribution | None:
    """`d`, or a scalar distribution inside it, if `log_tails` has no rule for that."""
    if _rule_for(d) is None:
        return d
    children = jax.tree.leaves(d, lambda node: node is not d and isinstance(node, Distribution))
    scalars = (x for x in children if isinstance(x, Distribution) and not x.event_shape)
    return next((x for x in map(without_accurate_tails, scalars) if x is not None), None)


def _rule_for(d: Distribution) -> Rule | None:
    """A subclass with a density of its own does not inherit its parent's tails."""
    if isinstance(d, dist.TransformedDistribution) and d.base_dist.support.is_discrete:
        return None  # NumPyro gives it a Jacobian, and a support of real numbers.
    for kind in type(d).__mro__:
        if "log_tails" in vars(kind):
            return lambda d, value: LogTails(*d.log_tails(value))
        if kind in _RULES:
            return _RULES[kind]
        if "log_prob" in vars(kind) and not kind.__module__.startswith(("ardist.", "numpyro.")):
            break
    bounds = None if d.event_shape else finite_range(d.support)
    is_small = bounds is not None and _count_summed(*bounds) <= MOST_SUMMED
    return _by_summation if is_small else None


def _count_summed(low: Any, high: Any) -> int:
    if not is_concrete(low, high):
        return _MOST_SUMMED_IF_TRACED
    return int(np.max(np.asarray(high) - np.asarray(low))) + 1


def _by_summation(d: Distribution, value: Array) -> LogTails:
    low, high = finite_range(d.support)  # type: ignore[misc]
    count = _count_summed(low, high)

    def log_mass(offset: Array) -> Array:
        is_inside = low + offset <= high
        return jnp.where(is_inside, d.log_prob(low + jnp.where(is_inside, offset, 0)), -jnp.inf)

    tails = of_classes(jax.vmap(log_mass, out_axes=-1)(jnp.arange(count)), value - low)
    return LogTails(*(jnp.where(high - low < count, tail, jnp.nan) for tail in tails))


def _tails_at_end(d: Distribution, end: Any) -> LogTails:
    is_infinite = jnp.isinf(end)
    return either(is_infinite, certain(end > 0), log_tails(d, jnp.where(is_infinite, 1.0, end)))


def _log_mass_within(d: Distribution, low: Any, high: Any) -> Array:
    """For a continuous `d`. Either end may be None, or infinite."""
    if low is None or high is None:
        return _tails_at_end(d, low).above if high is None else _tails_at_end(d, high).below
    at_low, at_high = _tails_at_end(d, low), _tails_at_end(d, high)
    is_in_lower_half = at_high.below < at_low.above
    larger = jnp.where(is_in_lower_half, at_high.below, at_low.above)
    smaller = jnp.where(is_in_lower_half, at_low.below, at_high.above)
    # In a narrow interval the two tails cancel, and the density is nearly constant.
    is_narrow = smaller - larger > -0.02
    start, half = jnp.where(is_narrow, low, 1.0), jnp.where(is_narrow, high - low, 1.0) / 2
    nodes, weights = (x.reshape(-1, *[1] * larger.ndim) for x in np.polynomial.legendre.leggauss(5))
    narrow = jnp.log(half) + logsumexp(d.log_prob(start + half * (1 + nodes)) + np.log(weights), 0)
    wide = log_difference(larger, jnp.where(is_narrow, -jnp.inf, smaller))
    return jnp.where(is_narrow, narrow, wide)


def _truncated(has_low: bool, has_high: bool, d: Any, value: Array) -> LogTails:
    low, high = d.low if has_low else None, d.high if has_high else None
    total = _log_mass_within(d.base_dist, low, high)

    def at(value: Array) -> LogTails:
        below, above = (
            _log_mass_within(d.base_dist, *ends) for ends in ((low, value), (value, high))
        )
        return from_the_smaller(below - total, above - total)

    least = d.low if has_low else 0.0 if isinstance(d.base_dist, dist.Gamma) else -jnp.inf
    most = d.high if has_high else jnp.inf
    # Any point inside will do, where the value is outside.
    first = jnp.where(jnp.isinf(least), -2 * jnp.abs(jnp.nan_to_num(most, posinf=0)) - 1, least)
    last = jnp.where(jnp.isinf(most), 2 * jnp.abs(first) + 1, most)
    return between(least, most, value, at, lax.stop_gradient((first + last) / 2))


def _folded(base: Distribution, value: Array) -> LogTails:
    def at(value: Array) -> LogTails:
        above = jnp.logaddexp(log_tails(base, -value).below, log_tails(base, value).above)
        return from_the_smaller(_log_mass_within(base, -value, value), above)

    return of_amounts(value, at)


def _half(family: type, d: Any, value: Array) -> LogTails:
    return _folded(family(validate_args=False), value / d.scale)


def _levy(d: Any, value: Array) -> LogTails:
    """It is the scale over the square of a standard normal."""
    standard = dist.Normal(validate_args=False)
    return of_amounts((value - d.loc) / d.scale, lambda x: _folded(standard, x**-0.5).swapped())


def _transformed(d: Any, value: Array) -> LogTails:
    transform = ComposeTransform(d.transforms)
    fixed = jax.tree.map(lax.stop_gradient, transform)
    inner = lax.stop_gradient(d.base_dist.support.feasible_like(value))
    stand_in, slope = jax.jvp(fixed, (inner,), (jnp.ones_like(inner),))
    is_inside = d.support(value) & jnp.isfinite(fixed.inv(lax.stop_gradient(value)))
    is_inside |= jnp.isnan(value)
    tails = log_tails(d.base_dist, transform.inv(jnp.where(is_inside, value, stand_in)))
    return either(is_inside, either(slope < 0, tails.swapped(), tails), certain(value > stand_in))


def _log_class_masses(d: Any) -> Array:
    return log_softmax(d.logits) if isinstance(d, dist.CategoricalLogits) else safe_log(d.probs)


def _mixture_of_one_family(d: Any, value: Array) -> LogTails:
    components = log_tails(d.component_distribution, value[..., None])
    return mixed(_log_class_masses(d.mixing_distribution), components)


def _mixture(d: Any, value: Array) -> LogTails:
    components = [log_tails(component, value) for component in d.component_distributions]
    return mixed(_log_class_masses(d.mixing_distribution), stacked(components))


def _gated(is_hurdle: bool, d: Any, value: Array) -> LogTails:
    tails_at = partial(log_tails, d.base_dist)
    base = without_zero(value, tails_at) if is_hurdle and d.is_discrete else tails_at(value)
    if (logits := getattr(d, "gate_logits", None)) is not None:
        return with_extra_zeros(log_sigmoid(logits), log_sigmoid(-logits), value, base)
    return with_extra_zeros(safe_log(d.gate), safe_log(1 - d.gate), value, base)


def _gamma(d: Any, value: Array) -> LogTails:
    shape = as_floats(d.concentration)

    def at(x: Array) -> LogTails:
        return integrals.gamma(jnp.log(shape), jnp.log(x / shape), jnp.log(x))

    return of_amounts(value * d.rate, at)


def _beta(d: Any, value: Array) -> LogTails:
    a, b = as_floats(d.concentration1), as_floats(d.concentration0)

    def at(x: Array) -> LogTails:
        return integrals.beta(jnp.log(a), jnp.log(b), jnp.log(x) - jnp.log1p(-x) + jnp.log(b / a))

    return between(0, 1, value, at, 0.5)


def _binomial(d: Any, value: Array) -> LogTails:
    return integrals.binomial(as_floats(d.total_count), as_floats(d.logits), value)


def _poisson(d: Any, value: Array) -> LogTails:
    mean = as_floats(d.rate)
    return integrals.poisson(mean, jnp.log(mean), value)


def _negative_binomial(d: Any, value: Array) -> LogTails:
    concentration = as_floats(d.concentration)
    mean = concentration / d.rate
    return integrals.negative_binomial(mean, jnp.log(mean), jnp.log(concentration), value)


def _ordered(d: Any, value: Array) -> LogTails:
    def at(level: Array) -> LogTails:
        is_own = level[..., None] == jnp.arange(d.cutpoints.shape[-1])
        return closed_forms.logistic(jnp.where(is_own, d.cutpoints, 0).sum(-1) - d.predictor)

    return of_counts(value, at, d.cutpoints.shape[-1])


def _located(standard: Callable[[Array], LogTails]) -> Rule:
    return lambda d, value: standard((value - d.loc) / d.scale)


_RULES: Mapping[type, Rule] = MappingProxyType(
    {
        dist.Normal: _located(normal),
        dist.Cauchy: _located(closed_forms.cauchy),
        dist.Gumbel: _located(closed_forms.gumbel),
        dist.Laplace: _located(closed_forms.laplace),
        dist.Logistic: _located(closed_forms.logistic),
        dist.SoftLaplace: _located(closed_forms.soft_laplace),
        dist.AsymmetricLaplace: closed_forms.asymmetric_laplace,
        dist.AsymmetricLaplaceQuantile: closed_forms.laplace_by_quantile,
        dist.Dagum: closed_forms.dagum,
        dist.Exponential: closed_forms.exponential,
        dist.Gompertz: closed_forms.gompertz,
        dist.Kumaraswamy: closed_forms.kumaraswamy,
        dist.LowerTruncatedPowerLaw: closed_forms.power_law,
        dist.Uniform: closed_forms.uniform,
        dist.Weibull: closed_forms.weibull,
        dist.DiscreteUniform: closed_forms.discrete_uniform,
        dist.GeometricLogits: closed_forms.geometric,
        dist.GeometricProbs: closed_forms.geometric,
        dist.BernoulliLogits: lambda d, value: closed_forms.bernoulli(d.logits, value),
        dist.CategoricalLogits: lambda d, value: of_classes(_log_class_masses(d), value),
        dist.CategoricalProbs: lambda d, value: of_classes(_log_class_masses(d), value),
        dist.OrderedLogistic: _ordered,
        dist.StudentT: lambda d, v: integrals.student(as_floats(d.df), (v - d.loc) / d.scale),
        dist.Gamma: _gamma,
        dist.Beta: _beta,
        dist.Poisson: _poisson,
        dist.GammaPoisson: _negative_binomial,
        dist.BinomialLogits: _binomial,
        dist.BinomialProbs: _binomial,
        dist.HalfCauchy: partial(_half, dist.Cauchy),
        dist.HalfNormal: partial(_half, dist.Normal),
        dist.Levy: _levy,
        dist.FoldedDistribution: lambda d, value: _folded(d.base_dist, value),
        dist.ExpandedDistribution: lambda d, value: log_tails(d.base_dist, value),
        dist.TransformedDistribution: _transformed,
        dist.LeftTruncatedDistribution: partial(_truncated, True, False),
        dist.RightTruncatedDistribution: partial(_truncated, False, True),
        dist.TwoSidedTruncatedDistribution: partial(_truncated, True, True),
        dist.LeftTruncatedGamma: partial(_truncated, True, False),
        dist.RightTruncatedGamma: partial(_truncated, False, True),
        dist.TwoSidedTruncatedGamma: partial(_truncated, True, True),
        dist.MixtureSameFamily: _mixture_of_one_family,
        dist.MixtureGeneral: _mixture,
        dist.ZeroInflatedProbs: partial(_gated, False),
        dist.HurdleProbs: partial(_gated, True),
    }
)
