"""The `Discretized` head, which gives real values a histogram density."""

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
from .._tails.log_space import (
    LogTails,
    degenerate_tails,
    either,
    from_one_tail,
    mixture_tails,
    safe_log,
)
from .._tails.quantiles import Tails, level_of, quantile
from .._util.arrays import Shape, is_concrete
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.parameters import Scalar
from ._finite import Classes, log_prob_on_support, pick
from ._interface import AbstractHead, Greedy, Tempering, Traits
from ._logits import temper_logits


class Histogram(Tails, ExplainedDistribution):
    """A density that is uniform within each finite bin, and exponential in an infinite one.

    Args:
        logits: The logits of the bins' masses.
        stretch: The mean of an infinite bin's exponential, as a multiple of the next bin's width.
            It is 1 until tempering multiplies it by the temperature. So 0 stands for a traced
            temperature that turns out to be 0: draws are then midpoints, and the density is NaN.
        edges: The edges of the bins, of which the first and the last may be infinite.
    """

    arg_constraints: ClassVar = {"logits": constraints.real_vector, "stretch": constraints.positive}
    pytree_aux_fields = ("edges",)

    def __init__(self, logits: Array, stretch: Scalar, edges: tuple[float, ...]) -> None:
        self.logits = logits
        self.stretch = jnp.asarray(stretch, logits.dtype)
        self.edges = edges
        super().__init__(logits.shape[:-1], validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = self.edges[0], self.edges[-1]
        if np.isinf(low):
            return constraints.real if np.isinf(high) else constraints.less_than_eq(high)
        if np.isinf(high):
            return constraints.greater_than_eq(low)
        return constraints.interval(low, high)

    @property
    def is_tail(self) -> Array:
        """True for each bin that is infinite."""
        return jnp.asarray(np.isinf(np.diff(self.edges)))

    @property
    def anchors(self) -> Array:
        """The point from which each bin is measured: its lower edge, or a lower tail's upper."""
        return jnp.asarray(np.nan_to_num(self.edges[:-1], neginf=self.edges[1]))

    @property
    def directions(self) -> Array:
        """The way in which each bin extends from its anchor: -1 for a lower tail, and else 1."""
        return jnp.asarray(np.where(np.isinf(self.edges[:-1]), -1, 1))

    @property
    def extents(self) -> Array:
        """Each bin's mass divided by its greatest density: its width, or a tail's mean."""
        widths = np.diff(self.edges)
        # A tail takes the width of the bin next to it.
        tails_at_each_end = np.isinf(self.edges)[[0, -1]].astype(int)
        widths = np.pad(widths[np.isfinite(widths)], tails_at_each_end, "edge")
        return jnp.where(self.is_tail, widths * self.stretch[..., None], widths)

    @property
    def mean(self) -> Array:
        bin_means = self.anchors + self.extents * jnp.where(self.is_tail, self.directions, 0.5)
        return (softmax(self.logits) * bin_means).sum(-1)

    def _locate(self, value: Array) -> tuple[Array, Array]:
        """Returns each value's bin, and its depth: its distance from the anchor over the extent."""
        index = jnp.searchsorted(jnp.asarray(self.edges[1:-1]), value, side="right")
        distance = self.directions[index] * (value - self.anchors[index])
        return index, distance / pick(self.extents, index)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        index, depth = self._locate(value)
        log_peak = pick(log_softmax(self.logits) - jnp.log(self.extents), index)
        log_peak = jnp.where(self.stretch == 0, jnp.nan, log_peak)
        return log_prob_on_support(
            self.support, value, log_peak - jnp.where(self.is_tail[index], depth, 0.0)
        )

    def log_tails(self, value: Array) -> LogTails:
        value = jnp.clip(value, self.edges[0], self.edges[-1])
        index, depth = self._locate(value)
        is_tail = self.is_tail[index]
        upper_edge = jnp.asarray(self.edges[1:])[index]
        fraction_above = jnp.where(is_tail, 1, upper_edge - value) / pick(self.extents, index)
        uniform_tails = LogTails(safe_log(depth), safe_log(fraction_above))
        exponential_tails = from_one_tail(-depth, self.directions[index] < 0)
        tails_in_bin = either(is_tail, exponential_tails, uniform_tails)
        # The histogram is a mixture of its bins. Each other bin is wholly below or above the value.
        bins = jnp.arange(self.logits.shape[-1])
        index = index[..., None]
        tails_in_bin = LogTails(*(tail[..., None] for tail in tails_in_bin))
        log_masses = log_softmax(self.logits)
        return mixture_tails(
            log_masses, either(bins == index, tails_in_bin, degenerate_tails(bins < index))
        )

    def icdf(self, q: ArrayLike) -> Array:
        return jnp.clip(quantile(self, level_of(q)), self.edges[0], self.edges[-1])

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        bin_key, depth_key = jax.random.split(key)
        index = Classes(self.logits).sample(bin_key, sample_shape)
        uniform = jnp.where(self.stretch == 0, 0.5, jax.random.uniform(depth_key, index.shape))
        depth = jnp.where(self.is_tail[index], -jnp.log1p(-uniform), uniform)
        value = self.anchors[index] + self.directions[index] * depth * pick(self.extents, index)
        return jnp.where(index < 0, jnp.nan, self._keep_in_bin(index, value))

    def _keep_in_bin(self, index: Array, value: Array) -> Array:
        """Undoes any rounding onto the bin's upper edge, which belongs to the next bin."""
        upper_edges = np.asarray(self.edges[1:], value.dtype)
        tiny = np.finfo(upper_edges.dtype).tiny
        # The float next below 0 is denormal, and would be flushed back to 0.
        largest_in_bin = np.minimum(np.nextafter(upper_edges, -np.inf), upper_edges - tiny)
        return jnp.minimum(value, jnp.asarray(largest_in_bin)[index])


class Discretized(AbstractHead):
    """A histogram density, for real values of any shape.

    The network gives one logit for each bin. Within the finite bin `k` the density is constant:

        p(x) = softmax(logits)[k] / (edges[k + 1] - edges[k])

    This is a density and not a mass, so its `log_prob` can be compared with that of `Gaussian`.

    `temperature`, `top_k`, `top_p` and `min_p` all act on the density, so bins are ranked by their
    density and not by their mass. Temperature 0 gives the midpoint of the densest bin, or the
    finite edge if that bin is infinite.

    Args:
        edges: The `bins + 1` edges, strictly increasing and not traced. Each bin is `[low, high)`,
            and the last includes its upper edge too. The first edge may be -inf, and the last
            inf. Such a bin holds an exponential tail, whose mean is the width of the next bin.

    Examples:
        Two bins with half of the mass each, whose widths are 1 and 2:

        >>> from ardist import heads
        >>> step = heads.Discretized([0.0, 1.0, 3.0])(jnp.zeros(2))
        >>> print(jnp.exp(step.log_prob(jnp.array([0.5, 2.0]))).round(2))
        [0.5  0.25]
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
