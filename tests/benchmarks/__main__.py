"""Runs the benchmarks named on the command line, or all of them, each in a fresh process."""

import subprocess
import sys

for name in sys.argv[1:] or ["gradients", "scaling"]:
    code = f"from tests.benchmarks.{name} import main; main()"
    subprocess.run([sys.executable, "-c", code], check=True)
