"""A rollout as plain text. Each line of anyone's text is indented, so that none can pass for a heading."""

from collections.abc import Iterator

from gym_core.seeing.entries import Image, Part
from gym_core.seeing.rollout_view import RolloutView, Section

_INDENT = "    "


def text_of(view: RolloutView) -> str:
    """The caller must still escape the characters that steer a terminal."""
    return "\n".join(_lines(view))


def _lines(view: RolloutView) -> Iterator[str]:
    yield _one_line(f"Rollout {view.id}: {view.outcome}")
    yield _one_line("; ".join(view.facts()))
    yield from (_one_line(branch.summary) for branch in view.branches)
    # The outcome comes last, where a terminal stops.
    for section in reversed(view.sections):
        if section.title != "Verifier":
            yield from _section_lines(section)
    yield from ("", "== Prompt")
    turn = None
    for entry in view.entries.listed:
        if entry.turn is not None and entry.turn != turn:
            turn = entry.turn
            yield from ("", _one_line(", ".join([f"== Turn {turn}", *view.notes_of(turn)])))
        yield _one_line(f"[{entry.label}]")
        for part in entry.parts:
            yield from _indented(part)
    for section in view.sections:
        if section.title == "Verifier":
            yield from _section_lines(section)
    if view.failure:
        yield from ("", _one_line(f"== Failed in stage {view.failure.stage or 'unknown'}: {view.failure.kind}"))
        yield from _indented(view.failure.message)


def _section_lines(section: Section) -> Iterator[str]:
    yield from ("", f"== {section.title}")
    for name, value in section.fields.items():
        lines = _indented(value)
        if len(lines) == 1:
            yield f"  {_one_line(name)}: {lines[0].removeprefix(_INDENT)}"
        else:
            yield from (f"  {_one_line(name)}:", *lines)


def _indented(part: Part) -> list[str]:
    if isinstance(part, Image):
        kind, _, content = part.url.removeprefix("data:").partition(";base64,")
        part = f"[{kind}, {len(content.rstrip('=')) * 3 // 4:,} bytes]"
    return [_INDENT + line for line in part.split("\n")]


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
