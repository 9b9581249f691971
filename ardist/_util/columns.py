"""The scale on which a table's column is about standard normal. Its network and head share it."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

CLASS, INTEGER, REAL, POSITIVE, NONNEGATIVE = range(5)
# A number's outputs are the logits of so many components, their locs and their log scales. Then
# come a shift of all the locs, a shift of all the log scales, and the logit of an exact zero.
COMPONENTS = 8
SHIFT, SPREAD, GATE = range(3 * COMPONENTS, 3 * COMPONENTS + 3)
# After the network's own outputs come the logit, the loc and the log sd of the linear path.
LINEAR_OUTPUTS = 3
Rows = tuple[tuple[float, ...], ...]  # one for each column, as a static field and a file hold them


class Scale(NamedTuple):
    """`z = (asinh((x - centre) / width) - mean) / sd`, with a log for amounts above 0.

    A large `width` makes that linear, and a small one logarithmic (Johnson, 1949).
    """

    kind: Any
    low: Any = 0.0  # the least and the largest value, which for a real may be infinite
    high: Any = 0.0
    centre: Any = 0.0
    width: Any = 1.0
    mean: Any = 0.0
    sd: Any = 1.0
    resolution: Any = 0.0  # of `x`: the unit to which it was rounded
    least_sd: Any = 0.0  # of `z`, so that no density collapses onto a repeated value

    @classmethod
    def of(cls, row: Float[Array, "*batch fields"]) -> Self:
        return cls(*jnp.moveaxis(row, -1, 0))

    @property
    def is_log(self) -> Any:
        return self.kind >= POSITIVE

    @property
    def standard_bounds(self) -> tuple[Array, Array]:
        """The bounds of `z`. An integer has none, since its end bins take the tails."""
        is_real = self.kind >= REAL
        has_low = is_real & (self.low > jnp.where(self.is_log, 0, -jnp.inf))
        has_high = is_real & (self.high < jnp.inf)
        return (
            jnp.where(has_low, self.standard(jnp.where(has_low, self.low, 0)), -jnp.inf),
            jnp.where(has_high, self.standard(jnp.where(has_high, self.high, 0)), jnp.inf),
        )

    def standard(self, x: Array) -> Array:
        """For an amount that is not above 0, it is finite and means nothing."""
        ratio = (x - self.centre) / self.width
        logs = jnp.log(jnp.where(self.is_log & (ratio > 0), ratio, 1))
        return (jnp.where(self.is_log, logs, jnp.arcsinh(ratio)) - self.mean) / self.sd

    def value(self, z: Array) -> Array:
        """Undoes `standard`, rounds an integer, and keeps to the bounds."""
        u = jnp.clip(self.mean + self.sd * z, -60, 60)
        x = self.centre + self.width * jnp.where(self.is_log, jnp.exp(u), jnp.sinh(u))
        return jnp.clip(jnp.where(self.kind == INTEGER, jnp.round(x), x), self.low, self.high)

    def log_derivative(self, z: Array) -> Array:
        """The log of `dz / dx`."""
        u = self.mean + self.sd * z
        log_cosh = jnp.logaddexp(u, -u) - jnp.log(2)
        return -jnp.where(self.is_log, u, log_cosh) - jnp.log(self.width) - jnp.log(self.sd)

    def step(self, x: Array) -> Array:
        """The distance in `z` from `x - 1/2` to `x + 1/2`, in a form in which nothing cancels."""
        a, b = ((jnp.abs(x - self.centre) + half) / self.width for half in (-0.5, 0.5))
        sinh = (a + b) / self.width / (b * jnp.hypot(1, a) + jnp.abs(a) * jnp.hypot(1, b))
        return jnp.where(a > 0, jnp.arcsinh(sinh), jnp.arcsinh(b) - jnp.arcsinh(a)) / self.sd
