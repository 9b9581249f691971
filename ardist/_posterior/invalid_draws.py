"""Raises for the NaN, inf or -1 that a failure leaves in a result computed under `jit`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import constraints

from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import Trace
from .._util.arrays import Mask, per_row
from ..distribution import AutoregressiveDistribution


def failed_draws(d: AutoregressiveDistribution, draws: Array) -> Mask:
    """Which entries of draws of `d`, or of its conditionals, stand for a failure."""
    is_outside = ~per_row(d.support.base_constraint(draws), draws)
    return ~jnp.isfinite(draws) | ((draws == -1) & is_outside)


def failed_paths(d: AutoregressiveDistribution, draws: Array) -> Mask:
    """Integers hold no NaN, and -1 may be in the support. So their density is asked too."""
    failed = failed_draws(d, draws)
    if not d.is_discrete or isinstance(d, Stepwise):
        return failed
    return failed | per_row(jnp.isnan(d.step_log_probs(draws)), draws)


def failed_values(trace: Trace, name: str) -> tuple[Array, Mask]:
    """The forecast of the site `name`, from the `forecast` handler, and which entries failed."""
    site = trace[f"{name}_forecast"]
    if site["type"] == "sample":
        return site["value"], failed_paths(site["fn"], site["value"])
    value, support = site["value"], getattr(trace[name].get("fn"), "support", None)
    support = getattr(support, "base_constraint", support)
    is_count = support is constraints.nonnegative_integer
    return value, ~jnp.isfinite(value) | (is_count & (value == -1))


def refuse_failures(
    what: str,
    name: str,
    values: Array | np.ndarray,
    failed: Mask | None = None,
    *,
    counts: Mask | bool = True,
) -> np.ndarray:
    """`values` on the host, with NaN for each failure where nothing `counts`, as in a gap.

    By default, the values that are not finite have failed.
    """
    values = np.asarray(values)
    failed = ~np.isfinite(values) if failed is None else np.asarray(failed)
    if not (found := values[failed & counts]).size:
        return np.where(failed, np.nan, values) if failed.any() else values
    if np.isfinite(found[0]):
        cause = (
            f"A count was too large for {values.dtype}, or its mean was not finite. Call "
            "`numpyro.enable_x64()` first, or use priors that rule out explosive growth."
        )
    else:
        cause = (
            "At some posterior draws the recursion overflows, a parameter is invalid, a value has "
            "no density, or the `transform` cannot map a draw. Use priors that rule those out, or "
            "a `transform` that maps every value. For larger numbers, call `numpyro.enable_x64()`."
        )
    raise ValueError(
        f"The {what} of '{name}' failed at {found.size} of {values.size} entries, the first of "
        f"which is {found[0]}. {cause}"
    )
