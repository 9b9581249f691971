import re
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.manual.programs import ROOT, code_blocks, output_of, start_strictly

CODE = "\n".join(code_blocks(ROOT / "README.md"))


def test_its_code_is_the_demo():
    assert (ROOT / "docs/examples/forecast.py").read_text().endswith(CODE)


@pytest.mark.release
def test_its_code_runs_from_a_built_wheel_and_matches_its_references(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert (site / "ardist/py.typed").exists()
    (readme := tmp_path / "README.md").write_text(f"```python\n{CODE}print(ardist.__file__)\n```")
    output = output_of(start_strictly(readme, folder=tmp_path, import_from=[site]))
    assert str(site) in output
    assert (tmp_path / "forecast.png").exists()
    _, low, _, high = map(float, re.search(r"1976-03-01 (.*)", output)[1].split())
    assert 332 < low < high < 334.5 and high - low > 0.5
