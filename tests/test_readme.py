import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
CODE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))


def test_its_code_is_the_demo():
    assert (ROOT / "docs/examples/forecast.py").read_text().endswith(CODE)


@pytest.mark.slow
def test_its_code_runs_from_a_built_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site/ardist/py.typed").exists()
    output = subprocess.check_output(
        [sys.executable, "-c", CODE + "print(ardist.__file__)"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert str(tmp_path / "site") in output
    assert re.search(r"elpd_loo +-130\d", output) and (tmp_path / "forecast.png").exists()
    _, low, _, high = map(float, re.search(r"1977-05-01 (.*)", output)[1].split())
    assert 333 < low < high < 338 and high - low > 1
