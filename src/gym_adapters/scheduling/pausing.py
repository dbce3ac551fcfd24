"""A trainer's pause: no rollout starts, the engine is left alone, and the weights may change."""

from gym_adapters.scheduling.run import Run
from gym_core import InputError


async def pause(run: Run) -> None:
    run.check_usable()
    run.checkpointer.pauses.check()
    _hold(run, True)
    try:
        await run.checkpointer.pauses.tell(run.version, paused=True)
    except BaseException:
        _hold(run, run.is_paused)  # So a wait still ends, by its timeouts if some servers have paused.
        raise
    run.shard.halt()
    await run.shard.until_quiet()
    run.scheduler.changed.notify()


async def set_version(run: Run, version: int) -> None:
    run.check_usable()
    if not run.is_paused:
        raise InputError("Tokens would get the wrong version. Call pause before you change the weights.")
    await run.scheduler.adopt(run.scheduler.weights.advanced(version))


async def resume(run: Run) -> None:
    run.check_usable()
    await run.checkpointer.pauses.resume(run.version)
    _hold(run, False)
    run.shard.release(False)
    run.scheduler.dispatch()


async def advance(run: Run) -> None:
    run.check_usable()
    if run.options.is_served:
        raise InputError("An EpisodeServer takes the steps itself, so it cannot go turn by turn. Call resume.")
    if not run.is_paused:
        raise InputError("The rollouts are advancing by themselves. Call pause first.")
    _hold(run, False)
    try:
        await run.wait_until(lambda: run.scheduler.all_are_parked)
        run.shard.release(True)
        await run.wait_until(lambda: run.scheduler.all_are_parked)
    except BaseException:
        run.shard.halt()
        raise
    finally:
        _hold(run, run.is_paused)


def _hold(run: Run, is_held: bool) -> None:
    run.scheduler.is_held = is_held
    run.shard.hold_for_pause(is_held)
