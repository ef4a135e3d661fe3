"""Each page's Python blocks, and its `onnx-ext` commands, run in order."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(tmp_path, page):
    if page.name == "tensorrt.md" and not find_spec("tensorrt_lean"):
        pytest.skip("needs tensorrt-lean")
    code = [block for block in blocks(page, "python") if not block.startswith("# Needs")]
    subprocess.run([sys.executable, "-c", "\n".join(code)], cwd=tmp_path, check=True)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("onnx-ext "):
            subprocess.run(
                [sys.executable, "-m", "onnx_ext", *shlex.split(line)[1:]], cwd=tmp_path, check=True
            )


def test_the_cpp_block_is_from_the_tested_example():
    (block,) = blocks(ROOT / "docs/cpp.md", "cpp")
    assert " ".join(block.split()) in " ".join(
        (ROOT / "examples/cpp/sample.cc").read_text().split()
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
