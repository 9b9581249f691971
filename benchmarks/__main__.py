"""Runs benchmarks, each in a fresh process, and prints the tables of the performance page."""

import argparse
import os
import subprocess
import sys
import tempfile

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
OTHERS += ["hierarchies", "bandit", "least_squares"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"of {USUAL + OTHERS}")
parser.add_argument("--data", default="", help="the folder of the public data sets")
parser.add_argument("--beside", default="", help="a commit whose ardist runs each benchmark too")
arguments = parser.parse_args()
environment = os.environ | {"ARDIST_DATA": arguments.data}

with tempfile.TemporaryDirectory() as folder:
    sources = {"this checkout": os.getcwd()}
    if arguments.beside:
        archive = subprocess.check_output(["git", "archive", arguments.beside, "ardist"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources[arguments.beside] = folder
    for name in arguments.names or USUAL:
        for title, source in sources.items():
            print(f"\n## {name}, {title}", flush=True)
            # The processes that a benchmark starts find the same source.
            paths = {"PYTHONPATH": os.pathsep.join([source, os.getcwd()]), "PYTHONSAFEPATH": "1"}
            code = f"from benchmarks.{name} import main; main()"
            subprocess.run([sys.executable, "-c", code], check=True, env=environment | paths)
