"""`Report` and `Result`, which hold what the checks found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from textwrap import fill

import numpy as np


@dataclass(frozen=True)
class Result:
    """The outcome of one of the checks that a distribution's `check` runs.

    The property `status` sums the outcome up as `"passed"`, `"FAILED"` or `"skipped"`.

    Attributes:
        passed: True if the check found no fault. It is also true for a skipped check.
        message: What was compared, what went wrong, or why the check was skipped.
        skipped: True if the check did not apply to the model.
        pattern: For `"causality"`, a boolean matrix whose entry `[i, j]` is true if step `steps[i]`
            was seen to depend on step `steps[j]`. It is None for the other checks.
        steps: For `"causality"`, the steps that were tested. It is None for the other checks.

    Examples:
        In an AR(1), each step depends on the step before it alone.

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
        >>> result = d.check(jax.random.key(0))["causality"]
        >>> result.status, result.pattern.astype(int).tolist()
        ('passed', [[0, 0, 0], [1, 0, 0], [0, 1, 0]])
    """

    passed: bool
    message: str
    skipped: bool = False
    pattern: np.ndarray | None = field(default=None, repr=False, compare=False)
    steps: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def status(self) -> str:
        """The outcome in one word: `"passed"`, `"FAILED"` or `"skipped"`."""
        if self.skipped:
            return "skipped"
        return "passed" if self.passed else "FAILED"


def skip(reason: str) -> Result:
    return Result(True, reason, skipped=True)


class Report(Mapping[str, Result]):
    """The result of a distribution's `check`: a mapping from each check's name to its `Result`.

    A report prints as a table, and is true if no check failed.

    Args:
        results: The result of each check, by its name.

    Examples:
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
        >>> report = d.check(jax.random.key(0))
        >>> list(report)
        ['causality', 'normalization', 'chain_rule', 'sampling', 'incremental']
        >>> report.passed
        True
    """

    def __init__(self, results: dict[str, Result]) -> None:
        self._results = results

    def __getitem__(self, name: str) -> Result:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def passed(self) -> bool:
        """True if no check failed. A skipped check has not failed.

        Examples:
            >>> skipped = ardist.Result(True, "the network has no cache", skipped=True)
            >>> ardist.Report({"incremental": skipped}).passed
            True
        """
        return all(result.passed for result in self.values())

    def __bool__(self) -> bool:
        return self.passed

    def raise_if_failed(self) -> None:
        """Raises an error if any check failed. In a test, write `d.check(key).raise_if_failed()`.

        Raises:
            ValueError: If a check failed. The message includes the table of all the results.

        Examples:
            >>> report = ardist.Report({"causality": ardist.Result(False, "step 2 reads step 3")})
            >>> report.raise_if_failed()
            Traceback (most recent call last):
            ValueError: The distribution failed these checks: causality.
            causality      FAILED   step 2 reads step 3
        """
        if not self.passed:
            failed_names = ", ".join(name for name, result in self.items() if not result.passed)
            raise ValueError(f"The distribution failed these checks: {failed_names}.\n{self}")

    def __repr__(self) -> str:
        return "\n".join(
            fill(
                result.message,
                100,
                initial_indent=f"{name:15}{result.status:9}",
                subsequent_indent=" " * 24,
            )
            for name, result in self.items()
        )
