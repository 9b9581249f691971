"""Checks `observed=`, and whether a network can start from its prefix."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._base.arrays import is_concrete
from .._base.containers import Data, as_array, as_flags
from ..heads._interface import AbstractHead, name_of
from ..networks._interface import AbstractNetwork
from .batching import Events
from .event import Event
from .series import Layout


def as_observed(
    observed: Data, layout: Layout, network: AbstractNetwork, head: AbstractHead
) -> Bool[Array, "..."]:
    """One flag for each entry of the events."""
    if network.traits.gaps is None and not network.traits.reads_positions:
        raise NotImplementedError(
            f"The network {name_of(network)} cannot integrate gaps out, so it refuses `observed=`. "
            "Make the gaps latent with `ardist.observe`, or use one of `ardist.filters` or "
            "`networks.AnyOrder`."
        )
    if not (network.traits.reads_positions or network.is_exact_under(head)):
        raise NotImplementedError(
            f"{name_of(network)} is not exact under the head {name_of(head)}, so it refuses "
            "`observed=`. Use the filter itself under its own `head`, or `ardist.observe`."
        )
    flags, shape = as_flags("observed", observed), layout.event_shape
    if flags.shape[-len(shape) :] != shape:
        if flags.shape[-len(layout.position_shape) :] != layout.position_shape:
            raise ValueError(
                f"`observed` must end in the event shape {shape} or in the positions' shape "
                f"{layout.position_shape}, but has shape {flags.shape}."
            )
        numpy = np if is_concrete(flags) else jnp
        by_entry = numpy.asarray(flags).reshape(flags.shape + (1,) * len(layout.step_shape))
        flags = as_array("observed", numpy.broadcast_to(by_entry, flags.shape + layout.step_shape))
    refuse_partial_steps("observed", flags, layout, network)
    return flags


def refuse_partial_steps(
    name: str, flags: Array | np.ndarray, layout: Layout, network: AbstractNetwork
) -> None:
    if network.traits.gaps != "entries" and is_concrete(flags):
        flags, axes = np.asarray(flags), layout.step_axes
        if count := (flags.any(axes) & ~flags.all(axes)).sum():
            raise NotImplementedError(
                f"`{name}` has {count} step(s) that are partly missing, but {name_of(network)} "
                "takes only whole steps as gaps. Mark all of each such step as missing."
            )


def check_start(events: Events) -> None:
    """Under `jit` nothing is raised, and the network gives its steps no density."""
    if not is_concrete(events, jnp.zeros(1)) or events.layout.steps == 0:
        return
    if not (can_start := np.asarray(events.map(Event.can_start))).all():
        index = tuple(np.argwhere(~can_start)[0].tolist())
        raise ValueError(events.event(index).why_not() + (f" (Series {index}.)" if index else ""))
