"""The tutorial, as it is written, on the default model."""

import shlex
import subprocess
import sys

import pytest

from support.command import wait_for
from support.docs import example


@pytest.mark.smoke
def test_from_an_empty_folder_to_a_training_step(gym):
    files = {
        "doors.py": example("docs/tutorial.md", "# doors.py"),
        "tasks.csv": example("docs/tutorial.md", "prompt,doors"),
        "train.py": example("docs/tutorial.md", "# train.py"),
    }
    for name, text in files.items():
        (gym.folder / name).write_text(text)
    commands = example("docs/tutorial.md", "gym eval run") + example("docs/tutorial.md", "gym eval show")
    run, show, report = (shlex.split(line)[1:] for line in commands.replace("\\\n", "").splitlines())

    first = gym.start(*run)
    wait_for(lambda: gym.rows("doors.jsonl") or first.poll() is not None, 200)
    first.kill()
    first.wait()
    second = gym(*run, timeout=200)
    assert "Continuing from the journal" in second.stderr and "had already ended" in second.stdout
    assert len(gym.rows("doors.jsonl")) == 16
    assert "Pick a number from 1 to 3." in gym(*show).stdout
    gym(*report)
    assert all(word in (gym.folder / "doors_report.html").read_text() for word in ("No signal", "killed"))

    check = "print('Moved:', any(each.grad.any() for each in model.parameters()))"
    trained = subprocess.run(
        [sys.executable, "-c", files["train.py"] + check], cwd=gym.folder, capture_output=True, text=True
    )
    assert "Moved: True" in trained.stdout, trained.stdout + trained.stderr
