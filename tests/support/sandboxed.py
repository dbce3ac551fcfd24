"""Sandboxes and scripts for tests, in a file that a child process can load."""

import os
import random
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from gym_adapters import Sandbox
from gym_core import items

DESCRIBE = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r tail -v -n +1"


def bash(command):
    return [items.function_call("bash", {"command": command})]


def turn_of(request):
    return sum(message["role"] == "assistant" for message in request.messages)


def commands(*scripts):
    """A model that runs these, one in each turn. One that is no string is a whole reply."""

    def script(request):
        if (turn := turn_of(request)) >= len(scripts):
            return "Done."
        return bash(scripts[turn]) if isinstance(scripts[turn], str) else scripts[turn]

    return script


class Described(Sandbox):
    async def seed(self):
        await self.write("log", "seeded\n")

    async def verify(self, response):
        files = (await self.run(DESCRIBE)).output
        return {"reward": len(files), "files": files}


def meddle(request):
    """Appends, deletes, renames and changes modes. Each command prints the log, so the tokens depend on the files."""
    turn = turn_of(request)
    if turn == int(os.environ.get("COMMANDS", "20")):
        return "Done."
    rng = random.Random(request.seed)
    a, b = rng.sample("abcd", 2)
    command = rng.choice(
        [
            f"mkdir -p {a}/in; echo {turn} >> {a}/in/file",
            f"mkdir -p {a}; echo {turn} >> {a}/top",
            f"rm -rf {a}",
            f"rm -rf {a}; mkdir {a}",
            f"rm -rf {b}; mv {a} {b}",
            f"mv {a}/top {a}/moved",
            f"chmod -R {rng.choice(['700', '755', '500'])} {a}",
            f"ln -sfn {b} {a}.link",
        ]
    )
    return bash(f"{{ {command}; }} 2>/dev/null; echo {turn} >> log; wc -l < log")


def saved_contents(journal):
    """How many pieces of files a journal holds."""
    with closing(sqlite3.connect(f"file:{journal}?mode=ro", uri=True)) as database:
        return database.execute("SELECT count(*) FROM records WHERE slot = 'content'").fetchone()[0]


def processes_marked_under(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(folder) in (process / "cmdline").read_bytes() + (process / "environ").read_bytes():
                found.append(process.name)
        except OSError:
            continue
    return found


def left_in(scratch):
    return list(Path(scratch or tempfile.gettempdir()).glob("gym-sandboxes-*/*"))
