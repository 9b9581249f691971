"""Finds an event's layout by tracing its network and head, and checks that the two fit together."""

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
    """The shapes of the user's arguments, which are the static argument of the probe.

    `token` is from `code_token`, and makes JAX trace a user's function again.
    """

    event: Shape
    prefix: Shape | None
    covariates: ShapeDtypeStruct | None
    context: ShapeDtypeStruct | None
    token: object | None
    network_reads_covariates: bool = True


def probe(network: Packed, head: Packed, shapes: Shapes) -> Layout:
    """Returns the layout of one event. JAX caches the trace, so new weights cost no second one."""

    def without_batch_axes(part: Packed) -> Packed:
        structs = [
            ShapeDtypeStruct(np.shape(array)[np.ndim(array) - rank :], jax.typeof(array).dtype)
            for array, rank in zip(part.arrays, part.ranks)
        ]
        return part.with_arrays(structs)

    return _probe.eval_shape(without_batch_axes(network), without_batch_axes(head), shapes)


@partial(jax.jit, static_argnums=2)
def _probe(packed_network: Packed, packed_head: Packed, shapes: Shapes) -> Layout:
    network, head = packed_network.value, packed_head.value
    for name, part in {"network": network, "head": head}.items():
        if not callable(part) or (isinstance(part, type) and issubclass(part, eqx.Module)):
            raise TypeError(
                f"`{name}` must be a function or a callable instance: got {part!r:.80}."
            )
    head = as_head(head)
    if not reads_covariates(head):
        return _find_layout(network, head, shapes)
    if shapes.covariates is None:
        raise ValueError(f"The head {name_of(head)} asks for `covariates=`, but there are none.")
    try:
        return _find_layout(network, head, shapes)
    except UnreadInput as error:
        if error.name != "covariates":
            raise
    # The network does not read the covariates, so they are for the head alone.
    return _find_layout(network, head, replace(shapes, network_reads_covariates=False))


def _find_layout(network: Network, head: AbstractHead, shapes: Shapes) -> Layout:
    with _NoSampleSites():
        if head.num_params is None:
            return _search_for_layout(network, head, shapes)
        # The head declares its number of outputs, so tracing it first gives a step's shape.
        head_input = ShapeDtypeStruct((head.num_params,), default_float())
        fields, _ = _describe_head(head, head_input, shapes)
        outputs = _network_outputs(network, shapes, fields["step_shape"], fields["dtype"])
        return _build_layout(head, outputs, shapes, fields["step_shape"])


def _search_for_layout(network: Network, head: AbstractHead, shapes: Shapes) -> Layout:
    """Tries each possible shape and dtype of a step, since a plain function declares neither."""
    failures = []
    for step_rank in range(len(shapes.event)):
        step_shape = shapes.event[len(shapes.event) - step_rank :]
        for dtype in (default_float(), jnp.result_type(int)):
            stages_passed = 0
            try:
                outputs = _network_outputs(network, shapes, step_shape, dtype)
                stages_passed = 1
                layout = _build_layout(head, outputs, shapes, step_shape)
                if layout.dtype == dtype:
                    return layout
                stages_passed = 2
                outputs = _network_outputs(network, shapes, step_shape, layout.dtype)
                return _build_layout(head, outputs, shapes, step_shape)
            except Exception as error:
                failures.append((stages_passed, error))

    # The attempt that got furthest has the most useful error. Among equals an `UnreadInput` wins,
    # because `_probe` can recover from it, and the other errors may come from a wrong guess.
    def usefulness(failure: tuple[int, Exception]) -> tuple[int, bool]:
        stages_passed, error = failure
        return stages_passed, isinstance(error, UnreadInput)

    raise max(failures, key=usefulness)[1]


class _NoSampleSites(Messenger):
    """A NumPyro handler that raises if the network or the head calls `sample` or `param`.

    NumPyro has one stack of handlers for all threads, and expects each handler to be on top when
    it exits. So this handler goes at the bottom of the stack, and ignores other threads' sites.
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
    """Checks the arguments' shapes against `step_shape`, and returns the number of input rows."""
    position_rank = len(shapes.event) - len(step_shape)
    if position_rank < 1 or shapes.event[position_rank:] != step_shape:
        raise ValueError(
            f"`event_shape` must be the positions' shape and then the head's event shape "
            f"{step_shape}, as in {(100, *step_shape)}, but got {shapes.event}."
        )
    steps = math.prod(shapes.event[:position_rank])
    prefix_size = 0
    if shapes.prefix is not None:
        row_axis = len(shapes.prefix) - len(step_shape) - 1
        if row_axis < 0 or shapes.prefix[row_axis + 1 :] != step_shape:
            expected = ", ".join(map(str, ("...", "n", *step_shape)))
            raise ValueError(f"`prefix` must have shape ({expected}), but has {shapes.prefix}.")
        prefix_size = shapes.prefix[row_axis]
    num_rows = prefix_size + steps
    if shapes.covariates is not None and shapes.covariates.shape[-2:-1] != (num_rows,):
        raise ValueError(
            f"`covariates` must have shape (..., {num_rows}, C): a row for each of the "
            f"{prefix_size} prefix values and the {steps} positions. It has "
            f"{shapes.covariates.shape}."
        )
    return num_rows


def _network_outputs(
    network: Network, shapes: Shapes, step_shape: Shape, dtype: DTypeLike
) -> PyTree:
    """Traces the network, and returns the shapes and dtypes of one row of its outputs."""
    num_rows = max(_count_rows(shapes, step_shape), 1)
    x = ShapeDtypeStruct((num_rows, *step_shape), dtype)
    inputs = {}
    if shapes.covariates is not None and shapes.network_reads_covariates:
        num_covariates = shapes.covariates.shape[-1]
        inputs["covariates"] = shapes.covariates.update(shape=(num_rows, num_covariates))
    if shapes.context is not None:
        inputs["context"] = shapes.context.update(shape=shapes.context.shape[-1:])
    if as_network(network).traits.reads_positions:
        inputs["positions"] = ShapeDtypeStruct((num_rows,), jnp.result_type(int))
    require_takers(inputs, network)
    try:
        outputs, (_, is_used) = trace_dependence(lambda x, inputs: network(x, **inputs), x, inputs)
    except Exception as error:
        listing = "".join(f", `{name}=` of shape {value.shape}" for name, value in inputs.items())
        error.add_note(f"The network was passed one event: {x.dtype} of shape {x.shape}{listing}.")
        if "covariates" in inputs:
            error.add_note(
                "If only the head should read the covariates, the network must not take them, "
                "by name or in `**kwargs`."
            )
        raise
    for name in inputs.keys() - {"positions"}:
        if not is_used[name]:
            message = f"The network ignores `{name}`. Use it there, or do not pass it."
            if name == "covariates":
                message += (
                    " A statistical network needs `covariate_coef`, with an entry for each "
                    f"covariate: here {inputs[name].shape[-1]}."
                )
            raise UnreadInput(message, name)
    output_shapes = [leaf.shape for leaf in jax.tree.leaves(outputs)]
    if not output_shapes or any(shape[:1] != (num_rows,) for shape in output_shapes):
        raise ValueError(
            f"The network must return one row for each of its {num_rows} input rows (prefix "
            f"included), but for an input of shape {x.shape} its outputs have shapes "
            f"{output_shapes}."
        )
    return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), outputs)


def _dtype_of_support(conditional: Distribution) -> np.dtype:
    return jnp.result_type(int) if conditional.support.is_discrete else default_float()


def _describe_head(
    head: AbstractHead, outputs: PyTree, shapes: Shapes
) -> tuple[dict[str, Any], Shape]:
    """Traces the head on one row of `outputs`.

    Returns:
        The fields of `Layout` that the head decides, and the batch shape of its distribution.
    """
    traced_conditionals = []

    def build_conditional(
        row: PyTree, position: Position, covariates: Array | None
    ) -> Distribution:
        step_head = head if covariates is None else with_covariates(head, covariates)
        conditional = step_head(squeeze_single_output(row), position)
        traced_conditionals.append(conditional)
        return conditional

    def draw_or_score(*args: PyTree) -> tuple[Array | None, Array | None]:
        """Returns a draw, or else a log density. Either shows which arguments the head reads."""
        conditional = build_conditional(*args)
        try:
            return conditional.sample(jax.random.key(0)), None
        except NotImplementedError:
            zeros = jnp.zeros(conditional.shape(), _dtype_of_support(conditional))
            return None, conditional.log_prob(zeros)

    def support_bounds(*args: PyTree) -> list[Array]:
        return jax.tree.leaves(build_conditional(*args).support)

    covariate_row = None
    if reads_covariates(head) and shapes.covariates is not None:
        covariate_row = shapes.covariates.update(shape=shapes.covariates.shape[-1:])
    args = outputs, ShapeDtypeStruct((), jnp.result_type(int)), covariate_row
    try:
        (draw, _), (_, uses_position, _) = trace_dependence(draw_or_score, *args)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        output_shapes = jax.tree.map(lambda leaf: str(leaf.shape), outputs)
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(
            f"The head {name_of(head)} cannot read the network's outputs, which have shape "
            f"{output_shapes} at each step: {error}"
        ) from error
    _, (bounds_use_outputs, _, bounds_use_covariates) = trace_dependence(support_bounds, *args)
    support_moves = any(jax.tree.leaves((bounds_use_outputs, bounds_use_covariates)))

    conditional = traced_conditionals[-1]
    support = conditional.support
    is_discrete = support.is_discrete
    member_supports = members_of(support)
    if support_moves:  # The layout then holds a fixed set that contains every step's support.
        support = integers if is_discrete else constraints.real
        if conditional.event_dim:
            support = constraints.independent(support, conditional.event_dim)
    has_array_bounds = any(map(eqx.is_array, jax.tree.leaves(support)))
    fields = {
        "step_shape": conditional.event_shape,
        "dtype": _dtype_of_support(conditional) if draw is None else draw.dtype,
        "has_sampler": draw is not None,
        "noise": head.noise(conditional),
        "has_density": not isinstance(conditional, Greedy),
        "support": None if has_array_bounds else Skeleton(support),
        "support_moves": support_moves,
        "is_discrete": is_discrete,
        "has_masses": any(map(has_any_mass, member_supports)),
        "has_rsample": conditional.has_rsample and not is_discrete and draw is not None,
        "uses_position": uses_position,
        "head_reads_covariates": covariate_row is not None,
        "network_reads_covariates": shapes.network_reads_covariates,
    }
    return fields, conditional.batch_shape


def _build_layout(head: AbstractHead, outputs: PyTree, shapes: Shapes, step_shape: Shape) -> Layout:
    """Returns the layout. Raises unless the head maps `outputs` to one step of `step_shape`."""
    fields, batch_shape = _describe_head(head, outputs, shapes)
    if batch_shape or fields["step_shape"] != step_shape:
        raise ValueError(
            f"The head must give one distribution per step, with batch shape () and an event "
            f"shape that ends `event_shape` {shapes.event}. From outputs of shape "
            f"{jax.tree.map(lambda leaf: str(leaf.shape), outputs)} it gives batch shape "
            f"{batch_shape} and event shape {fields['step_shape']}. For vector steps, use "
            "`.to_event(1)`; for per-series parameters, use `context=`."
        )
    position_shape = shapes.event[: len(shapes.event) - len(step_shape)]
    prefix_size = 0 if shapes.prefix is None else shapes.prefix[-1 - len(step_shape)]
    return Layout(
        position_shape=position_shape, prefix_size=prefix_size, outputs=Skeleton(outputs), **fields
    )
