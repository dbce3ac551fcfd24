"""What every backend must do. Call `check_backend` in the tests of a new one."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from attrs import evolve

from gym_adapters.sandboxes.backend import Box, Command, SandboxBackend
from gym_core import parts
from gym_core.sandbox.commands import CommandLimits, Completed, Limit
from gym_core.sandbox.tree import FileTree

_LIMITS = CommandLimits(seconds=60, memory_mib=512, processes=64, output_bytes=100_000, disk_mib=16)
_STEPS = (
    "mkdir -p empty a/b gone/deep && echo 1 > a/b/file && echo 2 > gone/deep/file && echo old > again",
    "echo more >> a/b/file && chmod 751 a/b/file && ln -s a/b/file link && ln -s /nowhere broken && mkfifo pipe",
    "rm -r gone again && mkdir again && echo twin > one && ln one two && printf x > \"$(printf 'not\\377text')\"",
    "mv a c && truncate -s 3M sparse && echo locked > secret && chmod 000 secret && chmod 500 c",
)
_DESCRIBE = (
    "find . -mindepth 1 ! -type d -printf '%p %y %m %n %s %l %T@\\n' | sort; "
    "find . -mindepth 1 -type d -printf '%p %m %T@\\n' | sort; cat c/b/file one; cksum sparse"
)


def check_backend(backend: SandboxBackend) -> None:
    """Raises `AssertionError` for the first promise that it breaks."""
    backend.prepare()
    _check_commands(backend)
    _check_files_come_back(backend)


@contextmanager
def _opened(backend: SandboxBackend, tree: FileTree, contents: parts.Parts) -> Iterator[Box]:
    with closing(backend.open(None, "/sandbox", tree, contents)) as box:
        yield box


def _run(box: Box, script: str) -> Completed:
    return box.run(Command(script=script, limits=_LIMITS))


def _check_commands(backend: SandboxBackend) -> None:
    with _opened(backend, FileTree(), {}) as box, _opened(backend, FileTree(), {}) as other:
        done = _run(box, "echo out; echo err >&2; touch mine; exit 3")
        assert (done.code, done.output, done.limit) == (3, "out\nerr\n", None), f"a result is wrong: {done}"
        assert _run(other, "test -e mine").code == 1, "two sessions share a working folder"
        with tempfile.TemporaryFile() as stdin:
            stdin.write(b"given ")
            stdin.seek(0)
            done = box.run(Command(script='cat; echo "$NAME"', limits=_LIMITS, env={"NAME": "a b"}, stdin=stdin))
        assert done.output == "given a b\n", f"stdin or a variable was lost: {done}"
        assert _run(box, "sleep 600 &").left_processes, "a background process was not reported"
        detach = (
            "setsid sh -c 'touch detached; exec sleep 600' >/dev/null 2>&1 & until rm detached; do sleep 0.01; done"
        )
        if not _run(box, "command -v setsid").code:
            assert _run(box, detach).left_processes, "a process that had left its command's group was not reported"
        done = box.run(Command(script="sleep 600", limits=evolve(_LIMITS, seconds=0.1)))
        assert done.limit is Limit.TIME, f"a command that hangs gave {done}"
        assert _run(box, "yes").limit is Limit.OUTPUT, "a flood of output was not stopped"
        stop = threading.Event()
        stop.set()
        assert box.run(Command(script="sleep 30", limits=_LIMITS, stop=stop)).limit, "a command was not stopped"


def _check_files_come_back(backend: SandboxBackend) -> None:
    tree = FileTree()
    saved: dict[str, bytes] = {}
    with _opened(backend, tree, {}) as box:
        for script in _STEPS:
            done = _run(box, script)
            assert done.code == 0, f"{script!r} gave {done}"
            parts.update(saved, tree.take_changes())
        expected = _run(box, _DESCRIBE).output
        assert "./one f 644 2" in expected.replace("f 664", "f 644"), f"files were lost between commands: {expected}"
        assert not tree.take_changes(), "a command that only reads has changed the saved files"
    with _opened(backend, FileTree.from_parts(saved), saved) as box:
        found = _run(box, _DESCRIBE).output
    assert found == expected, f"the restored files are\n{found}\nand not\n{expected}"
