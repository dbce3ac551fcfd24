"""A fork of `support.forks` cannot be told from a new interpreter, except by what it has imported."""

import json
import os
import signal
import subprocess

import pytest

SCRIPT = """
import json, os, sys
seen = [sys.argv[1:], os.getcwd(), os.environ["WORD"], input(), os.getpid(), os.getsid(0)]
print(json.dumps([seen, "gym_cli" in sys.modules]), flush=True)
sys.exit(int(input()))
"""


@pytest.mark.parametrize("forked", ["1", "0"])
@pytest.mark.parametrize("status", [3, -signal.SIGKILL])
def test_a_child_gets_what_popen_was_given_and_reports_how_it_ended(gym, forked, status):
    (gym.folder / "child.py").write_text(SCRIPT)
    env = {"WORD": "größe", "GYM_TEST_FORK": forked}
    child = gym.start("a b", script="child.py", env=env, stdin=subprocess.PIPE, start_new_session=True)
    print("line", file=child.stdin, flush=True)
    seen, has_imported = json.loads(child.stdout.readline())
    assert seen == [["a b"], str(gym.folder), "größe", "line", child.pid, child.pid]
    assert has_imported == (forked == "1")
    assert child.poll() is None

    if status < 0:
        os.kill(child.pid, -status)
    else:
        print(status, file=child.stdin, flush=True)
    assert child.wait(60) == status
