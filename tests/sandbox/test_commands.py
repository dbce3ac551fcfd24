"""What a model can and cannot do in a sandbox. The guards are tried on files and listeners that are made here."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from gym_adapters import Bubblewrap, Sandbox, Unconfined
from gym_adapters.sandboxes.contract import check_backend
from gym_core import SetupError, items
from gym_core.rollout.excuses import Disturbed
from gym_core.sandbox.commands import result_of
from support.clock import LIMIT
from support.harness import run_one, tool_outputs
from support.sandboxed import Described, commands

pytestmark = pytest.mark.anyio


class Small(Described):
    memory_mib, max_processes, disk_mib, max_output_bytes = 64, 20, 4, 400


async def outputs_of(environment, *scripts, **options):
    outcome = await run_one(environment, commands(*scripts), **options)
    assert outcome.failure is None
    return tool_outputs(outcome)


@pytest.mark.parametrize("backend", [Bubblewrap(), Unconfined()])
def test_backends_keep_the_contract(backend):
    check_backend(backend)


def test_the_contract_notices_a_backend_that_forgets_modes():
    class Forgetful(Unconfined):
        def open(self, image, workdir, tree, contents):
            tree.nodes.update({path: node._replace(mode=node.mode | 0o700) for path, node in tree.nodes.items()})
            return super().open(image, workdir, tree, contents)

    with pytest.raises(AssertionError, match="restored files"):
        check_backend(Forgetful())


async def test_a_verifier_runs_this_python_on_the_models_files():
    class FixTheBug(Sandbox):
        async def seed(self):
            await self.write("src/app.py", "ANSWER = 41\n")

        async def verify(self, response):
            done = await self.run(
                "cd src && python -c 'import app, sys; print(sys.prefix); sys.exit(app.ANSWER != 42)'"
            )
            return {"reward": float(done.code == 0), "said": done.output, "missing": await self.read("nothing")}

    fixed = await run_one(FixTheBug, commands("sed -i s/41/42/ src/app.py"))
    assert (fixed.reward, fixed.result["said"], fixed.result["missing"]) == (1, f"{sys.prefix}\n", None)
    assert (await run_one(FixTheBug, commands())).reward == 0


async def test_nothing_of_the_host_is_in_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-of-the-run")
    (secret := tmp_path / "answers.txt").write_text("42")
    null = Path("/dev/null").stat()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert subprocess.run(["bash", "-c", connect]).returncode == 0
        outputs = await outputs_of(
            Described,
            f"! ({connect})",
            f"! cat {secret} && ! ls {Path(__file__).parent}",
            "! grep -ql a-key-of-the-'run' /proc/*/environ",
            f"! test -w /usr/bin && ! test -w {sys.prefix}/lib && ! test -w /proc/sys/kernel/core_pattern",
            f"test $(stat -c %d:%i /dev/null) != {null.st_dev}:{null.st_ino} || ! test -O /dev/null",
            f"ln -s {secret} link && mkdir {secret.parent} -p && echo changed > link",
        )
    assert [each.splitlines()[-1] for each in outputs] == ["[exit code 0]"] * 6
    assert secret.read_text() == "42"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("yes", "printed more than 64 MiB"),
        ("python -c 'import time; a = b\"x\" * 2**27; time.sleep(60)'", "more than 64 MiB of memory"),
        ("for i in $(seq 30); do sleep 60 & done; wait", "more than 20 processes"),
        ("echo lost >> log; head -c 100M /dev/zero > big", "undone"),
        ("echo lost >> log; for i in $(seq 1100); do : > f$i; done", "undone"),
        ("echo lost >> log; for i in $(seq 30); do d=$(printf %0200d 0); mkdir $d; cd $d; done", "undone"),
        ("sleep 60 &", "background processes were stopped"),
        ("trap 'kill 0' EXIT", "exit code 143"),
        ("echo 'bwrap: failed' >&2; exit 1", "bwrap: failed\n[exit code 1]"),
        ("printf 'a\\377b'", "a\ufffdb"),
        ("echo \0", "no NUL"),
        ("#" * 200_000, "may have 120000 bytes"),
        ("seq 100000", "bytes left out ...]"),
    ],
    ids=range(13),
)
async def test_a_mistake_is_a_result_and_the_episode_goes_on(script, said):
    first, second = await outputs_of(Small, script, "cat log; ls")
    assert said in first
    assert second == "seeded\nlog\n[exit code 0]"


async def test_long_output_keeps_its_head_and_tail():
    [output] = await outputs_of(Small, "seq 100000")
    assert output.startswith("1\n2\n") and output.endswith("99999\n100000\n[exit code 0]") and len(output) < 500


async def test_a_hang_is_a_result_even_past_the_step_timeout(clock):
    class Patient(Sandbox):
        async def verify(self, response):
            async with anyio.create_task_group() as tasks:
                clock.skip(LIMIT / 2)
                tasks.start_soon(anyio.to_thread.run_sync, clock.skip, LIMIT / 2 + 1)  # Once the command is under way.
                return {"reward": 0, "limit": (await self.run("sleep 600", timeout=0.2)).limit}

    assert (await run_one(Patient, commands(), step_timeout=LIMIT)).result["limit"] == "time"


@pytest.mark.parametrize("wreck", ["rm -r /sandbox", "cd /; rm -r sandbox; touch sandbox", "chmod 000 . /", "rm /bin"])
async def test_a_model_that_wrecks_its_sandbox_is_still_scored(wreck):
    assert (await run_one(Described, commands(wreck, "true"))).reward is not None


@pytest.mark.parametrize(
    ("wreck", "reward"),
    [
        ("touch tests", 0),
        ("rm /bin", 0),
        ("rm /bin; mkdir /bin; printf '#!/usr/bin/sh\\nsleep 600' > /bin/sh; chmod +x /bin/sh", 0),
        ("echo /missing.so > /etc/ld.so.preload", 1),
    ],
    ids=range(4),
)
async def test_a_model_cannot_escape_its_score_by_keeping_the_tests_out(wreck, reward):
    class Graded(Sandbox):
        async def verify(self, response):
            self.command_timeout = 60 if "sleep" not in wreck else 2
            await self.write("tests/check", "true")
            return (await self.run("true")).code == 0

    assert (await run_one(Graded, commands(wreck))).reward == reward


async def test_a_verifiers_own_bad_write_is_a_failure():
    class Wrong(Sandbox):
        async def verify(self, response):
            await self.write("/usr/check", "true")

    assert "Cannot write /usr/check" in (await run_one(Wrong, commands())).failure.message


async def test_a_read_only_working_folder_is_refused():
    with pytest.raises(SetupError, match="read-only without an image"):
        await run_one(type("InUsr", (Described,), {"workdir": "/usr/src/app"}), commands())


async def test_memory_that_forks_share_counts_once():
    forks = "import os, time; a = b'x' * 2**24; [os.fork() for _ in range(3)]; time.sleep(0.3)"
    [output] = await outputs_of(Small, f'python -c "{forks}"')
    assert output.endswith("[exit code 0]")


@pytest.mark.parametrize(("code", "report"), [(-15, "started\n"), (137, "started\n"), (137, "")])
def test_a_kill_from_outside_is_no_result(code, report):
    assert result_of(137, "started\nended\n", b"", None, has_run=True).code == 137
    with pytest.raises(Disturbed):
        result_of(code, report, b"", None, has_run=True)


async def test_a_full_disk_does_not_stop_the_verifier():
    class Graded(Small):
        async def verify(self, response):
            await self.write("tests.bin", bytes(2**20))
            return (await self.run("test -s full")).code == 0

    assert (await run_one(Graded, commands("head -c 4000k /dev/zero > full"))).reward == 1


async def test_the_tools_for_files():
    def call(name, **arguments):
        return [items.function_call(name, arguments)]

    outputs = await outputs_of(
        Described,
        call("write_file", path="-a b/$x.sh", content="one\ntwo\ntwo\n"),
        "chmod 751 ./-a*/*; printf '\\377\\r\\n' >> ./-a*/'$x.sh'",
        call("edit_file", path="-a b/$x.sh", old="two", new="2"),
        call("edit_file", path="-a b/$x.sh", old="one", new="1"),
        call("view_file", path="-a b/$x.sh", first_line=1, lines=2),
        "stat -c %a ./-a*/*; tail -c 3 ./-a*/* | od -An -tx1",
        call("view_file", path="/dev/zero"),
        call("write_file", path="/usr/bin/ls", content=""),
    )
    assert "occurs 2 times" in outputs[2]
    assert outputs[4:6] == ["1\t1\n2\ttwo\n[The file has 4 lines.]", "751\n ff 0d 0a\n[exit code 0]"]
    assert "is not a file" in outputs[6] and "Read-only" in outputs[7]


async def test_without_confinement_it_refuses_to_start(tmp_path):
    (old := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: Unknown option --overlay-src' >&2; exit 1\n")
    old.chmod(0o755)
    for program, said in ((tmp_path / "missing", "there is no"), (old, "Unknown option")):
        with pytest.raises(SetupError, match=f"(?s){said}.*conda install.*Unconfined"):
            await run_one(type("Refused", (Described,), {"backend": Bubblewrap(program)}), commands())


async def test_a_broken_sandbox_is_a_failure(tmp_path):
    real = shutil.which(os.environ.get("GYM_BWRAP", "bwrap"))
    (flaky := tmp_path / "bwrap").write_text(
        f'#!/bin/sh\ncase "$*" in *xargs*) echo "bwrap: No space left on device" >&2; exit 1;; esac\nexec {real} "$@"\n'
    )
    flaky.chmod(0o755)
    outcome = await run_one(type("Flaky", (Described,), {"backend": Bubblewrap(flaky)}), commands("true"))
    assert outcome.reward is None and "No space left" in outcome.failure.message


async def test_a_full_disk_of_the_host_stops_the_run_and_is_not_the_models_fault():
    script = commands("echo x > /dev/full; true")
    assert (await run_one(Small, script)).reward is not None
    with pytest.raises(SetupError, match="is full"):
        await run_one(type("LargerThanTheDisk", (Described,), {"disk_mib": 2**32}), script)


async def test_a_command_runs_again_if_the_machine_ran_out_of_memory(monkeypatch):
    kills = [0, 1]

    def script(request):
        for module in ("bubblewrap", "supervising"):
            monkeypatch.setattr(
                f"gym_adapters.sandboxes.{module}.kills_for_memory", lambda: kills.pop(0) if kills else 1
            )
        return commands("echo x >> log")(request)

    outcome = await run_one(Described, script, max_attempts=1)
    assert not kills and outcome.result["files"].endswith("seeded\nx\n")
