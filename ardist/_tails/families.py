"""Finds the rule that computes the log tails of a NumPyro distribution.

NumPyro's `cdf` has neither logs nor an upper tail, so it loses every digit far from the centre.
`_RULES` lists the families for which this package does better.
"""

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
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import ComposeTransform

from .._util.arrays import as_floats, is_concrete
from .._util.supports import finite_range
from . import closed_forms, integrals
from .log_space import (
    LogTails,
    between,
    degenerate_tails,
    either,
    from_smaller_tail,
    log_difference,
    mixture_tails,
    normal,
    of_amounts,
    of_classes,
    of_counts,
    safe_log,
    stacked,
    with_extra_zeros,
    without_zero,
)

# A rule maps a distribution of one family, and a value, to the tails at that value.
Rule = Callable[[Any, Array], LogTails]
# The tails of a finite support with up to this many values are found by summing the masses.
MOST_SUMMED = 2**16
# If the size of the support is traced, this many masses are summed. A larger support gives NaN.
_MOST_SUMMED_IF_TRACED = 2**10


def log_tails(d: Distribution, value: ArrayLike) -> LogTails:
    """Returns the log tails of `d` at `value`.

    For a family without a rule they come from its `cdf`, and are only as accurate as that method.
    """
    if (rule := _rule_for(d)) is not None:
        return rule(d, as_floats(value))
    if type(d).cdf is Distribution.cdf:
        raise NotImplementedError(
            f"This call needs a `cdf`, but {type(d).__name__} has none. Add that method."
        )
    cdf = d.cdf(value)
    return LogTails(safe_log(cdf), safe_log(1 - cdf))


def is_normal(d: Distribution) -> bool:
    """Returns True if `d` is a `Normal`, or a subclass that has the same tails."""
    return _rule_for(d) is _RULES[dist.Normal]


def find_family_without_tails(d: Distribution) -> Distribution | None:
    """Returns `d`, or a scalar distribution inside `d`, for which `log_tails` has no rule.

    Returns None if they all have a rule.
    """
    if _rule_for(d) is None:
        return d
    children = jax.tree.leaves(d, lambda node: node is not d and isinstance(node, Distribution))
    for child in children:
        if isinstance(child, Distribution) and not child.event_shape:
            inaccurate_family = find_family_without_tails(child)
            if inaccurate_family is not None:
                return inaccurate_family
    return None


def _rule_for(d: Distribution) -> Rule | None:
    """Returns the rule of the nearest class of `d` that has one, or else tries a sum of masses."""
    if isinstance(d, dist.TransformedDistribution) and d.base_dist.support.is_discrete:
        return None  # NumPyro gives this distribution a Jacobian, and a support of real numbers.
    for cls in type(d).__mro__:
        if "log_tails" in vars(cls):
            return lambda d, value: LogTails(*d.log_tails(value))
        if cls in _RULES:
            return _RULES[cls]
        if "log_prob" in vars(cls) and not cls.__module__.startswith(("ardist.", "numpyro.")):
            break  # A user's subclass with another density does not have its parent's tails.
    bounds = None if d.event_shape else finite_range(d.support)
    is_summable = bounds is not None and _num_summed_values(*bounds) <= MOST_SUMMED
    return _by_summation if is_summable else None


def _num_summed_values(low: ArrayLike, high: ArrayLike) -> int:
    """Returns how many masses must be summed to cover every support from `low` to `high`."""
    if not is_concrete(low, high):
        return _MOST_SUMMED_IF_TRACED
    return int(np.max(np.asarray(high) - np.asarray(low))) + 1


def _by_summation(d: Distribution, value: Array) -> LogTails:
    """Returns the tails of a distribution on a finite range of integers, by summing its masses."""
    low, high = finite_range(d.support)  # type: ignore[misc]
    num_values = _num_summed_values(low, high)

    def log_mass(offset: Array) -> Array:
        is_inside = low + offset <= high
        return jnp.where(is_inside, d.log_prob(low + jnp.where(is_inside, offset, 0)), -jnp.inf)

    tails = of_classes(jax.vmap(log_mass, out_axes=-1)(jnp.arange(num_values)), value - low)
    return LogTails(*(jnp.where(high - low < num_values, tail, jnp.nan) for tail in tails))


def _tails_at_bound(d: Distribution, bound: Array) -> LogTails:
    """Returns `log_tails(d, bound)` for a bound that may be infinite."""
    is_infinite = jnp.isinf(bound)
    return either(
        is_infinite, degenerate_tails(bound > 0), log_tails(d, jnp.where(is_infinite, 1.0, bound))
    )


def _log_mass_within(d: Distribution, low: Array | None, high: Array | None) -> Array:
    """Returns the log mass of a continuous `d` between two bounds.

    The bounds may be infinite, and one of the two may be None.
    """
    if high is None:
        assert low is not None
        return _tails_at_bound(d, low).above
    if low is None:
        return _tails_at_bound(d, high).below
    at_low, at_high = _tails_at_bound(d, low), _tails_at_bound(d, high)
    is_in_lower_half = at_high.below < at_low.above
    larger_tail = jnp.where(is_in_lower_half, at_high.below, at_low.above)
    smaller_tail = jnp.where(is_in_lower_half, at_low.below, at_high.above)
    # Across a narrow interval the two tails cancel. But the density is nearly constant there, so
    # Gauss-Legendre quadrature with five nodes is accurate.
    is_narrow = smaller_tail - larger_tail > -0.02
    start = jnp.where(is_narrow, low, 1.0)
    half_width = jnp.where(is_narrow, high - low, 1.0) / 2
    nodes, weights = np.polynomial.legendre.leggauss(5)
    node_shape = (-1, *[1] * larger_tail.ndim)
    nodes, weights = nodes.reshape(node_shape), weights.reshape(node_shape)
    by_quadrature = jnp.log(half_width) + logsumexp(
        d.log_prob(start + half_width * (1 + nodes)) + np.log(weights), 0
    )
    by_difference = log_difference(larger_tail, jnp.where(is_narrow, -jnp.inf, smaller_tail))
    return jnp.where(is_narrow, by_quadrature, by_difference)


def _truncated(has_low: bool, has_high: bool, d: Distribution, value: Array) -> LogTails:
    """Returns the tails of `d.base_dist` truncated at `d.low`, at `d.high`, or at both."""
    low = d.low if has_low else None
    high = d.high if has_high else None
    log_total = _log_mass_within(d.base_dist, low, high)

    def tails_at(value: Array) -> LogTails:
        below = _log_mass_within(d.base_dist, low, value)
        above = _log_mass_within(d.base_dist, value, high)
        return from_smaller_tail(below - log_total, above - log_total)

    if has_low:
        lowest = d.low
    elif isinstance(d.base_dist, dist.Gamma):
        lowest = 0.0
    else:
        lowest = -jnp.inf
    highest = d.high if has_high else jnp.inf
    # `between` needs some point inside the support, so take the middle of a finite part of it.
    finite_low = jnp.where(
        jnp.isinf(lowest), -2 * jnp.abs(jnp.nan_to_num(highest, posinf=0)) - 1, lowest
    )
    finite_high = jnp.where(jnp.isinf(highest), 2 * jnp.abs(finite_low) + 1, highest)
    stand_in = lax.stop_gradient((finite_low + finite_high) / 2)
    return between(lowest, highest, value, tails_at, stand_in)


def _folded(base: Distribution, value: Array) -> LogTails:
    """Returns the tails of the absolute value of a draw from `base`."""

    def tails_at(value: Array) -> LogTails:
        above = jnp.logaddexp(log_tails(base, -value).below, log_tails(base, value).above)
        return from_smaller_tail(_log_mass_within(base, -value, value), above)

    return of_amounts(value, tails_at)


def _half(family: type[Distribution], d: Distribution, value: Array) -> LogTails:
    """Returns the tails of a half-normal or a half-Cauchy, whose unfolded form is `family`."""
    return _folded(family(validate_args=False), value / d.scale)


def _levy(d: dist.Levy, value: Array) -> LogTails:
    # A Levy variable is `loc + scale / z**2`, for a standard normal `z`.
    standard_normal = dist.Normal(validate_args=False)
    return of_amounts(
        (value - d.loc) / d.scale, lambda x: _folded(standard_normal, x**-0.5).swapped()
    )


def _transformed(d: dist.TransformedDistribution, value: Array) -> LogTails:
    """Returns the tails under a monotone transform, which may be increasing or decreasing."""
    transform = ComposeTransform(d.transforms)
    constant_transform = jax.tree.map(lax.stop_gradient, transform)
    base_point = lax.stop_gradient(d.base_dist.support.feasible_like(value))
    stand_in, slope = jax.jvp(constant_transform, (base_point,), (jnp.ones_like(base_point),))
    is_inside = d.support(value) & jnp.isfinite(constant_transform.inv(lax.stop_gradient(value)))
    is_inside |= jnp.isnan(value)  # A NaN goes on to the base distribution, which returns NaN.
    base_tails = log_tails(d.base_dist, transform.inv(jnp.where(is_inside, value, stand_in)))
    tails = either(slope < 0, base_tails.swapped(), base_tails)
    return either(is_inside, tails, degenerate_tails(value > stand_in))


def _log_class_masses(d: dist.CategoricalLogits | dist.CategoricalProbs) -> Array:
    return log_softmax(d.logits) if isinstance(d, dist.CategoricalLogits) else safe_log(d.probs)


def _mixture_of_one_family(d: dist.MixtureSameFamily, value: Array) -> LogTails:
    components = log_tails(d.component_distribution, value[..., None])
    return mixture_tails(_log_class_masses(d.mixing_distribution), components)


def _mixture(d: dist.MixtureGeneral, value: Array) -> LogTails:
    components = [log_tails(component, value) for component in d.component_distributions]
    return mixture_tails(_log_class_masses(d.mixing_distribution), stacked(components))


def _gated(is_hurdle: bool, d: Distribution, value: Array) -> LogTails:
    """Returns the tails of a zero-inflated distribution, or of a hurdle distribution."""
    base_tails_at = partial(log_tails, d.base_dist)
    if is_hurdle and d.is_discrete:
        base_tails = without_zero(value, base_tails_at)
    else:
        base_tails = base_tails_at(value)
    if (logits := getattr(d, "gate_logits", None)) is not None:
        return with_extra_zeros(log_sigmoid(logits), log_sigmoid(-logits), value, base_tails)
    return with_extra_zeros(safe_log(d.gate), safe_log(1 - d.gate), value, base_tails)


def _gamma(d: dist.Gamma, value: Array) -> LogTails:
    shape = as_floats(d.concentration)

    def tails_at(x: Array) -> LogTails:
        return integrals.gamma(jnp.log(shape), jnp.log(x / shape), jnp.log(x))

    return of_amounts(value * d.rate, tails_at)


def _beta(d: dist.Beta, value: Array) -> LogTails:
    a, b = as_floats(d.concentration1), as_floats(d.concentration0)

    def tails_at(x: Array) -> LogTails:
        return integrals.beta(jnp.log(a), jnp.log(b), jnp.log(x) - jnp.log1p(-x) + jnp.log(b / a))

    return between(0, 1, value, tails_at, 0.5)


def _binomial(d: dist.BinomialLogits | dist.BinomialProbs, value: Array) -> LogTails:
    return integrals.binomial(as_floats(d.total_count), as_floats(d.logits), value)


def _poisson(d: dist.Poisson, value: Array) -> LogTails:
    mean = as_floats(d.rate)
    return integrals.poisson(mean, jnp.log(mean), value)


def _negative_binomial(d: dist.GammaPoisson, value: Array) -> LogTails:
    concentration = as_floats(d.concentration)
    mean = concentration / d.rate
    return integrals.negative_binomial(mean, jnp.log(mean), jnp.log(concentration), value)


def _student(d: dist.StudentT, value: Array) -> LogTails:
    return integrals.student(as_floats(d.df), (value - d.loc) / d.scale)


def _ordered_logistic(d: dist.OrderedLogistic, value: Array) -> LogTails:
    def tails_at(level: Array) -> LogTails:
        is_upper_cutpoint = level[..., None] == jnp.arange(d.cutpoints.shape[-1])
        upper_cutpoint = jnp.where(is_upper_cutpoint, d.cutpoints, 0).sum(-1)
        return closed_forms.logistic(upper_cutpoint - d.predictor)

    return of_counts(value, tails_at, d.cutpoints.shape[-1])


def _location_scale(standard_tails: Callable[[Array], LogTails]) -> Rule:
    """Returns the rule of a location-scale family, given the tails of its standard member."""
    return lambda d, value: standard_tails((value - d.loc) / d.scale)


_RULES: Mapping[type, Rule] = MappingProxyType(
    {
        dist.Normal: _location_scale(normal),
        dist.Cauchy: _location_scale(closed_forms.cauchy),
        dist.Gumbel: _location_scale(closed_forms.gumbel),
        dist.Laplace: _location_scale(closed_forms.laplace),
        dist.Logistic: _location_scale(closed_forms.logistic),
        dist.SoftLaplace: _location_scale(closed_forms.soft_laplace),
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
        dist.OrderedLogistic: _ordered_logistic,
        dist.StudentT: _student,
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
