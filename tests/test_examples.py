"""The examples run, and learn."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.whole_model import compare_models

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("command", "figure", "low", "high"),
    [
        ("linear.py", r"accuracy: ([\d.]+)%", 85, 100),
        ("yeast.py", r"order: ([\d.]+)%", 80, 100),
        ("temperature.py", r"error: ([\d.]+) K", 0, 2.2),
        ("digits.py --epochs 6", r"accuracy ([\d.]+)%", 60, 100),
    ],
)
def test_example(tmp_path, command, figure, low, high):
    script, *options = command.split()
    output = subprocess.check_output([sys.executable, EXAMPLES / script, *options], cwd=tmp_path)
    assert low <= float(re.search(figure, output.decode())[1]) <= high


def test_stock_exports_of_real_architectures_give_the_same_outputs():
    assert all(result.difference < 1e-4 for result in compare_models(0.01, scale=5).values())
