"""The heads of the filters, and the form in which the filters pass predictions to them."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp, softmax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._tails.families import log_tails
from .._tails.log_space import LogTails, mixture_tails, stacked
from .._tails.quantiles import ContinuousTails
from .._util.arrays import Shape, matmul, per_row
from .._util.explained import ExplainedDistribution
from .._util.packing import Skeleton
from .._util.supports import finite_range, integers, select
from ..heads import AbstractHead, Gaussian, MultivariateGaussian, Traits
from ..heads._finite import Classes
from ..heads._interface import Noise, Tempering


def normal_outputs(
    loc: Float[Array, " K"], variance: Float[Array, "K K"], is_valid: Bool[Array, ""]
) -> Float[Array, " outputs"]:
    """Packs a mean and a covariance into the outputs of a Gaussian head.

    The outputs are the mean, the entries below the diagonal of the Cholesky factor, and the log of
    its diagonal, as `Gaussian` and `MultivariateGaussian` read them. An invalid row gets an
    infinite variance, so that its log density is -inf.
    """
    size = len(loc)
    variance = jnp.where(is_valid, variance, jnp.eye(size))
    if size == 1:
        below_diagonal, log_diagonal = jnp.zeros(0), jnp.log(variance[0]) / 2
    else:
        root = jnp.linalg.cholesky(variance)
        below_diagonal, log_diagonal = root[np.tril_indices(size, -1)], jnp.log(root.diagonal())
    pieces = (loc, 0.0), (below_diagonal, 0.0), (log_diagonal, jnp.inf)
    return jnp.concatenate([jnp.where(is_valid, piece, fallback) for piece, fallback in pieces])


def _normal_head(size: int) -> AbstractHead:
    return Gaussian() if size == 1 else MultivariateGaussian(size)


class NormalOfAnySize(AbstractHead):
    """A head that acts as `Gaussian` or `MultivariateGaussian`, by the number of outputs."""

    traits = Traits(tempers=True)
    num_params = None

    def distribution(self, outputs: Array) -> Distribution:
        # A step of size K has K * (K + 3) / 2 outputs.
        size = (math.isqrt(8 * outputs.shape[-1] + 9) - 3) // 2
        return _normal_head(size)(outputs)

    def _head_for(self, distribution: Distribution) -> AbstractHead:
        return _normal_head(math.prod(distribution.event_shape))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return self._head_for(distribution).temper(distribution, settings)

    def noise(self, distribution: Distribution) -> Noise | None:
        return self._head_for(distribution).noise(distribution)


def member_log_probs(members: list[Distribution], value: Array) -> Float[Array, "... members"]:
    """Returns the log density of `value` under each member.

    A member whose support excludes `value` gives -inf, and puts no NaN in the gradient.
    """
    log_probs = []
    for member in members:
        is_in_support = member.support(value)
        safe_value = jnp.where(
            per_row(is_in_support, value), value, member.support.feasible_like(value)
        )
        log_prob = member.log_prob(safe_value.astype(value.dtype))
        log_probs.append(jnp.where(is_in_support, log_prob, -jnp.inf))
    return jnp.stack(log_probs, -1)


class Mixture(ContinuousTails, ExplainedDistribution):
    """A mixture of any distributions. NumPyro's mixtures refuse members whose supports differ."""

    pytree_data_fields = ("logits", "members")

    def __init__(self, logits: Float[Array, " members"], members: list[Distribution]) -> None:
        kinds = [(m.shape(), "discrete" if m.support.is_discrete else "real") for m in members]
        if len(set(kinds)) > 1:
            raise ValueError(
                f"The regimes' heads must give values of one shape and kind, but give {kinds}."
            )
        self.logits = logits
        self.members = members
        super().__init__((), members[0].shape(), validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """The members' support if they all share one, and otherwise a support that holds all."""
        supports = [member.support for member in self.members]
        if len({Skeleton(support) for support in supports}) == 1:
            return supports[0]
        enclosing = integers if supports[0].is_discrete else constraints.real
        ranges = [bounds for bounds in map(finite_range, supports) if bounds]
        has_static_bounds = all(type(bound) is int for bound in jax.tree.leaves(ranges))
        if len(ranges) == len(supports) and has_static_bounds:
            enclosing = constraints.integer_interval(
                min(ranges)[0], max(high for _, high in ranges)
            )
        return constraints.independent(enclosing, self.event_dim) if self.event_dim else enclosing

    @property
    def probs(self) -> Float[Array, " members"]:
        return softmax(self.logits)

    def _average(self, fn: Callable[[Distribution], Array]) -> Array:
        return matmul(jnp.stack([fn(member) for member in self.members], -1), self.probs)

    @property
    def mean(self) -> Array:
        return self._average(lambda member: member.mean)

    @property
    def variance(self) -> Array:
        return self._average(lambda member: member.variance + (member.mean - self.mean) ** 2)

    def log_tails(self, value: Array) -> LogTails:
        member_tails = stacked([log_tails(member, value) for member in self.members])
        return mixture_tails(log_softmax(self.logits), member_tails)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return logsumexp(self.logits + member_log_probs(self.members, jnp.asarray(value)), -1)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        choice_key, value_key = jax.random.split(key)
        choice = Classes(self.logits).sample(choice_key, sample_shape)
        draws = [member.sample(value_key, sample_shape) for member in self.members]
        choice = per_row(choice, draws[0])
        return jnp.where(choice < 0, -1 if self.is_discrete else jnp.nan, select(choice, draws))


class OfRegimes(AbstractHead):
    """The head of `Switching`: a mixture of the regimes' distributions.

    The network's outputs are the regimes' log probabilities and the regimes' distributions. The
    regimes' heads stay inside the network, so that each parameter is held only once.
    """

    num_params = None

    def distribution(self, outputs: tuple[Array, list[Distribution]]) -> Distribution:
        return Mixture(*outputs)
