"""TransferQueue, through which verl's default trainer hears from its workers. The older one may not have it installed.

That trainer only logs what a loop raises. But it polls each prompt's status, and raises on one that it does not know.
"""

import asyncio
import uuid

from gym_adapters.tracebacks import describe

_PARTITION = "gym-core"
_KEY = uuid.uuid4().hex  # Each worker withdraws only its own status.
_LOOK_SECONDS = 0.5
_SHOW_SECONDS = 5.0  # The trainer polls every 2 s.

_showing: set[asyncio.Task[None]] = set()


async def is_validation(uid: str) -> bool:
    """verl does not tell a loop."""
    return await _is_queued(uid, "val")


async def stop_trainer(error: Exception, uid: str, *, saves_queue: bool) -> None:
    """Have it raise with this error's words. `uid` is the prompt that is about to fail of it."""
    status = f"gym-core has stopped the job. {describe(error)}"
    if not saves_queue:
        await _show(status)
    elif not _showing:
        _showing.add(task := asyncio.create_task(_show_between_checkpoints(status, uid)))
        task.add_done_callback(_showing.discard)


async def _show_between_checkpoints(status: str, uid: str) -> None:
    """A checkpoint that held the status would stop each job that resumes from it.

    The trainer removes a failed prompt while it waits for a batch, when its next checkpoint is a whole step away.
    """
    import transfer_queue

    while await _is_queued(uid, "train"):
        await asyncio.sleep(_LOOK_SECONDS)
    await _show(status)
    await asyncio.sleep(_SHOW_SECONDS)
    await transfer_queue.async_kv_clear(keys=_KEY, partition_id=_PARTITION)


async def _show(status: str) -> None:
    import transfer_queue

    tag = {"is_prompt": True, "global_steps": 0, "status": status}
    await transfer_queue.async_kv_put(key=_KEY, partition_id=_PARTITION, tag=tag)


async def _is_queued(uid: str, partition: str) -> bool:
    import transfer_queue

    return uid in (await transfer_queue.async_kv_list(partition)).get(partition, {})
