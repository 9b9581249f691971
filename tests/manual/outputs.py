"""Runs pages of the manual, and writes into them what they print and draw.

python -m tests.manual.outputs               # every page, and the examples whose pictures they show
python -m tests.manual.outputs table totals  # only those
"""

import hashlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.manual.programs import (
    END_OF_BLOCK,
    EXAMPLES,
    PAGES,
    ROOT,
    code_blocks,
    output_of,
    start_strictly,
)

IMAGES = ROOT / "docs/images"
BLOCK_AND_OUTPUT = re.compile(r"(```python\n.*?```\n)(?:\n```text\n(.*?)```\n)?", re.DOTALL)
STAMP = re.compile(r"\n<!-- `make outputs` ran the code with the digest (\w+)\. -->\n")


def digest_of_code(page):
    return hashlib.sha256("".join(code_blocks(page)).encode()).hexdigest()[:12]


def shown_outputs(page):
    return [output for _, output in BLOCK_AND_OUTPUT.findall(page.read_text())]


def printed_outputs(page, folder):
    """Runs the page at full size, and returns what each of its blocks printed."""
    *outputs, _ = output_of(start_strictly(page, folder=folder)).split(END_OF_BLOCK)
    return [re.sub(r" +\n", "\n", output).lstrip("\n") for output in outputs]


def write_outputs(page, outputs):
    remaining = iter(outputs)

    def with_output(block):
        output = next(remaining)
        return f"{block[1]}\n```text\n{output}```\n" if output else block[1]

    text = BLOCK_AND_OUTPUT.sub(with_output, STAMP.sub("", page.read_text()))
    stamp = f"\n<!-- `make outputs` ran the code with the digest {digest_of_code(page)}. -->\n"
    page.write_text(text + stamp)


def main(names):
    drawn = {image.stem for image in IMAGES.iterdir()}
    for program in [*PAGES, *(example for example in EXAMPLES if example.stem in drawn)]:
        if names and program.stem not in names:
            continue
        print(program.relative_to(ROOT), flush=True)
        with tempfile.TemporaryDirectory() as folder:
            outputs = printed_outputs(program, folder)
            if program in PAGES:
                write_outputs(program, outputs)
            for image in Path(folder).glob("*.png"):
                shutil.copy(image, IMAGES)


if __name__ == "__main__":
    main(sys.argv[1:])
