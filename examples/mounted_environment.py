"""A stateful environment, mounted in an existing FastAPI app, survives a SIGKILL of that app.

pip install fastapi
python examples/mounted_environment.py
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from fastapi import FastAPI
from pydantic import BaseModel

from gym_adapters import Resources, tool
from gym_adapters.asgi import resources_app


class Cart(BaseModel):
    items: list[str] = []


class Shop(Resources):
    checkpoint_mode = "exported"
    state: Cart

    @tool
    def buy(self, item: str) -> list[str]:
        """Put an item in the cart."""
        self.state.items.append(item)
        return self.state.items

    def verify(self, response) -> float:
        return float(self.state.items == self.task["wanted"])


def create_app() -> FastAPI:
    app = FastAPI()  # Yours, with its own routes.
    app.mount("/shop", resources_app(Shop, checkpoint_root=os.environ["CHECKPOINTS"]))
    return app


def main(root: str, listener: socket.socket) -> None:
    os.environ.update(CHECKPOINTS=root, GYM_CONTROL_TOKEN="example-token")
    url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/shop", listener.fileno()
    serve = [sys.executable, "-m", "uvicorn", "--factory", f"{Path(__file__).stem}:create_app", "--fd", str(fd)]
    checkpoint = [sys.executable, "-m", "gym_cli", "checkpoint"]
    agent = httpx.Client(base_url=f"{url}/ng-rollout", timeout=60, trust_env=False)  # It keeps the session's cookie.

    server = subprocess.Popen([*serve, "--log-level", "error"], cwd=Path(__file__).parent, pass_fds=[fd])
    try:
        agent.post("/order/seed_session", json={"wanted": ["tea", "milk"]}).raise_for_status()
        print(agent.post("/order/buy", json={"item": "tea"}).text, flush=True)
        subprocess.run([*checkpoint, "save", f"{root}/c1", url], check=True)

        server.kill()
        server.wait()
        server = subprocess.Popen(server.args, cwd=Path(__file__).parent, pass_fds=[fd])
        print(agent.post("/order/buy", json={"item": "milk"}).json()["error"]["code"], flush=True)

        subprocess.run([*checkpoint, "restore", f"{root}/c1", url], check=True)
        print(agent.post("/order-a1/buy", json={"item": "milk"}).text)  # A restore begins the next attempt.
        print("reward", agent.post("/order-a1/verify", json={"response": {"output": []}}).json()["reward"])
    finally:
        server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        main(folder, port)
