"""Minimises a negative log-likelihood, whatever the units of its parameters.

L-BFGS runs in coordinates in which the Hessian is the identity, so that a step of 1 is one standard
error. The Hessian is measured again every few steps. All of it is NumPy, in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import optimize

Vector = Float[np.ndarray, " n"]
# The indices of parameters, with one row for each series. No row affects another row's series.
Block = Int[np.ndarray, "series size"]

_STEP, _LONG_STEP = 1e-4, 0.1  # of a finite difference, in standard errors
_COLLINEAR = 1e-11
_ROUNDS, _STEPS_PER_ROUND = 60, 25
_LARGEST_BLOCK, _MOST_SEARCHED = 2000, 200
_JUMPS = (1, -1, 2, -2, 4, -4, 8, -8, 16, -16)
# In nats. A round that gains less than the first has stalled. That counts as convergence if a
# Newton step is expected to gain less than the second.
_LEAST_GAIN, _LARGEST_EXPECTED_GAIN = 1e-5, 0.05


class Result(NamedTuple):
    point: Vector
    losses: Float[np.ndarray, " series"]
    has_converged: bool


@dataclass(frozen=True)
class Problem:
    """`evaluate` gives each series' loss, or only their sum, and the gradient of that sum."""

    evaluate: Callable[[Vector], tuple[Float[np.ndarray, " series"], Vector]]
    blocks: list[Block]
    is_bounded: Bool[np.ndarray, " n"]  # those are on a log or logit scale

    def losses(self, point: Vector) -> Float[np.ndarray, " series"]:
        return np.nan_to_num(self.evaluate(point)[0], nan=np.inf, posinf=np.inf, neginf=np.inf)

    def merged(self, old: Result, new: Result, block: Block, margin: float | Vector) -> Result:
        """`old`, with each row of `block` from `new` if it gains more than `margin` there."""
        with np.errstate(invalid="ignore"):
            gains = old.losses - new.losses
        if len(block) != len(gains):
            gains, margin = gains.sum(keepdims=True), np.min(margin)
        is_better = gains > margin
        point = old.point.copy()
        point[block] = np.where(is_better[:, None], new.point[block], old.point[block])
        return old._replace(point=point, losses=np.where(is_better, new.losses, old.losses))

    def coordinate_search(self, best: Result) -> Result:
        """Tries long jumps in each bounded parameter, whose gradient vanishes near its bounds."""
        for block in self.blocks:
            is_bounded = self.is_bounded[block[0]]  # inside the next index, it would slow mypy down
            columns = block.T[is_bounded]
            for column in columns if len(columns) <= _MOST_SEARCHED else ():
                origin = best.point[column]
                for jump in _JUMPS:
                    point = best.point.copy()
                    point[column] = origin + jump
                    tried = Result(point, self.losses(point), False)
                    best = self.merged(best, tried, block, _LEAST_GAIN)
        return best

    def whitener(self, point: Vector, gradient: Vector, block: Block) -> np.ndarray:
        """For each series, the matrix whose columns are independent steps of one standard error.

        Of exactly collinear parameters, such as an intercept and a dummy for each season, one
        stays where it is. Otherwise they would drift apart until their sum had no digits left.
        """
        own, is_bounded = point[block], self.is_bounded[block[0]]
        widths = np.where(is_bounded | (own == 0), 1, np.abs(own)) / 100
        basis = self._whiten(point, gradient, block, widths)
        if (~is_bounded).sum() < 2:
            return basis
        changes = self._changes(point, gradient, block, basis, _LONG_STEP)[:, ~is_bounded]
        is_redundant = np.zeros(widths.shape, bool)
        is_redundant[:, ~is_bounded] = _depends_on_earlier_rows(changes)
        if not is_redundant.any():
            return basis
        return self._whiten(point, gradient, block, np.where(is_redundant, 0, widths))

    def _changes(
        self, point: Vector, gradient: Vector, block: Block, basis: np.ndarray, step: float
    ) -> np.ndarray:
        """The Hessian times `basis`, by finite differences."""

        def change(column: np.ndarray) -> np.ndarray:
            moved = point.copy()
            moved[block] += step * column
            return (self.evaluate(moved)[1] - gradient)[block] / step

        return np.stack([change(column) for column in np.moveaxis(basis, -1, 0)], -1)

    def _whiten(
        self, point: Vector, gradient: Vector, block: Block, widths: np.ndarray
    ) -> np.ndarray:
        """A pass measures the Hessian along the last pass's columns.

        So a few passes resolve nearly collinear parameters, such as a coefficient and an intercept
        far from zero.
        """
        basis, is_bounded = widths[:, None, :] * np.eye(block.shape[1]), self.is_bounded[block[0]]
        for _ in range(4):
            changes = self._changes(point, gradient, block, basis, _STEP)
            hessian = basis.swapaxes(1, 2) @ np.nan_to_num(changes, nan=0, posinf=0, neginf=0)
            sizes = np.sqrt(np.abs(hessian.diagonal(0, 1, 2)))
            has_gradient = np.einsum("si,sij->sj", gradient[block], basis) != 0
            is_lost = (sizes == 0) & has_gradient & np.isfinite(changes).all(1)  # in the rounding
            sizes = np.where(sizes == 0, np.where(is_lost, 1e-4, 1), sizes)
            basis, hessian = basis / sizes[:, None], hessian / sizes[:, None] / sizes[..., None]
            basis, hessian = _within_bounds(basis, hessian, is_bounded)
            values, vectors = np.linalg.eigh((hessian + hessian.swapaxes(1, 2)) / 2)
            values = np.where(np.abs(values) < 1e-14, 1, np.maximum(np.abs(values), 1e-6))
            before = np.abs(basis).max(2)
            basis = basis @ vectors / np.sqrt(values)[:, None]
            basis = _within_bounds(basis, hessian, is_bounded)[0]
            if not is_lost.any() and (np.abs(basis).max(2) <= 30 * before).all():
                break
        return basis

    def whitened(self, point: Vector) -> tuple[Callable, Callable]:
        """The map from a step in standard errors to a step of the parameters, and its transpose."""
        gradient = self.evaluate(point)[1]
        blocks = [block for block in self.blocks if block.shape[1] <= _LARGEST_BLOCK]
        bases = [self.whitener(point, gradient, block) for block in blocks]

        def apply(subscripts: str, vector: Vector) -> Vector:
            result = vector.copy()
            for block, basis in zip(blocks, bases):
                result[block] = np.einsum(subscripts, basis, vector[block])
            return result

        return partial(apply, "sij,sj->si"), partial(apply, "sji,sj->si")

    def expected_gain(self, point: Vector) -> float:
        """What a Newton step is expected to gain, in nats, for the series that has most to gain."""
        derivative = self.whitened(point)[1](self.evaluate(point)[1])
        return max((derivative[block] ** 2).sum(1).max() / 2 for block in self.blocks)

    def _descend(
        self, start: Result, steps: int, on_step: Callable[[Vector, float], None]
    ) -> Result:
        to_parameters, to_steps = self.whitened(start.point)
        first = start.losses.sum()

        def objective(step: Vector) -> tuple[float, Vector]:
            losses, gradient = self.evaluate(start.point + to_parameters(step))
            if np.isfinite(losses.sum()) and np.isfinite(gradient).all():
                return losses.sum() - first, to_steps(gradient)
            # This loss is worse than the start's, so the line search turns back.
            return 1.0, np.zeros_like(step)

        def callback(intermediate_result: optimize.OptimizeResult) -> None:
            on_step(
                start.point + to_parameters(intermediate_result.x), first + intermediate_result.fun
            )

        options = {"maxiter": steps, "maxcor": 30, "maxls": 30, "ftol": 1e-10, "gtol": 1e-5}
        zeros = np.zeros_like(start.point)
        found = optimize.minimize(
            objective, zeros, jac=True, method="L-BFGS-B", callback=callback, options=options
        )
        point = start.point + to_parameters(found.x)
        losses = self.losses(point)
        return Result(point, losses, False) if losses.sum() < first else start

    def minimise(self, point: Vector, on_step: Callable[[Vector, float], None]) -> Result:
        """`on_step` is told each step's point and loss."""
        best = Result(point, self.losses(point), False)
        is_large = any(block.shape[1] > _MOST_SEARCHED for block in self.blocks)
        least_gain = _LEAST_GAIN * len(best.losses)
        for _ in range(_ROUNDS):
            before = best.losses.sum()
            best = self._descend(best, _STEPS_PER_ROUND * (10 if is_large else 1), on_step)
            if before - best.losses.sum() < least_gain:
                best = self.coordinate_search(best)
            if before - best.losses.sum() < least_gain:
                return best._replace(
                    has_converged=self.expected_gain(best.point) < _LARGEST_EXPECTED_GAIN
                )
        return best


def _within_bounds(
    basis: np.ndarray, hessian: np.ndarray, is_bounded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shortens each column that moves a bounded parameter by more than 1."""
    reach = np.abs(basis[:, is_bounded]).max(1, initial=1)
    return basis / reach[:, None], hessian / reach[:, None] / reach[..., None]


def _depends_on_earlier_rows(matrices: np.ndarray) -> np.ndarray:
    """False for a row of zeros, and throughout a matrix that is not finite."""
    is_finite = np.isfinite(matrices).all((1, 2), keepdims=True)
    rows = np.where(is_finite, matrices, 0)
    sizes = np.abs(rows).max(2, keepdims=True)
    left = np.linalg.qr((rows / np.where(sizes > 0, sizes, 1)).swapaxes(1, 2), "r")
    return (np.abs(left.diagonal(0, 1, 2)) < _COLLINEAR) & (sizes[..., 0] > 0)
