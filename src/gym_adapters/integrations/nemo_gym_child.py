"""Runs a NeMo Gym server's entrypoint, unchanged, as a child that starts no Ray.

It is a script for the server's own Python, where gym-core is not installed, so it imports nothing of ours.
"""

import os
import runpy
import signal
import sys
import threading
from pathlib import Path
from typing import Any


def end_with_parent(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    from nemo_gym.server_utils import SimpleServer

    run_webserver = SimpleServer.run_webserver.__func__

    def run_without_ray(server: Any) -> Any:
        declared = getattr(server, "ray_enabled", None)
        server.ray_enabled = "ray" in sys.modules if declared is None else declared
        if server.ray_enabled and not os.environ.get("RAY_ADDRESS"):
            start = Path(sys.executable).with_name("ray")
            sys.exit(f"{server.__name__} needs Ray. Run `{start} start --head`, and set RAY_ADDRESS=auto.")
        return run_webserver(server)

    SimpleServer.run_webserver = classmethod(run_without_ray)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
