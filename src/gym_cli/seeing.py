"""`gym eval status`, `report`, `show` and `compare`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gym_cli import options, output
from gym_cli.output import counted

if TYPE_CHECKING:
    from gym_core.rollout.figures import Prices


def _finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter("give a finite number, on the scale of the rewards")
    return number


Results = Annotated[Path, Argument(metavar="OUT.jsonl", help="A run's --output.")]
PassThreshold = Annotated[
    float | None,
    Option(metavar="REWARD", callback=_finite, help="The worst reward that passes, in the manifest's direction."),
]
By = Annotated[
    list[str] | None, Option(metavar="FIELD", help="Also show the reward by this field of the tasks. Repeatable.")
]
TokenPrices = Annotated[
    str | None, Option(metavar="IN,OUT", help="Of a million input and a million output tokens, to show the cost.")
]

_STALE_SECONDS = 3
_COSTS = {
    "model_calls": ("{} in flight", "model call"),
    "generations": ("at most 1 s of {}", "generation"),
    "other_steps": ("{} in flight", "seed, tool or verify step"),
    "unsaved_steps": ("{} whose state is not saved", "finished step"),
    "served_rollouts": ("whatever the servers do not keep of {}", "rollout"),
}


def parsed_prices(text: str | None) -> "Prices | None":
    from gym_core.rollout.figures import Prices

    if text is None:
        return None
    with suppress(ValueError):
        of_input, of_output = map(float, text.split(","))
        if all(0 <= price < math.inf for price in (of_input, of_output)):
            return Prices(of_input, of_output)
    raise typer.BadParameter("give two numbers with a comma between them, as in 0.15,0.60", param_hint="--prices")


def status(results: Results, json: options.Json = False) -> None:
    """Show how far a run is, its oldest steps, and what a kill would cost. The run may be live."""
    from gym_adapters.storage.runs import Run

    found: dict[str, Any] = Run(results).status()
    is_live = found["state"] == "running"
    total = found["total"]
    owner = f", as process {found['pid']} on {found['host']}" if is_live and found["pid"] else ""
    is_silent = is_live and (found["seconds_old"] or 0) > _STALE_SECONDS
    causes = "it may be suspended, or an `async def` may be blocking it"
    silence = f"; silent for {found['seconds_old']:.0f} s: {causes}" if is_silent else ""
    remedy = {"killed": ": run the same command to continue", "stopped": ", by a signal, an error or its budget"}
    running = found["running"] if is_live else 0
    counts = f"{found['finished']} finished, {running} running, {found['failed']} failed"
    if total:
        counts += f", {max(total - found['finished'] - found['failed'] - running, 0)} to come, of {total}"
    oldest = [f"{each['seconds']:.1f} s  {each['rollout_id']}  {each['step']}" for each in found["oldest_steps"]]
    at_risk = found["kill_would_repeat"] or {}
    costs = [text.format(counted(at_risk[name], noun)) for name, (text, noun) in _COSTS.items() if at_risk.get(name)]
    if is_live and not costs:
        costs = ["nothing" if at_risk else "not known yet"]
    recovery = f"kills: {found['kills']}; turns answered from the journal: {found['turns_recovered']}"
    rows = [
        ("State", found["state"] + owner + silence + remedy.get(found["state"], "")),
        ("Rollouts", counts),
        ("Waiting for", is_live and found["waiting_for"]),
        *(_pace_rows(found["pace"]) if is_live and found["pace"] else ()),
        *(("" if at else "Oldest steps", step) for at, step in enumerate(oldest)),
        ("A kill repeats" if is_live else "To repeat", ", ".join(costs)),
        ("Recovery", found["kills"] and recovery),
    ]
    output.result(output.table(rows, 16), found)


def _pace_rows(pace: dict[str, Any]) -> list[tuple[str, str]]:
    total = sum(pace["seconds"].values())
    shares = [f"{place} {seconds / total:.0%}" for place, seconds in pace["seconds"].items() if seconds]
    load, workers = f"this process {pace['busy']:.0%} of a core", pace["workers_busy"]
    if workers:
        load += f", {counted(len(workers), 'worker')} {sum(workers) / len(workers):.0%} each"
    limit = pace["limited_by"]
    if limit == "owner" and workers:
        load += "; this process is the limit: split the tasks between several runs"
    elif limit:
        load += "; that is the limit: raise --workers"
    return [
        ("Speed", f"{pace['tokens_per_second']:,.0f} tokens and {pace['turns_per_second']:,.1f} turns a second"),
        ("Time in", ", ".join(shares)),
        ("Load", load),
    ]


def report(
    results: Results,
    page: Annotated[Path | None, Option("--output", "-o", metavar="FILE.html", help="OUT_report.html.")] = None,
    parent: Annotated[
        Path | None, Option(metavar="PARENT.jsonl", help="For a fork's results: the run that was forked.")
    ] = None,
    pass_threshold: PassThreshold = None,
    by: By = None,
    prices: TokenPrices = None,
    json: options.Json = False,
) -> None:
    """Write one self-contained page: rewards, lengths, failures, a timeline and every transcript."""
    from gym_adapters.storage.runs import Run

    run = Run(results)
    page = page or results.with_name(f"{results.stem}_report.html")
    tally = run.outputs.recorded_tally(by, parsed_prices(prices))
    count = run.write_report(page, pass_threshold, Run(parent) if parent else None, tally)
    output.result(f"Wrote {page}, with {counted(count, 'rollout')}.", {"path": str(page), "rollouts": count})


def show(
    results: Results,
    rollout_id: Annotated[str, Argument(metavar="ID", help="A task's index and a rollout's, as in 3-0.")],
    json: options.Json = False,
) -> None:
    """Print one rollout whole, whether it was scored or has failed."""
    from gym_adapters.storage.runs import Run
    from gym_core.seeing.terminal import text_of

    view = Run(results).rollout(rollout_id)
    output.result(text_of(view), view.to_json())


def compare(
    a: Annotated[Path, Argument(metavar="A.jsonl", help="The results to compare with.")],
    b: Annotated[Path, Argument(metavar="B.jsonl", help="Results of the same tasks.")],
    confidence: Annotated[float, Option(metavar="P", help="Of the interval.")] = 0.95,
    pass_threshold: PassThreshold = None,
    json: options.Json = False,
) -> None:
    """Show B's reward minus A's, task by task, with its confidence interval."""
    if not 0 < confidence < 1:
        raise typer.BadParameter("--confidence lies between 0 and 1, such as 0.95")

    from gym_adapters.storage.runs import Run
    from gym_cli.summary import pass_text
    from gym_core.seeing import comparison

    runs = {"A": Run(a), "B": Run(b)}
    scores = {name: run.scores() for name, run in runs.items()}
    if is_by_prompt := any(each.lacks_indices for each in scores.values()):
        scores = {name: each.by_prompt() for name, each in scores.items()}
    found = comparison.compare(scores["A"], scores["B"], confidence)
    doubts = [f"{name} is unfinished" for name, run in runs.items() if run.state() != "ended"]
    doubts += ["some results have no task index, so those with one prompt count as one task"] * is_by_prompt
    doubts += [f"tasks that differ in their {part}: {count}" for part, count in found.changed_tasks.items() if count]
    doubts += [
        f"results of {name} that repeat a task and rollout index, all counted: {each.repeats.count}"
        for name, each in scores.items()
        if each.repeats.count
    ]
    recorded = [rule for run in runs.values() if (rule := run.outputs.recorded_pass_rule())]
    rule = comparison.shared_rule(recorded, pass_threshold)
    if recorded and not rule:
        doubts.append("the runs differ in what a pass is, so no pass rate is shown")
    interval = "none: it needs two tasks"
    if found.interval:
        low, high = found.interval
        interval = f"{low:+.3f} to {high:+.3f} at {confidence * 100:g}%: {_verdict(low, high)}"
    direction = " (lower is better)" if rule and not rule.higher_is_better else ""
    left_out = {"tasks only in A": found.only_in_a, "tasks only in B": found.only_in_b}
    document = found._asdict() | {"doubts": doubts}
    means, passes = [], []
    for name, other, mean, path in (("A", "B", found.mean_a, a), ("B", "A", found.mean_b, b)):
        own = scores[name]
        shares = own.shares_beside(scores[other])
        rates = own.pass_rates_beside(scores[other], rule) if rule else {}
        tasks_behind = own.tasks_behind_rates(scores[other]) if rates else {}
        means.append((name, f"{mean:.3f}; {shares}  {path}"))
        passes.append((f"{name} passes", pass_text(rates, tasks_behind, rule) if rule and rates else ""))
        left_out |= {f"failed rollouts of {name}": own.failed, f"masked rollouts of {name}": own.masked}
        left_out[f"results of {name} with no reward"] = own.unscored
        figures = {"failed": own.failed, "masked": own.masked, "unscored": own.unscored, **shares._asdict()}
        figures |= {"pass_at_k": rates, "tasks_behind": tasks_behind}
        document |= {f"{figure}_in_{name.lower()}": value for figure, value in figures.items()}
    counts = f"tasks in both: {found.tasks}, higher: {found.higher}, lower: {found.lower}"
    rows = [
        *means,
        ("Difference", f"{found.difference:+.3f}{direction}; {counts}"),
        ("Interval", interval),
        *passes,
        ("Left out", ", ".join(f"{count} {what}" for what, count in left_out.items() if count)),
        ("Beware", "; ".join(doubts)),
    ]
    output.result(output.table(rows), document)


def _verdict(low: float, high: float) -> str:
    if low == high:
        return "the difference is the same in every task"
    if low > 0:
        return "B is higher"
    return "B is lower" if high < 0 else "no clear difference"
