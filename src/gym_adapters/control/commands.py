"""Driving servers whose `/run` someone else sends."""

import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from gym_adapters.control.client import ControlClient
from gym_adapters.storage import checkpoints
from gym_core import Checkpoint, CheckpointError, InvalidStateError, RestoreResult
from gym_core.checkpoint.replies import Status

_RESET_SECONDS = 60.0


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


async def save(directory: Path, urls: Sequence[str], timeout: float) -> Checkpoint:
    checkpoints.check_unused(directory)
    async with ControlClient(urls, None) as client:
        await client.discover()
        client.check_can_write(directory)
        name = f"checkpoint-{uuid.uuid4().hex[:12]}"
        exchange = client.controller.save(name, str(directory), None, now=time.time(), timeout=timeout)
        try:
            checkpoint = await client.run("save", exchange)
        except CheckpointError:
            checkpoints.remove(directory)
            raise
    checkpoints.publish(directory, checkpoint)
    return checkpoint


async def restore(directory: Path, urls: Sequence[str], timeout: float) -> tuple[RestoreResult, dict[str, str]]:
    """Also returns the headers to send with each `/run`."""
    directory = checkpoints.resolved(directory)
    checkpoint = checkpoints.load_whole(directory)
    if checkpoints.JOURNAL in checkpoint.own_files:
        raise InvalidStateError(
            f"{directory} belongs to a run. Run the same `gym eval run` again, or use Rollouts.restore."
        )
    async with ControlClient(urls, None) as client:
        await client.discover()
        name = f"restore-{uuid.uuid4().hex[:12]}"
        exchange = client.controller.restore(name, str(directory), checkpoint, now=time.time(), timeout=timeout)
        return await client.run("restore", exchange), client.controller.headers
