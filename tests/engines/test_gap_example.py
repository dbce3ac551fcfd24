"""The example in docs/engines.md that measures the logprob gap."""

import os
import re
import shlex
import subprocess

from support.docs import ROOT, example, shell


def test_the_documented_commands_measure_the_gap(gym, server):
    serve, measure = example("docs/engines.md", "logprob_gap.py").replace("\\\n", "").splitlines()
    launcher, _, command = serve.partition(" -- ")
    assert launcher.startswith("scripts/engines/serve ")  # These tests already run under it.
    shell(gym, command.replace("http://127.0.0.1:8000/v1", server.url))

    _, script, rows = shlex.split(measure)
    printed = subprocess.check_output([os.environ["ENGINE_PYTHON"], ROOT / script, gym.folder / rows], text=True)
    gaps = [float(gap) for gap in re.findall(r"largest gap (\S+)", printed)]
    assert len(gaps) == 2 and max(gaps) < 1e-3, printed
