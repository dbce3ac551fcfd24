"""Checkpoints and restores inside a plain loop. It needs only `gym_core`: no server, no thread, no async.

python examples/synchronous_loop.py
"""

import tempfile
import time
from pathlib import Path

from gym_core import Caller, Checkpoint, Controller, EpisodeId, Hooks, Participant


class Walks(Hooks):
    """Each session's state is the list of steps that it has taken."""

    def export(self, entry, checkpoint_id):
        return {"state": entry.value}

    def install(self, entry, record):
        entry.value = record["state"]

    def write(self, folder, name, content):  # To outlive a power cut, also fsync and rename.
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)

    def read(self, folder, name):
        return Path(folder, name).read_bytes() if Path(folder, name).exists() else None


def train(directory: Path, crash_at: int | None = None) -> None:
    walks = Participant("resources", "walks", Walks(), clock=time.time)
    controller = Controller(["walks"])

    def send(call):  # Over HTTP or Ray, only this function would differ.
        return walks.handle(call.route, call.body)

    controller.discover().run(send)
    if saved := sorted(directory.glob("step-*/checkpoint.json")):
        checkpoint = Checkpoint.from_bytes(saved[-1].read_bytes())
        restore = controller.restore("restore", str(saved[-1].parent), checkpoint, now=time.time(), timeout=10)
        episodes = restore.run(send).continued
        sessions = [walks.claim(episode.rollout_id, Caller(episode)) for episode in episodes]
        print("restored", checkpoint.checkpoint_id, "as", [episode.capture_key for episode in episodes])
    else:
        sessions = [walks.start(name, Caller(EpisodeId(name))) for name in ("left", "right")]
        for session in sessions:
            session.value = []

    for step in range(len(sessions[0].value), 6):
        if step == crash_at:
            return print("crashed at step", step)
        for session in sessions:
            session.value.append(step)
        if step % 2:
            name, in_flight = f"step-{step}", [session.episode for session in sessions]
            save = controller.save(name, str(directory / name), in_flight, now=time.time(), timeout=10)
            content = save.run(send).to_bytes()
            (directory / name / "checkpoint.json").write_bytes(content)  # This publishes it.
    return print({session.key: session.value for session in sessions})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder), crash_at=5)
        train(Path(folder))
