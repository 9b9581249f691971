"""Transforms that NumPyro lacks, for the `transform=` of an `AutoregressiveDistribution`."""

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

# Near 0 the derivatives of the two ratios below lose their digits to cancellation. So within this
# radius the ratios come from their Taylor series.
_SERIES_RADIUS = 0.05
_NUM_TERMS = 12


def _power_series(coefficients: np.ndarray, x: Array) -> Array:
    """Returns the sum of `coefficients[k] * x**k`."""
    return jnp.polyval(jnp.asarray(coefficients[::-1], x.dtype), x)


def _log1p_ratio(u: Array) -> Array:
    """Returns `log|1 + u| / u`, which is 1 at `u = 0`."""
    is_small = jnp.abs(u) < _SERIES_RADIUS
    large_u = jnp.where(is_small, 1, u)
    series = _power_series(1 / np.arange(1, _NUM_TERMS + 1), -jnp.where(is_small, u, 0))
    # Below -1, `|1 + u|` is `1 + (-2 - u)`.
    closed_form = jnp.log1p(jnp.where(large_u < -1, -2 - large_u, large_u)) / large_u
    return jnp.where(is_small, series, closed_form)


def _expm1_ratio(v: Array) -> Array:
    """Returns `(exp(v) - 1) / v`, which is 1 at `v = 0`."""
    is_small = jnp.abs(v) < _SERIES_RADIUS
    large_v = jnp.where(is_small, 1, v)
    series = _power_series(1 / np.arange(1.0, _NUM_TERMS + 1).cumprod(), jnp.where(is_small, v, 0))
    return jnp.where(is_small, series, jnp.expm1(large_v) / large_v)


class BoxCox(Transform):
    """Lets a model work on the Box-Cox transform of the data.

    The model's values `x` and the data `y` are related by

        x = (y**power - 1) / power

    and by `x = log(y)` at a power of 0. As with every `transform=`, the forward direction goes from
    the model's scale to the data's: calling the transform gives `y`, and `.inv` gives `x`.

    The usual formula has no `y` for an `x` below `-1 / power`. There this transform continues by
    symmetry, to negative `y` (Bickel and Doksum, 1981). So the density is proper, and every draw
    has a value.

    Args:
        power: The exponent, which must be at least 0. It may be latent, and has a gradient at 0
            too. An array of powers broadcasts against the values, `(..., *event_shape)`.

    Examples:
        >>> box_cox = ardist.transforms.BoxCox(0.5)
        >>> print(f"{box_cox.inv(9.0):.2f}")  # (sqrt(9) - 1) / 0.5
        4.00
        >>> print(f"{box_cox(4.0):.2f}")
        9.00
    """

    def __init__(self, power: Data) -> None:
        self.power = as_parameter("power", power)
        if is_concrete(self.power):
            powers = np.asarray(self.power, float)
            if not np.all((powers >= 0) & (powers < np.inf)):
                raise ValueError(
                    f"`power` of BoxCox must be finite and at least 0, but got {power}. A negative "
                    "power would make some draws infinite. Use 0, which gives the log."
                )

    @property
    def codomain(self) -> constraints.Constraint:
        is_log = is_concrete(self.power) and not np.any(np.asarray(self.power))
        return constraints.positive if is_log else constraints.real

    @property
    def sign(self) -> int:
        return 1

    def __call__(self, x: ArrayLike) -> Array:
        # This is `sign(1 + u) * |1 + u|**(1 / power)`, in a form that holds at a power of 0.
        x = as_floats(x)
        u = self.power * x
        return jnp.sign(1 + u) * jnp.exp(x * _log1p_ratio(u))

    def _inverse(self, y: ArrayLike) -> Array:
        # This is `(sign(y) * |y|**power - 1) / power`, in a form that holds at a power of 0.
        y = as_floats(y)
        log_abs_y = jnp.log(jnp.where(y == 0, 1, jnp.abs(y)))
        v = self.power * log_abs_y
        mirrored_x = -(1 + jnp.where(y == 0, 0, jnp.exp(v))) / jnp.where(y > 0, 1, self.power)
        return jnp.where(y > 0, log_abs_y * _expm1_ratio(v), mirrored_x)

    def log_abs_det_jacobian(self, x: ArrayLike, y: ArrayLike, intermediates: None = None) -> Array:
        abs_y = jnp.abs(as_floats(y))
        # At a power of 1 the transform is a shift, so `y = 0` must give 0 and not `0 * log(0)`.
        return (1 - self.power) * jnp.log(jnp.where((abs_y == 0) & (self.power == 1), 1, abs_y))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.power,), (("power",), {})

    def eq(self, other: object, static: bool = False) -> ArrayLike:
        if not isinstance(other, BoxCox):
            return False
        return self.power is other.power if static else jnp.array_equal(self.power, other.power)
