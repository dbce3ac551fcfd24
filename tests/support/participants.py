"""Participants in memory, on a clock that moves only while they wait."""

from gym_core import Caller, Controller, EpisodeId, GymError, Hooks, Participant

START = 1_790_000_000.0
EPISODE = {"rollout_id": "7-0", "attempt": 0}
FIELDS = {
    "commit": {"checkpoint_dir": "c", "episode_ids": [EPISODE]},
    "restore": {"checkpoint_dir": "c", "episode_ids": [EPISODE]},
    "retire": {"episode_ids": [EPISODE]},
    "forget": {"rollout_ids": ["7-0"]},
    "release": {"kept": []},
}
RECORD_FIELDS = {
    "environment": lambda value: {"task_digest": "d", "boundary": value},
    "model": lambda value: {"rows": [value]},
    "agent": lambda value: {"session": value, "episode": {}},
    "resources": lambda value: {"state": value},
}


def caller(key, epoch=None):
    return Caller(EpisodeId.from_capture_key(key), epoch)


class Server(Hooks):
    """`faults` names the hooks that raise, each with the keys that it raises for."""

    def __init__(self, kind="resources", instance="tools", disk=None, **declared):
        self.disk, self.faults, self.freed, self.now = {} if disk is None else disk, {}, [], START
        self.gate = Participant(kind, instance, self, clock=lambda: self.now, **declared)

    def hold(self, key, value=None, entry_key=None):
        entry = self.gate.start(entry_key or caller(key).episode.rollout_id, caller(key))
        entry.value = value
        return entry

    def body(self, operation, checkpoint_id="c1", **fields):
        return {"checkpoint_id": checkpoint_id, "deadline_ts": self.now + 60} | FIELDS.get(operation, {}) | fields

    def __call__(self, operation, checkpoint_id="c1", **fields):
        """The reply, or a refusal's code."""
        try:
            return self.gate.handle(operation, self.body(operation, checkpoint_id, **fields))
        except GymError as error:
            return error.code.removeprefix("checkpoint_")

    def export(self, entry, checkpoint_id):
        self._maybe_fail("export", entry.key)
        return RECORD_FIELDS[self.gate.kind](entry.value)

    def install(self, entry, record):
        self._maybe_fail("install", entry.key)
        entry.value = record.get("state")

    def free(self, entry):
        self._maybe_fail("free", entry.key)
        self.freed.append(entry.capture_key)

    def write(self, folder, name, content):
        self._maybe_fail("write", name)
        self.disk[f"{folder}/{name}"] = content

    def read(self, folder, name):
        return self.disk.get(f"{folder}/{name}")

    def wait(self, condition, seconds):
        self.now += 0 if condition() else seconds

    def _maybe_fail(self, hook, key):
        if key in self.faults.get(hook, ()):
            raise OSError(f"{hook} is broken")


class Deployment:
    """One server of each kind. Those named in `stock` offer no extension, as NeMo Gym's would not."""

    def __init__(self, disk=None, stock=()):
        self.disk, self.sent, self.stock, self.down = {} if disk is None else disk, [], stock, set()
        self.servers = {kind: Server(kind, kind, self.disk) for kind in ("resources", "agent", "model", "environment")}
        self.controller = Controller(self.servers)
        self.controller.discover().run(self.send)
        self.sent.clear()

    def send(self, call):
        self.sent.append(call)
        if (call.server, call.route.removeprefix("gym-core/")) in self.down:
            raise ConnectionError("it is down")
        assert call.server not in self.stock or not call.route.startswith("gym-core/")
        reply = self.servers[call.server].gate.handle(call.route, call.body)
        return {key: value for key, value in reply.items() if key != "features" or call.server not in self.stock}

    def __call__(self, operation, *arguments, **options):
        return getattr(self.controller, operation)(*arguments, now=START, timeout=60, **options).run(self.send)

    def order_of(self, operation):
        return [call.server for call in self.sent if call.route.endswith(operation)]

    def phases(self):
        return {server.gate.status()["phase"] for server in self.servers.values()}
