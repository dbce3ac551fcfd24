"""nemo-gym 0.7.0 itself: its launcher, its collector and its Python. `make test-all` installs it."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from support.command import free_port, in_order, read_jsonl, wait_for

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".peers"
WHEEL, THEIRS = PEERS / "nemo-gym-wheel", PEERS / "nemo-gym"
INSTALLED = {"XDG_CACHE_HOME": str(PEERS / "cache")}
SCRIPTS = ROOT / "tests/peers/in_nemo_gym"


def reference(server_type, name):
    return {"type": server_type, "name": name}


def server(server_type, implementation, **settings):
    return {server_type: {implementation: {"entrypoint": "app.py", **settings}}}


def their_policy(url, **settings):
    told = {"return_token_id_information": False, "uses_reasoning_parser": False} | settings
    return server("responses_api_models", "vllm_model", base_url=url, api_key="unused", model="tiny", **told)


class Stack:
    """`gym env start` on a config. `venvs` names the environment of each server's folder, if it is not NeMo Gym's."""

    def __init__(self, folder, config, venvs=(), env=()):
        self.folder, self.head = folder, free_port()
        self._processes = []
        head = {"head_server": {"host": "127.0.0.1", "port": self.head}}
        own = {
            "skip_venv_if_present": True,
            **{f"{each}_dir": str(folder / each) for each in ("uv_venv", "cache", "results")},
        }
        (folder / "stack.yaml").write_text(json.dumps(config | head | own))
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        stock = [
            str(each.relative_to(WHEEL))
            for kind in ("*_servers", "responses_api_*")
            for each in WHEEL.glob(f"{kind}/*")
        ]
        for name, venv in (dict.fromkeys(stock, THEIRS) | dict(venvs)).items():
            (folder / "uv_venv" / name).mkdir(parents=True)
            (folder / "uv_venv" / name / ".venv").symlink_to(venv)
        path = f"{THEIRS / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._env = (
            os.environ | {"HOME": str(folder), "PATH": path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} | dict(env)
        )

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()

    def start(self):
        process, log = self._run("servers", "env", "start", "--config", "stack.yaml")

        def is_ready():
            assert process.poll() is None, log.read_text()[-6000:]
            return "servers ready!" in log.read_text()

        wait_for(is_ready, 600)
        return self

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    def start_collecting(self, agent, rows, output, *more):
        where = ["+head_server.host=127.0.0.1", f"+head_server.port={self.head}"]
        chosen = ["--agent", agent] if agent else []
        return self._run("collector", "eval", "run", "--no-serve", *chosen, "-i", rows, "-o", output, *more, *where)

    def collect(self, agent, rows, output, *more):
        process, log = self.start_collecting(agent, rows, output, *more)
        assert process.wait(300) == 0, log.read_text()[-6000:]
        return in_order(read_jsonl(self.folder / output))

    def kill(self):
        """SIGKILL of all that it started. Ray's processes leave their group, so they are found by descent."""
        doomed = [process.pid for process in self._processes]
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
                doomed += [
                    int(each)
                    for path in Path(f"/proc/{pid}/task").glob("*/children")
                    for each in path.read_text().split()
                ]
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()

    def _run(self, name, *arguments):
        self._processes = [process for process in self._processes if process.poll() is None]
        with (log := self.folder / f"{name}.log").open("w") as file:
            command = [THEIRS / "bin/gym", *map(str, arguments)]
            process = subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=file, stderr=file)
        self._processes.append(process)
        return process, log


def in_their_python(script, *arguments, **options):
    """With gym-core on the path, as if it were installed there."""
    command = [THEIRS / "bin/python", SCRIPTS / script, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, text=True, **options)
