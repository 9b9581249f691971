"""Puts each parameter that the data cannot identify back at its start.

Such a parameter either does nothing, or can be traded against others: the coefficient of a
constant covariate against the intercept. The minimiser leaves it anywhere on that ridge, and a
forecast under other covariates would read it. A move may cost only what rounding explains.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from .minimise import Block, Problem, Result, Vector

_LARGEST_COST = 1e-5  # in nats
_LARGEST_GAIN_BY_CHANCE = 8.0  # in nats: that of an estimate four standard errors from its start
_STEP = 1e-2  # of a finite difference, in standard errors given all the other parameters
_LEAST_INFLATION = 1e4  # of a variance, above which a parameter may be on a ridge
_MOST_COLUMNS, _PASSES, _CORRECTIONS = 600, 5, 4


def restored(problem: Problem, best: Result, start: Vector, priority: Vector, eps: float) -> Result:
    """`best`, with unidentified entries as in `start`, or 0 where that is too large.

    On a ridge, an entry of a higher `priority` stays. `eps` is the precision of the data.
    """
    if any(block.shape[1] > _MOST_COLUMNS for block in problem.blocks):
        return best
    for block in problem.blocks:
        for column in block.T:
            point = best.point.copy()
            point[column] = start[column]
            tried = Result(point, problem.losses(point), best.has_converged)
            best = problem.merged(best, tried, block, -_LARGEST_COST)
    curvature = _Curvature.at(problem, best.point)
    is_free = curvature.has_effect
    # A start in the wrong units would have to cancel against the others, and lose their digits.
    start = np.where(eps * np.abs(start) > _STEP * curvature.scales, 0, start)
    for block in problem.blocks:
        is_own, inflation = block is problem.blocks[0], None
        for index in np.argsort(priority[block[0]], kind="stable")[::-1]:
            column = block[:, index]
            inflation = curvature.inflation(is_free) if inflation is None else inflation
            if not (is_suspect := inflation[column] > _LEAST_INFLATION).any():
                continue
            others = is_free.copy()
            others[column] = False
            if is_own:  # Series are tried side by side, so what they share must stay.
                others[curvature.shared] = False
            point = curvature.along_ridge(problem, best.point, column, start[column], others)
            tried = Result(point, problem.losses(point), best.has_converged)
            scales = np.where(is_suspect, curvature.scales[column], np.inf)
            allowed = _allowed_cost((point - best.point)[column] / scales, eps)
            best = problem.merged(best, tried, block if is_own else _whole(start), -allowed)
            if (is_back := is_suspect & (best.point[column] == start[column])).any():
                is_free[column[is_back]], inflation = False, None
    return best


def _allowed_cost(distance: Vector, eps: float) -> Vector:
    """Rounding gives a ridge a slight slope, as where one covariate is the sum of two others."""
    return _LARGEST_COST + np.minimum((2 * eps * distance) ** 2 / 2, _LARGEST_GAIN_BY_CHANCE)


def _whole(point: Vector) -> Block:
    return np.arange(len(point))[None]


def _inverse(matrices: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Of the free rows and columns of Hessians with a unit diagonal, and 0 elsewhere."""
    both = is_free[..., None] & is_free[..., None, :]
    values, vectors = np.linalg.eigh(np.where(both, matrices, np.eye(matrices.shape[-1])))
    return both * (vectors / np.maximum(np.abs(values), 1e-12)[..., None, :] @ vectors.mT)


@dataclass(frozen=True)
class _Curvature:
    """The Hessian in units of `scales`. A series' own parameters meet only the shared ones."""

    own: Int[np.ndarray, "series k"]
    shared: Int[np.ndarray, " m"]
    scales: Vector
    within: Float[np.ndarray, "series k k"]
    across: Float[np.ndarray, "series k m"]
    among_shared: Float[np.ndarray, "m m"]

    @classmethod
    def at(cls, problem: Problem, point: Vector) -> Self:
        own, shared = problem.blocks[0], np.zeros(0, int)
        shared = problem.blocks[1][0] if len(problem.blocks) > 1 else shared
        columns, gradient = [*own.T, *shared[:, None]], problem.evaluate(point)[1]

        def gradient_after(column: np.ndarray, steps: Vector) -> Vector:
            moved = point.copy()
            moved[column] += steps[column]
            return problem.evaluate(moved)[1]

        scales = np.where(problem.is_bounded | (point == 0), 1, np.abs(point)) / 100
        for _ in range(_PASSES):
            diagonal = np.zeros_like(point)
            for column in columns:
                change = gradient_after(column, _STEP * scales) - gradient
                diagonal[column] = np.nan_to_num(np.abs(change * scales / _STEP)[column])
            is_found = (diagonal > 0.01) & (diagonal < 100)
            scales = scales / np.sqrt(diagonal.clip(1e-16, 1e16))
            # A bounded parameter with so little effect is near its bound, and on no ridge.
            scales = np.where(problem.is_bounded & (scales > 10), 0, scales)
            if (is_found | (scales == 0)).all():
                break
        scales = np.where(is_found, scales, 0)
        steps = _STEP * scales
        changes = [gradient_after(c, steps) - gradient_after(c, -steps) for c in columns]
        hessian = np.nan_to_num(
            np.stack(changes, 1) * scales[:, None] / (2 * _STEP), posinf=0, neginf=0
        )
        within, across = np.split(hessian[own], [own.shape[1]], -1)
        among_shared = hessian[shared, own.shape[1] :]
        symmetric = (within + within.mT) / 2, (among_shared + among_shared.T) / 2
        return cls(own, shared, scales, symmetric[0], across, symmetric[1])

    @property
    def has_effect(self) -> Bool[np.ndarray, " n"]:
        return self.scales > 0

    def _inverses(self, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each series' own block, and of the shared block once those have adapted to it."""
        own = _inverse(self.within, is_free[self.own])
        left = self.among_shared - (self.across.mT @ own @ self.across).sum(0)
        return own, _inverse(left, is_free[self.shared])

    def inflation(self, is_free: np.ndarray) -> Vector:
        """Each parameter's variance, over what it would be if the others were known."""
        own, shared = self._inverses(is_free)
        inflation = np.zeros_like(self.scales)
        inflation[self.own], inflation[self.shared] = own.diagonal(0, 1, 2), shared.diagonal()
        return inflation

    def along_ridge(
        self, problem: Problem, point: Vector, column: np.ndarray, to: Vector, is_free: np.ndarray
    ) -> Vector:
        """Moves `column`, and the free parameters so that their gradient stays as it is."""
        own, shared = self._inverses(is_free)

        def undoing(change: Vector) -> Vector:
            step, of_own = np.zeros_like(point), np.matvec(own, change[self.own])
            step[self.shared] = shared @ (
                change[self.shared] - np.vecmat(of_own, self.across).sum(0)
            )
            step[self.own] = of_own - np.matvec(own, self.across @ step[self.shared])
            return -step * self.scales

        move, change = np.zeros_like(point), np.zeros_like(point)
        move[column] = to - point[column]
        move = np.divide(move, self.scales, out=np.zeros_like(move), where=self.has_effect)
        change[self.own] = np.matvec(self.within, move[self.own]) + self.across @ move[self.shared]
        change[self.shared] = self.among_shared @ move[self.shared]
        moved, gradient = point + undoing(change), problem.evaluate(point)[1]
        moved[column] = to
        for _ in range(_CORRECTIONS):
            moved += undoing(np.nan_to_num(problem.evaluate(moved)[1] - gradient) * self.scales)
        return moved
