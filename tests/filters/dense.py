"""A state-space model as one big normal distribution, in NumPy, with no recursion on the data."""

import numpy as np
from scipy import linalg


class Dense:
    """Of `[states, values]`, flat: `mean + design @ unknown + N(0, cov)`, with a flat `unknown`.

    The four matrices have a first axis of rows.
    """

    def __init__(self, T, Z, Q, H, mean, cov, diffuse, drift=0.0, offset=0.0):
        rows, self.size, states = Z.shape
        steps = np.eye(rows * states)
        for t in range(1, rows):
            steps[t * states : (t + 1) * states, (t - 1) * states : t * states] = -np.array(T[t])
        from_noise = np.vstack([np.eye(rows * states), linalg.block_diag(*Z)]) @ linalg.inv(steps)
        self.split = rows * states
        self.mean = from_noise @ np.r_[mean, np.tile(drift + np.zeros(states), rows - 1)]
        self.mean[self.split :] += np.broadcast_to(offset, (rows, self.size)).ravel()
        self.cov = from_noise @ linalg.block_diag(cov, *Q[1:]) @ from_noise.T
        self.cov[self.split :, self.split :] += linalg.block_diag(*H)
        self.design = from_noise[:, :states][:, np.asarray(diffuse, bool)]
        self.cov += self.design @ self.design.T  # which a flat law absorbs

    def _regression(self, y):
        seen = self.split + np.flatnonzero(~np.isnan(y).ravel())
        errors = y.ravel()[seen - self.split] - self.mean[seen]
        precision, design = linalg.inv(self.cov[np.ix_(seen, seen)]), self.design[seen]
        information = design.T @ precision @ design
        unknown = linalg.solve(information, design.T @ precision @ errors)
        return seen, precision, information, unknown, errors - design @ unknown

    def _log_evidence(self, y):
        if np.isnan(y).all():
            return 0.0
        seen, precision, information, _, errors = self._regression(y)
        log_det = np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
        return -(errors @ precision @ errors + log_det + len(seen) * np.log(2 * np.pi)) / 2

    def log_prob(self, y, before):
        """Of the rows from `before` on, given the earlier ones."""
        prefix = np.array(y)
        prefix[before:] = np.nan
        return self._log_evidence(y) - self._log_evidence(prefix)

    def given(self, y):
        """The mean and covariance of the states, and then those of the values."""
        seen, precision, information, unknown, errors = self._regression(y)
        weights = self.cov[:, seen] @ precision
        mean = self.mean + self.design @ unknown + weights @ errors
        rest = self.design - weights @ self.design[seen]
        cov = self.cov - weights @ self.cov[seen] + rest @ linalg.solve(information, rest.T)
        return [
            (mean[part], cov[part, part]) for part in (slice(self.split), slice(self.split, None))
        ]
