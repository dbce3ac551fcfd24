"""The built distribution, outside the checkout. Dependencies come from the test environment, so no index is needed."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.cases import thorough

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", thorough("git")])
@pytest.mark.slow
def test_installed_copy_runs_a_job(tmp_path, way):
    source, elsewhere, home = tmp_path / "source", tmp_path / "elsewhere", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        [target] = source.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
            run("git", *command.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(home, symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")
    run(home / "bin/python", "-m", "pip", "install", *options, target, cwd=tmp_path)
    elsewhere.mkdir()

    assert str(home) in run(home / "bin/python", "-c", "import gym_adapters as g; print(g.__file__)", cwd=elsewhere)
    for command in ("gym", "gym-core"):
        job = ("eval", "run", "--environment", "guess_number", "--engine", "scripted", "--output", "o.jsonl", "--json")
        assert json.loads(run(home / "bin" / command, *job, cwd=elsewhere))["scored"] == 8
    for name in ("torch", "ray"):  # So that it fails if it needs one.
        next(home.glob("lib/*/site-packages")).joinpath(f"{name}.py").write_text("raise SystemExit(__name__)")
    for command in ("env init --environment mine", "env validate mine", "eval run --environment mine"):
        options = "--engine scripted --output mine.jsonl" if command.startswith("eval") else ""
        run(home / "bin/gym", *command.split(), *options.split(), cwd=elsewhere)
    assert '"reward"' in (elsewhere / "mine.jsonl").read_text()
