"""The other tests turn XLA's optimiser off. It reorders arithmetic, so a few run with it on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = [
    "tests/test_fused.py::test_units_whose_squares_are_beyond_float32_only_shift_the_density",
    "tests/test_sampling.py::test_guesses_that_overflow_do_not_reach_the_settled_steps",
    "tests/test_released.py::test_seeded_values_are_the_released_ones[ragged]",
]
SLOW = ["tests/test_released.py", "tests/test_padding.py", "-k", "AR or Recurrent or MADE"]


@pytest.mark.parametrize("tests", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_with_the_optimiser_on_and_one_device(tests):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
