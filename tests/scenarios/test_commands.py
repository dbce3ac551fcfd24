"""`gym checkpoint`, and `gym eval run` as the controller."""

import json
import signal
from functools import partial

import pytest

from support.cases import thorough
from support.cluster import ENV, SERVED, counter_row, reward_of
from support.command import WORLD, wait_for, write_jsonl
from support.harness import bundled

NAMES = ["a", "b", "c"]
SCRIPTED = ["--engine", "scripted", "--model", f"{SERVED}:script"]


@pytest.fixture
def command(gym):
    write_jsonl(gym.folder / "rows.jsonl", map(counter_row, NAMES))
    return ["eval", "run", "--input", "rows.jsonl", "--output", "out.jsonl", "--checkpoint-dir", "ck"]


def served(cluster):
    urls = cluster.urls
    flags = {"--agent-url": urls["agent"], "--resources-url": urls["resources"], "--model-url": urls["model"] + "/v1"}
    flags["--environment-url"] = urls.get("environment") or urls.get("relay")
    return [word for flag, url in flags.items() if url for word in (flag, url)]


def published(gym):
    return sorted(path.parent for path in gym.folder.glob("ck/*/checkpoint.json"))


def start_until_held(gym, cluster, *command, call=2):
    cluster.hold(f"call{call}")
    before, run = len(cluster.logged("held")), gym.start(*command, env=ENV)
    wait_for(lambda: len(cluster.logged("held")) == before + len(NAMES) or run.poll() is not None)
    assert run.poll() is None, run.stderr.read()
    return run


def save_by_signal(run):
    run.send_signal(signal.SIGUSR1)
    while not (line := run.stderr.readline()).startswith("Saved"):
        assert line and "failed" not in line


def kill(run):
    run.kill()
    run.wait()


@pytest.mark.parametrize("flow", ["typed", thorough("relay"), thorough("legacy")])
def test_sigterm_saves_the_servers_and_the_same_command_continues(gym, cluster, command, flow):
    command += [*served(cluster.lay_out(flow=flow).start()), "--capture-tokens"]
    assert "outside the checkpoint root" in gym(*command, "--checkpoint-dir", "../ck", env=ENV, status=1).stderr
    run = start_until_held(gym, cluster, *command)
    run.terminate()
    assert "Saved ckpt-" in gym.finish(run, 128 + signal.SIGTERM).stderr
    continued = gym.json("checkpoint", "inspect", "ck")["continued"]
    assert sorted(key.partition(".")[2] for key in continued) == ["0-0", "1-0", "2-0"]
    cluster.crash()
    cluster.release()

    summary = gym.json(*command, env=ENV)
    assert (summary["mean_reward"], summary["training_rows"], summary["untrainable_by_reason"]) == (1, 3, {})
    assert summary["recovery"]["rollouts_restored"] == 3
    assert [len(row["calls"]) for row in gym.rows("out_training_rows.jsonl")] == [3, 3, 3]
    assert all(cluster.calls(name) == [1, 2, 2, 3] and cluster.logged("tool", name) == [[1], [2]] for name in NAMES)
    assert cluster.holds_nothing()
    assert {cluster.status(name)["retired_rollouts"] for name in cluster.participants} == {0}


def test_damaged_checkpoint_gives_way_to_the_one_before_and_only_ours_are_deleted(gym, cluster, command):
    command += served(cluster.lay_out().start())
    (gym.folder / "ck").mkdir()
    (gym.folder / "ck/.env").write_text("mine")
    cluster.hold("call3")
    run = start_until_held(gym, cluster, *command)
    save_by_signal(run)
    (published(gym)[0] / "notes.txt").write_text("mine")
    save_by_signal(run)
    cluster.release("call2")
    wait_for(lambda: len(cluster.logged("held")) == 6)
    save_by_signal(run)
    kill(run)
    older, newest = published(gym)
    assert len([*gym.folder.glob("ck/.env"), *gym.folder.glob("ck/*/notes.txt")]) == 2
    next(newest.glob("gym/agent/agent/records-*")).unlink()
    cluster.release()

    done = gym(*command, env=ENV)
    assert f"warning: A checkpoint is passed over. {newest}" in done.stderr
    assert f"Restored {older.name}: 3 rollouts" in done.stderr
    assert [row["reward"] for row in gym.rows()] == [1, 1, 1]
    assert cluster.calls("a") == [1, 2, 3, 2, 3]


def test_a_killed_agent_goes_on_from_its_store_while_the_run_and_the_rest_keep_running(gym, cluster, command):
    command += [*served(cluster.lay_out(agent=["--store", "agent.sqlite"]).start()), "--capture-tokens"]
    run = start_until_held(gym, cluster, *command)
    cluster.kill("agent")
    cluster.release()
    cluster.start("agent")
    gym.finish(run)
    assert [row["reward"] for row in gym.rows()] == [1, 1, 1]
    assert [len(row["calls"]) for row in gym.rows("out_training_rows.jsonl")] == [3, 3, 3]
    assert all(cluster.calls(name).count(1) == 1 and cluster.logged("tool", name) == [[1], [2]] for name in NAMES)


@pytest.mark.parametrize("where", ["served", "in process"])
def test_costly_state_is_saved_at_checkpoints_and_the_journal_spares_later_model_calls(gym, cluster, command, where):
    if where == "served":
        command += ["--resources-url", cluster.add("resources", "resources", f"{SERVED}:Sandbox"), *SCRIPTED]
    else:
        command += ["--environment", f"{SERVED}:Sandbox", *SCRIPTED]
    cluster.start().hold("call3")
    run = start_until_held(gym, cluster, *command)
    assert not (gym.folder / "snapshots").exists()
    for _ in range(3):
        save_by_signal(run)
    assert sorted(each.name for each in (gym.folder / "snapshots").iterdir()) == [each.name for each in published(gym)]
    cluster.release("call2")
    wait_for(lambda: len(cluster.logged("held")) == 6)
    kill(run)
    cluster.crash()
    cluster.release()

    assert gym.json(*command, env=ENV)["mean_reward"] == 1
    assert (cluster.calls("a"), cluster.logged("tool", "a")) == ([1, 2, 3, 3], [[1], [2], [2]])
    assert len(cluster.logged("seed")) == 3


def test_periodic_checkpoint_stands_in_for_a_lost_journal(gym, cluster, command):
    command += ["--environment", f"{SERVED}:Counter", *SCRIPTED]
    (ahead := gym.folder / "ck/ckpt-29990101T000000.000000-00000000").mkdir(parents=True)  # From a faster clock.
    run = start_until_held(gym, cluster, *command, "--checkpoint-every", 0.05)
    before = set(published(gym))
    wait_for(lambda: len(set(published(gym)) - before) == 2)
    kill(run)
    assert min(published(gym)) > ahead
    for file in gym.folder.glob("out*"):
        file.unlink()
    cluster.release()

    assert "seed (was 0, now 1)" in gym(*command, "--seed", 1, status=1, env=ENV).stderr
    assert gym.json(*command, env=ENV)["recovery"]["turns_saved"] == 3
    assert cluster.calls("a") == [1, 2, 2, 3]


def test_sigterm_does_not_wait_for_or_believe_a_step_in_this_process(gym, command):
    write_jsonl(gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "t"}, "name": "t"}])
    command += ["--environment", f"{WORLD}:Walk", "--engine", "scripted", "--model", f"{WORLD}:walk_script"]
    (gym.folder / "hold-verify").touch()
    run = gym.start(*command, "--checkpoint-timeout", 3600)
    wait_for(lambda: gym.logged("verify"))
    run.terminate()
    assert "0-0 had spent" in gym.finish(run, 128 + signal.SIGTERM).stderr
    assert (len(published(gym)), gym.rows()) == (1, [])
    (gym.folder / "hold-verify").unlink()
    assert gym.json(*command)["recovery"]["turns_saved"] == 6


def test_status_save_inspect_verify_and_restore(gym, cluster):
    urls, checkpoint = cluster.lay_out(flow="typed").start().urls.values(), partial(gym, "checkpoint", env=ENV)
    assert reward_of(cluster.run("ended")) == 1
    cluster.run_until_held("a", "b")
    assert "resources/resources  exported  idle\n  inflight 0, sessions 2" in checkpoint("status", *urls).stdout
    assert "Continued    2: a, b" in checkpoint("save", "c1", *urls).stdout
    assert "already holds a checkpoint" in checkpoint("save", "c1", *urls, status=1).stderr
    assert "outside the checkpoint root" in checkpoint("save", "../elsewhere", *urls, status=1).stderr
    assert "directory first" in checkpoint("save", *urls, status=2).stderr
    assert "calls was not named" in checkpoint("save", "part", cluster.urls["agent"]).stderr
    cluster.control("agent", "prepare", "left-open")
    assert checkpoint("resume", cluster.urls["model"] + "/v1", cluster.urls["agent"]).stdout == "Resumed left-open.\n"
    cluster.kill()
    cluster.release()

    assert "2 of agent/agent" in checkpoint("inspect", "c1").stdout
    assert "8 records of 4 participants" in checkpoint("verify", "c1").stdout
    assert "Cannot reach" in checkpoint("restore", "c1", *urls, status=1).stderr
    cluster.start()
    assert json.loads(checkpoint("restore", "c1", *urls, "--json").stdout)["continued"] == ["a-a1", "b-a1"]
    assert [reward_of(cluster.run(key)) for key in ("a-a1", "b-a1")] == [1, 1]
    assert cluster.calls("a") == [1, 2, 2, 3]


def test_a_model_server_outside_the_gate_is_refused_by_name(gym, command):
    _, url = gym.serve_model("--engine", "scripted")
    agent = ["serve", "agent", "--port", 0, "--model-url", f"{url}/v1", "--checkpoint-root", "."]
    assert "checkpoint.policy" in gym(*agent, env=ENV, status=1).stderr
    assert "checkpoint.policy" in gym("checkpoint", "status", url, env=ENV, status=1).stderr
    assert "checkpoint.policy" in gym("serve", "model", "--port", 0, "--generation-cuts", env=ENV, status=1).stderr
    assert "$GYM_CONTROL_TOKEN" in gym("checkpoint", "status", url, env={"GYM_CONTROL_TOKEN": ""}, status=1).stderr
    assert "Bearer" in gym("checkpoint", "status", gym_resources(gym), env={"GYM_CONTROL_TOKEN": "no"}, status=1).stderr


def gym_resources(gym):
    server = gym.start("serve", "resources", "counter", "--port", 0, env=ENV)
    return server.stderr.readline().split()[-1]


@pytest.mark.parametrize("name", [thorough("guess_number"), "blackjack", thorough("counter")])
def test_served_rollouts_equal_those_in_one_process(gym, cluster, name):
    tools = cluster.add("resources", "resources", name)
    agent = cluster.add("agent", "agent", "--engine", "scripted", "--resources-url", tools)
    environment = cluster.add("environment", "environment", "--agent-url", agent, "--resources-url", tools)
    cluster.start()
    run = ["eval", "run", "--input", bundled(name)[1], "--num-repeats", 2, "--output"]
    gym(*run, "own.jsonl", "--environment", name, "--engine", "scripted")
    gym(*run, "resources.jsonl", "--resources-url", tools, "--engine", "scripted")
    gym(*run, "agent.jsonl", "--agent-url", agent)
    gym(*run, "environment.jsonl", "--environment-url", environment)

    def played(file):
        return [(row["reward"], row["response"]["output"][-3:]) for row in gym.rows(f"{file}.jsonl")]

    assert played("own") == played("resources") == played("agent") == played("environment")
