"""Finds the docs' examples, and runs them as a reader would."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
NOT_RUN = ("console", "text", "mermaid")
"""Blocks that show what is printed or drawn."""


def examples_on(page):
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in blocks if language not in NOT_RUN]


def example(page, containing):
    """The one example on `page` with those words.

    Write both arguments as literals: tests/docs/test_pages.py reads them to find an example that no test takes.
    """
    found = [text for text in examples_on(page) if containing in text]
    assert len(found) == 1, f"{len(found)} examples on {page} contain {containing!r}"
    return found[0]


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(gym, script):
    """Runs each line, and returns what the last printed. Under `sh`, each `gym` would cost a new interpreter."""
    for line in script.replace("\\\n", "").splitlines():
        if line.startswith("gym "):
            printed = gym(*shlex.split(line, comments=True)[1:]).stdout
        else:
            printed = subprocess.check_output(line, shell=True, cwd=gym.folder, text=True)
    return printed


def readme_command(gym):
    """Writes the README's counter.py and rows.jsonl, and returns the words of the command that runs them."""
    (gym.folder / "counter.py").write_text(example("README.md", "# counter.py"))
    write_rows, command = example("README.md", "> rows.jsonl").splitlines()
    subprocess.run(write_rows, shell=True, cwd=gym.folder, check=True)
    return shlex.split(command)[1:]
