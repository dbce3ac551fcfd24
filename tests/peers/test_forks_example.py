"""The example that trains with forks, on real torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/forks.py"


def printed_with(*options):
    return subprocess.run([sys.executable, EXAMPLE, *options], capture_output=True, text=True, check=True).stdout


@pytest.mark.smoke
def test_its_forks_spare_model_calls():
    """It uses the model and the update of grpo.py, so it tests those too."""
    assert int(re.search(r"(\d+) spared", printed_with("--steps", "2", "--games", "4"))[1]) > 0


@pytest.mark.timeout(900)
def test_it_learns():
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", printed_with()).groups()
    assert float(before) < 0.3 and float(after) > 0.45
