"""`gym checkpoint`: driving servers whose `/run` someone else sends, and checking anyone's against the protocol."""

import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from gym_adapters.control.client import ControlClient
from gym_adapters.http import Server
from gym_adapters.storage import checkpoints
from gym_adapters.storage.places import InDirectory, Place, Transit
from gym_core import Checkpoint, CheckpointError, InvalidStateError, RestoreResult, SetupError
from gym_core.checkpoint.conformance import Finding, conformance
from gym_core.checkpoint.messages import CONTROL_PATH
from gym_core.checkpoint.replies import EXTENSION, Status
from gym_core.strict_json import JsonObject

_RESET_SECONDS = 60.0
_TOKEN_RULE = "every route needs the token"


async def status(urls: Sequence[str]) -> dict[str, Status]:
    async with ControlClient(urls, None) as client:
        return await client.discover()


async def resume(urls: Sequence[str]) -> list[str]:
    async with ControlClient(urls, None) as client:
        await client.discover()
        return await client.resume_open_checkpoints()


async def reset(urls: Sequence[str]) -> None:
    async with ControlClient(urls, None) as client:
        await client.discover()
        await client.run("reset", client.controller.reset(now=time.time(), timeout=_RESET_SECONDS))


async def save(place: Place, urls: Sequence[str], timeout: float) -> Checkpoint:
    async with ControlClient(urls, None) as client:
        await client.discover()
        client.check_can_write(place)
        async with place.writing(Transit(client.shared_root)) as directory:
            name = f"checkpoint-{uuid.uuid4().hex[:12]}"
            exchange = client.controller.save(name, str(directory), None, now=time.time(), timeout=timeout)
            try:
                checkpoint = await client.run("save", exchange)
            except CheckpointError:
                checkpoints.remove(directory)
                raise
            checkpoints.publish(directory, checkpoint)
    return checkpoint


async def restore(place: Place, urls: Sequence[str], timeout: float) -> tuple[RestoreResult, dict[str, str]]:
    """Also returns the headers to send with each `/run`."""
    place = await place.resolved()
    async with ControlClient(urls, None) as client:
        await client.discover()
        async with place.reading(Transit(client.shared_root)) as directory:
            checkpoint = checkpoints.load_whole(directory, str(place))
            if checkpoints.JOURNAL in checkpoint.own_files:
                raise InvalidStateError(
                    f"{place} belongs to a run. Run the same `gym eval run` again, or use Rollouts.restore."
                )
            name = f"restore-{uuid.uuid4().hex[:12]}"
            exchange = client.controller.restore(name, str(directory), checkpoint, now=time.time(), timeout=timeout)
            return await client.run("restore", exchange), client.controller.headers


async def conform(url: str, root: Path | None) -> list[Finding]:
    """`root` is where it may write. Without one, that is its checkpoint root, or else a temporary folder."""
    async with ControlClient([url], None) as client:
        statuses = await client.discover()
        if len(statuses) > 1:
            raise SetupError(f"{url} is a head server. Name one of its servers: {', '.join(statuses)}.")
        [(server, status)] = statuses.items()
        if status.phase != "idle" or any(status.report.counts.values()):
            raise SetupError(f"{server} is in use, and these checks would stop its work. Check a fresh one.")
        if root:
            if not root.is_dir():
                raise SetupError(f"{root} is no directory. Name one that the server can write to.")
            client.check_can_write(InDirectory(root.absolute()))
        name, root = f"conform-{uuid.uuid4().hex[:8]}", root or _root_of(server, status)
        directory = root and root.absolute() / name
        try:
            read = partial(checkpoints.read, directory or Path())
            findings = await client.run(
                "conform", conformance(server, name, time.time, str(directory) if directory else None, read)
            )
        finally:
            if directory:
                for each in directory.glob("*/"):
                    checkpoints.remove(each)
                with suppress(OSError):
                    directory.rmdir()
        return [await _token_finding(client.servers[server], name), *findings]


def _root_of(server: str, status: Status) -> Path | None:
    if EXTENSION in status.features:
        return Path(root) if (root := status.checkpoint_root) and Path(root).is_dir() else None
    return Path(tempfile.gettempdir()) if Server(server).url.host in ("127.0.0.1", "localhost", "::1") else None


async def _token_finding(trusted: Server, name: str) -> Finding:
    terms = {"checkpoint_id": name, "deadline_ts": time.time() + 30}
    attempts: JsonObject = {"episode_ids": [{"rollout_id": name, "attempt": 0}]}
    stored = attempts | {"checkpoint_dir": name}
    fields = {"commit": stored, "restore": stored, "retire": attempts, "forget": {"rollout_ids": [name]}}
    # The id is dead from here on, so a route that lacks its guard opens no checkpoint.
    await trusted.call("POST", f"{CONTROL_PATH}/resume", terms, resend=False)
    for key, how in ((None, "with no token"), ("wrong", "with a wrong token")):
        async with aclosing(Server(trusted.address, api_key=key, use_proxy=False)) as server:
            for route in ("status", "prepare", "renew", "resume", *fields):
                method, body = ("GET", None) if route == "status" else ("POST", terms | fields.get(route, {}))
                status = (await server.call(method, f"{CONTROL_PATH}/{route}", body, resend=False)).status_code
                if status != 401:
                    return Finding(_TOKEN_RULE, "broken", f"{route} {how} should get 401, and got {status}")
    return Finding(_TOKEN_RULE, "kept")
