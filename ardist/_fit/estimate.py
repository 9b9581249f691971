"""Finds the maximum-likelihood estimate of a statistical model, in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from .._util.arrays import Shape, default_float, is_concrete
from .._util.compiling import quick_jit
from .._util.float64 import as_float64_tree
from .._util.moments import NUM_ATTEMPTS, Moments
from .._util.parameters import hints_of
from .._util.sharding import with_layout
from .._util.weights import modules_of
from ..distribution import layout_of
from .history import History, Weights
from .identification import restore_unidentified
from .losses import Dataset, weighted
from .minimise import Problem, Result, Vector
from .starts import starting_values
from .task import DEFAULT_BATCH_SIZE, Outcome, Task, changed_weights, in_batches
from .unconstrained import all_weights, is_bounded, unconstrained, with_free_weights

# A later start replaces an earlier one, such as the user's, only if it gains this many nats.
_MARGIN = 1e-3
# A user's optimiser has stalled if a Newton step is expected to gain this many nats.
_LARGEST_EXPECTED_GAIN = 1.0


class _OutOfEpochs(Exception):
    """Interrupts the minimiser when `max_epochs` is reached."""


def _summed_to(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Sums `values` over the axes along which `shape` would be broadcast."""
    values = values.sum(tuple(range(values.ndim - len(shape))))
    return values.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def _averaged_to(values: np.ndarray | float, shape: Shape) -> np.ndarray:
    """Averages `values` over the axes along which `shape` would be broadcast."""
    values = np.broadcast_to(values, np.broadcast_shapes(np.shape(values), shape))
    return _summed_to(values, shape) * (math.prod(shape) / max(values.size, 1))


@partial(quick_jit, static_argnums=(3,))
def _losses_and_gradient(
    free_weights: Weights, data: Dataset, batch: int, by_event: bool
) -> tuple[Array, Weights]:
    """Returns a mini-batch's loss, for each event if `by_event`, and the gradient of the sum."""

    def total_loss(free_weights: Weights, data: Dataset) -> tuple[Array, Array]:
        if by_event:
            log_probs = with_free_weights(data.d, free_weights).log_prob(data.values)
            losses = -weighted(log_probs, data.event_weights)
        else:
            loss = data.loss(
                free_weights, jnp.full(data.batch_size, batch), jax.random.key(0), False
            )
            losses = loss * (math.prod(data.shape) * data.num_steps / data.num_batches)
        return losses.sum(), losses

    gradient, losses = with_layout(
        PartitionSpec(), jax.grad(total_loss, has_aux=True), free_weights, data
    )
    return losses, gradient


class Estimation:
    """The likelihood as a `Problem` in one flat vector of free weights. Use it under `enable_x64`.

    Attributes:
        shapes: The shape of each free weight, in the order in which the vector holds them.
        start: The user's starting point.
        weights: All the weights of the distribution, with their starting values.
        panel_shape: The broadcast batch shape of the free weights. Each entry is one series.
        by_event: Whether the loss is kept apart for each series, rather than only summed.
        data: The training data.
        device_data: The same data as JAX arrays, so that they are transferred only once.
        problem: The function to minimise.
    """

    def __init__(self, data: Dataset, free_weights: Weights) -> None:
        self.shapes = {name: np.shape(array) for name, array in free_weights.items()}
        self.start = self.flat(free_weights)
        self.weights = all_weights(data.d)
        batch_shapes = dict(zip(self.weights, data.weight_batch_shapes))
        self.panel_shape = np.broadcast_shapes(*(batch_shapes[name] for name in free_weights))
        num_series = math.prod(self.panel_shape)
        is_one_batch = data.num_batches == 1 and type(data) is Dataset and data.skipped is None
        self.by_event = num_series > 1 and is_one_batch and is_concrete(data)
        self.data = data
        self.device_data = jax.tree.map(jnp.asarray, data)

        per_series = [np.zeros((num_series, 0), int)]
        shared = [np.zeros((1, 0), int)]
        for name, indices in self.named(np.arange(len(self.start))).items():
            if math.prod(batch_shapes[name]) == num_series:
                per_series.append(np.reshape(indices, (num_series, -1)))
            else:
                shared.append(np.reshape(indices, (1, -1)))
        blocks = [block for block in map(np.hstack, (per_series, shared)) if block.size]
        masks = {name: is_bounded(data.d, name, shape) for name, shape in self.shapes.items()}
        self.problem = Problem(self._evaluate, blocks, self.flat(masks).astype(bool))

    def flat(self, weights: Mapping[str, Array | np.ndarray]) -> Vector:
        """Concatenates named weights into one vector."""
        return np.concatenate([np.asarray(weights[name], float).ravel() for name in self.shapes])

    def named(self, vector: Vector) -> Weights:
        """Splits a vector into named weights, which inverts `flat`."""
        pieces = np.split(vector, np.cumsum([math.prod(s) for s in self.shapes.values()])[:-1])
        return {name: x.reshape(shape) for (name, shape), x in zip(self.shapes.items(), pieces)}  # type: ignore[misc]

    def _evaluate(self, point: Vector) -> tuple[np.ndarray, Vector]:
        free_weights = self.named(point)
        batches = range(self.data.num_batches)
        by_batch = [
            _losses_and_gradient(free_weights, self.device_data, batch, self.by_event)
            for batch in batches
        ]
        losses = np.sum([np.asarray(losses) for losses, _ in by_batch], 0)
        if self.by_event:
            losses = _summed_to(losses, self.panel_shape)
        return losses.ravel(), np.sum([self.flat(gradient) for _, gradient in by_batch], 0)

    def _guesses(self) -> list[Vector]:
        """Returns the starting points that the parts declare, in the units of the data."""
        d = self.data.d
        if layout_of(d).has_masses:
            return []
        values = self.data.on_the_models_scale()
        if values is None:
            return []
        moments = Moments.of(values)
        points = []
        for attempt in range(NUM_ATTEMPTS):
            declared = starting_values({"network": d.network, "head": d.head}, moments, attempt)
            guess = {
                name: _averaged_to(value, np.shape(self.weights[name].value))
                for name, value in declared.items()
                if name in self.shapes
            }
            points.append(self.flat(self.named(self.start) | unconstrained(d, guess)))
        return points

    def _starts(self) -> list[Vector]:
        """Returns the distinct starting points that have a finite loss, the user's first.

        The user's start is dropped if it is over one nat per value worse than the best, as happens
        when it is in the wrong units.
        """
        distinct_points = {point.tobytes(): point for point in [self.start, *self._guesses()]}
        points = list(distinct_points.values())
        losses = np.array([self.problem.losses(point).sum() for point in points])
        if not np.isfinite(losses).any():
            raise ValueError(
                "The likelihood of `data` is 0 or NaN at the start, so `fit` cannot improve it. "
                "Start a recursion inside its stationary region, and a scale near the data's."
            )
        is_usable = np.isfinite(losses)
        num_values = math.prod(self.data.shape) * self.data.num_steps
        is_usable[0] &= losses[0] <= losses.min() + num_values
        return list(compress(points, is_usable))

    def run(self, history: History, max_epochs: int | None) -> Result | None:
        """Returns the best minimum over the starts, or None if `max_epochs` came before any."""
        problem = self.problem
        num_events = math.prod(self.data.shape)
        best = None

        def on_step(point: Vector, loss: float) -> None:
            history.record(self.named(point), loss / num_events)
            if len(history) == max_epochs:
                raise _OutOfEpochs

        with suppress(_OutOfEpochs), np.errstate(over="ignore", invalid="ignore"):
            for point in self._starts():
                if point is self.start:  # The user's scales may be in the wrong units.
                    initial = Result(point, problem.losses(point), has_converged=False)
                    point = problem.coordinate_search(initial).point
                best = self._better(best, problem.minimise(point, on_step))
            assert best is not None
            if len(problem.blocks[0]) > 1 or not best.has_converged:
                best = problem.minimise(best.point, on_step)
        return best

    def fits_exactly(self, result: Result, eps: float) -> bool:
        """Returns True if the likelihood depends on the data's last digits, and so is unbounded."""
        values = self.data.values
        if not is_concrete(self.data) or layout_of(self.data.d).has_masses:
            return False
        sizes = np.abs(np.asarray(values, float))
        rounding = max(eps, 1e-14) * sizes + 1e-40
        jitter = np.random.default_rng(0).uniform(size=values.shape) * rounding
        perturbed = copy.copy(self)
        perturbed.device_data = replace(self.device_data, values=values + jitter)
        changes = perturbed._evaluate(result.point)[0] - result.losses
        return not np.abs(changes).max() < 1 + self.data.num_steps / 100

    def with_unidentified_at_start(self, free_weights: Weights, eps: float) -> Weights:
        """Returns `free_weights` with the unidentified ones back at their starting values.

        Where parameters trade off, a covariate's coefficient is restored and an intercept makes up
        for it.
        """
        parts = {"network": self.data.d.network, "head": self.data.d.head}
        covariate_coefs = {
            f"{name}.{field}"
            for name, part in modules_of(parts)
            for field, axes in hints_of(part).axes.items()
            if "covariates" in axes
        }
        priority = {
            weight: np.full(shape, weight in covariate_coefs)
            for weight, shape in self.shapes.items()
        }
        point = self.flat(free_weights)
        best = Result(point, self.problem.losses(point), has_converged=True)
        with np.errstate(all="ignore"):
            best = restore_unidentified(self.problem, best, self.start, self.flat(priority), eps)
        return self.named(best.point)

    def _better(self, best: Result | None, candidate: Result) -> Result:
        """Returns the better of two results. Independent series each keep their better one."""
        if best is None:
            return candidate
        if len(self.problem.blocks) == 1 and self.by_event:
            return self.problem.merged(best, candidate, self.problem.blocks[0], _MARGIN)
        return candidate if candidate.losses.sum() < best.losses.sum() - _MARGIN else best


def estimate(task: Task) -> Outcome:
    """Fits a statistical model in float64, from the user's start and from its parts' starts."""
    eps = float(np.finfo(default_float()).eps)
    with jax.enable_x64():
        task = task.in_float64()
        free_start = unconstrained(task.data.d, task.start)
        # Here mini-batches only save memory. Windows may need that, as each holds its prefix.
        batch_size = math.inf if task.window is None else DEFAULT_BATCH_SIZE
        training, held_out = task.datasets(batch_size, shifts_windows=False)
        with task.new_history(held_out) as history:
            _find_maximum(training, free_start, task.max_epochs, history, eps)
        return Outcome.of(history, training, free_start)


def _find_maximum(
    data: Dataset, free_start: Weights, max_epochs: int | None, history: History, eps: float
) -> None:
    """Maximises the likelihood, and stores the best weights in `history`.

    With a validation set, the best weights are those with the lowest validation loss along the way.
    `eps` is the relative precision in which the data were read.
    """
    estimation = Estimation(data, free_start)
    result = estimation.run(history, max_epochs)
    if result is None or not result.has_converged or estimation.fits_exactly(result, eps):
        if max_epochs is not None:
            return history.warn(f"The fit has not converged within `max_epochs`={max_epochs}")
        if history.validate is None:
            raise RuntimeError(
                f"The fit did not converge in {len(history)} steps. The likelihood may have no "
                "maximum, as when the model fits some values exactly and a scale shrinks to 0. "
                "Look for a constant series, use fewer parameters, or fix some with `trainable=`."
            )
    assert result is not None
    if len(history) != max_epochs:
        history.record(estimation.named(result.point), result.losses.sum() / math.prod(data.shape))
    if history.validate is None:
        history.best = estimation.named(result.point)
    if history.best is not None:
        history.best = estimation.with_unidentified_at_start(history.best, eps)


def at_a_maximum(task: Task, weights: Weights) -> Weights:
    """Returns the `weights` that a user's optimiser found, with unidentified ones at their start.

    Raises unless the weights are a maximum, since an optimiser may stall if the units are wrong.
    """
    eps = float(np.finfo(default_float()).eps)
    with jax.enable_x64():
        task = task.in_float64()
        data = in_batches(task.data, task.batch_size or DEFAULT_BATCH_SIZE, task.window)
        free_start = unconstrained(data.d, task.start)
        estimation = Estimation(data, free_start)
        free_weights = unconstrained(data.d, task.start | as_float64_tree(weights))
        expected_gain = estimation.problem.expected_gain(estimation.flat(free_weights))
        free_weights = estimation.with_unidentified_at_start(free_weights, eps)
        best = changed_weights(data, free_weights, free_start)
    if not expected_gain < _LARGEST_EXPECTED_GAIN:
        raise RuntimeError(
            f"`optimizer` stopped about {expected_gain:.3g} nats short of the maximum likelihood. "
            "Leave it out: the default works in any units. Or set `max_epochs`, to accept where it "
            "stops."
        )
    return best
