"""What a resources server knows of a session, apart from the instance that runs it."""

from typing import Any, Self

from attrs import asdict, define, field

from gym_core import parts, strict_json
from gym_core.checkpoint.files import SHARED_PARTS, SIDE
from gym_core.errors import CheckpointError, InputError
from gym_core.identity import digest
from gym_core.parts import ChangedParts
from gym_core.rollout.actions import Action, StepContext, StepResult, Verify, request_of
from gym_core.rollout.kills import Kill
from gym_core.rollout.seeds import Seeds
from gym_core.strict_json import JsonObject


@define
class SessionFacts:
    row: JsonObject
    seed: int
    group: str
    """Stands for the rollout where random numbers are derived."""
    secret: str
    last: tuple[str, Any] = ("", None)
    """The last step's idempotency key and reply."""
    opening: str | JsonObject | None = None
    state: bytes | None = None
    """As of the last step, so that it can be exported during the next."""
    parts: dict[str, bytes] = field(factory=dict)
    changed_parts: ChangedParts = field(factory=dict)
    """By the last step."""
    has_outgrown_replies: bool = False
    """Once the changes of one step have not fitted in a reply, no later state is of use to the caller."""
    _used_keys: dict[str, str] = field(factory=dict, init=False)
    """Each idempotency key with its request's digest. A checkpoint does not save them."""

    @property
    def seeds(self) -> Seeds:
        return Seeds(self.seed, "", self.group)

    def use_key(self, idempotency_key: str, action: Action) -> CheckpointError | None:
        """Before the step, which may change its arguments. A used key is refused unless its own reply is at hand."""
        if not idempotency_key:
            return None
        request = digest(action.kind, *request_of(action))
        if idempotency_key not in self._used_keys:
            self._used_keys[idempotency_key] = request
            return None
        if self._used_keys[idempotency_key] != request:
            return CheckpointError("This Idempotency-Key was used for another call. Give each call its own.")
        if idempotency_key != self.last[0]:
            return CheckpointError(
                "The call with this Idempotency-Key has run, and only the latest call's reply is kept. "
                "Send a call again before you send the next."
            )
        return None

    def saved_result(self, idempotency_key: str) -> StepResult | None:
        """A caller that has lost a reply sends its step again, which must not run twice."""
        last_key, reply = self.last
        return StepResult(reply) if idempotency_key and idempotency_key == last_key else None

    def context_of(
        self, action: Action, name: str, steps_so_far: int, idempotency_key: str, doubted: tuple[Kill, ...]
    ) -> StepContext:
        key = idempotency_key or digest(name, steps_so_far, *request_of(action))
        return StepContext(
            self.seeds, steps_so_far, key, saves_state=not isinstance(action, Verify), doubted_kills=doubted
        )

    def note(self, idempotency_key: str, result: StepResult, most_bytes: int) -> None:
        self.state, self.last = result.state, (idempotency_key, result.reply)
        size = sum(len(name) + len(content or b"") for name, content in result.parts.items())
        self.has_outgrown_replies |= size > most_bytes
        self.changed_parts = {} if self.has_outgrown_replies else result.parts
        parts.update(self.parts, result.parts)

    def to_record(self, state: bytes, steps: int) -> JsonObject:
        """NeMo Gym's record has only the state. The rest goes beside it."""
        side = asdict(self, recurse=False) | {"steps": steps}
        del side["state"], side["_used_keys"]
        own, shared = parts.own_and_shared(self.parts)
        if self.parts:
            side |= {"parts": parts.to_json(own), "changed_parts": list(self.changed_parts)}
        else:
            del side["parts"], side["changed_parts"], side["has_outgrown_replies"]
        try:
            return {"state": strict_json.loads(state), SIDE: side, SHARED_PARTS: shared}
        except ValueError:  # It holds NaN or an infinity, which a record must not.
            return {"state": state.decode(), SIDE: side | {"is_text": True}, SHARED_PARTS: shared}

    @classmethod
    def from_record(cls, record: JsonObject) -> tuple[Self, int]:
        """With the number of its steps."""
        if not record[SIDE]:
            raise InputError("its task is in the index, which is missing")
        side = dict(record[SIDE])
        steps, is_text = side.pop("steps"), side.pop("is_text", False)
        state = record["state"].encode() if is_text else strict_json.dumps(record["state"])
        side["parts"] = parts.whole_from_json(side.get("parts", {})) | record.get(SHARED_PARTS, {})
        side["changed_parts"] = {name: side["parts"].get(name) for name in side.get("changed_parts", ())}
        return cls(**side, state=state), steps
