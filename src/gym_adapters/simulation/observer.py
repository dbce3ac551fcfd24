"""What someone who sees every process knows, and what the promises therefore require.

A broken promise ends the schedule through `verdict`. The product would take an exception for a fault to recover from.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gym_adapters.simulation.plan import Plan
from gym_adapters.simulation.world import World, current_party, settle
from gym_adapters.storage.database import Database
from gym_core import EpisodeId, FailureKind, Outcome, items
from gym_core.checkpoint.wire import EPOCH_HEADER
from gym_core.records import Batch
from gym_core.rollout.journal import HEAD, Head
from gym_core.wire_ids import own_id

FIRST_NUMBER, REPLY_LENGTH = 1000, 4
_TOOL_IS_DONE = REPLY_LENGTH + 1


class PolicyCall(NamedTuple):  # It is the same in each attempt.
    run: str
    rollout_id: str
    earlier_numbers: tuple[int, ...]
    seed: int


class Observer:
    def __init__(self, world: World, plan: Plan) -> None:
        self.world, self.plan, self.verdict = world, plan, world.create_future()
        self.unused_numbers = itertools.count(FIRST_NUMBER)
        self.saved: dict[PolicyCall, int] = {}  # How much must be durable: so many tokens, or the tool call too.
        self.sent_again: set[str] = set()  # The rollouts that have reached the model since a trainer last opened.
        self._call_of: dict[int, PolicyCall] = {}  # By the number that it sampled.
        self._sampled: set[tuple[object, ...]] = set()
        self._sampled_at: dict[PolicyCall, dict[int, float]] = {}
        self._epochs: dict[str, int] = defaultdict(int)  # By server, as far as it has confirmed them.
        self._retired: dict[str, list[EpisodeId]] = defaultdict(list)  # Likewise.

    def require(self, holds: object, promise: int, what: str) -> None:
        if not holds and _is_in_charge():
            settle(self.verdict, AssertionError(f"Promise {promise} is broken: {what}."))

    def generates(self, call: PolicyCall, position: int) -> None:
        self.world.note(f"generates turn {len(call.earlier_numbers)} of {call.run}/{call.rollout_id} from {position}")
        self.require(position >= self.saved.get(call, 0), 2, f"{call.rollout_id} samples saved tokens again")
        self._sampled_at[call] = {}
        self.sent_again.add(call.rollout_id)
        if call.earlier_numbers and self.plan.is_exported:
            self._expect_saved(self._call_of[call.earlier_numbers[-1]], _TOOL_IS_DONE)

    def samples(self, call: PolicyCall, position: int, context: Sequence[int], logprob: float, version: int) -> None:
        self._sampled.add((call.run, call.rollout_id, tuple(context), logprob, version))
        if context[-1] >= FIRST_NUMBER:
            self._call_of[context[-1]] = call
        self._sampled_at[call][position] = self.world.time()
        for earlier, sampled_at in self._sampled_at[call].items():
            if self.world.time() - sampled_at > 1.0 and not self.world.is_harmed:
                self._expect_saved(call, earlier + 1)

    def acts_on(self, number: int, action: str) -> None:
        call = self._call_of[number]
        self.world.note(f"{action} {number} for {call.run}/{call.rollout_id}")
        if self.saved.get(call) == _TOOL_IS_DONE:
            self.require(self.world.is_harmed, 2, f"{call.rollout_id} makes a finished tool call again")
        if action == "adds" or not self.plan.has_episode_server:  # There a loop has settled by the time of its verify.
            self._expect_saved(call, REPLY_LENGTH)

    def allow_loss(self, is_lost: Callable[[PolicyCall], bool], *, keeping: int = 0) -> None:
        for call in filter(is_lost, self.saved):
            self.saved[call] = min(self.saved[call], keeping)

    def ended(self, run: str, outcome: Outcome, oldest_version: int) -> None:
        name, result = outcome.rollout_id, outcome.result
        self.world.note(f"takes {name}: {outcome.failure or outcome.reward}")
        if result is None:
            is_overdue = outcome.failure and outcome.failure.kind is FailureKind.GROUP_TIMEOUT
            is_excused = self.world.is_harmed or (is_overdue and self.plan.group_timeout)
            return self.require(is_excused, 5, f"{name} failed for no fault of its own")
        said = numbers_in(result["response"]["output"])
        sources = {(self._call_of[number].run, self._call_of[number].rollout_id) for number in said}
        self.require(sources == {(run, name)}, 5, f"{run}/{name} was scored on the replies of {sorted(sources)}")
        self.require(len(said) == self.plan.tool_calls + 1, 5, f"{name} was scored on an unfinished episode")
        self.require(result["added"] == list(said[:-1]), 5, f"{name} said {said}, and was scored on {result['added']}")
        self.require(outcome.reward == 1, 5, f"{name} got a reward for its judge's failure")
        rows, tokens = outcome.training_rows(), 0
        for row in rows:
            tokens += sum(row.token_mask) + row.stale_tokens
            versions = {at: span.version for span in row.weight_version_spans for at in range(span.start, span.end)}
            for at in itertools.compress(itertools.count(), row.token_mask):
                token, version = row.token_ids[at], versions.get(at)
                is_true = (run, name, tuple(row.token_ids[: at + 1]), row.logprobs[at], version) in self._sampled
                self.require(is_true, 4, f"token {at} of {name} has a false context, logprob or version")
                self.require(token < FIRST_NUMBER or token in said, 4, f"{name} trains on the stray {token}")
                self.require(isinstance(version, int) and version >= oldest_version, 4, f"{name} trains on old weights")
        is_excused = self.world.is_harmed and any(row.untrainable for row in rows)
        return self.require(is_excused or tokens == REPLY_LENGTH * len(said), 4, f"{name} trains on {tokens} tokens")

    def commits(self, batch: Batch, journal: Database) -> None:
        """Attempts are told apart by their numbers, so a trainer's journal must never count back."""
        for owner, slot, body in batch.puts:
            if slot == HEAD and "trainer" in current_party.get().name and (stored := journal.read_slot([owner], HEAD)):
                old, new = Head.from_bytes(stored[owner]), Head.from_bytes(body)
                self.require(new.attempts >= old.attempts and new.resamples >= old.resamples, 6, f"{old} became {new}")

    @contextmanager
    def serving(self, path: str, headers: Mapping[bytes, bytes], body: bytes, sent: list[Any]) -> Iterator[None]:
        """Around one request. What arrives after the server has confirmed its replacement must be refused."""
        server, operation = current_party.get().name, path.rpartition("/")[2]
        control = json.loads(body) if body and path.startswith("/ng-control/") else {}
        epoch = control.get("extension", {}).get("epoch", int(headers.get(EPOCH_HEADER.encode(), -1)))
        is_stale = 0 <= epoch < self._epochs[server]
        if path.startswith("/ng-rollout/") and "close" not in operation:
            caller = EpisodeId.from_capture_key(path.split("/")[2])
            retired = [each.attempt for each in self._retired[server] if each.rollout_id == caller.rollout_id]
            is_stale |= caller.attempt <= max(retired, default=-1)
            if operation == "settle":  # An agent server keeps only the outcome of a loop that has ended.
                self.allow_loss(lambda call: call.rollout_id == own_id(caller.rollout_id))
        if operation in ("forget", "restore", "reset") and not is_stale:
            self._retired[server] = []
        retired_since = self._retired[server]
        yield
        self.world.note(f"{sent[0]['status']} {path}")
        if sent[0]["status"] == 200:
            self.require(not is_stale, 6, f"{server} accepted {path} from a replaced attempt or trainer")
            if operation in ("restore", "reset"):
                self._epochs[server] = max(epoch, self._epochs[server])
            if operation in ("restore", "retire"):
                retired_since += [EpisodeId(**each) for each in control["episode_ids"]]

    def _expect_saved(self, call: PolicyCall, how_much: int) -> None:
        if _is_in_charge():
            self.saved[call] = max(self.saved.get(call, 0), how_much)


current_observer: ContextVar[Observer] = ContextVar("current_observer")


def _is_in_charge() -> bool:
    return current_party.get().is_alive and not current_party.get().is_replaced


def numbers_in(conversation: Iterable[items.Item]) -> tuple[int, ...]:
    texts = (item.get("arguments") or items.text_of(item.get("content")) for item in conversation)
    return tuple(int(number) for text in texts for number in re.findall("[0-9]+", text))
