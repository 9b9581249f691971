"""The density of a Gaussian ARMA(1, 1), whose gradient takes one pass and stores nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._core.event import Event
from .._core.fused import fuses
from ..heads import Gaussian
from ..networks import ARMA
from ..networks._lags import delay
from ..networks._lfilter import convolve, recur
from .normal import from_squares, has_scale, joint_log_density


class _Parameters(NamedTuple):
    ar: Array
    ma: Array
    intercept: Array
    scale: Array


@fuses(ARMA, Gaussian, has_scale)
def arma(event: Event[ARMA, Gaussian], x: Array) -> Float[Array, ""]:
    ar, ma, intercept = event.network.ar, event.network.ma, event.network.intercept
    # More lags make a loop too large for XLA to compile whole, and long running sums lose digits.
    is_short = event.steps * float(jnp.finfo(x.dtype).eps) <= 2**-13
    is_plain = not event.is_padded and event.covariates is None
    if not (is_plain and len(ar) <= 1 and len(ma) == 1 and is_short):

        def errors(rows: Array, first: int) -> Array:
            by_values = event.network.by_values(rows, event.inputs().get("covariates"))
            return recur(by_values - rows, -ma)[first:]

        scored = event.masked(event.over_rows(errors, x))
        return joint_log_density(scored, event.head.scale, event.count)
    given = ar.sum(), ma[0], intercept, event.head.scale
    dtype = jnp.result_type(x, *given)
    p = _Parameters(*(jnp.asarray(value, dtype) for value in given))
    return _log_density(p, event.history.astype(dtype), x.astype(dtype))


def _by_filter(p: _Parameters, prefix: Array, x: Array) -> Array:
    rows = jnp.concatenate([prefix, x])
    errors = recur(convolve(rows, p.ar[None], p.intercept) - rows, -p.ma[None])
    return joint_log_density(errors[len(prefix) :], p.scale, len(x))


_log_density = jax.custom_jvp(_by_filter)
_by_autodiff = jax.value_and_grad(_by_filter)


def _tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    filled = jax.tree.map(
        lambda value, tangent: jnp.zeros_like(value) if type(tangent) is SymbolicZero else tangent,
        primals,
        tangents,
    )
    if any(type(tangent) is not SymbolicZero for tangent in tangents[1:]):  # latent values
        return jax.jvp(_by_filter, primals, filled)
    value, gradient = _value_and_gradient(*primals)
    return value, sum(map(jnp.multiply, gradient, filled[0]), jnp.zeros_like(value))


_log_density.defjvp(_tangent, symbolic_zeros=True)


@jax.custom_batching.custom_vmap
def _in_one_pass(p: _Parameters, prefix: Array, x: Array) -> tuple[Array, _Parameters]:
    """A standardized error and its three derivatives all obey `y[t] = drive[t] - ma * y[t-1]`."""

    def step(carry: tuple, values: tuple[Array, Array]) -> tuple[tuple, None]:
        (state, sums), value, previous = carry, values[0] * unit, values[1] * unit
        drives = value - intercept - p.ar * previous, previous, state[0], 1
        state = [drive - p.ma * y for drive, y in zip(drives, state)]
        return (state, [total + state[0] * y for total, y in zip(sums, state)]), None

    unit, intercept, zeros = 1 / p.scale, p.intercept / p.scale, [jnp.zeros_like(p.scale)] * 4
    lagged = delay(jnp.concatenate([prefix, x]), 1)
    (state, _), _ = lax.scan(step, (zeros, zeros), (prefix, lagged[: len(prefix)]))
    # Unrolled, the body nears the size past which XLA runs a loop some 70 times slower.
    (_, (squares, ar, ma, level)), _ = lax.scan(step, (state, zeros), (x, lagged[len(prefix) :]))
    value = from_squares(squares, p.scale, len(x))
    return value, _Parameters(ar, ma, level * unit, (squares - len(x)) * unit)


@_in_one_pass.def_vmap
def _in_a_panel(_: int, is_batched: tuple, *arguments: tuple) -> tuple:
    """A batch would make the loop too large as well."""
    axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
    results = jax.vmap(_by_autodiff, axes)(*arguments)
    return results, jax.tree.map(lambda _: True, results)


# `custom_vmap` has no reverse mode, which a second derivative needs.
_value_and_gradient = jax.custom_jvp(lambda *arguments: _in_one_pass(*arguments))
_value_and_gradient.defjvp(lambda primals, tangents: jax.jvp(_by_autodiff, primals, tangents))
