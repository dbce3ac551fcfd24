"""The report's charts, as SVG."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

from gym_core.seeing.timeline import ProcessHistory

_WIDTH, _HEIGHT, _MAX_BARS = 360, 120, 20
_WIDE = 3 * _WIDTH + 60
_GAP_SHARE = 0.04


def histogram(title: str, values: Sequence[float]) -> str:
    """A bar for each value where there are few, and otherwise bins of one width."""
    if not values:
        return ""
    counts = Counter(values)
    low = min(values)
    high = max(values)
    if high - low <= _MAX_BARS and all(value == int(value) for value in counts):
        counts.update(dict.fromkeys(range(int(low), int(high)), 0))
    if len(counts) <= _MAX_BARS + 1:
        bars = [(f"{value:.4g}", count) for value, count in sorted(counts.items())]
    else:
        step = (high - low) / _MAX_BARS
        binned = Counter(min(int((value - low) / step), _MAX_BARS - 1) for value in values)
        bars = [(f"{low + at * step:.4g}+", binned[at]) for at in range(_MAX_BARS)]
    width = _WIDTH / len(bars)
    tallest = max(count for _, count in bars)
    shapes = []
    for at, (label, count) in enumerate(bars):
        height = (_HEIGHT - 16) * count / tallest
        middle = (at + 0.5) * width
        box = f'x="{at * width + 1:.1f}" y="{_HEIGHT - height:.1f}" width="{width - 2:.1f}" height="{height:.1f}"'
        shapes.append(f'<rect class="bar" {box}><title>{label}: {count}</title></rect>')
        if len(bars) <= 10 or count == tallest:
            shapes.append(_text(middle, _HEIGHT - height - 4, str(count)))
        if at % math.ceil(len(bars) / 7) == 0:
            shapes.append(_text(middle, _HEIGHT + 15, label))
    return _figure(title, _WIDTH, shapes)


def timeline(histories: Sequence[ProcessHistory]) -> str:
    """Rollouts ended over time. The time between two processes is left out."""
    if not histories:
        return ""
    spans = [max(history.notes[-1].time - history.notes[0].time, 0.1) for history in histories]
    gap = sum(spans) * min(_GAP_SHARE, 0.5 / len(histories))
    most = max(1, *(history.notes[-1].total for history in histories))
    scale = _WIDE / (sum(spans) + gap * (len(histories) - 1))
    start = 0.0
    shapes = []
    for history, span in zip(histories, spans, strict=True):
        places = (((start + note.time - history.notes[0].time) * scale, note.ended / most) for note in history.notes)
        points = " ".join(f"{x:.1f},{_HEIGHT - share * (_HEIGHT - 16):.1f}" for x, share in places)
        left, right = start * scale, (start + span) * scale
        shapes.append(f'<polygon class="bar" points="{left:.1f},{_HEIGHT} {points} {right:.1f},{_HEIGHT}"/>')
        shapes.append(f'<path class="{history.ending}" d="M{right:.1f} 14V{_HEIGHT}"/>')
        if right - left > 45:
            shapes += [_text(right - 22, 10, history.ending), _text((left + right) / 2, _HEIGHT + 15, duration(span))]
        start += span + gap
    return _figure(f"Rollouts ended, of {most:,}", _WIDE, shapes)


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'


def _figure(title: str, width: int, shapes: Sequence[str]) -> str:
    about = f'viewBox="-12 0 {width + 24} {_HEIGHT + 20}" role="img" aria-label="{escape(title)}"'
    chart = f"<svg {about}>{''.join(shapes)}</svg>"
    return f"<figure><figcaption>{escape(title)}</figcaption>{chart}</figure>"
