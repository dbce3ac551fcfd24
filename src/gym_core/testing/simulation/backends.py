"""The two servers that loops call: sessions with a tool, and a policy with a ledger."""

from collections.abc import Sequence
from typing import Any

from attrs import define, field

from gym_core import items, strict_json
from gym_core.capture.rows import TrainingRow
from gym_core.capture.tree import CallTree
from gym_core.checkpoint.declarations import StepType
from gym_core.checkpoint.errors import SessionLostError
from gym_core.checkpoint.gate import Entry, Request
from gym_core.checkpoint.wire import Caller
from gym_core.conversation import Conversation
from gym_core.errors import StaleAttemptError
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.boundary import ledger_of, records_in, replacing
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import owner_of
from gym_core.strict_json import JsonObject
from gym_core.testing.simulation.host import Cluster, Disk, Host
from gym_core.testing.simulation.world import Process

Ticket = tuple[str, int]
"""A session, and how many of its steps the caller has seen."""

_SLOW_SECONDS = 90.0


@define
class _Session:
    added: list[int] = field(factory=list)
    last_key: str = ""
    is_busy: bool = False


class Resources(Host):
    kind = "resources"

    def seed(self, caller: Caller, name: str) -> Process[Ticket]:
        yield from self.admit(Request.SEED, caller)
        entry = self.gate.start(name, caller)
        self.promises.changes(self.kind, caller, "seeds a session")
        entry.value = _Session()
        return name, 0

    def add(self, caller: Caller, ticket: Ticket, key: str, amount: int) -> Process[Ticket]:
        yield from self.admit(Request.TOOL, caller)
        entry = self.gate.claim(ticket[0], caller, ticket[1])
        session = entry.value
        with self.step(entry, "add", StepType.WAIT):
            yield from self._in_turn(entry)
            if key != session.last_key:
                self.promises.changes(self.kind, caller, "changes a session")
                if is_slow := self.world.chance(self.world.faults.slow_tool):
                    self.promises.slow.add(entry.capture_key)
                session.is_busy = True
                yield from self.world.take(_SLOW_SECONDS if is_slow else 1.0)
                session.added, session.last_key, session.is_busy = [*session.added, amount], key, False
                entry.steps += 1
        return entry.key, entry.steps

    def verify(self, caller: Caller, ticket: Ticket) -> Process[list[int]]:
        yield from self.admit(Request.VERIFY, caller)
        entry = self.gate.claim(ticket[0], caller, ticket[1])
        with self.step(entry, "verify", StepType.WAIT):
            yield from self.world.take(1.0)
            yield from self._in_turn(entry)
            self.gate.end(entry)
        return list(entry.value.added)

    def record_of(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        return {"state": [entry.value.added, entry.value.last_key]}

    def install(self, entry: Entry, record: JsonObject) -> None:
        entry.value = _Session(*record["state"])
        entry.steps = len(entry.value.added)

    def free(self, entry: Entry) -> Process[None]:
        yield from self.world.until(lambda: not (entry.value and entry.value.is_busy))
        self.gate.end(entry)

    def _in_turn(self, entry: Entry) -> Process[None]:
        yield from self.world.until(lambda: not entry.value.is_busy)
        if self.gate.entries.get(entry.key) is not entry:
            raise SessionLostError("The session ended while this request waited.")


class Model(Host):
    kind = "model"

    def __init__(self, cluster: Cluster, disk: Disk, skew: float) -> None:
        super().__init__(cluster, disk, skew)
        self._rollouts: dict[str, HarnessRollout] = {}

    def generate(self, caller: Caller, conversation: Conversation, key: str) -> Process[list[int]]:
        """Two tokens that no other call has, with a cut between them. The last is also its id."""
        rollout, attempt, entry = yield from self._admitted(caller)
        step, reply, changes = rollout.ask(conversation.digest, key)
        self.disk.write(changes)
        try:
            with self.step(entry, "model call", StepType.REPLAY) as running:
                if reply is None:
                    draft = rollout.draft(attempt, step, conversation, {})
                    if not draft.generated:
                        draft.begin([0], parent=draft.parent.call.id if draft.parent else None, scale="raw")
                    while len(draft.generated) < 2:
                        yield from self.world.take(1.0, is_event=False)
                        draft.extend([token := self.world.unique()], [-float(token)], version=token // 8)
                        self.disk.write(rollout.journal.save_cut(attempt, step, draft))
                    self.promises.sampled.add(ids := tuple(draft.generated))
                    call = draft.seal(str(ids[-1]), conversation, {}, [said(ids)])
                    self.disk.write(rollout.journal.record(attempt, step, reply := strict_json.dumps(ids), call=call))
                yield from self.world.until(lambda: self.gate.may_deliver(running))
                delivery = rollout.deliver(attempt, step)
                self.promises.changes(self.kind, caller, "is given a reply")
                yield from self.store(delivery)
        except StaleAttemptError:
            self.disk.write(rollout.withdraw(attempt, step))
            raise
        return list(strict_json.loads(reply))

    def settle(self, caller: Caller, loop: str, call_ids: list[str]) -> Process[None]:
        rollout, _, _ = yield from self._admitted(caller)
        yield from self.store(rollout.settle(loop, call_ids))

    def rows(self, caller: Caller) -> Process[list[TrainingRow]]:
        assert caller.episode
        yield from ()
        self.gate.check(caller)
        calls, used = self._rollout(caller.episode.rollout_id).captured(caller.episode) or ([], [])
        return CallTree(calls).rows(caller.episode.rollout_id, None, used)

    def record_of(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        assert entry.episode
        rollout = self._rollout(entry.key)
        if rollout.key_attempt is None or rollout.key_attempt > entry.episode.attempt:
            return None
        return ledger_of(self.disk.read(owner_of(entry.key)) | rollout.held(), with_cuts=True)

    def install(self, entry: Entry, record: JsonObject) -> Process[None]:
        assert entry.episode
        records = records_in(*record["rows"], *(cut["continuation"] for cut in record["generation_cuts"]))
        self._drop(entry.key)
        return self.store(replacing(owner_of(entry.key), HarnessRollout.carried_over(records, entry.episode)))

    def free(self, entry: Entry) -> None:
        if entry.episode and self._rollout(entry.key).key_attempt == entry.episode.attempt:
            self._drop(entry.key)

    def discard(self, rollout_ids: Sequence[str] | None) -> Process[None]:
        for rollout_id in list(self._rollouts) if rollout_ids is None else rollout_ids:
            self._drop(rollout_id)
        yield from super().discard(rollout_ids)

    def _admitted(self, caller: Caller) -> Process[tuple[HarnessRollout, Attempt, Entry]]:
        assert caller.episode
        yield from self.admit(Request.GENERATE, caller)
        rollout = self._rollout(name := caller.episode.rollout_id)
        attempt, changes = rollout.admit(caller.episode)
        self.promises.changes(self.kind, caller, "writes to its ledger")
        self.disk.write(changes)
        if earlier := self.gate.superseded(name, caller):
            self.gate.end(earlier)
        return rollout, attempt, (self.gate.claim if name in self.gate.entries else self.gate.start)(name, caller)

    def _rollout(self, name: str) -> HarnessRollout:
        if name not in self._rollouts:
            self._rollouts[name] = HarnessRollout(name, self.disk.read(owner_of(name)), reuse_replies=False)
        return self._rollouts[name]

    def _drop(self, name: str) -> None:
        if rollout := self._rollouts.pop(name, None):
            rollout.close()


def said(ids: Sequence[int]) -> Any:
    return items.assistant_message(" ".join(map(str, ids)))
