import contextlib
import io
import json
import logging
import sys
import threading
from types import SimpleNamespace

import pytest

from gym_cli import app, output
from support.command import wait_for


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """Runs a `gym` command that starts no rollout in this process, which is ten times as quick."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("gym_adapters")  # A command takes it over, and later tests read it with `caplog`.
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])

    def run(*arguments, status=0):
        words, out, err = [*map(str, arguments)], io.StringIO(), io.StringIO()
        monkeypatch.setattr(sys, "argv", ["gym", *words])
        monkeypatch.setattr(output, "_stdout", out)
        monkeypatch.setattr(output, "leave", sys.exit)
        logger.handlers.clear()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
            app.run(words)
        assert status in (None, ended.value.code), out.getvalue() + err.getvalue()
        return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())

    run.json = lambda *arguments, **options: json.loads(run(*arguments, "--json", **options).stdout)
    return run


@pytest.fixture
def hang(tmp_path, monkeypatch):
    """An expression for a verifier. A `quick` command's --timeout passes once that has begun, and never by itself."""
    mark = tmp_path / "hangs"

    class Timer(threading.Timer):
        def run(self):
            wait_for(lambda: self.finished.is_set() or mark.exists())
            if not self.finished.is_set():
                hang.waited = self.interval
                self.function()

    monkeypatch.setattr(threading, "Timer", Timer)
    hang = SimpleNamespace(code=f"(open({str(mark)!r}, 'w').close() or __import__('time').sleep(600))", waited=None)
    return hang
