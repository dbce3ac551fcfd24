"""The side that sends `/run` and drives the participants.

It sends nothing itself. Each operation is an `Exchange`: it hands out a round of calls, and takes their replies.
Where order matters, each round is a stage that goes to one kind of server.

To save, it prepares stage by stage, commits and resumes. An attempt is saved by every server or by none: one that any
server cannot save becomes a *restart*, which runs again from its input. To restore, it begins a new *epoch*, has each
server restore its part, retires the attempts that some server lacks, and resumes. Servers refuse earlier epochs, so
what is left of the old run can change nothing. A save or restore that fails still ends with a resume.

Servers that offer our extension are called at the routes under `gym-core/`, and the others at the stock ones.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from attrs import field, frozen

from gym_core.checkpoint.declarations import LOOP_OWNERS, Kind
from gym_core.checkpoint.errors import (
    DeadlineExceededError,
    InvalidStateError,
    NoAnswerError,
    NotAParticipantError,
    error_for,
)
from gym_core.checkpoint.exchange import Exchange, Rounds, exchange
from gym_core.checkpoint.messages import CONTROL_PATH, EXTENDED, WireEpisodeId, parsed
from gym_core.checkpoint.phases import Phase
from gym_core.checkpoint.replies import EXTENSION, REPLIES, ErrorReply, Status, Straggler
from gym_core.checkpoint.root import Checkpoint, Part, mixed
from gym_core.checkpoint.wire import Caller
from gym_core.errors import CheckpointError, GymError, InputError, SetupError
from gym_core.identity import EpisodeId, check_name, derive_seed
from gym_core.strict_json import JsonObject

# Callers close before those that they call, so that a step which is waited for can still finish.
_PREPARE_STAGES = ((Kind.ENVIRONMENT,), (Kind.MODEL,), (Kind.AGENT,), (Kind.RESOURCES,))
_RETIRE_STAGES = ((Kind.ENVIRONMENT,), (Kind.AGENT,), (Kind.MODEL, Kind.RESOURCES))
_CLEANUP_SECONDS = 30.0
_SHARE_FOR_PREPARE = 2 / 3
_TIE_BITS = 14  # With these, an epoch is still exact for JSON readers that use doubles.


@frozen
class ControlCall:
    """Send `body` to `path` on `server` with the control token, or call `participant.handle(route, body)`."""

    server: str
    route: str
    body: JsonObject | None = None
    deadline_ts: float | None = None

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    @property
    def path(self) -> str:
        return f"{CONTROL_PATH}/{self.route}"

    def reply_from(self, status: int, body: Any) -> Any:
        """What to answer for an HTTP reply: its JSON body, or the error that it stands for."""
        if status == 200:
            return body
        if status == 404:
            return NotAParticipantError(
                "It has no control routes there. Check the URL's path, and that it was started with $GYM_CONTROL_TOKEN "
                "and, if it is a model server, with checkpoint.policy on (--checkpoint-root)."
            )
        with suppress(InputError):
            refusal = parsed(ErrorReply, body).error
            return error_for(refusal.code, str(refusal.detail))
        return (NoAnswerError if status >= 500 else CheckpointError)(f"It answered {status}: {body!r:.300}")


@frozen
class PrepareResult:
    """Whether every participant is ready, and which attempts a commit would save."""

    checkpoint_id: str
    prepared: bool
    continued: list[EpisodeId] | None
    """The commit's scope. None, for all live state, only if nobody said what is in flight."""
    restarts: list[EpisodeId]
    stragglers: list[Straggler]
    blockers: list[str] = field(factory=list)


@frozen
class RestoreResult:
    """Both lists name the attempts to send next, each with its task and with `Controller.headers`."""

    continued: list[EpisodeId]
    restarts: list[EpisodeId]
    """They run from their input."""
    failed: dict[str, str]
    """Why some that were saved are restarts, by their saved capture key."""


class RestoredAttempts:
    """The attempts that a restore chose, until they start."""

    def __init__(self, restored: RestoreResult | None = None, checkpoint_id: str | None = None) -> None:
        restarts, continued = (restored.restarts, restored.continued) if restored else ((), ())
        self._by_rollout: dict[str, tuple[EpisodeId | None, str | None]] = {
            **{episode.rollout_id: (episode, None) for episode in restarts},
            **{episode.rollout_id: (episode, checkpoint_id) for episode in continued},
        }

    def take(self, rollout_id: str) -> tuple[EpisodeId | None, str | None]:
        """Its attempt, if the restore chose one, and the checkpoint that this continues."""
        return self._by_rollout.pop(rollout_id, (None, None))

    def in_flight_with(self, running: Iterable[EpisodeId | None]) -> list[EpisodeId]:
        """What a checkpoint must save. The servers already hold state for a continued attempt that has not begun."""
        return list(filter(None, [*running, *(episode for episode, source in self._by_rollout.values() if source)]))


class Controller:
    """`servers` are your names for the participants, such as their URLs. Run `discover` first.

    Each method returns an `Exchange` of `ControlCall`. `now` is Unix time, and `timeout` is in seconds.
    """

    def __init__(self, servers: Iterable[str], *, needs_model: bool = False) -> None:
        self.servers = list(dict.fromkeys(servers))
        self.statuses: dict[str, Status] = {}
        self.epoch = 0
        self._needs_model = needs_model

    @property
    def headers(self) -> dict[str, str]:
        """Send these with each `/run`. Servers then refuse what is left of a run from before the last restore."""
        return Caller(None, self.epoch).headers

    def unnamed(self) -> list[tuple[str, Kind]]:
        """Each server that calls a kind of server which no participant is of. That one would not be saved."""
        named = {status.kind for status in self.statuses.values()}
        return [
            (server, kind) for server, status in self.statuses.items() for kind in status.calls if kind not in named
        ]

    @exchange
    def discover(self, *, optional: Collection[str] = ()) -> Rounds[ControlCall, dict[str, Status]]:
        """Ask what each server is. Only the `optional` ones may turn out not to be participants."""
        replies = yield [ControlCall(server, "status") for server in self.servers]
        answers = {
            server: _checked("status", reply)
            for server, reply in zip(self.servers, replies, strict=True)
            if not (server in optional and isinstance(reply, NotAParticipantError))
        }
        try:
            statuses = _all_or_raise("ask", answers)
        except CheckpointError as error:
            raise SetupError(str(error)) from None
        names: dict[tuple[Kind, str], str] = {}
        for server, status in statuses.items():
            twin = names.setdefault((status.kind, status.instance), server)
            if twin != server:
                raise SetupError(f"{twin} and {server} are both named {status.instance}. Give each its own --instance.")
        if self._needs_model and not any(kind is Kind.MODEL for kind, _ in names):
            raise SetupError("No participant is a policy model. Name the model server, and set its checkpoint.policy.")
        self.statuses = statuses
        self.epoch = self.epoch or max((status.epoch for status in statuses.values()), default=0)
        return statuses

    @exchange
    def save(
        self,
        checkpoint_id: str,
        directory: str,
        in_flight: Iterable[EpisodeId] | None,
        *,
        now: float,
        timeout: float,
        wait: bool = True,
    ) -> Rounds[ControlCall, Checkpoint]:
        """Prepare, commit, resume on every path, and write. Store the result in `directory` to publish it.

        `in_flight` includes restored attempts that were not sent yet. None takes all that the servers hold.
        Without `wait`, every running `wait` step is a straggler at once.
        """
        ready_by = now + timeout * _SHARE_FOR_PREPARE if wait else now
        deadline = now + timeout
        if not isinstance(directory, str):
            raise InputError(f"The directory goes into requests, so it must be a str, not {directory!r:.100}.")
        try:
            prepared = yield from self._prepare(checkpoint_id, in_flight, ready_by)
            return (yield from self._commit(prepared, directory, now, deadline, resume_first=True))
        except CheckpointError:
            with suppress(CheckpointError):
                yield from self._resume(checkpoint_id, deadline + _CLEANUP_SECONDS)
            raise

    @exchange
    def restore(
        self,
        restore_id: str,
        directory: str,
        checkpoint: Checkpoint,
        *,
        only: Collection[str] | None = None,
        now: float,
        timeout: float,
    ) -> Rounds[ControlCall, RestoreResult]:
        """Restore all rollouts, or `only` those with these ids, and resume. A failure is undone, then raised."""

        def wanted(keys: Iterable[str]) -> list[EpisodeId]:
            return [episode for episode in _episodes(keys) if only is None or episode.rollout_id in only]

        parts = self.parts_of(checkpoint)
        source = checkpoint.checkpoint_id
        scope = wanted(checkpoint.continued)
        unsaved = wanted(checkpoint.restarts + checkpoint.replying)
        deadline = now + timeout
        clean_by = deadline + _CLEANUP_SECONDS
        self._next_epoch(now)
        try:
            terms = {"checkpoint_dir": directory, "episode_ids": _wire(scope)}
            extras = {"source_checkpoint_id": source}
            replies = yield from self._all("restore", self._servers(), restore_id, deadline, extras, **terms)
            failed = _not_restored(scope, source, parts, replies)
            unrestored = [episode.next for episode in _episodes(failed)]
            yield from self._retire(restore_id, unrestored, clean_by)
            # Or a later attempt would go on from the journals that other servers did restore.
            yield from self._forget(restore_id, [episode.rollout_id for episode in unrestored], clean_by)
            retired = unsaved + unrestored
            yield from self._retire(restore_id, retired, clean_by)
        except CheckpointError:
            if scope:
                ids = _wire(episode.next for episode in scope)
                for stage in _RETIRE_STAGES:
                    yield from self._each("retire", self._servers(stage), restore_id, clean_by, episode_ids=ids)
            with suppress(CheckpointError):
                yield from self._resume(restore_id, clean_by)
            raise
        yield from self._resume(restore_id, clean_by)
        continued = [episode.next for episode in scope if episode.capture_key not in failed]
        return RestoreResult(continued, [episode.next for episode in retired], failed)

    @exchange
    def reset(self, *, now: float, timeout: float) -> Rounds[ControlCall, None]:
        """Begin a run with no checkpoint: servers drop all that an earlier one left."""
        self._next_epoch(now)
        for stage in _RETIRE_STAGES:
            yield from self._all("reset", list(filter(self._is_ours, self._servers(stage))), "reset", now + timeout)

    def prepare(
        self, checkpoint_id: str, in_flight: Iterable[EpisodeId] | None, *, now: float, timeout: float
    ) -> Exchange[ControlCall, PrepareResult]:
        return Exchange(self._prepare(checkpoint_id, in_flight, now + timeout))

    def commit(
        self, prepared: PrepareResult, directory: str, *, now: float, timeout: float
    ) -> Exchange[ControlCall, Checkpoint]:
        """Export and write, with admission still closed."""
        return Exchange(self._commit(prepared, directory, now, now + timeout, resume_first=False))

    def renew(self, checkpoint_id: str, *, now: float, timeout: float) -> Exchange[ControlCall, None]:
        return Exchange(self._in_stages("renew", [tuple(Kind)], checkpoint_id, now + timeout))

    def resume(self, checkpoint_id: str, *, now: float, timeout: float) -> Exchange[ControlCall, None]:
        """Also the abort."""
        return Exchange(self._resume(checkpoint_id, now + timeout))

    def retire(self, episodes: Iterable[EpisodeId], *, now: float, timeout: float) -> Exchange[ControlCall, None]:
        return Exchange(self._retire("retire", _attempts(episodes), now + timeout))

    def forget(self, rollout_ids: Iterable[str], *, now: float, timeout: float) -> Exchange[ControlCall, None]:
        listed = [rollout_ids] if isinstance(rollout_ids, str) else list(rollout_ids)
        return Exchange(self._forget("forget", listed, now + timeout))

    @exchange
    def release(self, kept: Sequence[str], *, now: float, timeout: float) -> Rounds[ControlCall, None]:
        """Delete the outside snapshots of all checkpoints but `kept`, of which the newest comes last."""
        keepers = [server for server in self._servers() if self.statuses[server].keeps_external_state]
        yield from self._all("release", keepers, kept[-1] if kept else "release", now + timeout, kept=list(kept))

    def _prepare(
        self, checkpoint_id: str, in_flight: Iterable[EpisodeId] | None, deadline: float
    ) -> Rounds[ControlCall, PrepareResult]:
        in_flight = None if in_flight is None else _attempts(in_flight)
        # Another server may have moved past a straggler's recovery point. Only ours can tell, and undo that.
        keeps_stragglers = all(map(self._is_ours, self._servers()))
        restarts: set[str] = set()
        stragglers: list[Straggler] = []
        held: dict[Kind, set[str] | None] = {}
        for stage in _PREPARE_STAGES:
            carried = {"restarts": sorted(restarts)} if restarts else {}
            known = {"stragglers": sorted({straggler.key for straggler in stragglers})}
            replies = yield from self._all("prepare", self._servers(stage), checkpoint_id, deadline, known, **carried)
            for server, reply in replies.items():
                stragglers += reply.report.stragglers
                saved = {each.key for each in reply.report.stragglers if each.has_recovery_point and keeps_stragglers}
                restarts |= set(reply.report.restarts) - saved
                kind = self.statuses[server].kind
                so_far = held.get(kind, set())
                held[kind] = None if so_far is None or reply.episode_ids is None else so_far | set(reply.episode_ids)
            if unready := [(s, reply) for s, reply in replies.items() if reply.phase is not Phase.PREPARED]:
                blockers = [f"{s}: {name}" for s, reply in unready for name in reply.report.blockers or [reply.phase]]
                return PrepareResult(checkpoint_id, False, [], _episodes(restarts), stragglers, blockers)
        if in_flight is not None:
            scope: set[str] | None = {episode.capture_key for episode in in_flight}
            restarts &= scope or set()
        else:  # A model also holds the ledgers of rollouts that have ended.
            lists = [keys for kind, keys in held.items() if kind is not Kind.MODEL or len(held) == 1]
            scope = None if None in lists else {key for keys in lists for key in keys or ()}
        continued = None if scope is None else _episodes(scope - restarts)
        return PrepareResult(checkpoint_id, True, continued, _episodes(restarts), stragglers)

    def _commit(
        self, prepared: PrepareResult, directory: str, now: float, deadline: float, *, resume_first: bool
    ) -> Rounds[ControlCall, Checkpoint]:
        checkpoint_id = prepared.checkpoint_id
        scope = prepared.continued
        if not prepared.prepared:
            raise DeadlineExceededError(f"Not ready in time: {', '.join(prepared.blockers[:10])}. Try again later.")
        terms = {"checkpoint_dir": directory, "episode_ids": None if scope is None else _wire(scope)}
        replies = yield from self._all("commit", self._servers(), checkpoint_id, deadline, {}, **terms)
        if resume_first:
            yield from self._resume(checkpoint_id, deadline + _CLEANUP_SECONDS)
        unwritten = [server for server, reply in replies.items() if reply.manifest is None]
        written = replies | (yield from self._all("write", unwritten, checkpoint_id, deadline))
        owners = self._servers(LOOP_OWNERS) or self._servers()
        failed = {key: cause for reply in replies.values() for key, cause in reply.failed.items()}
        restarts = {episode.capture_key for episode in prepared.restarts} | failed.keys()
        continued = {key for server in owners for key in replies[server].episode_ids} - restarts
        return Checkpoint(
            checkpoint_id=checkpoint_id,
            created_at=now,
            participants=[
                Part(manifest=written[server].manifest, episodes=reply.episode_ids, has_index=self._is_ours(server))
                for server, reply in replies.items()
            ],
            continued=sorted(continued),
            restarts=sorted(restarts),
            replying=sorted({episode.capture_key for episode in scope or ()} - continued - restarts),
            stragglers=prepared.stragglers,
            failed=failed,
        )

    def parts_of(self, checkpoint: Checkpoint) -> dict[str, Part]:
        """Each server's part, unless the checkpoint was taken of other servers."""
        parts = {(part.manifest.kind, part.manifest.instance): part for part in checkpoint.participants}
        servers = {(self.statuses[server].kind, self.statuses[server].instance): server for server in self._servers()}
        if parts.keys() != servers.keys():
            saved, given = (", ".join(sorted(map("/".join, names))) or "none" for names in (parts, servers))
            raise InvalidStateError(
                f"The checkpoint was taken of {saved}, but the participants are {given}. "
                "Name the same servers, each with the --instance that it had."
            )
        return {server: parts[name] for name, server in servers.items()}

    def _next_epoch(self, now: float) -> None:
        # Restarted servers may have forgotten the last epoch. The clock has not.
        last = max(self.epoch, *(status.epoch for status in self.statuses.values()), 0)
        ticks = max((last >> _TIE_BITS) + 1, int(now * 100))
        # Two controllers that start together see the same last epoch. With one epoch, neither would fence the other.
        self.epoch = ticks << _TIE_BITS | derive_seed(now) % 2**_TIE_BITS

    def _resume(self, checkpoint_id: str, deadline: float) -> Rounds[ControlCall, None]:
        answers: dict[str, Any] = {}
        for stage in reversed(_PREPARE_STAGES):
            answers |= yield from self._each("resume", self._servers(stage), checkpoint_id, deadline)
        _all_or_raise("resume", answers)

    def _retire(self, checkpoint_id: str, episodes: list[EpisodeId], deadline: float) -> Rounds[ControlCall, None]:
        stages = _RETIRE_STAGES if episodes else ()
        yield from self._in_stages("retire", stages, checkpoint_id, deadline, episode_ids=_wire(episodes))

    def _forget(self, checkpoint_id: str, rollout_ids: list[str], deadline: float) -> Rounds[ControlCall, None]:
        stages = _RETIRE_STAGES if rollout_ids else ()
        yield from self._in_stages("forget", stages, checkpoint_id, deadline, rollout_ids=rollout_ids)

    def _in_stages(
        self, operation: str, stages: Iterable[Collection[Kind]], checkpoint_id: str, deadline: float, **fields: Any
    ) -> Rounds[ControlCall, None]:
        for stage in stages:
            yield from self._all(operation, self._servers(stage), checkpoint_id, deadline, **fields)

    def _all(self, operation: str, *args: Any, **fields: Any) -> Rounds[ControlCall, dict[str, Any]]:
        return _all_or_raise(operation, (yield from self._each(operation, *args, **fields)))

    def _each(
        self,
        operation: str,
        servers: Sequence[str],
        checkpoint_id: str,
        deadline: float,
        extras: JsonObject | None = None,
        **fields: Any,
    ) -> Rounds[ControlCall, dict[str, Any]]:
        """One round. `extras` go only to servers that offer our extension."""
        check_name(checkpoint_id, "checkpoint id", max_length=128)
        body = {"checkpoint_id": checkpoint_id, "deadline_ts": deadline, **fields}
        extended = body | {"extension": {"epoch": self.epoch, **(extras or {})}}
        replies = yield [
            ControlCall(server, EXTENDED + operation, extended, deadline)
            if self._is_ours(server)
            else ControlCall(server, operation, body, deadline)
            for server in servers
        ]
        return {server: _checked(operation, reply) for server, reply in zip(servers, replies, strict=True)}

    def _servers(self, kinds: Collection[Kind] = tuple(Kind)) -> list[str]:
        if not self.statuses:
            raise SetupError("The controller knows no participant. Name some, and run discover() first.")
        return [server for server, status in self.statuses.items() if status.kind in kinds]

    def _is_ours(self, server: str) -> bool:
        return EXTENSION in self.statuses[server].features


def _not_restored(
    scope: list[EpisodeId], source: str, parts: dict[str, Part], replies: dict[str, Any]
) -> dict[str, str]:
    """The attempts that some server saved and did not restore, and why."""
    failed = {}
    for server, reply in replies.items():
        if reply.source_checkpoint_id != source:
            raise mixed(server, reply.source_checkpoint_id, source)
        saved, restored = set(parts[server].episodes), set(reply.restored)
        for episode in scope:
            if episode.capture_key in saved and episode.next.capture_key not in restored:
                failed[episode.capture_key] = reply.failed.get(episode.capture_key, f"{server} has no record")
    return failed


def _checked(operation: str, reply: Any) -> Any:
    if isinstance(reply, Exception):
        return reply
    try:
        return parsed(REPLIES[operation], reply)
    except InputError as error:
        return CheckpointError(f"Its reply does not follow the protocol. {error}")


def _all_or_raise(operation: str, answers: dict[str, Any]) -> dict[str, Any]:
    """The first refusal keeps its class, so that a trainer can tell one cause from another."""
    errors = {server: answer for server, answer in answers.items() if isinstance(answer, Exception)}
    if not errors:
        return answers
    first = next(iter(errors.values()))
    causes = (
        f"Cannot {operation} {server}: {error if isinstance(error, GymError) else repr(error)}"
        for server, error in errors.items()
    )
    raise (type(first) if isinstance(first, CheckpointError) else CheckpointError)(" ".join(causes))


def _attempts(given: Iterable[EpisodeId]) -> list[EpisodeId]:
    listed = list(given)
    if wrong := [each for each in listed if not isinstance(each, EpisodeId)]:
        raise InputError(
            f"Attempts are named by EpisodeId, not by {wrong[0]!r:.60}. EpisodeId.from_capture_key makes one."
        )
    return listed


def _episodes(keys: Iterable[str]) -> list[EpisodeId]:
    return [EpisodeId.from_capture_key(key) for key in sorted(keys)]


def _wire(episodes: Iterable[EpisodeId]) -> list[JsonObject]:
    return [WireEpisodeId.of(episode).model_dump() for episode in episodes]
