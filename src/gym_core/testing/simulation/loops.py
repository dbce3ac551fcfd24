"""The two servers that own journals. Their programs are plain loops, which know nothing of checkpoints."""

from collections.abc import Callable
from typing import Any

from attrs import define, field

from gym_core import strict_json
from gym_core.checkpoint.declarations import StepType
from gym_core.checkpoint.errors import SessionLostError
from gym_core.checkpoint.gate import Entry, Request
from gym_core.checkpoint.wire import Caller
from gym_core.conversation import Conversation
from gym_core.errors import CheckpointError, GymError, StaleAttemptError
from gym_core.identity import digest
from gym_core.records import Change
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.boundary import boundary_of, records_in, replacing
from gym_core.rollout.journal import Journal
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject
from gym_core.testing.simulation.backends import Ticket, said
from gym_core.testing.simulation.host import Host
from gym_core.testing.simulation.promises import require
from gym_core.testing.simulation.world import Process, Task

_ATTEMPTS = 3


@define(eq=False)
class Loop:
    owner: str
    handles: JsonObject = field(factory=dict)
    """What names its sessions. A checkpoint saves this as its state."""
    continues: str | None = None
    has_acted: bool = False
    live: tuple[Journal, Attempt] | None = None
    task: Task | None = None
    result: Any = None


@define
class Steps:
    """One attempt's use of the recovery rule."""

    host: Host
    entry: Entry
    caller: Caller
    journal: Journal
    attempt: Attempt

    def take(self, kind: StepKind, request: Any, step_type: StepType, perform: Callable[[Step], Any]) -> Process[Any]:
        step = self.attempt.ask(kind, digest(request))
        require(not self.attempt.is_premature(step), 2, f"a loop that repeats itself has diverged at {step.key}")
        if self.attempt.has_saved_reply(step):
            self.attempt.pass_unasked()
            return strict_json.loads(self.attempt.release(step))
        yield from self.host.world.until(lambda: self.host.gate.may_go_on(self.entry))
        self.entry.value.has_acted |= step_type is StepType.WAIT
        with self.host.step(self.entry, kind, step_type):
            reply = strict_json.dumps((yield from perform(step)))
            yield from self.write(self.journal.record(self.attempt, step, reply))
        return strict_json.loads(reply)

    def write(self, changes: list[Change]) -> Process[None]:
        self.host.promises.changes(self.host.kind, self.caller, "writes to its journal")
        return self.host.store(changes)

    def ask(self, server: str, method: str, *args: Any, **options: Any) -> Any:
        return self.host.cluster.ask(self.host.party, server, method, self.caller, *args, **options)


class Loops(Host):
    def play(self, entry: Entry, caller: Caller, program: Callable[[Steps, JsonObject], Process[Any]]) -> Process[Any]:
        """One attempt."""
        assert caller.episode
        loop = entry.value
        journal = Journal(caller.episode.rollout_id, self.disk.read(loop.owner), owner=loop.owner)
        attempt, changes = journal.begin(use_state=True, continues=loop.continues)
        loop.handles |= strict_json.loads(attempt.state or b"{}")
        steps, loop.live, loop.continues = Steps(self, entry, caller, journal, attempt), (journal, attempt), None
        try:
            yield from steps.write(changes)
            loop.result = yield from program(steps, loop.handles)
        finally:
            loop.live = None
        return loop.result

    def boundary_of(self, loop: Loop, checkpoint_id: str) -> JsonObject:
        continues = loop.continues
        if loop.live:
            journal, attempt = loop.live
            self.disk.write(journal.save_state(attempt, strict_json.dumps(loop.handles), reference=checkpoint_id))
            continues = checkpoint_id
        known = {name: getattr(loop, name) for name in ("owner", "handles", "has_acted", "result")}
        return boundary_of(self.disk.read(loop.owner), "") | {"loop": known | {"continues": continues}}

    def install(self, entry: Entry, record: JsonObject) -> Process[None]:
        entry.value = loop = Loop(**record["boundary"]["loop"])
        return self.store(replacing(loop.owner, records_in(record["boundary"]["journal"])))

    def free(self, entry: Entry) -> None:
        if entry.value:
            self.world.cancel(entry.value.task)


class Environment(Loops):
    kind = "environment"

    def run(self, caller: Caller) -> Process[JsonObject]:
        assert caller.episode
        self.gate.admits(Request.RUN, caller)
        if earlier := self.gate.superseded(name := caller.episode.rollout_id, caller):
            self.free(earlier)
            self.gate.end(earlier)
        entry = self.gate.start(name, caller)
        loop = entry.value = entry.value or Loop(f"rollout/{name}")
        try:
            if loop.result is None:
                loop.task = self.world.spawn(self.party, self._with_retries(entry, caller))
                yield from self.world.result_of(loop.task)
            yield from self.world.until(lambda: self.gate.may_go_on(entry))
            return dict(loop.result)
        finally:
            self.gate.end(entry)

    def record_of(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        return {"task_digest": "", "boundary": self.boundary_of(entry.value, checkpoint_id)}

    def _with_retries(self, entry: Entry, caller: Caller) -> Process[Any]:
        for _ in range(_ATTEMPTS - 1):
            try:
                return (yield from self.play(entry, caller, self._episode))
            except GymError:
                self.gate.check(caller)
        return (yield from self.play(entry, caller, self._episode))

    def _episode(self, steps: Steps, handles: JsonObject) -> Process[JsonObject]:
        def seed(step: Step) -> Process[Ticket]:
            assert steps.caller.episode
            self.promises.seeds(steps.caller.episode, self.world.disturbances)
            ticket: Ticket = yield from steps.ask("resources", "seed", f"s{self.world.unique()}", may_repeat=False)
            yield from steps.ask("agent", "seed", ticket, may_repeat=False)
            return ticket

        def close(step: Step) -> Process[None]:
            yield from steps.ask("agent", "close", ticket[0])

        ticket = yield from steps.take(StepKind.SEED, "seed", StepType.REPLAY, seed)
        played = yield from steps.take(
            StepKind.TOOL, "activate", StepType.REPLAY, lambda _: steps.ask("agent", "activate", ticket[0], seconds=400)
        )
        yield from steps.take(StepKind.TOOL, "close", StepType.WAIT, close)
        state = yield from steps.take(
            StepKind.VERIFY,
            "verify",
            StepType.WAIT,
            lambda _: steps.ask("resources", "verify", played["ticket"], may_repeat=False),
        )
        return {"replies": played["replies"], "state": state}


class Agent(Loops):
    kind = "agent"

    def seed(self, caller: Caller, ticket: Ticket) -> Process[None]:
        assert caller.episode
        yield from self.admit(Request.SEED, caller)
        name = caller.episode.rollout_id
        for earlier in [
            each for each in self.gate.entries.values() if each.episode and each.episode.rollout_id == name
        ]:
            if int(earlier.key[1:]) > int(ticket[0][1:]):
                raise StaleAttemptError("A later session has this rollout's journal.")
            self.free(earlier)
            self.gate.end(earlier)
        self.gate.start(ticket[0], caller).value = Loop(f"rollout/{name}", {"ticket": ticket})

    def activate(self, caller: Caller, session: str) -> Process[JsonObject]:
        self.gate.admits(Request.ACTIVATE, caller)
        loop = (entry := self.gate.claim(session, caller)).value
        if loop.result is None:
            loop.task = loop.task or self.world.spawn(self.party, self.play(entry, caller, self._turns))
            yield from self.world.result_of(loop.task)
        return dict(loop.result)

    def close(self, caller: Caller, session: str) -> Process[None]:
        yield from self.admit(Request.CLOSE, caller)
        assert caller.episode
        self.gate.check(Caller(None, caller.epoch))
        if (entry := self.gate.entries.get(session)) and entry.episode == caller.episode:
            self.promises.closed.add(caller.episode.rollout_id)
            self.free(entry)
            self.gate.end(entry)

    def record_of(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        return {"session": {}, "boundary": self.boundary_of(entry.value, checkpoint_id)}

    def _turns(self, steps: Steps, handles: JsonObject) -> Process[JsonObject]:
        name, is_untouched = steps.journal.rollout_id, not steps.entry.value.has_acted
        conversation, replies = Conversation("Add."), list[list[int]]()

        def seed(step: Step) -> Process[None]:
            if not is_untouched:
                raise SessionLostError("This activation cannot go on from its session's state.")
            yield from ()

        def generate(step: Step) -> Process[Any]:
            self.promises.asks_the_model(name, conversation.digest)
            for _ in range(_ATTEMPTS - 1):
                try:
                    return (yield from steps.ask("model", "generate", conversation, step.key))
                except StaleAttemptError:
                    raise
                except CheckpointError:
                    yield from self.world.sleep(1.0)
            return (yield from steps.ask("model", "generate", conversation, step.key))

        def add(step: Step) -> Process[None]:
            handles["ticket"] = yield from steps.ask(
                "resources", "add", handles["ticket"], step.key, replies[-1][0], may_repeat=False
            )

        yield from steps.take(StepKind.SEED, "seed", StepType.REPLAY, seed)
        for _ in range(self.cluster.turns):
            replies.append((yield from steps.take(StepKind.MODEL, conversation.digest, StepType.REPLAY, generate)))
            self.promises.replies.add((name, conversation.digest))
            yield from steps.take(StepKind.TOOL, replies[-1], StepType.WAIT, add)
            conversation += [said(replies[-1]), {"role": "user", "content": "Go on."}]
        yield from self.world.until(lambda: self.gate.may_go_on(steps.entry))
        yield from steps.ask("model", "settle", name, [str(ids[-1]) for ids in replies])
        return {"replies": replies, "ticket": handles["ticket"]}
