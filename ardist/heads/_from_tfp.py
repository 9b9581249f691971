"""Presents a TensorFlow Probability distribution as a NumPyro distribution.

NumPyro has a bridge for this, but it gives many of TFP's distributions the wrong support, or none.
"""

from __future__ import annotations

import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import DTypeLike
from numpyro.distributions import Distribution, constraints

from .._tails.log_space import LogTails
from .._tails.quantiles import Tails
from .._util.arrays import Shape, as_floats, is_concrete
from .._util.supports import integers

# TFP is optional, so its classes are recognised by name and never imported.
_TFPDistribution: TypeAlias = Any
_TFPBijector: TypeAlias = Any

_COUNTS = ("Poisson", "NegativeBinomial", "Geometric", "ZeroInflatedNegativeBinomial")


def is_tfp(distribution: object) -> bool:
    """Returns True for a distribution of TFP's JAX substrate."""
    names = (f"{base.__module__}.{base.__name__}" for base in type(distribution).__mro__)
    return "tensorflow_probability.substrates.jax.distributions.distribution.Distribution" in names


def _support(d: _TFPDistribution) -> constraints.Constraint:
    """Returns the support of `d` as a NumPyro constraint, or raises an error if it is not known."""
    name = type(d).__name__.lstrip("_")
    if name in ("Independent", "Sample", "BatchBroadcast"):
        base_support = _support(d.distribution)
        return constraints.independent(base_support, len(d.event_shape) - base_support.event_dim)
    if name == "MixtureSameFamily":
        base_support = _support(d.components_distribution)
        bounds = jax.tree.leaves(base_support)
        if all(np.ndim(bound) == 0 for bound in bounds):
            return base_support
    elif name in ("Bernoulli", "ProbitBernoulli"):
        return constraints.boolean
    elif name == "Categorical":
        return constraints.integer_interval(0, d.logits_parameter().shape[-1] - 1)
    elif name == "OrderedLogistic":
        return constraints.integer_interval(0, d.cutpoints.shape[-1])
    elif name in ("Binomial", "BetaBinomial"):
        return constraints.integer_interval(0, d.parameters["total_count"])
    elif name in _COUNTS:
        return constraints.nonnegative_integer
    elif name == "Skellam":
        return integers
    elif name == "Dirichlet":
        return constraints.simplex
    elif name.startswith(("MultivariateNormal", "MultivariateStudentT")):
        return constraints.real_vector
    elif name in ("TruncatedNormal", "TruncatedCauchy"):  # Their bijectors need finite bounds.
        return _between(d.parameters["low"], d.parameters["high"])
    elif len(d.event_shape) == 0:
        bijector = d.experimental_default_event_space_bijector()
        if bijector:
            return _image(bijector, d.dtype)
    raise NotImplementedError(
        f"The support of TFP's {name} is not known. Return a NumPyro distribution from the head."
    )


def _image(bijector: _TFPBijector, dtype: DTypeLike) -> constraints.Constraint:
    """Returns the interval onto which a scalar bijector maps the real line."""
    with jax.ensure_compile_time_eval():
        ends = [bijector.forward(np.array(end, dtype)) for end in (-np.inf, np.inf)]
        if is_concrete(ends) and np.isnan(ends).any():
            raise NotImplementedError(
                f"The support of a TFP distribution with the bijector {bijector.name} is not "
                "known. Give it finite bounds, or return a NumPyro distribution from the head."
            )
        return _between(jnp.minimum(*ends), jnp.maximum(*ends))


def _between(low: Array | float, high: Array | float) -> constraints.Constraint:
    """Returns the constraint `low <= x <= high`, without any bound that is known to be infinite."""

    def as_float_if_scalar(bound: Array | float) -> Array | float:
        return float(bound) if is_concrete(bound) and not np.ndim(bound) else bound

    def is_infinite(bound: Array | float) -> bool:
        return is_concrete(bound) and bool(np.isinf(np.asarray(bound)).all())

    low, high = as_float_if_scalar(low), as_float_if_scalar(high)
    if is_infinite(low):
        return constraints.real if is_infinite(high) else constraints.less_than_eq(high)
    if is_infinite(high):
        return constraints.greater_than_eq(low)
    return constraints.interval(low, high)


class FromTFP(Tails, Distribution):
    """A NumPyro distribution that delegates to a TFP one.

    Its discrete draws are integers, although TFP gives many of them as floats.
    """

    pytree_data_fields = ("tfp", "_support")

    def __init__(self, tfp: _TFPDistribution) -> None:
        self.tfp = tfp
        self._support = _support(tfp)
        super().__init__(tuple(tfp.batch_shape), tuple(tfp.event_shape), validate_args=False)

    @property
    def has_rsample(self) -> bool:
        return "FULLY" in repr(self.tfp.reparameterization_type)

    @property
    def mean(self) -> Array:
        return self.tfp.mean()

    @property
    def variance(self) -> Array:
        return self.tfp.variance()

    def log_tails(self, value: Array) -> LogTails:
        return LogTails(self.tfp.log_cdf(value), self.tfp.log_survival_function(value))

    def icdf(self, q: ArrayLike) -> Array:
        return self.tfp.quantile(as_floats(q))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            draws = self.tfp.sample(sample_shape, seed=key)
        return draws.astype(int) if self._support.is_discrete else draws

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        log_prob = self.tfp.log_prob(jnp.asarray(value).astype(self.tfp.dtype))
        return jnp.where(self._support(value), log_prob, -jnp.inf)
