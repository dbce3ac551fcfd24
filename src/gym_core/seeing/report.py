"""One page about a run. Transcripts are packed in chunks, and the browser unpacks only the one that is looked at."""

import base64
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import groupby
from typing import Any

from attrs import define, field
from pydantic import BaseModel, ConfigDict, Field

from gym_core import items, strict_json
from gym_core.checkpoint.messages import parsed
from gym_core.errors import InputError
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.pages import page
from gym_core.rollout.metrics import Shares, Tally
from gym_core.rollout.outcome import Outcome, rollout_id_of
from gym_core.rollout.results import Repeats, indices_in, scored_in, task_of
from gym_core.rollout.rewards import PassRule, levelled
from gym_core.seeing import charts, viewer
from gym_core.seeing.timeline import ProcessHistory
from gym_core.strict_json import JsonObject

_CHUNK_BYTES = 2**20
_MAX_CHARACTERS = 20_000
_MAX_PROCESSES_LISTED = 50


class _Span(BaseModel):
    start: int
    end: int
    version: int | str | None = None


class _TrainingRow(BaseModel):
    model_config = ConfigDict(defer_build=True)

    task: int = Field(alias="_ng_task_index")
    index: int = Field(alias="_ng_rollout_index")
    branch: int
    untrainable: str | None = None
    token_mask: list[int]
    weight_version_spans: list[_Span]
    calls: list[_Span]


@define
class RunReport:
    """Give it the training rows first."""

    _pass_rule: PassRule | None = None
    """Without one, the page has no pass rate."""
    _tally: Tally = field(factory=Tally)
    _repeats: Repeats = field(factory=Repeats)
    _failures: Counter[str] = field(factory=Counter)
    _examples: dict[str, str] = field(factory=dict)
    _rows: defaultdict[tuple[str, int], list[JsonObject]] = field(factory=lambda: defaultdict(list))
    _index: list[list[Any]] = field(factory=list)
    _figures: defaultdict[str, list[float]] = field(factory=lambda: defaultdict(list))
    _chunks: list[str] = field(factory=list)
    _pending: list[bytes] = field(factory=list)
    _pending_bytes: int = 0

    def add_training_row(self, given: Any) -> None:
        row = parsed(_TrainingRow, given)
        segments = list[tuple[int, bool, Any]]()
        at = 0
        for span in row.weight_version_spans:
            segments += [(span.start - at, False, None), (span.end - span.start, True, span.version)]
            at = span.end
        segments.append((len(row.token_mask) - at, False, None))
        calls = []
        for call in row.calls:
            versions = [each.version for each in row.weight_version_spans if call.start <= each.start < call.end]
            calls.append((call.end - call.start, versions))
        segments = [each for each in segments if each[0]]
        shown = {"branch": row.branch, "untrainable": row.untrainable, "segments": segments, "calls": calls}
        self._rows[str(row.task), row.index].append(shown)

    def add_result(self, result: Any) -> None:
        _, reward = scored_in(result)
        task = task_of(result)
        key = indices_in(result, len(self._index))
        response = Response(result["response"])
        counted = {"reward": reward, "response": response, "mask_sample": result.get("mask_sample")}
        self._tally.add(Outcome(rollout_id_of(*key), counted))
        self._repeats.add(result)
        rows = self._rows.pop(key, [])
        turns = [list(turn) for _, turn in groupby(response.output, items.is_model_output)]
        count = sum(items.is_model_output(turn[0]) for turn in turns)
        calls = iter(rows[0]["calls"] if len(rows) == 1 and len(rows[0]["calls"]) == count else ())
        shown: list[list[Any]] = []
        if task.fields:
            shown.append(["task", _clipped(strict_json.dumps(task.fields).decode()), False, None])
        shown += [[*_said(item), False, None] for item in task.input]
        for turn in turns:
            is_model = items.is_model_output(turn[0])
            shown += (
                [*_said(item), is_model, next(calls, None) if is_model and not at else None]
                for at, item in enumerate(turn)
            )
        usage = response.get("usage")
        tokens = usage.get("output_tokens") if isinstance(usage, dict) else None
        figures = {"Reward": None if result.get("mask_sample") else reward, "Turns": count, "Output tokens": tokens}
        for name, value in figures.items():
            values = self._figures[name]  # Made even if it stays empty, which keeps the charts in this order.
            if isinstance(value, int | float):
                values.append(value)
        flag = "masked" if result.get("mask_sample") else str(response.truncated or "")
        self._keep([int(key[0]), key[1], reward, count, tokens or 0, flag, None], shown, rows)

    def add_failure(self, row: Any) -> None:
        if not isinstance(row, dict):
            raise InputError("A failure must be a JSON object. Run the same command again, which writes the file anew.")
        kind = str(row.get("failure_kind") or row.get("_ng_failure_class") or "failed")
        message = _clipped(str(row.get("_ng_failure_message") or row.get("failure_reason") or ""))
        self._failures[kind] += 1
        self._examples.setdefault(kind, message[:300])
        task, index = indices_in(row, len(self._index))
        shown = [str(row.get("_ng_failure_stage", "")), message, False, None]
        self._keep([int(task), index, None, 0, 0, "", kind], [shown], [])

    def __len__(self) -> int:
        return len(self._index)

    def page(self, title: str, histories: Sequence[ProcessHistory]) -> Iterator[bytes]:
        return page(title, viewer.STYLE, self._body(histories), viewer.SCRIPT)

    def _body(self, histories: Sequence[ProcessHistory]) -> Iterator[str]:
        self._tally.pass_rule = self._pass_rule or PassRule()
        summary = self._tally.summary()
        shares = Shares.of(counted=summary.scored, failed=self._failures.total(), masked=summary.masked)
        pass_rates = summary.pass_at_k if self._pass_rule else {}
        error = "" if summary.standard_error is None else f" ± {summary.standard_error:.3f}"
        mean = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}{error}"
        cards = {
            f"mean reward, ± its standard error; {shares}": mean,
            **{f"{name}: {self._pass_rule}": f"{rate:.3f}" for name, rate in pass_rates.items()},
            f"scored, of {summary.tasks:,} tasks": f"{summary.scored:,}",
            "failed": f"{self._failures.total():,}",
            "truncated": f"{summary.truncated:,}",
        }
        if summary.masked:
            cards["masked"] = f"{summary.masked:,}"
        if len(histories) > 1:
            cards["turns spared by recovery"] = f"{sum(each.notes[-1].reused_turns for each in histories):,}"
        if histories and histories[-1].ending != "ended":
            yield '<p class="failed">This run is unfinished, so these figures favour its shorter rollouts.</p>'
        if repeated := self._repeats.count:
            yield f'<p class="failed">Results that repeat a task and rollout index, all counted: {repeated:,}.</p>'
        yield '<div class="cards">'
        yield from (f"<div><b>{value}</b><small>{name}</small></div>" for name, value in cards.items())
        yield '</div><div class="charts">'
        yield from (charts.histogram(name, levelled(values)) for name, values in self._figures.items())
        yield "</div>"
        if self._failures:
            failures = ((kind, f"{count:,}", self._examples[kind]) for kind, count in self._failures.most_common())
            yield "<h2>Failures</h2>" + _table("failures", ("Kind", "Rollouts", "For example"), failures)
        if histories:
            heads = ("Process", "Ran for", "Rollouts ended", "Turns recovered", "Ending", "In flight then")
            listed = [_process_row(number, history) for number, history in enumerate(histories, 1)]
            yield (
                "<h2>Timeline</h2>"
                + charts.timeline(histories)
                + _table("lives", heads, listed[-_MAX_PROCESSES_LISTED:])
            )
        yield viewer.CONTROLS
        self._pack()
        yield _packed("index", strict_json.dumps(self._index))
        yield from self._chunks

    def _keep(self, entry: list[Any], shown: list[list[Any]], rows: list[JsonObject]) -> None:
        self._index.append([*entry, len(self._chunks), len(self._pending)])
        text = strict_json.dumps({"items": shown, "rows": rows})
        self._pending.append(text)
        self._pending_bytes += len(text)
        if self._pending_bytes > _CHUNK_BYTES:
            self._pack()

    def _pack(self) -> None:
        self._chunks.append(_packed(f"chunk-{len(self._chunks)}", b"[%b]" % b",".join(self._pending)))
        self._pending, self._pending_bytes = [], 0


def _said(item: Item) -> tuple[str, str]:
    """Its label and its text."""
    kind, content = items.kind_of(item), item.get("content", item.get("output"))
    if kind == "function_call":
        return f"calls {item.get('name')}", _clipped(str(item.get("arguments")))
    if kind == "reasoning":
        return "reasoning", _clipped(items.reasoning_text(item))
    is_text = content is not None and items.is_all_text(content)
    label = item.get("role") or ("tool output" if kind == "function_call_output" else kind)
    return str(label), _clipped(items.text_of(content) if is_text else strict_json.dumps(item).decode())


def _clipped(text: str) -> str:
    half = _MAX_CHARACTERS // 2
    over = len(text) - _MAX_CHARACTERS
    return text if over <= 0 else f"{text[:half]}\n[{over:,} characters are left out]\n{text[-half:]}"


def _process_row(number: int, history: ProcessHistory) -> tuple[str, ...]:
    first, last = history.notes[0], history.notes[-1]
    ended = f"{first.ended:,} to {last.ended:,}"
    ran_for = charts.duration(last.time - first.time)
    return str(number), ran_for, ended, f"{last.reused_turns:,}", history.ending, str(last.running)


def _table(name: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table id="{name}"><thead><tr>{"".join(f"<th>{each}</th>" for each in heads)}</tr></thead>{body}</table>'


def _packed(name: str, content: bytes) -> str:
    return f'<script type="text/plain" id="{name}">{base64.b64encode(zlib.compress(content)).decode()}</script>\n'
