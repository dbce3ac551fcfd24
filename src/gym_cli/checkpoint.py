"""`gym checkpoint`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gym_cli import options, output
from gym_cli.process import run_stoppably

if TYPE_CHECKING:
    from gym_adapters.storage.places import Place
    from gym_core import Checkpoint

app = typer.Typer(
    help="Drive running servers, and look into checkpoints. The control token is $GYM_CONTROL_TOKEN. "
    "DIR may be an address: s3://, gs:// or az://.",
    rich_markup_mode=None,
)

Urls = Annotated[list[str], Argument(metavar="URL...", help="Every participant, or NeMo Gym's head server.")]
Directory = Annotated[Path, Argument(metavar="DIR", help="A checkpoint, or a run's --checkpoint-dir for its latest.")]
Timeout = Annotated[float, Option(min=0.001, max=86400, metavar="SECONDS", help="For servers, or a bucket's reply.")]


@app.command()
def status(urls: Urls, json: options.Json = False) -> None:
    """Show each participant's phase, what it holds and what it would wait for."""
    from gym_adapters.control import commands

    statuses = run_stoppably(commands.status, urls)
    lines = []
    for url, each in statuses.items():
        counts = {**each.report.counts, "restarts": len(each.report.restarts), "marks": each.retired_rollouts}
        phase = f"{each.phase} {each.checkpoint_id or ''}".strip()
        lines.append(f"{url}  {each.kind}/{each.instance}  {each.mode}  {phase}")
        lines.append("  " + ", ".join(f"{name} {count}" for name, count in counts.items()))
        if each.report.blockers:
            lines.append(f"  waits for {_some(each.report.blockers)}")
    document = [{"url": url, **each.model_dump(mode="json", exclude_unset=True)} for url, each in statuses.items()]
    output.result("\n".join(lines), {"participants": document})


@app.command()
def save(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new directory under every --checkpoint-root.")],
    urls: Urls,
    timeout: Timeout = 60,
    json: options.Json = False,
) -> None:
    """Save all that the participants hold, and let them go on."""
    if str(directory).startswith(("http:/", "https:/")):
        raise typer.BadParameter("give the directory first, and then the URLs")

    from gym_adapters.control import commands
    from gym_adapters.storage.places import place_of

    place = place_of(directory, timeout)
    _show(place, run_stoppably(commands.save, place, urls, timeout))


@app.command()
def restore(directory: Directory, urls: Urls, timeout: Timeout = 60, json: options.Json = False) -> None:
    """Put the participants back to a checkpoint. Whatever they hold now is dropped."""
    from gym_adapters.control import commands
    from gym_adapters.storage.places import place_of

    result, headers = run_stoppably(commands.restore, place_of(directory, timeout), urls, timeout)
    continued = [each.capture_key for each in result.continued]
    restarts = [each.capture_key for each in result.restarts]
    legend = 'ID-a1 is a row with "_ng_rollout_id": "ID" and "_ng_attempt_index": 1'
    rows = [
        ("Continued", f"{len(continued)}" + (f"; send their tasks again as {_some(continued)}" if continued else "")),
        ("Restarts", restarts and f"{len(restarts)}; they run from their input as {_some(restarts)}"),
        ("Attempts", (continued or restarts) and legend),
        *(("Failed", f"{key}: {cause}") for key, cause in result.failed.items()),
    ]
    document = {"continued": continued, "restarts": restarts, "failed": result.failed, "headers": headers}
    output.result(output.table(rows), document)


@app.command()
def resume(urls: Urls, json: options.Json = False) -> None:
    """Reopen participants that a dead controller has left in a checkpoint."""
    from gym_adapters.control import commands

    resumed = run_stoppably(commands.resume, urls)
    output.result(f"Resumed {', '.join(resumed)}." if resumed else "No checkpoint was open.", {"resumed": resumed})


@app.command()
def conform(
    url: Annotated[str, Argument(metavar="URL", help="An idle participant, ours or anyone's.")],
    checkpoint_root: Annotated[Path | None, Option(metavar="DIR", help="Where it may write test checkpoints.")] = None,
    json: options.Json = False,
) -> int:
    """Check a participant against the protocol, and name each rule that it breaks."""
    from gym_adapters.control import commands

    findings = run_stoppably(commands.conform, url, checkpoint_root)
    broken = sum(each.verdict == "broken" for each in findings)
    rows = [(each.verdict, each.rule + (f": {each.detail}" if each.detail else "")) for each in findings]
    ending = f"It breaks {broken} of {len(findings)} rules." if broken else "It breaks no rule that was checked."
    output.result(f"{output.table(rows, 9)}\n{ending}", {"ok": not broken, "rules": [e._asdict() for e in findings]})
    return 1 if broken else 0


@app.command()
def inspect(directory: Directory, timeout: Timeout = 60, json: options.Json = False) -> None:
    """Show what a checkpoint holds. It needs no server."""
    from gym_adapters.storage import places

    _show(*run_stoppably(places.load, places.place_of(directory, timeout)))


@app.command()
def verify(directory: Directory, timeout: Timeout = 60, json: options.Json = False) -> int:
    """Check every file and record of a checkpoint against its digest. It needs no server."""
    from gym_adapters.storage import places

    place, checkpoint, findings = run_stoppably(places.examine, places.place_of(directory, timeout))
    records = sum(part.manifest.record_count for part in checkpoint.participants)
    is_whole = not findings.faults
    lines = [*findings.faults, *(f"{key} cannot be continued: {cause}." for key, cause in findings.lost.items())]
    if not lines:
        held = f"{output.counted(len(checkpoint.continued), 'rollout')} in flight, {output.counted(records, 'record')}"
        lines.append(f"{place} is sound: {held} of {len(checkpoint.participants)} participants.")
    elif is_whole:
        lines.append("The other rollouts can be restored.")
    if checkpoint.created_at is None:
        lines.append("It has no root manifest, so a missing participant would not show.")
    ok = is_whole and not findings.lost
    document = {"ok": ok, "restorable": is_whole, "records": records, "faults": findings.faults, "lost": findings.lost}
    output.result("\n".join(lines), document)
    return 0 if ok else 1


@app.command()
def delete(
    directory: Annotated[Path, Argument(metavar="DIR", help="One checkpoint, whole or not.")],
    timeout: Timeout = 60,
    json: options.Json = False,
) -> None:
    """Delete what gym-core wrote for a checkpoint, and nothing else. No other checkpoint needs it."""
    from gym_adapters.storage import places

    place = places.place_of(directory, timeout)
    run_stoppably(places.delete, place)
    output.result(f"Deleted {place}.", {"deleted": str(place)})


def _show(place: "Place", checkpoint: "Checkpoint") -> None:
    from datetime import UTC, datetime

    created = checkpoint.created_at and f"{datetime.fromtimestamp(checkpoint.created_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    parts = {f"{p.manifest.kind}/{p.manifest.instance}": p.manifest.record_count for p in checkpoint.participants}
    rows = [
        ("Checkpoint", f"{checkpoint.checkpoint_id} in {place}"),
        ("Taken", created),
        ("Records", ", ".join(f"{count} of {name}" for name, count in parts.items())),
        ("Files", ", ".join(checkpoint.own_files)),
        ("Continued", f"{len(checkpoint.continued)}: {_some(checkpoint.continued)}".removesuffix(": ")),
        ("Restarts", checkpoint.restarts and f"{len(checkpoint.restarts)}: {_some(checkpoint.restarts)}"),
        *(("Straggler", str(each)) for each in checkpoint.stragglers),
        *(("Failed", f"{key}: {cause}") for key, cause in checkpoint.failed.items()),
    ]
    output.result(output.table(rows), {"path": str(place), **checkpoint.model_dump(mode="json")})


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
