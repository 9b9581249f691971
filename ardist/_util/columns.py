"""Describes a table's columns for the network and the head of `tabular`, which must agree.

It has the kinds of column, the layout of the network's outputs, and the scale on which a column is
roughly standard normal.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

# These are the kinds of column. Their order matters: the last three are continuous, and the last
# two are on a log scale.
CLASS, INTEGER, REAL, POSITIVE, NONNEGATIVE = range(5)
# A numeric column is a mixture of this many components. The outputs for one cell start with the
# components' logits, then their locs, and then their log scales.
COMPONENTS = 8
# The next three outputs are a shift of all the locs, a shift of all the log scales, and the logit
# of an exact zero.
SHIFT, SPREAD, GATE = range(3 * COMPONENTS, 3 * COMPONENTS + 3)
# The logit, the loc and the log sd of the linear path come after the neural network's outputs.
LINEAR_OUTPUTS = 3
# A row of numbers for each column, in a form that a static field and a saved file can hold.
Rows = tuple[tuple[float, ...], ...]


class Scale(NamedTuple):
    """The map from a column's values `x` to standardised values `z`, with the column's bounds.

        u = asinh((x - centre) / width)
        z = (u - mean) / sd

    A large `width` makes the map linear, and a small one makes it logarithmic (Johnson, 1949). A
    `POSITIVE` or `NONNEGATIVE` column has `log` in place of `asinh`. Each field is a number, or an
    array with an entry for each of several columns.

    Attributes:
        kind: `CLASS`, `INTEGER`, `REAL`, `POSITIVE` or `NONNEGATIVE`.
        low: The smallest value of `x`. For a real column it may be infinite.
        high: The largest value of `x`. For a real column it may be infinite.
        centre: The `x` at the centre of the `asinh`.
        width: The distance from `centre` at which the map turns from linear to logarithmic.
        mean: The mean of `u` in the data.
        sd: The standard deviation of `u` in the data.
        resolution: The unit to which `x` was rounded.
        least_sd: The smallest sd in `z` that a component may have, so that no density collapses
            onto a repeated value.
    """

    kind: Any
    low: Any = 0.0
    high: Any = 0.0
    centre: Any = 0.0
    width: Any = 1.0
    mean: Any = 0.0
    sd: Any = 1.0
    resolution: Any = 0.0
    least_sd: Any = 0.0

    @classmethod
    def of(cls, row: Float[Array, "*batch fields"]) -> Self:
        """Builds a scale from an array whose last axis holds the fields, in order."""
        return cls(*jnp.moveaxis(row, -1, 0))

    @property
    def is_log(self) -> Any:
        """Whether the column is on a log scale."""
        return self.kind >= POSITIVE

    @property
    def standard_bounds(self) -> tuple[Array, Array]:
        """The bounds of `z`. They are infinite for integers, whose end bins take in the tails."""
        is_real = self.kind >= REAL
        has_low = is_real & (self.low > jnp.where(self.is_log, 0, -jnp.inf))
        has_high = is_real & (self.high < jnp.inf)
        return (
            jnp.where(has_low, self.standard(jnp.where(has_low, self.low, 0)), -jnp.inf),
            jnp.where(has_high, self.standard(jnp.where(has_high, self.high, 0)), jnp.inf),
        )

    def standard(self, x: Array) -> Array:
        """Maps `x` to `z`. On a log scale, an `x` of 0 or less gives a finite, meaningless `z`."""
        ratio = (x - self.centre) / self.width
        log_ratio = jnp.log(jnp.where(self.is_log & (ratio > 0), ratio, 1))
        return (jnp.where(self.is_log, log_ratio, jnp.arcsinh(ratio)) - self.mean) / self.sd

    def value(self, z: Array) -> Array:
        """Maps `z` back to `x`, rounded for an integer column and clipped to the bounds."""
        u = jnp.clip(self.mean + self.sd * z, -60, 60)
        x = self.centre + self.width * jnp.where(self.is_log, jnp.exp(u), jnp.sinh(u))
        return jnp.clip(jnp.where(self.kind == INTEGER, jnp.round(x), x), self.low, self.high)

    def log_derivative(self, z: Array) -> Array:
        """Returns the log of `dz / dx` at `z`."""
        u = self.mean + self.sd * z
        log_cosh = jnp.logaddexp(u, -u) - jnp.log(2)
        return -jnp.where(self.is_log, u, log_cosh) - jnp.log(self.width) - jnp.log(self.sd)

    def step(self, x: Array) -> Array:
        """Returns the width in `z` of an integer's bin, from `x - 1/2` to `x + 1/2`."""
        a = (jnp.abs(x - self.centre) - 0.5) / self.width
        b = (jnp.abs(x - self.centre) + 0.5) / self.width
        # Far from the centre `asinh(b) - asinh(a)` cancels. This form of its sinh does not.
        sinh_du = (a + b) / self.width / (b * jnp.hypot(1, a) + jnp.abs(a) * jnp.hypot(1, b))
        return jnp.where(a > 0, jnp.arcsinh(sinh_du), jnp.arcsinh(b) - jnp.arcsinh(a)) / self.sd
