"""The programs that the manual shows: the examples, and the code blocks of each page."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import arviz as az

# The catalog's `ROOT` is not imported, since that starts JAX before an example can set it up.
ROOT = Path(__file__).parents[2]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = sorted((ROOT / "docs/examples").glob("*.py"))
PAGES = [page for page in sorted((ROOT / "docs").rglob("*.md")) if code_blocks(page)]
PAGES.insert(0, ROOT / "README.md")
END_OF_BLOCK = "\f"


def can_run(code):
    """`lfo` needs the newest ArviZ, and Flax's NNX does not import on every JAX."""
    if "from flax import nnx" in code:
        try:
            import flax.nnx  # noqa: F401
        except ImportError:
            return False
    return "ardist.lfo(" not in code or hasattr(az, "lfo_cv")


def run(path):
    """Runs an example, or a page from top to bottom, and returns its variables."""
    if path.suffix == ".py":
        return runpy.run_path(str(path), run_name="__main__")
    variables = {"__name__": "__main__"}
    for number, code in enumerate(code_blocks(path), 1):
        if can_run(code):
            exec(compile(code, f"{path.name}, block {number}", "exec"), variables)
        print(end=END_OF_BLOCK)
    return variables


def start_strictly(path, *arguments, folder, import_from=()):
    """Starts `strict` on a program, with XLA's optimiser on and one device, as users have them."""
    environment = {
        k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")
    }
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*import_from, ROOT]))
    command = [sys.executable, "-m", "tests.manual.strict", path, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def output_of(process):
    """Waits for the process, which must succeed."""
    with process:
        try:
            output, errors = process.communicate(timeout=1800)
        finally:
            process.kill()
    assert process.returncode == 0, f"{output[-2000:]}\n{errors[-3000:]}"
    return output
