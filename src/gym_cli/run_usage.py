"""Which options of `gym eval run` go together."""

import typer

from gym_cli.run_flags import RunFlags


def check_usage(flags: RunFlags) -> None:
    _check_fork(flags)
    _check_source(flags)
    _check_servers(flags)
    _check_pairs(flags)
    _check_rows(flags)


def _check_fork(flags: RunFlags) -> None:
    if not flags.forked:
        return
    if flags.rows or flags.dataset or flags.limit or flags.run_url or flags.seed not in (0, flags.forked.seed):
        raise typer.BadParameter(
            "a fork has its parent's task and seed, and runs here: "
            "leave out --input, --dataset, --limit, --seed and an agent's URL"
        )
    if flags.shuffle or flags.prompt_field:
        raise typer.BadParameter("a fork has its parent's row: leave out --shuffle and --prompt-field")
    if flags.results.resolve() == flags.forked.source.resolve():
        raise typer.BadParameter("--output names the results that are forked; give a new file")


def _check_source(flags: RunFlags) -> None:
    is_served = flags.run_url or flags.resources_url
    sources = [each for each in (flags.environment, flags.benchmark, flags.tasks) if each is not None]
    if len(sources) > 1 or ((flags.code or flags.tasks) and is_served) or not (sources or is_served):
        raise typer.BadParameter(
            "give exactly one of --environment, --benchmark and --tasks, or a server's URL, such as --resources-url"
        )
    if (flags.tasks and (flags.rows or flags.dataset)) or (flags.images and not flags.tasks):
        raise typer.BadParameter("--images goes with --tasks, and --input and --dataset do not")
    if flags.harness is not None and (flags.agent or flags.run_url or not flags.harness.strip()):
        raise typer.BadParameter("--harness takes a name or a command, in place of --agent or an agent's URL")


def _check_servers(flags: RunFlags) -> None:
    if not flags.run_url:
        return
    theirs = {
        "--agent": flags.agent,
        "--model": flags.model,
        "--tokenizer": flags.tokenizer,
        "--max-steps": flags.max_steps,
        "--show-tool-errors": flags.show_tool_errors,
        "--chat-template": flags.chat_template is not None,
        "--judge": flags.judge and not flags.workload,  # A workload's config may be incomplete without one.
        "--engine": flags.engine != "auto",
    }
    given = [flag for flag, value in theirs.items() if value]
    if given:
        raise typer.BadParameter(f"the servers run the rollouts, so give {given[0]} to them and not here")
    if flags.capture_tokens and not flags.model_url:
        raise typer.BadParameter("--capture-tokens needs --model-url, the policy server that holds the tokens")


def _check_pairs(flags: RunFlags) -> None:
    if flags.checkpoint_dir is None and (flags.checkpoint_every or flags.participant):
        raise typer.BadParameter("--checkpoint-every and --participant need --checkpoint-dir")
    if flags.executor == "ray" and flags.workers is None:
        raise typer.BadParameter("--executor ray needs --workers N")
    if flags.isolate_memory and not flags.isolate:
        raise typer.BadParameter("--isolate-memory needs --isolate")
    if flags.overwrite and flags.resume:
        raise typer.BadParameter("give --overwrite or --resume, not both")
    if not flags.results.name:
        raise typer.BadParameter("--output must name a file")


def _check_rows(flags: RunFlags) -> None:
    from gym_adapters.foreign.loading import is_foreign

    is_verifiers = flags.verifiers_config is not None
    if is_verifiers and (flags.agent or flags.harness or flags.max_steps or flags.isolate or flags.dataset):
        raise typer.BadParameter(
            "verifiers runs its own loop on its own tasks: leave out --agent, --harness, --max-steps, --isolate "
            "and --dataset"
        )
    makes_problems = bool(flags.code and is_foreign(flags.code) and not (flags.rows or flags.dataset or flags.forked))
    if makes_problems and (flags.limit is None or flags.shuffle):
        raise typer.BadParameter("this environment makes its problems from --seed; give --limit N, and no --shuffle")
    has_own_rows = (
        flags.workload is not None or flags.tasks is not None or flags.forked or makes_problems or is_verifiers
    )
    if not has_own_rows and (flags.rows is None or flags.dataset):
        raise typer.BadParameter("this environment has no rows of its own; give --input ROWS.jsonl")
