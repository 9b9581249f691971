"""Minimises a negative log-likelihood, whatever the units of its parameters.

L-BFGS runs in *whitened* coordinates, in which the Hessian is the identity, so that a step of 1 is
one standard error. The Hessian is measured again by finite differences after each round of a few
steps. Everything here is NumPy, in float64.

The parameters form one or two *blocks*: those that each series has for itself, and those that all
the series share. One evaluation of the loss can try a change in every series at once.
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
# The indices of a block's parameters in a `Vector`, with one row for each series, or a single row
# for the shared parameters. The parameters in one row do not affect the series of another row.
Block = Int[np.ndarray, "series size"]
# For each row of a block, a matrix whose columns are steps of that row's parameters.
Basis = Float[np.ndarray, "series size size"]
LinearMap = Callable[[Vector], Vector]

# The steps of finite differences, in standard errors.
_DIFFERENCE_STEP = 1e-4
_LONG_DIFFERENCE_STEP = 0.1
_COLLINEARITY_TOLERANCE = 1e-11
_MAX_ROUNDS = 60
_STEPS_PER_ROUND = 25
_LARGEST_WHITENED_BLOCK = 2000
_MAX_PARAMETERS_SEARCHED = 200
_JUMPS = (1, -1, 2, -2, 4, -4, 8, -8, 16, -16)
# A round that gains fewer nats than `_LEAST_GAIN` has stalled. A stall counts as convergence if a
# Newton step is expected to gain fewer nats than `_LARGEST_EXPECTED_GAIN`.
_LEAST_GAIN = 1e-5
_LARGEST_EXPECTED_GAIN = 0.05


class Result(NamedTuple):
    point: Vector
    losses: Float[np.ndarray, " series"]
    has_converged: bool


@dataclass(frozen=True)
class Problem:
    """A function to minimise, and the structure of its parameters.

    Attributes:
        evaluate: Maps a point to each series' loss, or only their sum, and the gradient of the sum.
        blocks: The block of the per-series parameters, and then that of the shared ones. An empty
            block is left out.
        is_bounded: A mask of the parameters that are on a log or a logit scale.
    """

    evaluate: Callable[[Vector], tuple[Float[np.ndarray, " series"], Vector]]
    blocks: list[Block]
    is_bounded: Bool[np.ndarray, " n"]

    def losses(self, point: Vector) -> Float[np.ndarray, " series"]:
        """Returns the losses at `point`, with inf for any that is not finite."""
        return np.nan_to_num(self.evaluate(point)[0], nan=np.inf, posinf=np.inf, neginf=np.inf)

    def merged(
        self, current: Result, candidate: Result, block: Block, margin: float | Vector
    ) -> Result:
        """Returns `current`, with each row of `block` in which `candidate` gains over `margin`."""
        with np.errstate(invalid="ignore"):
            gains = current.losses - candidate.losses
        if len(block) != len(gains):
            gains = gains.sum(keepdims=True)
            margin = np.min(margin)
        is_better = gains > margin
        point = current.point.copy()
        point[block] = np.where(is_better[:, None], candidate.point[block], current.point[block])
        return current._replace(
            point=point, losses=np.where(is_better, candidate.losses, current.losses)
        )

    def coordinate_search(self, best: Result) -> Result:
        """Tries long jumps in each bounded parameter, since gradients vanish near a bound."""
        for block in self.blocks:
            # Nesting these two indices would slow mypy down.
            is_bounded = self.is_bounded[block[0]]
            columns = block.T[is_bounded]
            if len(columns) > _MAX_PARAMETERS_SEARCHED:
                continue
            for column in columns:
                origin = best.point[column]
                for jump in _JUMPS:
                    point = best.point.copy()
                    point[column] = origin + jump
                    candidate = Result(point, self.losses(point), False)
                    best = self.merged(best, candidate, block, _LEAST_GAIN)
        return best

    def whitener(self, point: Vector, gradient: Vector, block: Block) -> Basis:
        """Returns each series' matrix whose columns are independent steps of one standard error.

        Where parameters are exactly collinear, such as an intercept and a dummy for each season,
        one of them is held in place. Otherwise they would drift apart until their sum had no digits
        left.
        """
        parameters = point[block]
        is_bounded = self.is_bounded[block[0]]
        widths = np.where(is_bounded | (parameters == 0), 1, np.abs(parameters)) / 100
        basis = self._whitening_basis(point, gradient, block, widths)
        if (~is_bounded).sum() < 2:
            return basis
        changes = self._hessian_times(point, gradient, block, basis, _LONG_DIFFERENCE_STEP)[
            :, ~is_bounded
        ]
        is_redundant = np.zeros(widths.shape, bool)
        is_redundant[:, ~is_bounded] = _depends_on_earlier_rows(changes)
        if not is_redundant.any():
            return basis
        return self._whitening_basis(point, gradient, block, np.where(is_redundant, 0, widths))

    def _hessian_times(
        self, point: Vector, gradient: Vector, block: Block, basis: Basis, step: float
    ) -> Float[np.ndarray, "series size size"]:
        """Returns the Hessian times `basis`, by finite differences of the gradient."""

        def gradient_change(column: np.ndarray) -> np.ndarray:
            perturbed = point.copy()
            perturbed[block] += step * column
            return (self.evaluate(perturbed)[1] - gradient)[block] / step

        return np.stack([gradient_change(column) for column in np.moveaxis(basis, -1, 0)], -1)

    def _whitening_basis(
        self,
        point: Vector,
        gradient: Vector,
        block: Block,
        widths: Float[np.ndarray, "series size"],
    ) -> Basis:
        """Refines first guesses of the standard errors, `widths`, into a whitening basis.

        Each pass measures the Hessian along the columns from the pass before. So a few passes
        resolve nearly collinear parameters, such as a coefficient and an intercept when the data
        are far from zero.
        """
        basis = widths[:, None, :] * np.eye(block.shape[1])
        is_bounded = self.is_bounded[block[0]]
        for _ in range(4):
            changes = self._hessian_times(point, gradient, block, basis, _DIFFERENCE_STEP)
            hessian = basis.swapaxes(1, 2) @ np.nan_to_num(changes, nan=0, posinf=0, neginf=0)
            sizes = np.sqrt(np.abs(hessian.diagonal(0, 1, 2)))
            has_gradient = np.einsum("si,sij->sj", gradient[block], basis) != 0
            # A step so short that rounding hid its curvature is lengthened for the next pass.
            is_too_short = (sizes == 0) & has_gradient & np.isfinite(changes).all(1)
            sizes = np.where(sizes == 0, np.where(is_too_short, 1e-4, 1), sizes)
            basis = basis / sizes[:, None]
            hessian = hessian / sizes[:, None] / sizes[..., None]
            basis, hessian = _within_bounds(basis, hessian, is_bounded)
            eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.swapaxes(1, 2)) / 2)
            eigenvalues = np.where(
                np.abs(eigenvalues) < 1e-14, 1, np.maximum(np.abs(eigenvalues), 1e-6)
            )
            previous_reach = np.abs(basis).max(2)
            basis = basis @ eigenvectors / np.sqrt(eigenvalues)[:, None]
            basis = _within_bounds(basis, hessian, is_bounded)[0]
            if not is_too_short.any() and (np.abs(basis).max(2) <= 30 * previous_reach).all():
                break
        return basis

    def whitened(self, point: Vector) -> tuple[LinearMap, LinearMap]:
        """Returns the map from a whitened step to a step of the parameters, and its transpose."""
        gradient = self.evaluate(point)[1]
        blocks = [block for block in self.blocks if block.shape[1] <= _LARGEST_WHITENED_BLOCK]
        bases = [self.whitener(point, gradient, block) for block in blocks]

        def apply(subscripts: str, vector: Vector) -> Vector:
            result = vector.copy()
            for block, basis in zip(blocks, bases):
                result[block] = np.einsum(subscripts, basis, vector[block])
            return result

        return partial(apply, "sij,sj->si"), partial(apply, "sji,sj->si")

    def expected_gain(self, point: Vector) -> float:
        """Returns the most nats that a Newton step is expected to gain for any one series."""
        _, to_steps = self.whitened(point)
        whitened_gradient = to_steps(self.evaluate(point)[1])
        return max((whitened_gradient[block] ** 2).sum(1).max() / 2 for block in self.blocks)

    def _descend(
        self, start: Result, max_steps: int, on_step: Callable[[Vector, float], None]
    ) -> Result:
        """Runs one round of L-BFGS, in the coordinates that are whitened at `start`."""
        to_parameters, to_steps = self.whitened(start.point)
        start_loss = start.losses.sum()

        def objective(step: Vector) -> tuple[float, Vector]:
            losses, gradient = self.evaluate(start.point + to_parameters(step))
            if np.isfinite(losses.sum()) and np.isfinite(gradient).all():
                return losses.sum() - start_loss, to_steps(gradient)
            # This loss is worse than the start's, so the line search turns back.
            return 1.0, np.zeros_like(step)

        def callback(intermediate_result: optimize.OptimizeResult) -> None:
            point = start.point + to_parameters(intermediate_result.x)
            on_step(point, start_loss + intermediate_result.fun)

        options = {"maxiter": max_steps, "maxcor": 30, "maxls": 30, "ftol": 1e-10, "gtol": 1e-5}
        zeros = np.zeros_like(start.point)
        solution = optimize.minimize(
            objective, zeros, jac=True, method="L-BFGS-B", callback=callback, options=options
        )
        point = start.point + to_parameters(solution.x)
        losses = self.losses(point)
        return Result(point, losses, False) if losses.sum() < start_loss else start

    def minimise(self, point: Vector, on_step: Callable[[Vector, float], None]) -> Result:
        """Minimises the loss from `point`, and calls `on_step` with each step's point and loss."""
        best = Result(point, self.losses(point), False)
        is_large = any(block.shape[1] > _MAX_PARAMETERS_SEARCHED for block in self.blocks)
        least_gain = _LEAST_GAIN * len(best.losses)
        steps_per_round = 10 * _STEPS_PER_ROUND if is_large else _STEPS_PER_ROUND
        for _ in range(_MAX_ROUNDS):
            previous_loss = best.losses.sum()
            best = self._descend(best, steps_per_round, on_step)
            if previous_loss - best.losses.sum() < least_gain:
                best = self.coordinate_search(best)
            if previous_loss - best.losses.sum() < least_gain:
                has_converged = self.expected_gain(best.point) < _LARGEST_EXPECTED_GAIN
                return best._replace(has_converged=has_converged)
        return best


def _within_bounds(
    basis: Basis, hessian: np.ndarray, is_bounded: np.ndarray
) -> tuple[Basis, np.ndarray]:
    """Shortens each column that moves a bounded parameter by over 1, and rescales `hessian`."""
    reach = np.abs(basis[:, is_bounded]).max(1, initial=1)
    return basis / reach[:, None], hessian / reach[:, None] / reach[..., None]


def _depends_on_earlier_rows(matrices: np.ndarray) -> np.ndarray:
    """Returns a mask of each matrix's rows that are linear combinations of its earlier rows.

    The mask is false for a row of zeros, and throughout a matrix that is not finite.
    """
    is_finite = np.isfinite(matrices).all((1, 2), keepdims=True)
    rows = np.where(is_finite, matrices, 0)
    sizes = np.abs(rows).max(2, keepdims=True)
    triangular = np.linalg.qr((rows / np.where(sizes > 0, sizes, 1)).swapaxes(1, 2), "r")
    return (np.abs(triangular.diagonal(0, 1, 2)) < _COLLINEARITY_TOLERANCE) & (sizes[..., 0] > 0)
