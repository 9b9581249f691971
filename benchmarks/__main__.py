"""Runs benchmarks, each in a fresh process, and prints the tables of the performance page."""

import argparse
import os
import subprocess
import sys

USUAL = [
    "neural",
    "peers",
    "gradients",
    "filters",
    "posteriordb",
    "startup",
    "waiting",
    "repeats",
    "scaling",
    "lfo",
    "memory",
]
OTHERS = ["filter_mixing", "jobs", "forecasts", "split", "density", "gpt2", "calibration"]
OTHERS += ["reading", "latent", "rivals", "mixed", "tables", "imputation", "panel"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"of {USUAL + OTHERS}")
parser.add_argument("--data", default="", help="the folder of the public data sets")
arguments = parser.parse_args()

for name in arguments.names or USUAL:
    code = f"from benchmarks.{name} import main; main()"
    environment = os.environ | {"ARDIST_DATA": arguments.data}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
