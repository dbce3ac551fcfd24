"""Real server processes that a test can kill and start again, and two controllers to drive them."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from gym_core import Checkpoint, Controller, EpisodeId
from support.command import TOKEN, TOKENS, free_port, read_jsonl, stop_measured, wait_for

SERVED = Path(__file__).with_name("served.py")
CONTROL = "/ng-control/v1/checkpoint"
AUTHORIZED = {"authorization": f"Bearer {TOKEN}"}
ENV = TOKENS | {"PYTHONPATH": str(SERVED.parents[1])}

_HTTP = httpx.Client(timeout=100, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def http(method, url, body=None, **options):
    """With no cookie jar."""
    return _HTTP.send(httpx.Request(method, url, json=body, extensions={"timeout": _HTTP.timeout.as_dict()}, **options))


def counter_row(name, amounts=(1, 2)):
    prompt = " ".join([name, *map(str, amounts)])
    return {"responses_create_params": {"input": prompt}, "name": name, "initial": 3, "expected": 3 + sum(amounts)}


def wire(keys):
    episodes = map(EpisodeId.from_capture_key, keys)
    return [{"rollout_id": episode.rollout_id, "attempt": episode.attempt} for episode in episodes]


def code_of(response):
    return response.json()["error"]["code"].removeprefix("checkpoint_")


class Cluster:
    def __init__(self, folder):
        self.folder, self.urls, self.headers = folder, {}, {}
        self._commands, self._processes = {}, {}
        self._pool = ThreadPoolExecutor(128)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_measured(self._processes.values())
        self.kill()
        self._pool.shutdown(cancel_futures=True)
        logs = "".join(path.read_text() for path in self.folder.glob("*.stderr"))
        print(logs)
        # anyio logs this when a read of a Unix socket is cancelled just as its other end closes. Nothing comes of it.
        logs = re.sub(r"handle: <Handle Future.set_result\(None\)>\nTraceback", "", logs)
        assert "Traceback" not in logs

    def add(self, name, kind, *arguments):
        port = free_port()
        self.urls[name] = f"http://127.0.0.1:{port}"
        served = [
            "-m",
            "gym_cli",
            "serve",
            kind,
            *arguments,
            "--instance",
            name,
            "--checkpoint-root",
            ".",
            "--port",
            port,
        ]
        self._commands[name] = ["-m", "support.served", port, *arguments] if kind == "policy" else served
        return self.urls[name]

    def lay_out(self, resources="Counter", flow="legacy", *, agent=(), model=()):
        """Flows: legacy (the agent's own /run), relay, and typed, which can also serve the legacy one."""
        model_url = self.add("model", "policy", json.dumps(dict(model)))
        resources_url = self.add("resources", "resources", f"{SERVED}:{resources}")
        agent_url = self.add(
            "agent", "agent", "--model-url", f"{model_url}/v1", "--resources-url", resources_url, *agent
        )
        if flow != "legacy":
            typed = ["--resources-url", resources_url] if flow == "typed" else []
            self.add("relay" if flow == "relay" else "environment", "environment", "--agent-url", agent_url, *typed)
        return self

    @property
    def participants(self):
        return {name: url for name, url in self.urls.items() if name != "relay"}

    def start(self, *names, workers=1):
        names = names or list(self._commands)
        for name in names:
            more = ["--workers", workers] if "gym_cli" in self._commands[name] and name != "model" else []
            with (self.folder / f"{name}.stderr").open("a") as log:
                self._processes[name] = subprocess.Popen(
                    [sys.executable, *map(str, [*self._commands[name], *more])],
                    cwd=self.folder,
                    env=os.environ | ENV | {"EVENTS": str(self.folder / "events.log")},
                    stdout=log,
                    stderr=log,
                )
        for name in names:
            wait_for(lambda name=name: self._is_up(name), 120)
        return self

    def kill(self, *names):
        processes = [self._processes.pop(name) for name in names or list(self._processes)]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def crash(self, workers=1):
        self.kill()
        self.start(workers=workers)

    def hold(self, what):
        (self.folder / f"hold-{what}").touch()

    def release(self, what="*"):
        for path in self.folder.glob(f"hold-{what}"):
            path.unlink()

    def logged(self, kind, name=None):
        events = read_jsonl(self.folder / "events.log")
        return [
            event[1:] if name is None else event[2:]
            for event in events
            if event[0] == kind and name in (None, event[1])
        ]

    def calls(self, name):
        """The turn of each call that reached the engine."""
        return [turn for turn, _ in self.logged("model", name)]

    def run(self, key, amounts=(1, 2), *, at=None):
        """Sends /run, and returns the reply's future."""
        [episode], at = wire([key]), at or next(name for name in ("relay", "environment", "agent") if name in self.urls)
        row = counter_row(episode["rollout_id"], amounts)
        if at.startswith("environment"):
            task_input = {"responses_create_params": row.pop("responses_create_params"), "task_data": row}
            task = {"task_id": {"taskset": "counter", "task_id": row["name"]}, "task_input": task_input}
            body = {"episode_id": episode, "task": task}
        else:
            body = row | {"_ng_rollout_id": episode["rollout_id"], "_ng_attempt_index": episode["attempt"]}
        return self.in_background(http, "POST", f"{self.urls[at]}/run", body, headers=self.headers)

    def run_until_held(self, *keys, call=2, **options):
        self.hold(f"call{call}")
        before = len(self.logged("held"))
        replies = [self.run(key, **options) for key in keys]
        wait_for(lambda: len(self.logged("held")) == before + len(keys))
        return replies

    def in_background(self, function, *arguments, **options):
        return self._pool.submit(function, *arguments, **options)

    def control(self, name, operation, checkpoint_id="c1", seconds=60, **fields):
        body = {"checkpoint_id": checkpoint_id, "deadline_ts": time.time() + seconds, **fields}
        return http("POST", f"{self.urls[name]}{CONTROL}/{operation}", body, headers=AUTHORIZED)

    def status(self, name):
        return http("GET", f"{self.urls[name]}{CONTROL}/status", headers=AUTHORIZED).json()

    def rows(self, key):
        return http(
            "GET", f"{self.urls['model']}/training-token-capture/control/rollouts/{key}/rows", headers=AUTHORIZED
        )

    def records(self, checkpoint_id, name):
        [path] = self.folder.glob(f"{checkpoint_id}/gym/*/{name}/records-*.jsonl")
        return read_jsonl(path)

    def holds_nothing(self):
        statuses = [self.status(name) for name in self.participants]
        return all(
            s["phase"] == "idle" and not (any(s["report"]["counts"].values()) or s["unclaimed"]) for s in statuses
        )

    def _is_up(self, name):
        assert self._processes[name].poll() is None, (self.folder / f"{name}.stderr").read_text()
        try:
            return http("GET", f"{self.urls[name]}/health").is_success
        except httpx.TransportError:
            time.sleep(0.03)
            return False


def reward_of(reply):
    response = reply.result(60)
    assert response.status_code == 200, response.text
    body = response.json()
    assert body.get("failure") is None, body["failure"]
    return body.get("result", body)["reward"]


class StockController:
    """NeMo Gym's controller as its specification gives it. It shares no code with ours, and knows no extension."""

    def __init__(self, cluster):
        self.cluster = cluster

    def prepare(self, checkpoint_id, seconds=60):
        restarts = set()
        for name in self._in_order("environment", "model", "agent", "resources"):
            carried = {"restarts": sorted(restarts)} if restarts else {}
            reply = self._ok(name, "prepare", checkpoint_id, seconds=seconds, **carried)
            assert reply["phase"] == "prepared"
            restarts.update(reply["report"]["restarts"])
        return restarts

    def commit(self, checkpoint_id, keys):
        terms = {"checkpoint_dir": str(self.cluster.folder / checkpoint_id), "episode_ids": wire(keys)}
        return {name: self._ok(name, "commit", checkpoint_id, **terms) for name in self.cluster.participants}

    def resume(self, checkpoint_id):
        for name in self._in_order("resources", "agent", "model", "environment"):
            self._ok(name, "resume", checkpoint_id)

    def save(self, checkpoint_id, keys):
        """Returns the keys that were saved."""
        scope = sorted(set(keys) - self.prepare(checkpoint_id))
        replies = self.commit(checkpoint_id, scope)
        self.resume(checkpoint_id)
        return sorted({key for name in self._in_order("environment", "agent") for key in replies[name]["episode_ids"]})

    def restore(self, checkpoint_id, keys, *, without=()):
        restore_id = f"restore-{uuid.uuid4().hex}"
        terms = {"checkpoint_dir": str(self.cluster.folder / checkpoint_id), "episode_ids": wire(keys)}
        for name in self.cluster.participants.keys() - set(without):
            assert self._ok(name, "restore", restore_id, **terms)["source_checkpoint_id"] == checkpoint_id
        self.resume(restore_id)

    def retire(self, keys):
        for name in self._in_order("environment", "agent", "model", "resources"):
            self._ok(name, "retire", "retire", episode_ids=wire(keys))

    def forget(self, rollout_ids):
        for name in self._in_order("environment", "agent", "model", "resources"):
            self._ok(name, "forget", "forget", rollout_ids=list(rollout_ids))

    def _in_order(self, *kinds):
        return [name for kind in kinds for name in self.cluster.participants if name.startswith(kind)]

    def _ok(self, *arguments, **fields):
        response = self.cluster.control(*arguments, **fields)
        assert response.status_code == 200, (arguments, response.text)
        return response.json()


def send(call):
    response = http(call.method, call.server + call.path, call.body, headers=AUTHORIZED)
    return call.reply_from(response.status_code, response.json())


class OurController:
    """`gym_core.Controller`, driven as a trainer would. A new one is made for each operation, as after a crash."""

    def __init__(self, cluster):
        self.cluster = cluster

    def attached(self):
        controller = Controller(self.cluster.participants.values())
        controller.discover().run(send)
        return controller

    def checkpoint(self, checkpoint_id, keys, timeout=60, spent=0):
        directory, episodes = self.cluster.folder / checkpoint_id, map(EpisodeId.from_capture_key, keys)
        controller, began = self.attached(), time.time() - spent
        saved = controller.save(checkpoint_id, str(directory), episodes, now=began, timeout=timeout).run(send)
        (directory / "checkpoint.json").write_bytes(saved.to_bytes())
        return saved

    def save(self, checkpoint_id, keys):
        return self.checkpoint(checkpoint_id, keys).continued

    def restore(self, checkpoint_id, keys=None):
        controller, directory = self.attached(), self.cluster.folder / checkpoint_id
        saved = Checkpoint.from_bytes((directory / "checkpoint.json").read_bytes())
        restore_id = f"restore-{uuid.uuid4().hex}"
        result = controller.restore(restore_id, str(directory), saved, now=time.time(), timeout=60).run(send)
        self.cluster.headers = controller.headers
        return result

    def retire(self, keys):
        self.attached().retire(map(EpisodeId.from_capture_key, keys), now=time.time(), timeout=60).run(send)

    def forget(self, rollout_ids):
        self.attached().forget(rollout_ids, now=time.time(), timeout=60).run(send)
