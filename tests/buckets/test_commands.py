"""`gym eval run` and `gym checkpoint` with a real S3 server."""

import json
import re
import shutil
import signal
import threading

import pytest

from support.buckets import KEY_ID, SECRET
from support.cluster import ENV, SERVED, counter_row, reward_of
from support.command import WORLD, Gym, wait_for, write_jsonl

TASKS = 6
WALK = ["eval", "run", "--environment", f"{WORLD}:Walk", "--engine", "scripted", "--model", f"{WORLD}:walk_script"]
FILES = ["--input", "rows.jsonl", "--output", "out.jsonl"]


def node(folder):
    """A machine that has only the input."""
    folder.mkdir()
    rows = [{"responses_create_params": {"input": f"task-{n}"}, "name": f"task-{n}"} for n in range(TASKS)]
    write_jsonl(folder / "rows.jsonl", rows)
    return Gym(folder)


def save_by_signal(run):
    """Returns the line that says how it went."""
    run.send_signal(signal.SIGUSR1)
    while not (line := run.stderr.readline()).startswith(("Saved", "warning")):
        assert line
    return line


def start_until_held(gym, command, turn):
    (gym.folder / f"hold-model-{turn}").touch()
    run = gym.start(*command)
    wait_for(lambda: sum(event[2] == turn for event in gym.logged("model")) == TASKS or run.poll() is not None)
    assert run.poll() is None, run.stderr.read()
    return run


def checkpoints_in(bucket):
    """Whether each has its manifest, oldest first."""
    keys = bucket.sizes("run")
    names = sorted({key.split("/")[1] for key in keys if key.startswith("run/ckpt-")})
    return [f"run/{name}/gym-checkpoint.json" in keys for name in names]


@pytest.fixture
def command(bucket):
    return [*WALK, *FILES, "--capture-tokens", "--checkpoint-dir", f"{bucket.url}/run"]


@pytest.mark.parametrize(("killed_at", "flags"), [("uploads_a_pack", []), ("writes_the_manifest", ["--workers", 2])])
def test_a_run_that_is_killed_in_an_upload_and_loses_its_disk_continues(bucket, command, tmp_path, killed_at, flags):
    command += flags
    with node(tmp_path / "unbroken") as unbroken:
        unbroken(*WALK, *FILES, "--capture-tokens")
    bucket.store.put("run/notes.txt", b"mine")

    with node(tmp_path / "lost") as gym:
        run = start_until_held(gym, [*command, "--checkpoint-every", 0.05], turn=3)
        before = set(bucket.sizes())
        wait_for(lambda: sum(key.endswith(".json") for key in set(bucket.sizes()) - before) == 2)
        is_uploading = threading.Event()

        def hold(request):
            return getattr(request, killed_at) and (is_uploading.set() or bucket.hang())

        with bucket.intercepting(hold):
            wait_for(is_uploading.is_set)
            run.kill()
            assert run.wait() == -signal.SIGKILL
    shutil.rmtree(gym.folder)
    assert checkpoints_in(bucket) == [True, True, False]

    with node(tmp_path / "fresh") as gym:
        done = gym(*command)
        assert re.search(r"Restored ckpt-\S+\.\n", done.stderr) and "warning" not in done.stderr
        assert gym.rows() == unbroken.rows() and len(gym.rows()) == TASKS
        assert gym.rows("out_training_rows.jsonl") == unbroken.rows("out_training_rows.jsonl")
        assert min(turn for *_, turn in gym.logged("model")) == 3 and not gym.logged("seed")
    assert checkpoints_in(bucket) == [True, True] and "run/notes.txt" in bucket.sizes()
    written = [path.read_bytes() for path in gym.folder.iterdir()] + [request.body for request in bucket.requests]
    for content in (*written, done.stdout.encode(), done.stderr.encode()):
        assert KEY_ID.encode() not in content and SECRET.encode() not in content

    with node(tmp_path / "after the end") as gym:
        gym(*command)
        assert gym.rows() == unbroken.rows() and not gym.logged("model")


def test_the_folder_that_a_kill_leaves_is_cleared(bucket, command, tmp_path):
    with node(tmp_path / "node") as gym:
        run = start_until_held(gym, command, turn=1)
        with bucket.intercepting(lambda request: request.uploads_a_pack and bucket.hang()):
            run.send_signal(signal.SIGUSR1)
            wait_for(lambda: any(request.uploads_a_pack for request in bucket.requests))
            run.kill()
            run.wait()
        [left] = gym.folder.glob(".gym-staging-*")
        (gym.folder / "hold-model-1").unlink()
        gym(*command)
        assert not left.exists()


def test_an_outage_is_a_warning_in_the_run_and_an_error_at_its_start_and_end(bucket, command, tmp_path):
    def is_down(request):
        return 503, b""

    command += ["--checkpoint-timeout", 2]
    with node(tmp_path / "node") as gym:
        with bucket.intercepting(is_down):
            assert "the store answered 503" in gym(*command, status=1).stderr
        assert not gym.logged("model")

        (gym.folder / "hold-verify").touch()
        run = gym.start(*command)
        wait_for(lambda: len(gym.logged("verify")) == TASKS)
        with bucket.intercepting(is_down):
            assert "The checkpoint failed. Cannot list s3://" in save_by_signal(run)
            (gym.folder / "hold-verify").unlink()
            assert "its last checkpoint failed" in gym.finish(run, status=1).stderr
        assert len(gym.rows()) == TASKS

        calls = gym.logged("model")
        gym(*command)
        assert checkpoints_in(bucket) == [True] and gym.logged("model") == calls


@pytest.mark.parametrize(("outage", "has_one"), [("busy", True), ("busy", False), ("silent", True)])
def test_a_stop_in_an_outage_says_what_is_saved_where(bucket, command, tmp_path, outage, has_one):
    with node(tmp_path / "node") as gym:
        run = start_until_held(gym, [*command, "--checkpoint-timeout", 3, "--json"], turn=2)
        otherwise = "starts again"
        if has_one:  # A store that has just started may need more than one try in so short a time.
            saved = wait_for(lambda: re.match(r"Saved (\S+):", save_by_signal(run)))
            otherwise = f"goes back to {saved[1]}"
        with bucket.intercepting(bucket.hang if outage == "silent" else lambda _: (503, b"")):
            run.terminate()
            done = gym.finish(run, 128 + signal.SIGTERM)
        for said in (done.stderr, json.loads(done.stdout)["error"]["detail"]):
            assert f"No last checkpoint was saved to {bucket.url}/run" in said and "is saved" not in said
            assert "in the journal out" in said and otherwise in said
        (gym.folder / "hold-model-2").unlink()
        assert gym.json(*command)["recovery"]["turns_saved"] == 2 * TASKS


def test_a_stop_before_the_store_has_answered_claims_no_checkpoint(bucket, command, tmp_path):
    with node(tmp_path / "node") as gym, bucket.intercepting(bucket.hang):
        run = gym.start(*command)
        wait_for(lambda: bucket.requests)
        run.terminate()
        said = gym.finish(run, 128 + signal.SIGTERM).stderr
    assert "No last checkpoint was saved" in said and "only the checkpoints that were there before" in said


def test_a_damaged_checkpoint_gives_way_and_the_commands_see_it(bucket, command, tmp_path):
    with node(tmp_path / "lost") as gym:
        run = start_until_held(gym, command, turn=2)
        older = save_by_signal(run).split()[1].rstrip(":")
        run.terminate()
        said = gym.finish(run, 128 + signal.SIGTERM).stderr
        newest = gym.json("checkpoint", "inspect", f"{bucket.url}/run")
        assert f"the last checkpoint is {newest['path']}:" in said
        assert newest["checkpoint_id"] > older and len(newest["continued"]) == TASKS
        assert gym.json("checkpoint", "verify", newest["path"])["ok"]
        bucket.store.delete(list(bucket.sizes(f"run/{newest['checkpoint_id']}/gym-packs")))
        assert "is missing" in gym("checkpoint", "verify", newest["path"], status=1).stderr
        assert "holds no checkpoint" in gym("checkpoint", "delete", f"{bucket.url}/run", status=1).stderr

    with node(tmp_path / "fresh") as gym:
        said = gym(*command).stderr
        assert f"A checkpoint is passed over. {newest['path']}" in said and f"Restored {older}" in said


def test_an_old_disk_gives_way_to_the_machine_that_went_on(bucket, command, tmp_path):
    with node(tmp_path / "old") as old, node(tmp_path / "other") as other:
        run = start_until_held(old, command, turn=2)
        run.terminate()
        old.finish(run, 128 + signal.SIGTERM)
        other(*command)
        calls = len(old.logged("model"))
        assert "has gone further on another machine" in old(*command).stderr
        assert (old.rows(), len(old.logged("model"))) == (other.rows(), calls)


def test_an_address_belongs_to_one_run_until_that_is_overwritten(bucket, command, tmp_path):
    with node(tmp_path / "first") as first, node(tmp_path / "other") as other, node(tmp_path / "fresh") as fresh:
        first(*command)
        other(*WALK, *FILES, "--capture-tokens")
        assert "checkpoints of another run" in other(*command, status=1).stderr
        first.events.unlink()
        start_until_held(first, [*command, "--overwrite"], turn=2).kill()
        assert fresh.json(*command)["recovery"]["rollouts_kept"] == 0


@pytest.mark.parametrize("has_saved", [True, False])
def test_a_discarded_run_does_not_take_its_address_back(bucket, command, tmp_path, has_saved):
    with node(tmp_path / "old") as old, node(tmp_path / "new") as new, node(tmp_path / "fresh") as fresh:
        run = start_until_held(old, command, turn=2)
        assert not has_saved or save_by_signal(run).startswith("Saved")
        successor = start_until_held(new, [*command, "--overwrite", "--seed", 5], turn=1)
        assert "checkpoints of another run" in save_by_signal(run)
        successor.kill()
        successor.wait()
        (new.folder / "hold-model-1").unlink()
        new(*command, "--seed", 5)
        run.kill()
        run.wait()
        assert "checkpoints of another run" in old(*command, status=1).stderr
        fresh(*command, "--seed", 5)
        assert fresh.rows() == new.rows() and not fresh.logged("model")


def test_a_run_that_stops_by_an_error_saves_first(bucket, command, tmp_path):
    with node(tmp_path / "lost") as lost, node(tmp_path / "fresh") as fresh, node(tmp_path / "unbroken") as unbroken:
        unbroken(*WALK, *FILES, "--capture-tokens")
        said = lost(*command, "--max-tokens-total", 10, status=1).stderr
        assert "--max-tokens-total is 10" in said and "warning" not in said
        fresh(*command)
        assert fresh.rows() == unbroken.rows() and lost.logged("model")
        assert len(lost.logged("model")) + len(fresh.logged("model")) == len(unbroken.logged("model"))


def test_an_address_without_a_bucket_is_refused(gym):
    assert (
        "s3://BUCKET/PATH"
        in gym("eval", "run", "--environment", "counter", "-o", "a.jsonl", "--checkpoint-dir", "s3://", status=1).stderr
    )


def test_servers_are_restored_from_the_bucket(bucket, gym, cluster):
    names, urls = ["a", "b"], cluster.lay_out().start().urls
    write_jsonl(gym.folder / "rows.jsonl", map(counter_row, names))
    command = ["eval", "run", "--input", "rows.jsonl", "--output", "out/out.jsonl", "--capture-tokens"]
    command += [
        "--agent-url",
        urls["agent"],
        "--resources-url",
        urls["resources"],
        "--model-url",
        f"{urls['model']}/v1",
    ]
    command += ["--checkpoint-dir", f"{bucket.url}/run"]
    cluster.hold("call2")
    run = gym.start(*command, env=ENV)
    wait_for(lambda: len(cluster.logged("held")) == len(names))
    assert save_by_signal(run).startswith("Saved")
    run.kill()
    run.wait()
    cluster.crash()
    cluster.release()
    shutil.rmtree(gym.folder / "out")

    summary = gym.json(*command, env=ENV)
    assert (summary["mean_reward"], summary["training_rows"], summary["recovery"]["rollouts_restored"]) == (1, 2, 2)
    assert all(cluster.calls(name) == [1, 2, 2, 3] and cluster.logged("tool", name) == [[1], [2]] for name in names)
    assert not list(gym.folder.glob("**/.gym-staging-*"))


def test_a_stop_in_an_outage_keeps_the_checkpoint_that_has_the_servers_rollouts(bucket, gym, cluster):
    resources = cluster.add("resources", "resources", f"{SERVED}:Counter")
    model = cluster.add("model", "policy", "{}")
    cluster.start()
    write_jsonl(gym.folder / "rows.jsonl", [counter_row("a")])
    servers = ["--resources-url", resources, "--model-url", f"{model}/v1", "--outage-timeout", 2]
    cluster.hold("call2")
    run = gym.start(
        "eval", "run", *FILES, *servers, "--checkpoint-dir", f"{bucket.url}/run", "--checkpoint-every", 600, env=ENV
    )
    wait_for(lambda: cluster.logged("held"))
    saved = save_by_signal(run).split()[1].rstrip(":")
    cluster.kill("model")
    assert "The checkpoint failed" not in gym.finish(run, status=1).stderr
    assert gym.json("checkpoint", "inspect", f"{bucket.url}/run")["checkpoint_id"] == saved


def test_servers_are_saved_restored_and_deleted_by_hand(bucket, gym, cluster):
    urls, address = list(cluster.lay_out().start().urls.values()), f"{bucket.url}/by hand/é+1"
    cluster.run_until_held("a")
    assert gym.json("checkpoint", "save", address, *urls, env=ENV)["path"] == address
    cluster.crash()
    cluster.release()
    restored = gym.json("checkpoint", "restore", address, *urls, env=ENV)
    cluster.headers = restored["headers"]
    assert restored["continued"] == ["a-a1"] and reward_of(cluster.run("a-a1")) == 1
    assert cluster.logged("tool", "a") == [[1], [2]]
    gym("checkpoint", "delete", address)
    assert not bucket.sizes()


def test_servers_with_no_root_in_common_are_refused_by_name(bucket, gym):
    urls = [gym.serve_model("--engine", "scripted", "--instance", root, "--checkpoint-root", root)[1] for root in "ab"]
    said = gym("checkpoint", "save", f"{bucket.url}/1", *urls, env=ENV, status=1).stderr
    assert all(url in said for url in urls) and "one --checkpoint-root" in said
