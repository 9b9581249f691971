"""The results of the checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from textwrap import fill

import numpy as np


@dataclass(frozen=True)
class Result:
    """One check's outcome. A skipped check has not failed, so its `passed` is true.

    Attributes:
        passed: Whether the check found no fault.
        message: What was compared, what went wrong, or why the check was skipped.
        skipped: Whether the check did not apply.
        pattern: For `"causality"`, a boolean matrix: whether step `steps[i]` was seen to depend
            on step `steps[j]`.
        steps: For `"causality"`, the steps that were tested.
    """

    passed: bool
    message: str
    skipped: bool = False
    pattern: np.ndarray | None = field(default=None, repr=False, compare=False)
    steps: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def status(self) -> str:
        return "skipped" if self.skipped else "passed" if self.passed else "FAILED"


def skip(reason: str) -> Result:
    return Result(True, reason, skipped=True)


class Report(Mapping[str, Result]):
    """What `check` found: a mapping from each check's name to its `Result`."""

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
        """Whether no check failed."""
        return all(result.passed for result in self.values())

    def __bool__(self) -> bool:
        return self.passed

    def raise_if_failed(self) -> None:
        """Raises `ValueError`, with the table, if a check failed."""
        if not self.passed:
            failed = ", ".join(name for name, result in self.items() if not result.passed)
            raise ValueError(f"The distribution failed these checks: {failed}.\n{self}")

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
