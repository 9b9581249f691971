"""Finds an event's layout by tracing its network and head, and checks that they fit."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array, PyTree
from numpy.typing import DTypeLike
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from .._util.arrays import Shape, default_float
from .._util.compat import active_handlers, trace_dependence
from .._util.inputs import UnreadInput, require_takers
from .._util.packing import Packed, Skeleton
from .._util.supports import has_any_mass, integers, members_of
from ..heads._adapter import as_head, reads_covariates, with_covariates
from ..heads._interface import AbstractHead, Greedy, Position, name_of, squeeze_single_output
from ..networks._adapter import as_network
from ..networks._interface import Network
from .layout import Layout


@dataclass(frozen=True)
class Shapes:
    """The shapes that the user gave, and the token of the parts' code."""

    event: Shape
    prefix: Shape | None
    covariates: ShapeDtypeStruct | None
    context: ShapeDtypeStruct | None
    token: object | None
    network_reads_covariates: bool = True


def probe(network: Packed, head: Packed, shapes: Shapes) -> Layout:
    """Traces once for each structure: new numbers reuse the answer."""

    def of_one_event(part: Packed) -> Packed:
        return part.with_arrays(
            [
                ShapeDtypeStruct(np.shape(a)[np.ndim(a) - rank :], jax.typeof(a).dtype)
                for a, rank in zip(part.arrays, part.ranks)
            ]
        )

    return _probe.eval_shape(of_one_event(network), of_one_event(head), shapes)


@partial(jax.jit, static_argnums=2)
def _probe(packed_network: Packed, packed_head: Packed, shapes: Shapes) -> Layout:
    network, head = packed_network.value, packed_head.value
    for name, part in {"network": network, "head": head}.items():
        if not callable(part) or (isinstance(part, type) and issubclass(part, eqx.Module)):
            raise TypeError(
                f"`{name}` must be a function or a callable instance: got {part!r:.80}."
            )
    if not reads_covariates(head := as_head(head)):
        return _find_layout(network, head, shapes)
    if shapes.covariates is None:
        raise ValueError(f"The head {name_of(head)} asks for `covariates=`, but there are none.")
    try:
        return _find_layout(network, head, shapes)
    except UnreadInput as error:
        if error.name != "covariates":
            raise
    return _find_layout(network, head, replace(shapes, network_reads_covariates=False))


def _find_layout(network: Network, head: AbstractHead, shapes: Shapes) -> Layout:
    with _NoSampleSites():
        if (count := head.num_params) is None:
            return _search(network, head, shapes)
        step, _ = _describe_head(head, ShapeDtypeStruct((count,), default_float()), shapes)
        outputs = _network_outputs(network, shapes, step["step_shape"], step["dtype"])
        return _layout(head, outputs, shapes, step["step_shape"])


def _search(network: Network, head: AbstractHead, shapes: Shapes) -> Layout:
    """Tries each shape and dtype of a step, since a plain function does not declare them."""
    failures = []
    for rank in range(len(shapes.event)):
        step_shape = shapes.event[len(shapes.event) - rank :]
        for dtype in (default_float(), jnp.result_type(int)):
            stage = 0
            try:
                outputs = _network_outputs(network, shapes, step_shape, dtype)
                stage = 1
                layout = _layout(head, outputs, shapes, step_shape)
                if layout.dtype == dtype:
                    return layout
                stage = 2
                outputs = _network_outputs(network, shapes, step_shape, layout.dtype)
                return _layout(head, outputs, shapes, step_shape)
            except Exception as error:
                failures.append((stage, error))
    # The caller mends an input that is unread, so that comes before a shape that was a bad guess.
    raise max(failures, key=lambda own: (own[0], isinstance(own[1], UnreadInput)))[1]


class _NoSampleSites(Messenger):
    """NumPyro has one stack of handlers for all threads, and each must be on top when it ends.

    So this one goes at the bottom, and ignores the sites of other threads.
    """

    def __enter__(self) -> None:
        self.thread = threading.current_thread()
        active_handlers().insert(0, self)

    def __exit__(self, *exception: object) -> None:
        active_handlers().remove(self)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "param") and threading.current_thread() is self.thread:
            raise ValueError(
                f"The network or the head calls `numpyro.{msg['type']}('{msg['name']}')`, which "
                "inference cannot see there. Call it in the model, and close over its value."
            )


def _count_rows(shapes: Shapes, step_shape: Shape) -> int:
    split = len(shapes.event) - len(step_shape)
    if split < 1 or shapes.event[split:] != step_shape:
        raise ValueError(
            f"`event_shape` must be the positions' shape and then the head's event shape "
            f"{step_shape}, as in {(100, *step_shape)}, but got {shapes.event}."
        )
    steps, before = math.prod(shapes.event[:split]), 0
    if shapes.prefix is not None:
        split = len(shapes.prefix) - len(step_shape)
        if split < 1 or shapes.prefix[split:] != step_shape:
            expected = ", ".join(map(str, ("...", "n", *step_shape)))
            raise ValueError(f"`prefix` must have shape ({expected}), but has {shapes.prefix}.")
        before = shapes.prefix[split - 1]
    if shapes.covariates is not None and shapes.covariates.shape[-2:-1] != (before + steps,):
        raise ValueError(
            f"`covariates` must have shape (..., {before + steps}, C): a row for each of the "
            f"{before} prefix values and the {steps} positions. It has {shapes.covariates.shape}."
        )
    return before + steps


def _network_outputs(
    network: Network, shapes: Shapes, step_shape: Shape, dtype: DTypeLike
) -> PyTree:
    """The shapes of one row of outputs."""
    rows = max(_count_rows(shapes, step_shape), 1)
    x, inputs = ShapeDtypeStruct((rows, *step_shape), dtype), {}
    if shapes.covariates is not None and shapes.network_reads_covariates:
        inputs["covariates"] = shapes.covariates.update(shape=(rows, shapes.covariates.shape[-1]))
    if shapes.context is not None:
        inputs["context"] = shapes.context.update(shape=shapes.context.shape[-1:])
    if as_network(network).traits.reads_positions:
        inputs["positions"] = ShapeDtypeStruct((rows,), jnp.result_type(int))
    require_takers(inputs, network)
    try:
        outputs, (_, used) = trace_dependence(lambda x, inputs: network(x, **inputs), x, inputs)
    except Exception as error:
        passed = "".join(f", `{name}=` of shape {value.shape}" for name, value in inputs.items())
        error.add_note(f"The network was passed one event: {x.dtype} of shape {x.shape}{passed}.")
        if "covariates" in inputs:
            error.add_note(
                "If the covariates are for the head alone, drop the network's `**kwargs`."
            )
        raise
    for name in inputs.keys() - {"positions"}:
        if not used[name]:
            raise UnreadInput(
                f"The network ignores `{name}`. Use it there, or do not pass it.", name
            )
    found = [leaf.shape for leaf in jax.tree.leaves(outputs)]
    if not found or any(shape[:1] != (rows,) for shape in found):
        raise ValueError(
            f"The network must return one row for each of its {rows} input rows (prefix "
            f"included), but for an input of shape {x.shape} its outputs have shapes {found}."
        )
    return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), outputs)


def _dtype_of_support(step: Distribution) -> np.dtype:
    return jnp.result_type(int) if step.support.is_discrete else default_float()


def _describe_head(
    head: AbstractHead, outputs: PyTree, shapes: Shapes
) -> tuple[dict[str, Any], Shape]:
    """The fields of `Layout` that the head decides, and its batch shape."""
    seen = []

    def build(row: PyTree, position: Position, covariates: Array | None) -> Distribution:
        own = head if covariates is None else with_covariates(head, covariates)
        seen.append(own(squeeze_single_output(row), position))
        return seen[-1]

    def draw(*args: PyTree) -> tuple[Array | None, Array | None]:
        """Without a sampler, a density shows what the head reads."""
        step = build(*args)
        try:
            return step.sample(jax.random.key(0)), None
        except NotImplementedError:
            return None, step.log_prob(jnp.zeros(step.shape(), _dtype_of_support(step)))

    def bounds(*args: PyTree) -> list[Array]:
        return jax.tree.leaves(build(*args).support)

    given = shapes.covariates if reads_covariates(head) else None
    given = given and given.update(shape=given.shape[-1:])
    args = outputs, ShapeDtypeStruct((), jnp.result_type(int)), given
    try:
        (value, _), (_, uses_position, _) = trace_dependence(draw, *args)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        sizes = jax.tree.map(lambda leaf: str(leaf.shape), outputs)
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"The head {name_of(head)} cannot read the network's outputs, which have shape "
            f"{sizes} at each step: {error}"
        ) from error
    _, (by_outputs, _, by_covariates) = trace_dependence(bounds, *args)
    step, moves = seen[-1], any(jax.tree.leaves((by_outputs, by_covariates)))
    support = step.support
    is_discrete = support.is_discrete
    members = members_of(support)
    if moves:
        support = integers if is_discrete else constraints.real
        support = constraints.independent(support, step.event_dim) if step.event_dim else support
    holds_arrays = any(map(eqx.is_array, jax.tree.leaves(support)))
    return {
        "step_shape": step.event_shape,
        "dtype": _dtype_of_support(step) if value is None else value.dtype,
        "has_sampler": value is not None,
        "noise": head.noise(step),
        "has_density": not isinstance(step, Greedy),
        "support": None if holds_arrays else Skeleton(support),
        "support_moves": moves,
        "is_discrete": is_discrete,
        "has_masses": any(map(has_any_mass, members)),
        "has_rsample": step.has_rsample and not is_discrete and value is not None,
        "uses_position": uses_position,
        "head_reads_covariates": given is not None,
        "network_reads_covariates": shapes.network_reads_covariates,
    }, step.batch_shape


def _layout(head: AbstractHead, outputs: PyTree, shapes: Shapes, step_shape: Shape) -> Layout:
    step, batch_shape = _describe_head(head, outputs, shapes)
    if batch_shape or step["step_shape"] != step_shape:
        raise ValueError(
            f"The head must give one distribution per step, with batch shape () and an event "
            f"shape that ends `event_shape` {shapes.event}. From outputs of shape "
            f"{jax.tree.map(lambda leaf: str(leaf.shape), outputs)} it gives batch shape "
            f"{batch_shape} and event shape {step['step_shape']}. For vector steps, use "
            "`.to_event(1)`; for per-series parameters, use `context=`."
        )
    positions = shapes.event[: len(shapes.event) - len(step_shape)]
    before = 0 if shapes.prefix is None else shapes.prefix[-1 - len(step_shape)]
    return Layout(position_shape=positions, prefix_size=before, outputs=Skeleton(outputs), **step)
