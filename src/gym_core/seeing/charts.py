"""The report's charts, as SVG. Places across are percentages, so a chart fits any width and its text keeps its size."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from gym_core.seeing.timeline import ProcessHistory

_BASELINE, _HEADROOM = 100, 16
_MOST_BARS, _MOST_LABELS, _MOST_COUNTS = 20, 6, 10
_LETTER_WIDTH = 2.6  # In the narrowest chart.
_THINNEST, _THICKEST = 1.5, 14.0
_GAP_SHARE = 0.04


class _Bar(NamedTuple):
    middle: float
    label: str
    rollouts: int


def histogram(title: str, values: Sequence[float]) -> str:
    """On an axis of numbers: a bar at each value where those can be told apart, and otherwise bins of one width."""
    if not values:
        return ""
    bars, width, labels = _bars_at_values(values) or _bins(values)
    tallest = max(bar.rollouts for bar in bars)
    shapes = [f'<line class="axis" x1="0" x2="100%" y1="{_BASELINE}" y2="{_BASELINE}"/>']
    for bar in bars:
        height = max((_BASELINE - _HEADROOM) * bar.rollouts / tallest, 1)
        across = f'x="{bar.middle - width / 2:.2f}%" width="{width:.2f}%"'
        box = f'{across} y="{_BASELINE - height:.1f}" height="{height:.1f}"'
        shapes.append(f'<rect class="bar" {box}><title>{bar.label}: {bar.rollouts}</title></rect>')
    counts = [bar._replace(label=f"{bar.rollouts:,}") for bar in sorted(bars, key=lambda bar: -bar.rollouts)]
    for bar in _spaced(counts[:1] if len(bars) > _MOST_COUNTS else counts):
        top = _BASELINE - (_BASELINE - _HEADROOM) * bar.rollouts / tallest
        shapes.append(_text(bar.middle, top - 4, bar.label))
    ends_first = [labels[0], labels[-1], *labels]
    shapes += [_text(each.middle, _BASELINE + 15, each.label) for each in _spaced(ends_first)]
    spoken = "; ".join(f"{bar.label}: {bar.rollouts}" for bar in bars)
    return _figure(title, f"{title}, with the number of rollouts. {spoken}", shapes)


def _bars_at_values(values: Sequence[float]) -> tuple[list[_Bar], float, list[_Bar]] | None:
    """The bars, their width, and where the axis may have labels."""
    counts = sorted(Counter(values).items())
    low, span = counts[0][0], counts[-1][0] - counts[0][0]
    places = [10 + 80 * (value - low) / span if span else 50 for value, _ in counts]
    closest = min((right - left for left, right in pairwise(places)), default=100)
    if len(counts) > _MOST_BARS + 1 or closest < _THINNEST:
        return None
    bars = [_Bar(place, _number(value), count) for place, (value, count) in zip(places, counts, strict=True)]
    return bars, min(0.85 * closest, _THICKEST), bars


def _bins(values: Sequence[float]) -> tuple[list[_Bar], float, list[_Bar]]:
    """Their width is 1, 2 or 5 times a power of ten, so that their edges are round numbers."""
    low, high = min(values), max(values)
    least = (high - low) / _MOST_BARS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    counts = Counter(math.floor(round(value / step, 9)) for value in values)
    first, last = min(counts), max(counts)
    width = 88 / (last - first + 1)
    edges = [_Bar(6 + (at - first) * width, _number(at * step), 0) for at in range(first, last + 2)]
    bars = [
        _Bar(left.middle + width / 2, f"{left.label} to under {right.label}", counts[at])
        for at, (left, right) in enumerate(pairwise(edges), first)
        if counts[at]
    ]
    return bars, 0.92 * width, edges[:: math.ceil(len(edges) / _MOST_LABELS)]


def _spaced(bars: Sequence[_Bar]) -> list[_Bar]:
    """Each whose label has room beside those before it."""
    kept: list[_Bar] = []
    for bar in bars:
        needed = (_LETTER_WIDTH * (len(bar.label) + len(other.label) + 1) / 2 for other in kept)
        if all(abs(bar.middle - other.middle) >= room for other, room in zip(kept, needed, strict=True)):
            kept.append(bar)
    return kept


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 and value == int(value) else f"{value:.4g}"


def timeline(histories: Sequence[ProcessHistory]) -> str:
    """Rollouts ended over time. The time between two processes is left out."""
    spans = [max(history.notes[-1].time - history.notes[0].time, 0.1) for history in histories]
    gap = sum(spans) * min(_GAP_SHARE, 0.5 / len(histories))
    most = max(1, *(history.notes[-1].total for history in histories))
    scale = 100 / (sum(spans) + gap * (len(histories) - 1))
    start = 0.0
    areas, marks = [], []
    for history, span in zip(histories, spans, strict=True):
        left, right = start * scale, (start + span) * scale
        points = [f"{left:.2f},{_BASELINE}"]
        for note in history.notes:
            height = (_BASELINE - _HEADROOM) * note.ended / most
            points.append(f"{left + (note.time - history.notes[0].time) * scale:.2f},{_BASELINE - height:.1f}")
        # A very short process is drawn wider than it ran, and must not seem to lose its rollouts there.
        points.append(f"{right:.2f},{_BASELINE - height:.1f}")
        areas.append(f'<polygon class="bar" points="{" ".join(points)} {right:.2f},{_BASELINE}"/>')
        marks.append(
            f'<line class="end {history.ending}" x1="{right:.2f}%" x2="{right:.2f}%" y1="14" y2="{_BASELINE}"/>'
        )
        if right - left > 14:
            marks.append(f'<text class="before" x="{right:.2f}%" y="10">{history.ending}</text>')
            marks.append(_text((left + right) / 2, _BASELINE + 15, duration(span)))
        start += span + gap
    stretched = f'<svg viewBox="0 0 100 {_BASELINE}" height="{_BASELINE}" preserveAspectRatio="none">'
    title = f"Rollouts ended, of {most:,}"
    return _figure(title, title, [stretched, *areas, "</svg>", *marks])


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.2f}%" y="{y:.1f}">{escape(text)}</text>'


def _figure(title: str, spoken: str, shapes: Sequence[str]) -> str:
    about = f'width="100%" height="{_BASELINE + 20}" role="img" aria-label="{escape(spoken)}"'
    return f"<figure><figcaption>{escape(title)}</figcaption><svg {about}>{''.join(shapes)}</svg></figure>"
