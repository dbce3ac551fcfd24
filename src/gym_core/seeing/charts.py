"""The report's charts, as SVG."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

from gym_core.seeing.timeline import Life

_WIDTH, _HEIGHT, _MOST_BARS = 360, 120, 20
_WIDE = 3 * _WIDTH + 60
_GAP_SHARE = 0.04


def histogram(title: str, values: Sequence[float]) -> str:
    """A bar for each value where there are few, and otherwise bins of one width."""
    if not values:
        return ""
    counts, low, high = Counter(values), min(values), max(values)
    if high - low <= _MOST_BARS and all(value == int(value) for value in counts):
        counts.update(dict.fromkeys(range(int(low), int(high)), 0))
    if len(counts) <= _MOST_BARS + 1:
        bars = [(f"{value:.4g}", count) for value, count in sorted(counts.items())]
    else:
        step = (high - low) / _MOST_BARS
        binned = Counter(min(int((value - low) / step), _MOST_BARS - 1) for value in values)
        bars = [(f"{low + at * step:.4g}+", binned[at]) for at in range(_MOST_BARS)]
    width, tallest, shapes = _WIDTH / len(bars), max(count for _, count in bars), []
    for at, (label, count) in enumerate(bars):
        height, middle = (_HEIGHT - 16) * count / tallest, (at + 0.5) * width
        box = f'x="{at * width + 1:.1f}" y="{_HEIGHT - height:.1f}" width="{width - 2:.1f}" height="{height:.1f}"'
        shapes.append(f'<rect class="bar" {box}><title>{label}: {count}</title></rect>')
        shapes += [_text(middle, _HEIGHT - height - 4, str(count))] * (len(bars) <= 10 or count == tallest)
        shapes += [_text(middle, _HEIGHT + 15, label)] * (at % math.ceil(len(bars) / 7) == 0)
    return _figure(title, _WIDTH, shapes)


def timeline(lives: Sequence[Life]) -> str:
    """Rollouts ended over time. The time between two processes is left out."""
    if not lives:
        return ""
    spans = [max(life.notes[-1].time - life.notes[0].time, 0.1) for life in lives]
    gap, most = sum(spans) * min(_GAP_SHARE, 0.5 / len(lives)), max(1, *(life.notes[-1].total for life in lives))
    scale, start, shapes = _WIDE / (sum(spans) + gap * (len(lives) - 1)), 0.0, []
    for life, span in zip(lives, spans, strict=True):
        places = (((start + note.time - life.notes[0].time) * scale, note.ended / most) for note in life.notes)
        points = " ".join(f"{x:.1f},{_HEIGHT - share * (_HEIGHT - 16):.1f}" for x, share in places)
        left, right = start * scale, (start + span) * scale
        shapes.append(f'<polygon class="bar" points="{left:.1f},{_HEIGHT} {points} {right:.1f},{_HEIGHT}"/>')
        shapes.append(f'<path class="{life.ending}" d="M{right:.1f} 14V{_HEIGHT}"/>')
        if right - left > 45:
            shapes += [_text(right - 22, 10, life.ending), _text((left + right) / 2, _HEIGHT + 15, duration(span))]
        start += span + gap
    return _figure(f"Rollouts ended, of {most:,}", _WIDE, shapes)


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'


def _figure(title: str, width: int, shapes: Sequence[str]) -> str:
    about = f'viewBox="-12 0 {width + 24} {_HEIGHT + 20}" role="img" aria-label="{escape(title)}"'
    chart = f"<svg {about}>{''.join(shapes)}</svg>"
    return f"<figure><figcaption>{escape(title)}</figcaption>{chart}</figure>"
