"""One page about a run: its figures, its failures, its timeline and every rollout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from attrs import define, evolve, field

from gym_core.errors import InputError
from gym_core.pages import PageSource, page
from gym_core.rollout.failure_groups import FailureGroups
from gym_core.rollout.metrics import Shares, Summary, Tally
from gym_core.rollout.outcome import Outcome, rollout_id_of
from gym_core.rollout.results import TASK, Repeats
from gym_core.rollout.rewards import PassRule, levelled
from gym_core.seeing import charts
from gym_core.seeing.entries import Part
from gym_core.seeing.figure_texts import BREAKDOWN_HEADS, breakdown_rows, figures_of, further_figures
from gym_core.seeing.packing import PackedRollouts
from gym_core.seeing.rollout_view import Branch, Names, RolloutView, view_of
from gym_core.seeing.timeline import ProcessHistory

_MOST_PROCESSES_LISTED = 50
_MOST_GROUPS_LISTED = 20
_LONGEST_GROUP_MESSAGE = 400


@define
class RunReport:
    """Give it the training rows, the results, the failures, and then the run that holds its forks' parents."""

    _pass_rule: PassRule | None = None
    """Without one, the page has no pass rate."""
    _tally: Tally = field(factory=Tally)
    _repeats: Repeats = field(factory=Repeats)
    _names: Names = field(factory=Names)
    _failures: FailureGroups = field(factory=FailureGroups)
    _branches: defaultdict[str, list[Branch]] = field(factory=lambda: defaultdict(list))
    _charted: dict[str, list[float]] = field(factory=lambda: {"Reward": [], "Turns": [], "Output tokens": []})
    _packed: PackedRollouts = field(factory=PackedRollouts)
    _count: int = 0
    _unscored: int = 0
    _parent_names: Names = field(factory=Names)
    missing_parents: dict[str, list[list[Part]]] = field(factory=dict, init=False)
    """By id, each with the beginning that it shares with its forks."""

    def add_training_row(self, line: Any) -> None:
        branch = Branch.of(line)
        self._branches[branch.rollout_id].append(branch)

    def add_result(self, line: Any) -> None:
        self._add(line, view_of(line, *self._names.of_next(line)))

    def add_failure(self, line: Any) -> None:
        self._add(line, view_of(line, *self._names.of_next(line), is_failure=True))

    def add_parent(self, line: Any) -> None:
        """A result of the run that was forked. A parent is shown beside its forks, and counts for nothing."""
        name, task, index = self._parent_names.of_next(line)
        if name not in self.missing_parents:
            return
        view = view_of(line, f"parent-{name}", task, index)
        shared = self.missing_parents.pop(name)
        if view.said_before(len(view.turns))[: len(shared)] != shared:
            raise InputError(f"Rollout {name} does not begin as its forks do. Give the run that was forked.")
        self._packed.add(view, parent_of=name)

    def __len__(self) -> int:
        return self._count

    def page(self, source: PageSource, title: str, histories: Sequence[ProcessHistory]) -> Iterator[bytes]:
        groups = [
            {
                "number": each.number,
                "count": each.count,
                "message": f"{each.kind}: {each.message[:_LONGEST_GROUP_MESSAGE]}",
            }
            for each in self._failures.largest_first()
        ]
        summary = self._summary()
        figures = figures_of(summary, histories, unscored=self._unscored)
        slots = {
            "warnings": "".join(f'<p class="warning">{each}</p>' for each in self._warnings(histories)),
            "figures": "".join(
                f"<li><b>{escape(value)}</b><small>{escape(name)}</small></li>" for value, name in figures
            ),
            "further": _further_section(summary),
            "charts": "".join(charts.histogram(name, levelled(values)) for name, values in self._charted.items()),
            "failures": self._failures_section(),
            "timeline": _timeline_section(histories),
        }
        return page(source, title, slots, self._packed.elements(groups))

    def _add(self, line: Any, view: RolloutView) -> None:
        self._count += 1
        view.add_branches(self._branches.pop(view.id, []))
        if view.parent is not None and view.forked_at is not None and not view.failure:
            self.missing_parents.setdefault(view.parent, view.said_before(view.forked_at))
        if view.failure:
            self._tally.add_left_out(view.task, line.get(TASK, line), view.response)
            self._packed.add(view, group=self._failures.add(view.failure.kind, view.failure.message).number)
            return
        self._packed.add(view)
        self._repeats.add(line)
        if view.reward is None:
            self._unscored += 1
            self._tally.add_left_out(view.task, line, None)
        else:
            result = line | {"reward": view.reward, "response": view.response}
            self._tally.add(Outcome(rollout_id_of(str(view.task), view.index), result))
        reward = view.reward if view.status == "scored" else None
        tokens = view.response["usage"].get("output_tokens")
        for values, value in zip(self._charted.values(), (reward, len(view.turns), tokens), strict=True):
            if value is not None:
                values.append(value)

    def _summary(self) -> Summary:
        self._tally.pass_rule = self._pass_rule or PassRule()
        summary, failed = self._tally.summary(), self._failures.total
        shares = Shares.of(counted=summary.scored, failed=failed, masked=summary.masked, others=self._unscored)
        if not self._pass_rule:
            by = [evolve(each, slices=[evolve(part, pass_at_1=None) for part in each.slices]) for each in summary.by]
            summary = evolve(summary, pass_at_k={}, pass_hat_k={}, by=by)
        return evolve(summary, failed=failed, **shares._asdict())

    def _warnings(self, histories: Sequence[ProcessHistory]) -> Iterator[str]:
        if histories and histories[-1].ending != "ended":
            yield "This run is unfinished, so these figures favour its shorter rollouts."
        if self._repeats.count:
            yield f"Results that repeat a task and rollout index, all counted: {self._repeats.count:,}."

    def _failures_section(self) -> str:
        if not (groups := self._failures.largest_first()):
            return ""
        rows = []
        for group in groups[:_MOST_GROUPS_LISTED]:
            message = escape(group.message[:_LONGEST_GROUP_MESSAGE] or "(no message)")
            link = f'<a href="#show=failure-{group.number}" dir="auto">{message}</a>'
            rows.append((f"{group.count:,}", f"{link}<small>{escape(group.kind)}</small>"))
        if rest := groups[_MOST_GROUPS_LISTED:]:
            link = f'<a href="#show=failed">In {len(rest):,} smaller groups</a>'
            rows.append((f"{sum(group.count for group in rest):,}", link))
        return "<h2>Failures</h2>" + _table("failures", ("Rollouts", "Message"), rows)


def _further_section(summary: Summary) -> str:
    lines = "".join(f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in further_figures(summary))
    parts = [f'<dl id="further">{lines}</dl>']
    for number, breakdown in enumerate(summary.by):
        parts.append(f"<h2>By {escape(breakdown.field)}</h2>")
        if breakdown.problem:
            parts.append(f'<p class="warning">There is no table, since {escape(breakdown.problem)}</p>')
        else:
            rows = [list(map(escape, row)) for row in breakdown_rows(breakdown)]
            parts.append(_table(f"by-{number}", ("Value", *BREAKDOWN_HEADS), rows))
    return "".join(parts)


def _timeline_section(histories: Sequence[ProcessHistory]) -> str:
    """Folded away where one process ran from the start to the end."""
    if not histories:
        return ""
    heads = ("Process", "Ran for", "Rollouts ended", "Turns recovered", "Ending", "In flight then")
    listed = [_process_row(number, history) for number, history in enumerate(histories, 1)]
    table = _table("lives", heads, listed[-_MOST_PROCESSES_LISTED:])
    is_open = " open" if len(histories) > 1 or histories[0].ending != "ended" else ""
    return f"<details{is_open}><summary><h2>Timeline</h2></summary>{charts.timeline(histories)}{table}</details>"


def _process_row(number: int, history: ProcessHistory) -> tuple[str, ...]:
    first, last = history.notes[0], history.notes[-1]
    ended = f"{first.ended:,} to {last.ended:,}"
    ran_for = charts.duration(last.time - first.time)
    return str(number), ran_for, ended, f"{last.reused_turns:,}", history.ending, str(last.running)


def _table(name: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{each}</th>" for each in heads)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
