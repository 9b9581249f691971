"""The maximum-likelihood estimate of a statistical model."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from .._util.arrays import Shape, default_float, is_concrete
from .._util.compiling import quick_jit
from .._util.float64 import widened
from .._util.moments import NUM_ATTEMPTS, Moments
from .._util.parameters import hints_of
from .._util.sharding import with_layout
from .._util.weights import modules_of
from ..distribution import layout_of
from .history import History, Weights
from .identification import restored
from .losses import Dataset, weighted
from .minimise import Problem, Result, Vector
from .starts import starting_values
from .task import DEFAULT_BATCH_SIZE, Outcome, Task, in_batches, moved_weights
from .unconstrained import all_weights, is_bounded, unconstrained, with_free_weights

# In nats: a later start replaces an earlier one, such as the user's, only if it gains so much.
_MARGIN = 1e-3
# In nats: a user's optimiser has stalled if a Newton step is expected to gain so much.
_LARGEST_EXPECTED_GAIN = 1.0


class _OutOfEpochs(Exception):
    pass


def _summed_to(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Undoes broadcasting."""
    values = values.sum(tuple(range(values.ndim - len(shape))))
    return values.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def _averaged_to(values: np.ndarray | float, shape: Shape) -> np.ndarray:
    values = np.broadcast_to(values, np.broadcast_shapes(np.shape(values), shape))
    return _summed_to(values, shape) * (math.prod(shape) / max(values.size, 1))


@partial(quick_jit, static_argnums=(3,))
def _losses(free: Weights, data: Dataset, batch: int, by_event: bool) -> tuple[Array, Weights]:
    """The losses of one mini-batch, and the gradient of their sum."""

    def total(free: Weights, data: Dataset) -> tuple[Array, Array]:
        if by_event:
            log_probs = with_free_weights(data.d, free).log_prob(data.values)
            losses = -weighted(log_probs, data.event_weights)
        else:
            loss = data.loss(free, jnp.full(data.batch_size, batch), jax.random.key(0), False)
            losses = loss * (math.prod(data.shape) * data.steps / data.batches)
        return losses.sum(), losses

    gradient, losses = with_layout(PartitionSpec(), jax.grad(total, has_aux=True), free, data)
    return losses, gradient


class Estimation:
    """The weights in `free` as one vector. Call it under `jax.enable_x64`."""

    def __init__(self, data: Dataset, free: Weights) -> None:
        self.shapes = {name: np.shape(array) for name, array in free.items()}
        self.start, self.weights = self.flat(free), all_weights(data.d)
        batches = dict(zip(self.weights, data.weight_batch_shapes))
        self.panel = np.broadcast_shapes(*(batches[name] for name in free))
        series = math.prod(self.panel)
        is_plain = data.batches == 1 and type(data) is Dataset and data.skipped is None
        self.by_event = series > 1 and is_plain and is_concrete(data)
        self.data, self.on_device = data, jax.tree.map(jnp.asarray, data)
        per_series, shared = [np.zeros((series, 0), int)], [np.zeros((1, 0), int)]
        for name, index in self.named(np.arange(len(self.start))).items():
            group = per_series if math.prod(batches[name]) == series else shared
            group.append(np.reshape(index, (len(group[0]), -1)))
        blocks = [block for block in map(np.hstack, (per_series, shared)) if block.size]
        bounded = {k: is_bounded(data.d, k, shape) for k, shape in self.shapes.items()}
        self.problem = Problem(self._evaluate, blocks, self.flat(bounded).astype(bool))

    def flat(self, weights: Mapping[str, Array | np.ndarray]) -> Vector:
        return np.concatenate([np.asarray(weights[name], float).ravel() for name in self.shapes])

    def named(self, vector: Vector) -> Weights:
        pieces = np.split(vector, np.cumsum([math.prod(s) for s in self.shapes.values()])[:-1])
        return {name: x.reshape(shape) for (name, shape), x in zip(self.shapes.items(), pieces)}  # type: ignore[misc]

    def _evaluate(self, point: Vector) -> tuple[np.ndarray, Vector]:
        free, batches = self.named(point), range(self.data.batches)
        by_batch = [_losses(free, self.on_device, batch, self.by_event) for batch in batches]
        losses = np.sum([np.asarray(losses) for losses, _ in by_batch], 0)
        losses = _summed_to(losses, self.panel) if self.by_event else losses
        return losses.ravel(), np.sum([self.flat(gradient) for _, gradient in by_batch], 0)

    def _guesses(self) -> list[Vector]:
        d = self.data.d
        if layout_of(d).has_masses or (values := self.data.on_the_models_scale()) is None:
            return []
        moments, points = Moments.of(values), []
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
        """The user's start comes first, unless it is far worse, as it is in the wrong units."""
        points = list({point.tobytes(): point for point in [self.start, *self._guesses()]}.values())
        losses = np.array([self.problem.losses(point).sum() for point in points])
        if not np.isfinite(losses).any():
            raise ValueError(
                "The likelihood of `data` is 0 or NaN at the start, so `fit` has nowhere to go "
                "from. Start a recursion inside its stationary region, and a scale near the data's."
            )
        is_kept = np.isfinite(losses)
        is_kept[0] &= losses[0] <= losses.min() + math.prod(self.data.shape) * self.data.steps
        return [point for point, kept in zip(points, is_kept) if kept]

    def run(self, history: History, epochs: int | None) -> Result | None:
        """The best of the minima. None if `epochs` ran out before the first."""
        problem, events, best = self.problem, math.prod(self.data.shape), None

        def on_step(point: Vector, loss: float) -> None:
            history.record(self.named(point), loss / events)
            if len(history) == epochs:
                raise _OutOfEpochs

        with suppress(_OutOfEpochs), np.errstate(over="ignore", invalid="ignore"):
            for point in self._starts():
                if point is self.start:  # whose scales may be anything
                    point = problem.coordinate_search(
                        Result(point, problem.losses(point), False)
                    ).point
                best = self._better(best, problem.minimise(point, on_step))
            assert best is not None
            if len(problem.blocks[0]) > 1 or not best.has_converged:
                best = problem.minimise(best.point, on_step)
        return best

    def fits_exactly(self, result: Result, eps: float) -> bool:
        """Whether the likelihood depends on the data's last digits, and so has no maximum."""
        values = self.data.values
        if not is_concrete(self.data) or layout_of(self.data.d).has_masses:
            return False
        sizes = np.abs(np.asarray(values, float))
        jitter = np.random.default_rng(0).uniform(size=values.shape) * (
            max(eps, 1e-14) * sizes + 1e-40
        )
        perturbed = copy.copy(self)
        perturbed.on_device = replace(self.on_device, values=values + jitter)
        changes = perturbed._evaluate(result.point)[0] - result.losses
        return not np.abs(changes).max() < 1 + self.data.steps / 100

    def with_unidentified_at_start(self, free: Weights, eps: float) -> Weights:
        """Where parameters trade off, a covariate's coefficient stays, and an intercept moves."""
        parts = {"network": self.data.d.network, "head": self.data.d.head}
        of_covariates = {
            f"{name}.{field}"
            for name, part in modules_of(parts)
            for field, axes in hints_of(part).axes.items()
            if "covariates" in axes
        }
        priority = {k: np.full(shape, k in of_covariates) for k, shape in self.shapes.items()}
        best = Result(point := self.flat(free), self.problem.losses(point), True)
        with np.errstate(all="ignore"):
            best = restored(self.problem, best, self.start, self.flat(priority), eps)
        return self.named(best.point)

    def _better(self, old: Result | None, new: Result) -> Result:
        """Independent series each keep their own best."""
        if old is not None and len(self.problem.blocks) == 1 and self.by_event:
            return self.problem.merged(old, new, self.problem.blocks[0], _MARGIN)
        return new if old is None or new.losses.sum() < old.losses.sum() - _MARGIN else old


def estimate(task: Task) -> Outcome:
    """Fits a statistical model in float64, from the user's start and from its parts' starts."""
    eps = float(np.finfo(default_float()).eps)
    with jax.enable_x64():
        task = task.in_float64()
        free = unconstrained(task.data.d, task.start)
        # Mini-batches only save memory here, which the prefixes of windows may need.
        batch_size = math.inf if task.window is None else DEFAULT_BATCH_SIZE
        training, held_out = task.datasets(batch_size, shifts_windows=False)
        with task.new_history(held_out) as history:
            _find_maximum(training, free, task.max_epochs, history, eps)
        return Outcome.of(history, training, free)


def _find_maximum(
    data: Dataset, free: Weights, max_epochs: int | None, history: History, eps: float
) -> None:
    """Leaves the maximum in `history`, or with a validation set, the best point on the way.

    `eps` is the relative precision in which the data were read.
    """
    estimation = Estimation(data, free)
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
    """The `weights` that a user's optimiser found, with any unidentified ones at their start.

    It raises unless they are a maximum, since the optimiser may stall in the wrong units.
    """
    eps = float(np.finfo(default_float()).eps)
    with jax.enable_x64():
        task = task.in_float64()
        data = in_batches(task.data, task.batch_size or DEFAULT_BATCH_SIZE, task.window)
        start = unconstrained(data.d, task.start)
        estimation, free = (
            Estimation(data, start),
            unconstrained(data.d, task.start | widened(weights)),
        )
        expected_gain = estimation.problem.expected_gain(estimation.flat(free))
        best = moved_weights(data, estimation.with_unidentified_at_start(free, eps), start)
    if not expected_gain < _LARGEST_EXPECTED_GAIN:
        raise RuntimeError(
            f"`optimizer` stopped about {expected_gain:.3g} nats short of the maximum likelihood. "
            "Leave it out: the default works in any units. Or set `max_epochs`, to accept where it "
            "stops."
        )
    return best
