"""The other tests turn XLA's optimiser off. It reorders arithmetic, so a few run with it on."""

import os
import subprocess
import sys

from tests.catalog import ROOT, slow_unless_oldest

TESTS = [
    "tests/networks/test_gradients.py",
    "tests/sampling/test_sampling.py::test_guesses_that_overflow_do_not_reach_the_settled_steps",
    "tests/core/test_units.py::test_a_long_local_level_near_ten_thousand_is_that_near_zero",
    "tests/core/test_padding.py::test_scheduled_sampling_stays_finite",
    "tests/test_contract.py::test_scores_follow_the_definition[MADE-Categorical]",
]


@slow_unless_oldest
def test_with_the_optimiser_on_and_one_device():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS],
        cwd=ROOT,
        env=os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
