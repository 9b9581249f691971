"""A piecewise-constant density on real values."""

from __future__ import annotations

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, softmax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._data.containers import Data, as_unrounded
from .._tails.log_space import LogTails, certain, either, from_one_tail, mixed, safe_log
from .._tails.quantiles import Tails, level_of, quantile
from .._util.arrays import Shape, is_concrete
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.parameters import Scalar
from ._finite import Classes, inside, pick
from ._interface import AbstractHead, Greedy, Tempering, Traits
from ._logits import temper_logits


class Histogram(Tails, ExplainedDistribution):
    """Uniform within each finite bin, and exponential in each infinite one.

    A tail's mean is `stretch` times the width of the bin next to it. A `stretch` of 0 stands
    for a temperature that is 0 only at run time: draws are midpoints, and the density is NaN.
    """

    arg_constraints: ClassVar = {"logits": constraints.real_vector, "stretch": constraints.positive}
    pytree_aux_fields = ("edges",)

    def __init__(self, logits: Array, stretch: Scalar, edges: tuple[float, ...]) -> None:
        self.logits, self.stretch, self.edges = logits, jnp.asarray(stretch, logits.dtype), edges
        super().__init__(logits.shape[:-1], validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = self.edges[0], self.edges[-1]
        if np.isinf(low):
            return constraints.real if np.isinf(high) else constraints.less_than_eq(high)
        return (
            constraints.greater_than_eq(low) if np.isinf(high) else constraints.interval(low, high)
        )

    @property
    def is_tail(self) -> Array:
        return jnp.asarray(np.isinf(np.diff(self.edges)))

    @property
    def anchors(self) -> Array:
        """Each bin's lower edge, or the finite edge of a lower tail."""
        return jnp.asarray(np.nan_to_num(self.edges[:-1], neginf=self.edges[1]))

    @property
    def directions(self) -> Array:
        return jnp.asarray(np.where(np.isinf(self.edges[:-1]), -1, 1))

    @property
    def extents(self) -> Array:
        """Each bin's mass over its greatest density: its width, or a tail's mean."""
        widths = np.diff(self.edges)
        widths = np.pad(widths[np.isfinite(widths)], np.isinf(self.edges)[[0, -1]] * 1, "edge")
        return jnp.where(self.is_tail, widths * self.stretch[..., None], widths)

    @property
    def mean(self) -> Array:
        centres = self.anchors + self.extents * jnp.where(self.is_tail, self.directions, 0.5)
        return (softmax(self.logits) * centres).sum(-1)

    def _locate(self, value: Array) -> tuple[Array, Array]:
        """The bin of each value, and its distance from the bin's anchor in extents."""
        index = jnp.searchsorted(jnp.asarray(self.edges[1:-1]), value, side="right")
        return index, self.directions[index] * (value - self.anchors[index]) / pick(
            self.extents, index
        )

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        index, depth = self._locate(value)
        peak = pick(log_softmax(self.logits) - jnp.log(self.extents), index)
        peak = jnp.where(self.stretch == 0, jnp.nan, peak)
        return inside(self.support, value, peak - jnp.where(self.is_tail[index], depth, 0.0))

    def log_tails(self, value: Array) -> LogTails:
        value = jnp.clip(value, self.edges[0], self.edges[-1])
        index, depth = self._locate(value)
        is_tail, upper_edge = self.is_tail[index], jnp.asarray(self.edges[1:])[index]
        rest = jnp.where(is_tail, 1, upper_edge - value) / pick(self.extents, index)
        flat = LogTails(safe_log(depth), safe_log(rest))
        within = either(is_tail, from_one_tail(-depth, self.directions[index] < 0), flat)
        bins, index = jnp.arange(self.logits.shape[-1]), index[..., None]
        within = LogTails(*(tail[..., None] for tail in within))
        return mixed(log_softmax(self.logits), either(bins == index, within, certain(bins < index)))

    def icdf(self, q: ArrayLike) -> Array:
        return jnp.clip(quantile(self, level_of(q)), self.edges[0], self.edges[-1])

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        bin_key, depth_key = jax.random.split(key)
        index = Classes(self.logits).sample(bin_key, sample_shape)
        uniform = jnp.where(self.stretch == 0, 0.5, jax.random.uniform(depth_key, index.shape))
        depth = jnp.where(self.is_tail[index], -jnp.log1p(-uniform), uniform)
        value = self.anchors[index] + self.directions[index] * depth * pick(self.extents, index)
        return jnp.where(index < 0, jnp.nan, self._within(index, value))

    def _within(self, index: Array, value: Array) -> Array:
        """Undoes any rounding onto the bin's upper edge, which belongs to the next bin."""
        upper = np.asarray(self.edges[1:], value.dtype)
        below = np.minimum(np.nextafter(upper, -np.inf), upper - np.finfo(upper.dtype).tiny)
        return jnp.minimum(value, jnp.asarray(below)[index])


class Discretized(AbstractHead):
    """A piecewise-constant density on real values. Outputs: one logit per bin.

    Its log density is the log bin probability minus the log bin width, so it compares directly
    with `Gaussian`. Tempering acts on the density: bins are ranked by it, and greedy is the
    densest bin's midpoint (in a tail, its finite edge).

    Args:
        edges: `(bins + 1,)` increasing numbers. Bins are `[low, high)`, and the last is closed.
            An infinite outer edge gives an exponential tail whose mean is the next bin's width.
    """

    edges: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, edges: Data) -> None:
        if not is_concrete(edges):
            raise TypeError(
                "`edges` must be concrete, but it is traced. Compute it with NumPy, or outside "
                "the model."
            )
        values = np.asarray(as_unrounded("edges", edges), float)
        if values.ndim != 1 or np.isfinite(values).sum() < 2:
            raise ValueError(f"`edges` must be a flat list with 2 finite edges or more: {values}.")
        if not np.all(values[1:] > values[:-1]):
            raise ValueError(f"`edges` must be sorted, strictly increasing, but got {values}.")
        self.edges = tuple(values.tolist())

    traits = Traits(tempers=True)
    _hints = Hints(link="logits")

    @property
    def num_params(self) -> int:
        return len(self.edges) - 1

    def distribution(self, outputs: Array) -> Distribution:
        return Histogram(outputs, 1.0, self.edges)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        log_densities = distribution.logits - jnp.log(distribution.extents)
        if settings.greedy:
            index = log_densities.argmax(-1)
            offsets = jnp.where(distribution.is_tail, 0.0, distribution.extents / 2)
            return Greedy(distribution.anchors[index] + pick(offsets, index), distribution)
        stretch = distribution.stretch * settings.temperature
        extents = Histogram(distribution.logits, stretch, self.edges).extents
        log_extents = jnp.log(jnp.maximum(extents, jnp.finfo(extents.dtype).tiny))
        return Histogram(temper_logits(log_densities, settings, log_extents), stretch, self.edges)
