"""Runs an example or a page at full size. It fails at a warning, a leak or a wrong fit.

python -m tests.manual.strict docs/examples/shops.py
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from tests.manual import programs
from tests.manual.convergence import recorded_fits
from tests.manual.references import REFERENCES


def without_the_weights(draws):
    """A network's units can swap places, so the example tests its likelihood instead."""
    return {site: values for site, values in draws.items() if not site.startswith("network")}


def folded_onto_one_moon(draws):
    """The two modes are mirror images, and each chain stays in the one where it starts."""
    first, second = np.moveaxis(draws["theta"], -1, 0)
    return {"theta": np.stack([abs(first + second), second - first], -1)}


IDENTIFIED = {"bayesian_network.py": without_the_weights, "two_moons.py": folded_onto_one_moon}


def check(path):
    with warnings.catch_warnings(), recorded_fits() as fits:
        # ardist warns with this category, and so does ArviZ of an estimate that it cannot trust.
        warnings.simplefilter("error", UserWarning)
        # Two processes may meet at one file of the cache. JAX then compiles the program again.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        variables = programs.run(path)
    for number, fit in enumerate(fits, 1):
        if path.name in IDENTIFIED and hasattr(fit, "draws"):
            fit = fit._replace(draws=IDENTIFIED[path.name](fit.draws))
        problems = list(fit.problems())
        assert not problems, f"Fit {number} of {path.name} has not converged. {' '.join(problems)}"
        if hasattr(fit, "run_leak_test"):
            fit.run_leak_test()
    if path.suffix == ".md" and fits:
        assert path.name in REFERENCES, f"Give {path.name} a function in references.py."
        REFERENCES[path.name](fits, variables)


if __name__ == "__main__":
    del sys.argv[0]  # The example sees its own arguments.
    check(Path(sys.argv[0]))
