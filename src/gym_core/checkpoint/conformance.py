"""The stock protocol's rules, as checks of one idle participant. None of them touches a rollout that it knows."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from attrs import define, field

from gym_core.checkpoint import files
from gym_core.checkpoint.controller import ControlCall
from gym_core.checkpoint.errors import NoAnswerError
from gym_core.checkpoint.exchange import Rounds, exchange
from gym_core.checkpoint.messages import parsed
from gym_core.checkpoint.replies import REPLIES
from gym_core.errors import GymError, InputError

_DEADLINE_SECONDS = 30.0


class Finding(NamedTuple):
    rule: str
    verdict: Literal["kept", "broken", "skipped"]
    detail: str = ""


class _Broken(Exception):
    pass


@define
class _Probe:
    """`name` is unique to one rule of one check. It serves as a checkpoint id and as a rollout id."""

    server: str
    name: str
    clock: Callable[[], float]
    directory: str | None
    read: Callable[[str], bytes | None]
    used: dict[str, None] = field(factory=dict)

    def ask(
        self, route: str, suffix: str = "", *, seconds: float = _DEADLINE_SECONDS, **fields: Any
    ) -> Rounds[ControlCall, Any]:
        name = self.name + suffix
        self.used[name] = None
        body = {"checkpoint_id": name, "deadline_ts": self.clock() + seconds, **fields}
        [reply] = yield [
            ControlCall(self.server, route, None if route == "status" else body, self.clock() + _DEADLINE_SECONDS)
        ]
        return reply

    def ok(self, route: str, suffix: str = "", **fields: Any) -> Rounds[ControlCall, Any]:
        reply = yield from self.ask(route, suffix, **fields)
        if isinstance(reply, Exception):
            raise _Broken(f"{route} was refused: {reply}")
        try:
            return parsed(REPLIES[route], reply)
        except InputError as error:
            raise _Broken(f"the reply to {route} has the wrong shape: {error}") from None

    def refused(self, codes: str, route: str, suffix: str = "", **fields: Any) -> Rounds[ControlCall, None]:
        reply = yield from self.ask(route, suffix, **fields)
        if isinstance(reply, NoAnswerError):
            raise _Broken(f"{route} should be refused, and the server failed: {reply}")
        code = reply.code.removeprefix("checkpoint_") if isinstance(reply, GymError) else None
        if code not in codes.split(" or "):
            raise _Broken(f"{route} should get {codes}, and {f'got {code}: {reply}' if code else 'succeeded'}")

    def shows(self, **expected: Any) -> Rounds[ControlCall, None]:
        _check("the status", (yield from self.ok("status")), **expected)

    def attempts(self, *numbers: int) -> list[dict[str, Any]]:
        return [{"rollout_id": self.name, "attempt": number} for number in numbers]

    def terms(self, *attempts: int) -> dict[str, Any]:
        return {"checkpoint_dir": f"{self.directory}/{self.name}", "episode_ids": self.attempts(*attempts)}


def _check(what: str, reply: Any, **expected: Any) -> None:
    for name, value in expected.items():
        if getattr(reply, name) != value:
            raise _Broken(f"{what} should have {name} {value!r}, and has {str(getattr(reply, name))!r}")


_Steps = Rounds[ControlCall, None]


def _prepare_closes_and_resume_reopens(probe: _Probe) -> _Steps:
    _check("prepare", (yield from probe.ok("prepare")), phase="prepared")
    yield from probe.shows(phase="prepared", checkpoint_id=probe.name)
    _check("resume", (yield from probe.ok("resume")), phase="idle", idempotent=False)
    yield from probe.shows(phase="idle", checkpoint_id=None, lease_expires_at=None)


def _a_repeated_prepare_gets_the_stored_reply(probe: _Probe) -> _Steps:
    first = yield from probe.ok("prepare")
    _check("the second prepare", (yield from probe.ok("prepare")), phase=first.phase, report=first.report)


def _one_checkpoint_is_open_at_a_time(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    for route in ("prepare", "renew", "resume"):
        yield from probe.refused("conflict", route, "-other")
    yield from probe.shows(checkpoint_id=probe.name)


def _a_resumed_id_is_stale(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    yield from probe.ok("resume")
    for route in ("prepare", "renew"):
        yield from probe.refused("stale", route)


def _a_resume_that_overtakes_its_prepare_still_counts(probe: _Probe) -> _Steps:
    _check("resume", (yield from probe.ok("resume")), idempotent=True)
    yield from probe.refused("stale", "prepare")


def _a_late_resume_leaves_the_next_checkpoint_open(probe: _Probe) -> _Steps:
    for route, suffix in (("prepare", ""), ("resume", ""), ("prepare", "-next")):
        yield from probe.ok(route, suffix)
    _check("the late resume", (yield from probe.ok("resume")), idempotent=True)
    yield from probe.shows(phase="prepared")


def _renew_and_commit_need_a_prepare(probe: _Probe) -> _Steps:
    yield from probe.refused("invalid_phase", "renew")
    yield from probe.refused("invalid_phase", "commit", **probe.terms())


def _retire_and_forget_wait_for_the_resume(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    yield from probe.refused("invalid_phase", "retire", episode_ids=probe.attempts(0))
    yield from probe.refused("invalid_phase", "forget", rollout_ids=[probe.name])


def _a_lease_outlasts_the_deadline_and_never_shrinks(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    ends = probe.clock() + 2 * _DEADLINE_SECONDS
    for seconds in (2 * _DEADLINE_SECONDS, -_DEADLINE_SECONDS):
        reply = yield from probe.ok("renew", seconds=seconds)
        short = ends - reply.lease_expires_at
        if short > 1:
            raise _Broken(f"the lease ends {short:.0f} s before the latest deadline")


def _retire_marks_until_forget(probe: _Probe) -> _Steps:
    marks = (yield from probe.ok("status")).retired_rollouts
    for _ in range(2):
        _check("retire", (yield from probe.ok("retire", episode_ids=probe.attempts(0, 1, 1))), retired_count=2)
        yield from probe.shows(retired_rollouts=marks + 1)
    _check("forget", (yield from probe.ok("forget", rollout_ids=[probe.name] * 2)), forgotten_count=1)
    yield from probe.shows(retired_rollouts=marks)


def _a_late_retire_fails_but_marks(probe: _Probe) -> _Steps:
    marks = (yield from probe.ok("status")).retired_rollouts
    yield from probe.refused("deadline_exceeded", "retire", seconds=-_DEADLINE_SECONDS, episode_ids=probe.attempts(0))
    yield from probe.shows(retired_rollouts=marks + 1)


def _a_late_commit_fails_and_stays_prepared(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    yield from probe.refused("deadline_exceeded", "commit", seconds=-_DEADLINE_SECONDS, **probe.terms())
    yield from probe.shows(phase="prepared")


def _requests_are_strict(probe: _Probe) -> _Steps:
    yield from probe.refused("error", "prepare", unknown_field=1)
    yield from probe.refused("error", "prepare", checkpoint_id="../up")
    yield from probe.refused("error", "retire", episode_ids=[])
    yield from probe.refused("error", "retire", episode_ids=[{"rollout_id": f"{probe.name}-a1"}])
    yield from probe.shows(phase="idle")


def _commit_writes_what_it_says(probe: _Probe) -> _Steps:
    status = yield from probe.ok("status")
    yield from probe.ok("prepare")
    reply = yield from probe.ok("commit", **probe.terms())
    _check("commit", reply, phase="committed", episode_ids=[])
    folder = f"{probe.name}/{files.folder_of(status.kind, status.instance)}"
    try:
        manifest = files.read_manifest(probe.read(f"{folder}/{files.MANIFEST}"), status.kind, status.instance)
        files.decode(manifest, probe.read(f"{folder}/{manifest.records_file}"), None, None)
    except GymError as error:
        raise _Broken(str(error).removesuffix(" Use another checkpoint.")) from None
    _check("commit", reply, manifest=manifest)
    _check("the manifest", manifest, checkpoint_id=probe.name, record_count=0)


def _a_commit_repeats_only_unchanged(probe: _Probe) -> _Steps:
    yield from probe.ok("prepare")
    first = yield from probe.ok("commit", **probe.terms())
    _check("the second commit", (yield from probe.ok("commit", **probe.terms())), manifest=first.manifest)
    yield from probe.refused("conflict", "commit", **probe.terms(0))
    _check("a prepare after the commit", (yield from probe.ok("prepare")), phase="prepared")
    yield from probe.shows(phase="committed")


def _restore_needs_an_idle_server_and_a_checkpoint(probe: _Probe) -> _Steps:
    yield from probe.refused("invalid_state or error", "restore", "-missing", **probe.terms())
    yield from probe.shows(phase="idle")
    yield from probe.ok("prepare")
    yield from probe.refused("invalid_phase", "restore", **probe.terms())


def _a_commit_can_be_restored(probe: _Probe) -> _Steps:
    for route, fields in (("prepare", {}), ("commit", probe.terms()), ("resume", {})):
        yield from probe.ok(route, **fields)
    for _ in range(2):
        reply = yield from probe.ok("restore", "-again", **probe.terms())
        _check("restore", reply, phase="restored", source_checkpoint_id=probe.name, restored=[])
    yield from probe.refused("invalid_phase", "prepare", "-again")
    _check("resume", (yield from probe.ok("resume", "-again")), phase="idle")


_ANYWHERE = (
    _prepare_closes_and_resume_reopens,
    _a_repeated_prepare_gets_the_stored_reply,
    _one_checkpoint_is_open_at_a_time,
    _a_resumed_id_is_stale,
    _a_resume_that_overtakes_its_prepare_still_counts,
    _a_late_resume_leaves_the_next_checkpoint_open,
    _a_lease_outlasts_the_deadline_and_never_shrinks,
    _retire_and_forget_wait_for_the_resume,
    _retire_marks_until_forget,
    _a_late_retire_fails_but_marks,
    _requests_are_strict,
)
_WITH_A_DIRECTORY = (
    _renew_and_commit_need_a_prepare,
    _a_late_commit_fails_and_stays_prepared,
    _commit_writes_what_it_says,
    _a_commit_repeats_only_unchanged,
    _restore_needs_an_idle_server_and_a_checkpoint,
    _a_commit_can_be_restored,
)


@exchange
def conformance(
    server: str, name: str, clock: Callable[[], float], directory: str | None, read: Callable[[str], bytes | None]
) -> Rounds[ControlCall, list[Finding]]:
    """`name` is new. The participant writes under `directory`, and `read` takes paths within it."""
    findings = []
    for number, rule in enumerate(_ANYWHERE + _WITH_A_DIRECTORY):
        title = rule.__name__.replace("_", " ").strip()
        probe = _Probe(server, f"{name}-{number}", clock, directory, read)
        if directory is None and rule in _WITH_A_DIRECTORY:
            findings.append(Finding(title, "skipped", "it needs a directory that both sides see"))
            continue
        try:
            yield from rule(probe)
            findings.append(Finding(title, "kept"))
        except _Broken as broken:
            findings.append(Finding(title, "broken", str(broken).rstrip(".")))
        for used in list(probe.used):
            yield from probe.ask("resume", checkpoint_id=used)
        yield from probe.ask("forget", rollout_ids=[probe.name])
    return findings
