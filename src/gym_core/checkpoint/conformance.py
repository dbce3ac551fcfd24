"""The stock protocol's rules, as checks of one idle participant. None of them touches a rollout that it knows."""

from collections.abc import Callable
from inspect import isfunction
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


class _Anywhere(_Probe):
    """Each method is a rule, and its name is the rule's title."""

    def prepare_closes_and_resume_reopens(self) -> _Steps:
        _check("prepare", (yield from self.ok("prepare")), phase="prepared")
        yield from self.shows(phase="prepared", checkpoint_id=self.name)
        _check("resume", (yield from self.ok("resume")), phase="idle", idempotent=False)
        yield from self.shows(phase="idle", checkpoint_id=None, lease_expires_at=None)

    def a_repeated_prepare_gets_the_stored_reply(self) -> _Steps:
        first = yield from self.ok("prepare")
        _check("the second prepare", (yield from self.ok("prepare")), phase=first.phase, report=first.report)

    def one_checkpoint_is_open_at_a_time(self) -> _Steps:
        yield from self.ok("prepare")
        for route in ("prepare", "renew", "resume"):
            yield from self.refused("conflict", route, "-other")
        yield from self.shows(checkpoint_id=self.name)

    def a_resumed_id_is_stale(self) -> _Steps:
        yield from self.ok("prepare")
        yield from self.ok("resume")
        for route in ("prepare", "renew"):
            yield from self.refused("stale", route)

    def a_resume_that_overtakes_its_prepare_still_counts(self) -> _Steps:
        _check("resume", (yield from self.ok("resume")), idempotent=True)
        yield from self.refused("stale", "prepare")

    def a_late_resume_leaves_the_next_checkpoint_open(self) -> _Steps:
        for route, suffix in (("prepare", ""), ("resume", ""), ("prepare", "-next")):
            yield from self.ok(route, suffix)
        _check("the late resume", (yield from self.ok("resume")), idempotent=True)
        yield from self.shows(phase="prepared")

    def a_lease_outlasts_the_deadline_and_never_shrinks(self) -> _Steps:
        yield from self.ok("prepare")
        ends = self.clock() + 2 * _DEADLINE_SECONDS
        for seconds in (2 * _DEADLINE_SECONDS, -_DEADLINE_SECONDS):
            reply = yield from self.ok("renew", seconds=seconds)
            short = ends - reply.lease_expires_at
            if short > 1:
                raise _Broken(f"the lease ends {short:.0f} s before the latest deadline")

    def retire_and_forget_wait_for_the_resume(self) -> _Steps:
        yield from self.ok("prepare")
        yield from self.refused("invalid_phase", "retire", episode_ids=self.attempts(0))
        yield from self.refused("invalid_phase", "forget", rollout_ids=[self.name])

    def retire_marks_until_forget(self) -> _Steps:
        marks = (yield from self.ok("status")).retired_rollouts
        for _ in range(2):
            _check("retire", (yield from self.ok("retire", episode_ids=self.attempts(0, 1, 1))), retired_count=2)
            yield from self.shows(retired_rollouts=marks + 1)
        _check("forget", (yield from self.ok("forget", rollout_ids=[self.name] * 2)), forgotten_count=1)
        yield from self.shows(retired_rollouts=marks)

    def a_late_retire_fails_but_marks(self) -> _Steps:
        marks = (yield from self.ok("status")).retired_rollouts
        yield from self.refused("deadline_exceeded", "retire", seconds=-_DEADLINE_SECONDS, episode_ids=self.attempts(0))
        yield from self.shows(retired_rollouts=marks + 1)

    def requests_are_strict(self) -> _Steps:
        yield from self.refused("error", "prepare", unknown_field=1)
        yield from self.refused("error", "prepare", checkpoint_id="../up")
        yield from self.refused("error", "retire", episode_ids=[])
        yield from self.refused("error", "retire", episode_ids=[{"rollout_id": f"{self.name}-a1"}])
        yield from self.shows(phase="idle")


class _WithADirectory(_Probe):
    """The rules that need a directory which both sides see."""

    def renew_and_commit_need_a_prepare(self) -> _Steps:
        yield from self.refused("invalid_phase", "renew")
        yield from self.refused("invalid_phase", "commit", **self.terms())

    def a_late_commit_fails_and_stays_prepared(self) -> _Steps:
        yield from self.ok("prepare")
        yield from self.refused("deadline_exceeded", "commit", seconds=-_DEADLINE_SECONDS, **self.terms())
        yield from self.shows(phase="prepared")

    def commit_writes_what_it_says(self) -> _Steps:
        status = yield from self.ok("status")
        yield from self.ok("prepare")
        reply = yield from self.ok("commit", **self.terms())
        _check("commit", reply, phase="committed", episode_ids=[])
        folder = f"{self.name}/{files.folder_of(status.kind, status.instance)}"
        try:
            manifest = files.read_manifest(self.read(f"{folder}/{files.MANIFEST}"), status.kind, status.instance)
            files.decode(manifest, self.read(f"{folder}/{manifest.records_file}"), None, None)
        except GymError as error:
            raise _Broken(str(error).removesuffix(" Use another checkpoint.")) from None
        _check("commit", reply, manifest=manifest)
        _check("the manifest", manifest, checkpoint_id=self.name, record_count=0)

    def a_commit_repeats_only_unchanged(self) -> _Steps:
        yield from self.ok("prepare")
        first = yield from self.ok("commit", **self.terms())
        _check("the second commit", (yield from self.ok("commit", **self.terms())), manifest=first.manifest)
        yield from self.refused("conflict", "commit", **self.terms(0))
        _check("a prepare after the commit", (yield from self.ok("prepare")), phase="prepared")
        yield from self.shows(phase="committed")

    def restore_needs_an_idle_server_and_a_checkpoint(self) -> _Steps:
        yield from self.refused("invalid_state or error", "restore", "-missing", **self.terms())
        yield from self.shows(phase="idle")
        yield from self.ok("prepare")
        yield from self.refused("invalid_phase", "restore", **self.terms())

    def a_commit_can_be_restored(self) -> _Steps:
        for route, fields in (("prepare", {}), ("commit", self.terms()), ("resume", {})):
            yield from self.ok(route, **fields)
        for _ in range(2):
            reply = yield from self.ok("restore", "-again", **self.terms())
            _check("restore", reply, phase="restored", source_checkpoint_id=self.name, restored=[])
        yield from self.refused("invalid_phase", "prepare", "-again")
        _check("resume", (yield from self.ok("resume", "-again")), phase="idle")


@exchange
def conformance(
    server: str, name: str, clock: Callable[[], float], directory: str | None, read: Callable[[str], bytes | None]
) -> Rounds[ControlCall, list[Finding]]:
    """`name` is new. The participant writes under `directory`, and `read` takes paths within it."""
    findings = []
    rules = [(kind, rule) for kind in (_Anywhere, _WithADirectory) for rule in vars(kind).values() if isfunction(rule)]
    for number, (kind, rule) in enumerate(rules):
        title = rule.__name__.replace("_", " ")
        probe = kind(server, f"{name}-{number}", clock, directory, read)
        if directory is None and kind is _WithADirectory:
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
