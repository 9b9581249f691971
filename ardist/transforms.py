"""Values for `transform=` that NumPyro lacks."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ._data.containers import Data
from ._data.labelled_parameters import as_parameter
from ._util.arrays import as_floats, is_concrete

__all__ = ["BoxCox"]

# Below this, the ratios come from their series, whose derivatives do not cancel.
_SMALL = 0.05
_TERMS = 12


def _series(coefficients: np.ndarray, x: Array) -> Array:
    return jnp.polyval(jnp.asarray(coefficients[::-1], x.dtype), x)


def _log1p_ratio(u: Array) -> Array:
    """`log|1 + u| / u`."""
    is_small = jnp.abs(u) < _SMALL
    large = jnp.where(is_small, 1, u)
    series = _series(1 / np.arange(1, _TERMS + 1), -jnp.where(is_small, u, 0))
    return jnp.where(is_small, series, jnp.log1p(jnp.where(large < -1, -2 - large, large)) / large)


def _expm1_ratio(v: Array) -> Array:
    """`(exp(v) - 1) / v`."""
    is_small = jnp.abs(v) < _SMALL
    large = jnp.where(is_small, 1, v)
    series = _series(1 / np.arange(1.0, _TERMS + 1).cumprod(), jnp.where(is_small, v, 0))
    return jnp.where(is_small, series, jnp.expm1(large) / large)


class BoxCox(Transform):
    """From the model's scale, `x = (y**power - 1) / power`, to the data's, `y`.

    At a power of 0, `x` is the log of `y`. Below `x = -1 / power` the transform goes on by
    symmetry, to negative `y` (Bickel and Doksum, 1981). So the density is proper, and every draw
    has a value.

    Args:
        power: At least 0. It may be latent, and broadcasts as any transform's parameters do.
    """

    def __init__(self, power: Data) -> None:
        self.power = as_parameter("power", power)
        if is_concrete(self.power):
            values = np.asarray(self.power, float)
            if not np.all((values >= 0) & (values < np.inf)):
                raise ValueError(
                    f"`power` of BoxCox must be finite and at least 0, but got {power}. Under a "
                    "negative one, some draws would be infinite. Use 0, which is the log."
                )

    @property
    def codomain(self) -> constraints.Constraint:
        is_log = is_concrete(self.power) and not np.any(np.asarray(self.power))
        return constraints.positive if is_log else constraints.real

    @property
    def sign(self) -> int:
        return 1

    def __call__(self, x: ArrayLike) -> Array:
        u = self.power * (x := as_floats(x))
        return jnp.sign(1 + u) * jnp.exp(x * _log1p_ratio(u))

    def _inverse(self, y: ArrayLike) -> Array:
        y = as_floats(y)
        log_size = jnp.log(jnp.where(y == 0, 1, jnp.abs(y)))
        v = self.power * log_size
        mirrored = -(1 + jnp.where(y == 0, 0, jnp.exp(v))) / jnp.where(y > 0, 1, self.power)
        return jnp.where(y > 0, log_size * _expm1_ratio(v), mirrored)

    def log_abs_det_jacobian(self, x: ArrayLike, y: ArrayLike, intermediates: None = None) -> Array:
        size = jnp.abs(as_floats(y))
        return (1 - self.power) * jnp.log(jnp.where((size == 0) & (self.power == 1), 1, size))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.power,), (("power",), {})

    def eq(self, other: object, static: bool = False) -> ArrayLike:
        if not isinstance(other, BoxCox):
            return False
        return self.power is other.power if static else jnp.array_equal(self.power, other.power)
