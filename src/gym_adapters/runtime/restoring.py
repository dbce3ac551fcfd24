"""Gives a session the state that its journal has saved, and keeps its files at hand for forks."""

from contextlib import AsyncExitStack

from gym_adapters.environments.local import LocalSession
from gym_adapters.environments.session import Session
from gym_adapters.runtime.owner import Permit
from gym_adapters.runtime.services import Services
from gym_adapters.workers.suspects import suspected
from gym_core import FailureKind
from gym_core.parts import Parts
from gym_core.rollout.journal import Journal


async def restore(
    session: Session, state: bytes, journal: Journal, services: Services, permit: Permit, *, runs_here: bool
) -> None:
    async with AsyncExitStack() as stack:
        parts: Parts = {}
        kept_at = journal.places_of_parts()
        known = 0
        if journal.fork and kept_at and isinstance(session, LocalSession):
            keys = [services.kept_parts.key_of(place) for place in kept_at]
            known = await stack.enter_async_context(session.sharing_parts(keys))
        if journal.has_parts or known < len(kept_at):
            await stack.enter_async_context(services.large_restores)
            parts = await permit.read_parts(journal.owner, kept_at, known)
        if runs_here and journal.deaths.are_counted(in_this_process=True):
            blame = FailureKind.ENVIRONMENT_ERROR
            noted = suspected(services.suspects, journal.deaths, permit.write, "restore", "It", blame)
            await stack.enter_async_context(noted)
        with services.work_timeouts.pausable(services.settings.step_timeout) as deadline:
            await session.restore(state, parts)
    if deadline.cancelled_caught:
        raise TimeoutError


async def keep_parts(session: Session | None, journal: Journal, services: Services) -> None:
    """Only once the step is durable, since until then another step may come to have its place."""
    kept, place = services.kept_parts, journal.places_of_parts()[-1]
    if isinstance(session, LocalSession) and (hold := await session.keep_parts(kept.key_of(place))):
        kept.add(place[0], hold)
