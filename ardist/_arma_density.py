"""The density of a Gaussian ARMA(1, 1), whose gradient takes one pass and stores nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .heads._normals import joint_log_density
from .heads._special import LOG_ROOT_2PI
from .networks import ARMA
from .networks._filters import convolve, recur
from .networks._lags import delay


class _Parameters(NamedTuple):
    ar: Array
    ma: Array
    intercept: Array
    scale: Array


def suits_one_pass(network: ARMA, steps: int, dtype: Any) -> bool:
    # More lags make a loop too large for XLA to compile whole, and long running sums lose digits.
    is_short = steps * float(jnp.finfo(dtype).eps) <= 2**-13
    return len(network.ar) <= 1 and len(network.ma) == 1 and is_short


def arma_log_density(
    network: ARMA, scale: Any, prefix: Float[Array, " n"], x: Float[Array, " steps"]
) -> Float[Array, ""]:
    given = network.ar.sum(), network.ma[0], network.intercept, scale
    dtype = jnp.result_type(x, *given)
    p = _Parameters(*(jnp.asarray(value, dtype) for value in given))
    return _log_density(p, prefix.astype(dtype), x.astype(dtype))


def _by_filter(p: _Parameters, prefix: Array, x: Array) -> Array:
    rows = jnp.concatenate([prefix, x])
    errors = recur(convolve(rows, p.ar[None], p.intercept) - rows, -p.ma[None])
    return joint_log_density(errors[len(prefix) :], p.scale, len(x))


_log_density = jax.custom_jvp(_by_filter)
_by_autodiff = jax.value_and_grad(_by_filter)


def _tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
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

    def step(carry: Any, values: tuple[Array, Array]) -> tuple[Any, None]:
        (state, sums), value, previous = carry, values[0] * unit, values[1] * unit
        drives = value - intercept - p.ar * previous, previous, state[0], 1
        state = [drive - p.ma * y for drive, y in zip(drives, state)]
        return (state, [total + state[0] * y for total, y in zip(sums, state)]), None

    unit, intercept, zeros = 1 / p.scale, p.intercept / p.scale, [jnp.zeros_like(p.scale)] * 4
    lagged = delay(jnp.concatenate([prefix, x]), 1)
    (state, _), _ = lax.scan(step, (zeros, zeros), (prefix, lagged[: len(prefix)]))
    # Unrolled, the body nears the size past which XLA runs a loop some 70 times slower.
    (_, (squares, ar, ma, level)), _ = lax.scan(step, (state, zeros), (x, lagged[len(prefix) :]))
    value = -0.5 * squares - len(x) * (jnp.log(p.scale) + LOG_ROOT_2PI)
    return value, _Parameters(ar, ma, level * unit, (squares - len(x)) * unit)


@_in_one_pass.def_vmap
def _in_a_panel(_: int, is_batched: Any, *arguments: Any) -> tuple[Any, Any]:
    """A batch would make the loop too large as well."""
    axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
    results = jax.vmap(_by_autodiff, axes)(*arguments)
    return results, jax.tree.map(lambda _: True, results)


# `custom_vmap` has no reverse mode, which a second derivative needs.
_value_and_gradient = jax.custom_jvp(lambda *arguments: _in_one_pass(*arguments))
_value_and_gradient.defjvp(lambda primals, tangents: jax.jvp(_by_autodiff, primals, tangents))
