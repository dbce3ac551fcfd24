"""A sandbox's files come back exactly, are stored once, and leave nothing behind."""

import base64
import json
import random
import re
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from gym_adapters import Bubblewrap, ProcessExecutor, ResourcesServer, Rollouts, Sandbox, Unconfined
from gym_adapters.engines import ScriptedEngine
from gym_adapters.sandboxes.backend import Command
from gym_adapters.sandboxes.shared import SharedLayer
from gym_core import EngineError, SetupError, parts
from gym_core.sandbox.commands import CommandLimits
from gym_core.sandbox.tree import FileTree, Node
from support import sandboxed
from support.cluster import http
from support.command import TOKEN, read_jsonl, wait_for, write_jsonl
from support.harness import row, run_one, tool_outputs
from support.sandboxed import DESCRIBE, Described, commands, left_in, processes_marked_under, saved_contents, turn_of

pytestmark = pytest.mark.anyio


def failing_once_in_each_turn(script):
    """So each turn is a new attempt, on restored files."""
    failed = set()

    def flaky(request):
        if (turn := turn_of(request)) not in failed:
            failed.add(turn)
            raise EngineError("once")
        return script(request)

    return flaky


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("gym_core.rollout.recovery._RETRY_PAUSE_SECONDS", 0)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A small root file system, made of this machine's programs, with files in its working folder."""
    root = tmp_path_factory.mktemp("image")
    names = ["sh", "find", "sort", "xargs", "tail", "rm", "mkdir", "mv", "ln", "chmod", "cat", "ls", "touch", "head"]
    for name in names:
        libraries = re.findall(
            r"/\S+", subprocess.run(["ldd", shutil.which(name)], capture_output=True, text=True).stdout
        )
        for source, path in {shutil.which(name): f"/bin/{name}", **{each: each for each in libraries}}.items():
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / path[1:])
    for path in ("a/a/f", "a/b/f", "a/f", "b/f", "f"):
        (root / "sandbox" / path).parent.mkdir(parents=True, exist_ok=True)
        (root / "sandbox" / path).write_text(f"base {path}\n")
    return root


async def test_an_image_whose_files_could_not_be_read_is_refused(image, tmp_path):
    class Headless(Sandbox):
        async def verify(self, response):
            return await self.read("f") is not None

    Headless.image = shutil.copytree(image, tmp_path / "image", ignore=shutil.ignore_patterns("head"))
    with pytest.raises(SetupError, match="has no `head`"):
        await run_one(Headless, commands())


def random_script(rng):
    def path():
        return "/".join(rng.choices("ab", k=rng.randint(0, 2)) + rng.choices("abf"))

    forms = ["rm -rf {0}", "mkdir -p {0}", "rm -rf {0}; mkdir -p {0}", "echo x >> {0}", "rm -rf {0}; echo y > {0}"]
    forms += ["rm -rf {1}; mv -T {0} {1}", "rm -rf {0}; ln -s nowhere {0}", "chmod 750 {0}"]
    return (
        "umask 022; { " + "; ".join(rng.choice(forms).format(path(), path()) for _ in range(2)) + "; } 2>/dev/null; :"
    )


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(each, marks=pytest.mark.thorough) for each in range(3, 60))]
)
async def test_layers_over_an_image_give_what_a_plain_folder_does(image, tmp_path, no_pauses, seed):
    rng = random.Random(seed)
    scripts = [f"{random_script(rng)}; ls -R >/dev/null; {DESCRIBE}" for _ in range(12)]
    plain = shutil.copytree(image / "sandbox", tmp_path / "plain")
    env = {"PATH": "/usr/bin:/bin", "LANG": "C"}
    expected = [
        subprocess.run(["sh", "-c", each], cwd=plain, env=env, capture_output=True, text=True) for each in scripts
    ]

    environment = type("OnImage", (Sandbox,), {"image": image, "verify": lambda self, response: 0})
    for model in (commands(*scripts), failing_once_in_each_turn(commands(*scripts))):
        outcome = await run_one(environment, model, max_attempts=99)
        assert tool_outputs(outcome) == [f"{each.stdout}[exit code 0]" for each in expected]
    assert (image / "sandbox/f").read_text() == "base f\n"


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(each, marks=pytest.mark.thorough) for each in range(3, 60))]
)
def test_sessions_on_a_shared_layer_each_give_and_save_what_a_plain_folder_does(image, tmp_path, seed):
    rng = random.Random(seed)
    limits = CommandLimits(seconds=60, memory_mib=512, processes=9, output_bytes=99_999, disk_mib=99)

    def check(box, plain, script):
        script = f"{script}; ls -R >/dev/null; {DESCRIBE}"
        env = {"PATH": "/usr/bin:/bin", "LANG": "C"}
        expected = subprocess.run(["sh", "-c", script], cwd=plain, env=env, capture_output=True, text=True).stdout
        assert box.run(Command(script=script, limits=limits, is_scoring=True)).output == expected

    def play(tree, source, plain, saved):
        with closing(Bubblewrap().open(image, "/sandbox", tree, source)) as box:
            for _ in range(10):
                check(box, plain, random_script(rng))
                parts.update(saved, tree.take_changes())

    trunk, inherited = shutil.copytree(image / "sandbox", tmp_path / "trunk"), {}
    play(FileTree(), {}, trunk, inherited)
    shared = SharedLayer.take(tmp_path)
    shared.lay_out(inherited)
    for member in ("first", "second"):
        plain, saved = shutil.copytree(trunk, tmp_path / member, symlinks=True), dict(inherited)
        play(shared.new_tree(), shared, plain, saved)
        with closing(Bubblewrap().open(image, "/sandbox", FileTree.from_parts(saved), saved)) as restored:
            check(restored, plain, "true")
    shared.release()


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(each, marks=pytest.mark.thorough) for each in range(3, 60))]
)
async def test_forks_on_sealed_layers_give_what_a_plain_folder_does(image, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("gym_adapters.sandboxes.layers.is_worth_sealing", lambda held, below: rng.random() < 0.3)
    scripts = [f"{DESCRIBE}; {random_script(rng)}; ls -R >/dev/null" for _ in range(10)]
    plain = shutil.copytree(image / "sandbox", tmp_path / "plain")
    env = {"PATH": "/usr/bin:/bin", "LANG": "C"}
    done = [subprocess.run(["sh", "-c", each], cwd=plain, env=env, capture_output=True, text=True) for each in scripts]

    environment = type("OnImage", (Sandbox,), {"image": image, "verify": lambda self, response: 0})
    async with Rollouts(environment, ScriptedEngine(commands(*scripts)), journal=None, keep_steps=True) as rollouts:
        outcomes = list((await rollouts.run(row())).outcomes)
        for turn in range(1, len(scripts)):
            fork = await rollouts.fork(rng.choice(outcomes).rollout_id, turn=turn)
            outcomes += (await rollouts.wait_for(fork)).outcomes
    for outcome in outcomes:
        assert tool_outputs(outcome) == [f"{each.stdout}[exit code 0]" for each in done]


class PlainlyDescribed(Described):
    backend = Unconfined()


SCRIPTS = ("echo x >> log; mkdir empty", "echo x >> log; ln -s log link; chmod 600 log", "rm link; wc -l < log")


@pytest.mark.parametrize("where", ["here", "unconfined", "isolated", "served", "worker"])
async def test_each_command_counts_once_wherever_the_session_is(gym, no_pauses, where):
    environment, options = PlainlyDescribed if where == "unconfined" else Described, {}
    if where == "isolated":
        options["executor"] = ProcessExecutor()
    if where == "worker":
        options["workers"] = 1
    if where == "served":
        server = gym.start(
            "serve", "resources", f"{sandboxed.__file__}:Described", "--port", 0, env={"GYM_CONTROL_TOKEN": TOKEN}
        )
        environment = ResourcesServer(re.search(r"http\S+", server.stderr.readline())[0], control_token=TOKEN)
    scripts = (*SCRIPTS, "od -An -N8 -tx1 /dev/urandom | tee random", "cat random; rm random")
    outcome = await run_one(environment, failing_once_in_each_turn(commands(*scripts)), max_attempts=9, **options)

    outputs = tool_outputs(outcome)
    assert outputs[2] == "3\n[exit code 0]" and outputs[3] == outputs[4]
    assert outcome.result["files"] == "./empty d 755 \n./log f 600 \n==> ./log <==\nseeded\nx\nx\n"


async def test_git_takes_restored_files_for_unchanged(no_pauses):
    # The index is dated later than the file, or git would compare the contents anyway.
    commit = "touch -d yesterday log; git init -q; git add log; git -c user.name=a -c user.email=a@a commit -qm a"
    model = failing_once_in_each_turn(
        commands(commit, "git diff-files --quiet", "echo x >> log; git diff-files --quiet")
    )
    outputs = tool_outputs(await run_one(Described, model, max_attempts=9))
    assert outputs == ["[exit code 0]", "[exit code 0]", "[exit code 1]"]


async def test_equal_content_is_stored_once_and_freed(tmp_path):
    arrived, release = [], anyio.Event()

    async def script(request):
        if turn_of(request) < 2:
            return commands("seq 400000 > one; cp one two; echo old > three", "echo new > three")(request)
        arrived.append(request)
        await release.wait()
        return "Done."

    async with Rollouts(Described, ScriptedEngine(script), journal=tmp_path / "journal") as rollouts:
        kept, cancelled = [await rollouts.submit(row(), size=2) for _ in range(2)]
        await anyio.to_thread.run_sync(wait_for, lambda: len(arrived) == 4)
        await rollouts.cancel(cancelled)
        await rollouts.checkpoint(tmp_path / "running")
        release.set()
        [group] = await rollouts.take()
        await rollouts.acknowledge(kept)

    [copy] = (tmp_path / "running").glob("*.sqlite")
    assert saved_contents(copy) == 3 + 2  # The pieces of the large file, the log, and "new".
    assert saved_contents(tmp_path / "journal") == 0

    async with Rollouts(Described, ScriptedEngine(script), journal=tmp_path / "elsewhere/journal") as rollouts:
        await rollouts.restore(tmp_path / "running")
        [again] = await rollouts.take()
        assert rollouts.progress.new_turns == 2
    assert [each.result["files"] for each in again.outcomes] == [each.result["files"] for each in group.outcomes]


async def test_files_of_another_layout_are_not_used(no_pauses, caplog):
    class Moving(Described):
        places = ["/second", "/first"]  # noqa: RUF012
        transient = ("workdir", "places")

        def __init__(self):
            self.workdir = self.places.pop() if self.places else "/second"

    outcome = await run_one(Moving, failing_once_in_each_turn(commands("pwd; cat log")), max_attempts=9)
    assert tool_outputs(outcome) == ["/second\nseeded\n[exit code 0]"]
    assert "another backend, image or working folder" in caplog.text


def test_appending_to_a_large_file_changes_only_its_end():
    tree = FileTree()
    limits = CommandLimits(seconds=60, memory_mib=512, processes=9, output_bytes=99, disk_mib=99)
    with closing(Bubblewrap().open(None, "/sandbox", tree, {})) as box:
        box.run(Command(script="seq 600000 > large", limits=limits))
        before = sum(map(len, tree.take_changes().values()))
        box.run(Command(script="echo x >> large", limits=limits))
    assert sum(len(each or b"") for each in tree.take_changes().values()) < 2**20 < before / 3


async def test_a_served_step_that_outgrows_a_reply_is_taken_again(gym, no_pauses):
    env = {"GYM_CONTROL_TOKEN": TOKEN, "GYM_MAX_MIB": "1"}
    server = gym.start("serve", "resources", f"{sandboxed.__file__}:Described", "--port", 0, env=env)
    environment = ResourcesServer(re.search(r"http\S+", server.stderr.readline())[0], control_token=TOKEN)
    model = failing_once_in_each_turn(commands("seq 300000 > /tmp/large", "echo x >> log", "wc -l < /tmp/large"))
    outcome = await run_one(environment, model, max_attempts=9)
    assert tool_outputs(outcome)[2] == "300000\n[exit code 0]" and outcome.result["files"].endswith("seeded\nx\n")


def test_a_servers_checkpoint_has_equal_content_once_and_names_what_damage_costs(gym):
    env = {"GYM_CONTROL_TOKEN": TOKEN}
    command = ("serve", "resources", f"{sandboxed.__file__}:Described", "--port", 0, "--checkpoint-root", ".")
    first, second = (re.search(r"http\S+", gym.start(*command, env=env).stderr.readline())[0] for _ in range(2))
    cookies = {}
    for name in ("a", "b", "c"):
        seeded = http("POST", f"{first}/ng-rollout/{name}/seed_session", row())
        script = {"command": f"seq 100000 > large; echo only {name} > own"}
        cookies[name] = dict(
            http("POST", f"{first}/ng-rollout/{name}/bash", script, cookies=dict(seeded.cookies)).cookies
        )
    gym("checkpoint", "save", "saved", first, env=env)

    [index] = (gym.folder / "saved").glob("gym/*/*/index-*")
    assert 588_895 < index.stat().st_size < 2 * 588_895  # The size of the large file.
    index.write_bytes(index.read_bytes().replace(base64.b64encode(b"only c\n"), base64.b64encode(b"only d\n")))
    restored = gym("checkpoint", "restore", "saved", second, env=env)
    assert "a file that it holds is damaged" in restored.stdout + restored.stderr
    for name in ("a", "b"):
        script = {"command": "wc -l < large; cat own"}
        shown = http("POST", f"{second}/ng-rollout/{name}-a1/bash", script, cookies=cookies[name])
        assert shown.text == f"100000\nonly {name}\n[exit code 0]"


@pytest.mark.parametrize("path", ["../out", "/out", "link/out", "folder/../../out", "folder/.."])
def test_a_saved_path_cannot_lead_out(path):
    tree = FileTree()
    tree.put(b"link", Node(0o120777, 0, target=b"/"))
    tree.put(b"folder", Node(0o40755, 0))
    saved = tree.take_changes()
    assert FileTree.from_parts(saved).nodes == tree.nodes
    tree.put(path.encode(), Node(0o100644, 0))
    with pytest.raises(ValueError, match="not in a saved folder"):
        FileTree.from_parts({**saved, **tree.take_changes()})


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("rollouts", "length", "kills"), [(8, 6, 3), pytest.param(200, 20, 20, marks=pytest.mark.thorough)]
)
@pytest.mark.slow
def test_killed_runs_end_as_an_unbroken_one_and_leave_nothing(gym, rollouts, length, kills):
    scratch, turns = gym.folder / "scratch", gym.folder / "turns"
    (gym.folder / "model.py").write_text(
        "from support.sandboxed import meddle\n"
        "def script(request):\n"
        f"    with open({str(turns)!r}, 'a') as file: file.write('.')\n"
        "    return meddle(request)\n"
    )
    write_jsonl(gym.folder / "rows.jsonl", [row(f"Task {number}.") for number in range(rollouts)])
    env = {"GYM_SANDBOX_DIR": str(scratch), "COMMANDS": str(length), "PYTHONPATH": str(Path(__file__).parents[1])}

    def command(output, *more):
        environment = ("--environment", f"{sandboxed.__file__}:Described", "-i", "rows.jsonl", "-o", output)
        return (
            "eval",
            "run",
            *environment,
            "--engine",
            "scripted",
            "--model",
            "model.py:script",
            "--capture-tokens",
            *more,
        )

    def kill_at(point, *arguments, how=signal.SIGKILL):
        process = gym.start(*arguments, env=env)
        wait_for(lambda: turns.stat().st_size >= point, 600)
        process.send_signal(how)
        process.communicate()
        wait_for(lambda: not left_in(scratch) and not processes_marked_under(scratch))

    def results(name):
        tokens = next(gym.folder.glob(f"{name}_train*.jsonl"))
        return gym.rows(f"{name}.jsonl"), sorted(map(json.dumps, read_jsonl(tokens)))

    gym(*command("unbroken.jsonl"), env=env, timeout=600)
    total = turns.stat().st_size
    assert total == rollouts * (length + 1)
    assert all(
        each["files"].endswith("seeded\n" + "".join(f"{n}\n" for n in range(length))) for each in results("unbroken")[0]
    )

    turns.write_text("")
    for point in sorted(random.Random(0).sample(range(1, total * 3 // 4), kills)):
        kill_at(max(point, turns.stat().st_size + 1), *command("killed.jsonl", "--concurrency", 4))
    gym(*command("killed.jsonl"), env=env, timeout=600)
    assert results("killed") == results("unbroken")
    assert turns.stat().st_size <= total + kills * 4

    turns.write_text("")
    kill_at(total // 2, *command("lost.jsonl", "--checkpoint-dir", "saved"), how=signal.SIGTERM)
    shutil.move(gym.folder / "saved", gym.folder / "moved")
    gym(*command("restored.jsonl", "--checkpoint-dir", "moved"), env=env, timeout=600)
    assert results("restored") == results("unbroken")
    assert turns.stat().st_size <= total + 64
    wait_for(lambda: not left_in(scratch) and not processes_marked_under(scratch))


def test_the_next_start_removes_what_a_lost_machine_left(gym):
    write_jsonl(gym.folder / "rows.jsonl", [row()])
    run = "eval", "run", "--environment", f"{sandboxed.__file__}:Described", "-i", "rows.jsonl", "--engine", "scripted"
    env = {"GYM_SANDBOX_DIR": str(gym.folder)}
    gym(*run, "-o", "first.jsonl", "--max-steps", 1, env=env)
    [root] = gym.folder.glob("gym-sandboxes-*")
    (root / "stale/box/locked").mkdir(parents=True)
    (root / "stale/box").chmod(0)
    gym(*run, "-o", "second.jsonl", "--max-steps", 1, env=env)
    assert not (root / "stale").exists()
