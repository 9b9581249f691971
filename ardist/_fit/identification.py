"""Puts each parameter that the data cannot identify back at its starting value.

Such a parameter either has no effect, or can be traded against others, as the coefficient of a
constant covariate can against the intercept. The likelihood then has a flat ridge, and the
minimiser stops anywhere on it. A forecast under other covariates would depend on that arbitrary
point. A parameter is moved back only if the loss rises by no more than rounding explains.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from .minimise import Block, Problem, Result, Vector

_LARGEST_COST = 1e-5  # in nats
# In nats: the gain of an estimate that is four standard errors from its start.
_LARGEST_GAIN_BY_CHANCE = 8.0
_DIFFERENCE_STEP = 1e-2  # in standard errors, given all the other parameters
# A parameter whose variance inflation factor is above this may be on a ridge.
_LEAST_INFLATION = 1e4
_LARGEST_BLOCK = 600
_SCALING_PASSES = 5
_NEWTON_CORRECTIONS = 4

Mask = Bool[np.ndarray, " n"]  # of the parameters


def restore_unidentified(
    problem: Problem, best: Result, start: Vector, priority: Vector, eps: float
) -> Result:
    """Returns `best` with its unidentified entries as in `start`, or 0 where that is too large.

    Of the entries that share a ridge, the one with the highest `priority` is restored, and the
    others make up for it. `eps` is the relative precision of the data.
    """
    if any(block.shape[1] > _LARGEST_BLOCK for block in problem.blocks):
        return best
    # First reset each parameter that has no effect by itself.
    for block in problem.blocks:
        for column in block.T:
            point = best.point.copy()
            point[column] = start[column]
            candidate = Result(point, problem.losses(point), best.has_converged)
            best = problem.merged(best, candidate, block, -_LARGEST_COST)
    curvature = _Curvature.at(problem, best.point)
    is_free = curvature.has_effect
    # The other parameters would have to cancel a start in the wrong units, and would lose digits.
    start = np.where(eps * np.abs(start) > _DIFFERENCE_STEP * curvature.scales, 0, start)
    # Then move each parameter that may be on a ridge along that ridge.
    for block in problem.blocks:
        is_per_series = block is problem.blocks[0]
        inflation = None
        for index in np.argsort(priority[block[0]], kind="stable")[::-1]:
            column = block[:, index]
            if inflation is None:
                inflation = curvature.inflation(is_free)
            is_suspect = inflation[column] > _LEAST_INFLATION
            if not is_suspect.any():
                continue
            can_compensate = is_free.copy()
            can_compensate[column] = False
            if is_per_series:  # Series are tried side by side, so shared parameters must stay.
                can_compensate[curvature.shared] = False
            point = curvature.along_ridge(
                problem, best.point, column, start[column], can_compensate
            )
            candidate = Result(point, problem.losses(point), best.has_converged)
            scales = np.where(is_suspect, curvature.scales[column], np.inf)
            allowed_cost = _allowed_cost((point - best.point)[column] / scales, eps)
            moved_block = block if is_per_series else _as_one_block(start)
            best = problem.merged(best, candidate, moved_block, -allowed_cost)
            is_restored = is_suspect & (best.point[column] == start[column])
            if is_restored.any():
                is_free[column[is_restored]] = False
                inflation = None
    return best


def _allowed_cost(distance: Vector, eps: float) -> Vector:
    """Returns the nats that a move of `distance` standard errors along a ridge may cost.

    Rounding gives a ridge a slight slope, as when one covariate is the sum of two others.
    """
    return _LARGEST_COST + np.minimum((2 * eps * distance) ** 2 / 2, _LARGEST_GAIN_BY_CHANCE)


def _as_one_block(point: Vector) -> Block:
    return np.arange(len(point))[None]


def _inverse(matrices: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Inverts the free rows and columns of Hessians with a unit diagonal. The rest become 0."""
    is_pair_free = is_free[..., None] & is_free[..., None, :]
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.where(is_pair_free, matrices, np.eye(matrices.shape[-1]))
    )
    return is_pair_free * (
        eigenvectors / np.maximum(np.abs(eigenvalues), 1e-12)[..., None, :] @ eigenvectors.mT
    )


@dataclass(frozen=True)
class _Curvature:
    """The Hessian of the loss, in units of `scales`.

    The parameters of two series do not interact, so the Hessian is stored in three pieces.

    Attributes:
        per_series: The indices of the parameters that each series has for itself.
        shared: The indices of the parameters that all the series share.
        scales: Each parameter's standard error given the others, or 0 if it has no effect.
        within: For each series, the Hessian of its parameters.
        across: For each series, the cross terms of its parameters with the shared ones.
        among_shared: The Hessian of the shared parameters.
    """

    per_series: Int[np.ndarray, "series k"]
    shared: Int[np.ndarray, " m"]
    scales: Vector
    within: Float[np.ndarray, "series k k"]
    across: Float[np.ndarray, "series k m"]
    among_shared: Float[np.ndarray, "m m"]

    @classmethod
    def at(cls, problem: Problem, point: Vector) -> Self:
        """Measures the curvature at `point`, by finite differences of the gradient."""
        per_series = problem.blocks[0]
        shared = problem.blocks[1][0] if len(problem.blocks) > 1 else np.zeros(0, int)
        columns = [*per_series.T, *shared[:, None]]
        gradient = problem.evaluate(point)[1]

        def gradient_after(column: np.ndarray, steps: Vector) -> Vector:
            perturbed = point.copy()
            perturbed[column] += steps[column]
            return problem.evaluate(perturbed)[1]

        # Rescale each parameter until its entry on the Hessian's diagonal is about 1.
        scales = np.where(problem.is_bounded | (point == 0), 1, np.abs(point)) / 100
        for _ in range(_SCALING_PASSES):
            diagonal = np.zeros_like(point)
            for column in columns:
                change = gradient_after(column, _DIFFERENCE_STEP * scales) - gradient
                diagonal[column] = np.nan_to_num(np.abs(change * scales / _DIFFERENCE_STEP)[column])
            is_well_scaled = (diagonal > 0.01) & (diagonal < 100)
            scales = scales / np.sqrt(diagonal.clip(1e-16, 1e16))
            # A bounded parameter with so little effect is near its bound, and not on a ridge.
            scales = np.where(problem.is_bounded & (scales > 10), 0, scales)
            if (is_well_scaled | (scales == 0)).all():
                break
        scales = np.where(is_well_scaled, scales, 0)

        steps = _DIFFERENCE_STEP * scales
        changes = [gradient_after(c, steps) - gradient_after(c, -steps) for c in columns]
        hessian = np.stack(changes, 1) * scales[:, None] / (2 * _DIFFERENCE_STEP)
        hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
        within, across = np.split(hessian[per_series], [per_series.shape[1]], -1)
        among_shared = hessian[shared, per_series.shape[1] :]
        within = (within + within.mT) / 2
        among_shared = (among_shared + among_shared.T) / 2
        return cls(per_series, shared, scales, within, across, among_shared)

    @property
    def has_effect(self) -> Mask:
        return self.scales > 0

    def _inverses(self, is_free: Mask) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inverses of `within`, and of its Schur complement in the Hessian."""
        within_inverse = _inverse(self.within, is_free[self.per_series])
        complement = self.among_shared - (self.across.mT @ within_inverse @ self.across).sum(0)
        return within_inverse, _inverse(complement, is_free[self.shared])

    def inflation(self, is_free: Mask) -> Vector:
        """Returns each parameter's variance, divided by its variance if the others were known."""
        within_inverse, shared_inverse = self._inverses(is_free)
        inflation = np.zeros_like(self.scales)
        inflation[self.per_series] = within_inverse.diagonal(0, 1, 2)
        inflation[self.shared] = shared_inverse.diagonal()
        return inflation

    def along_ridge(
        self, problem: Problem, point: Vector, column: np.ndarray, target: Vector, is_free: Mask
    ) -> Vector:
        """Returns `point` with the parameters in `column` moved to `target`.

        The free parameters move too, so that their gradient stays as it was.
        """
        per_series, shared = self.per_series, self.shared
        within_inverse, shared_inverse = self._inverses(is_free)

        def newton_step(change: Vector) -> Vector:
            """Returns the step of the free parameters that undoes a `change` of the gradient."""
            step = np.zeros_like(point)
            within_step = np.matvec(within_inverse, change[per_series])
            shared_change = change[shared] - np.vecmat(within_step, self.across).sum(0)
            step[shared] = shared_inverse @ shared_change
            step[per_series] = within_step - np.matvec(within_inverse, self.across @ step[shared])
            return -step * self.scales

        move = np.zeros_like(point)
        move[column] = target - point[column]
        move = np.divide(move, self.scales, out=np.zeros_like(move), where=self.has_effect)
        change = np.zeros_like(point)
        change[per_series] = np.matvec(self.within, move[per_series]) + self.across @ move[shared]
        change[shared] = self.among_shared @ move[shared]
        new_point = point + newton_step(change)
        new_point[column] = target
        gradient = problem.evaluate(point)[1]
        for _ in range(_NEWTON_CORRECTIONS):
            remaining_change = np.nan_to_num(problem.evaluate(new_point)[1] - gradient)
            new_point += newton_step(remaining_change * self.scales)
        return new_point
