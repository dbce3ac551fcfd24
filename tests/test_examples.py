import ast
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", ["mounted_environment.py", "synchronous_loop.py"])
def test_it_is_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80


def test_mounted_environment_survives_a_kill():
    lines = printed_by("mounted_environment.py")
    assert (lines[0], lines[-2:]) == ('["tea"]', ['["tea","milk"]', "reward 1.0"])
    assert "session_lost" in lines


def test_synchronous_loop_needs_only_the_core():
    assert printed_by("synchronous_loop.py") == [
        "crashed at step 5",
        "restored step-3 as ['left-a1', 'right-a1']",
        "{'left': [0, 1, 2, 3, 4, 5], 'right': [0, 1, 2, 3, 4, 5]}",
    ]
    nodes = ast.walk(ast.parse((EXAMPLES / "synchronous_loop.py").read_text()))
    imported = {
        getattr(n, "module", None) or n.names[0].name for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)
    }
    assert imported - sys.stdlib_module_names == {"gym_core"}
