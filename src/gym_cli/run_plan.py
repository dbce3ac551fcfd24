"""Puts the `Collection` of `gym eval run` together: its target, its model, its settings and its outputs."""

from contextlib import ExitStack
from pathlib import Path

import typer

from gym_adapters import EpisodeServer, ProcessExecutor, ResourcesServer
from gym_adapters.engines.base import Engine
from gym_adapters.engines.choose import choose_engine, judges_from
from gym_adapters.evaluation.collection import Collection
from gym_adapters.evaluation.series import Series
from gym_adapters.rows import GeneratedRows
from gym_adapters.rows.choose import choose_rows
from gym_adapters.storage.outputs import Outputs, RunFiles
from gym_adapters.user_code import source_digest
from gym_cli import fork, options
from gym_cli.run_flags import ParsedFlags, RunFlags
from gym_cli.target import Launch, Target
from gym_core.identity import digest
from gym_core.model_call import without_nulls
from gym_core.rollout.metrics import Tally
from gym_core.rollout.task import PARAMS


def collection_for(flags: RunFlags, parsed: ParsedFlags, stack: ExitStack, stop_timeout: float) -> Collection:
    """The servers that it has to start end with `stack`."""
    series = None
    if flags.checkpoint_dir:
        series = Series(flags.checkpoint_dir, flags.checkpoint_every, flags.checkpoint_timeout)
    target = _target(flags, _launch(flags, parsed, stack, series))
    is_served = bool(target.policy_url or flags.run_url)
    policy = None if is_served else _policy(flags, parsed)
    _bind_the_model(target, flags, parsed)
    settings = _settings(flags, parsed, target) | {
        "judges": judges_from({} if is_served else parsed.judges),
        "stop_timeout": stop_timeout,
        **_processes(flags, policy),
    }
    target.check_harness(is_in_this_process="executor" not in settings)
    rows = target.rows or GeneratedRows("problems", lambda number: {PARAMS: {"input": []}, "problem": number})
    assert target.environment
    outputs = _outputs(flags, parsed, target)
    return Collection(
        environment=target.environment,
        engine=policy,
        input=choose_rows(rows, config=flags.input_config, split=flags.input_split, prompt_field=flags.prompt_field),
        prompt_field=flags.prompt_field,
        render=target.render,
        driver=target.driver,
        fork=flags.forked.fork if flags.forked else None,
        outputs=outputs,
        shuffle=flags.shuffle,
        limit=flags.limit,
        repeats=target.repeats or 1,
        overwrite=flags.overwrite,
        bind=target.bind | ({"mismatches": target.mismatches} if target.mismatches else {}),
        options=without_nulls(settings),
        series=series,
        participants=_participants(flags, target),
        own_policy=target.policy_url,
        may_take_part=flags.environment_url if flags.run_url else flags.resources_url or target.resources_url,
    )


def _target(flags: RunFlags, launch: Launch) -> Target:
    target = Target(
        rows=flags.rows,
        results=flags.results,
        repeats=flags.num_repeats,
        max_steps=flags.max_steps,
        allow_mismatch=flags.allow_mismatch,
    )
    if flags.run_url:
        target.environment = EpisodeServer(flags.run_url, resources_url=flags.resources_url)
        target.name = target.environment.name
    elif flags.resources_url:
        target.environment = ResourcesServer(flags.resources_url)
        target.name = target.environment.name
    if flags.verifiers_config is None:
        target.use_code(flags.code, flags.agent)
    else:
        target.use_verifiers(flags.verifiers_config, 1 if flags.forked else flags.limit)
    if flags.tasks:
        target.use_tasks(flags.tasks, flags.images)
    if flags.harness:
        target.use_harness(flags.harness)
    if flags.workload is not None:
        kind = "benchmark" if flags.environment is None else "environment"
        target.use_workload(flags.workload, kind, flags.dataset, flags.search_dir or [], launch)
    if flags.mcp:
        target.use_mcp(flags.mcp)
    if flags.forked:
        target.use_fork(flags.forked, flags.num_repeats or fork.DEFAULT_SIZE, allow_changes=flags.allow_changes)
    if flags.show_tool_errors:
        if not isinstance(target.environment, ResourcesServer):
            raise typer.BadParameter("--show-tool-errors is for a resources server whose tools this run calls")
        target.environment.show_tool_errors = True
        target.bind["show tool errors"] = True
    return target


def _launch(flags: RunFlags, parsed: ParsedFlags, stack: ExitStack, series: Series | None) -> Launch:
    checkpoint_root = series and series.root_for_servers(flags.results.parent)
    timeouts = {"--step-timeout": flags.step_timeout, "--outage-timeout": flags.outage_timeout}
    policy_flags = {"--store": RunFiles(flags.results).policy_store, "--seed": flags.run_seed, **timeouts}
    return Launch(
        stack=stack,
        engine=options.engine_flags(flags.engine, flags.model, flags.model_url, flags.tokenizer, flags.chat_template),
        api_key=flags.model_api_key,
        judges=parsed.judges,
        resources_flags={"--judge": flags.judge, "--checkpoint-root": checkpoint_root, **timeouts},
        policy_flags=policy_flags | options.sampling_flags(parsed.sampling),
    )


def _policy(flags: RunFlags, parsed: ParsedFlags) -> Engine:
    return choose_engine(
        flags.engine,
        flags.model,
        flags.model_url or [],
        api_key=flags.model_api_key,
        tokenizer=flags.tokenizer,
        needs_ids=flags.capture_tokens,
        chat_template=parsed.template,
    )


def _bind_the_model(target: Target, flags: RunFlags, parsed: ParsedFlags) -> None:
    # A policy server of ours takes any change, and leaves it to this run's journal to refuse one.
    if target.policy_url and parsed.template:
        target.bind["chat template"] = digest(parsed.template)[:12]
    if flags.engine == "scripted" and flags.model and ":" in flags.model:
        target.bind["model source"] = source_digest(Path(flags.model.rpartition(":")[0]))


def _participants(flags: RunFlags, target: Target) -> list[str]:
    urls = list(flags.participant or ())
    if target.policy_url:
        urls.append(target.policy_url)
    elif flags.run_url:
        urls += flags.model_url or []
        if flags.checkpoint_dir:
            urls += filter(None, (flags.agent_url, flags.resources_url))
    return urls


def _settings(flags: RunFlags, parsed: ParsedFlags, target: Target) -> dict[str, object]:
    return {
        "agent": target.agent,
        "sampling": parsed.sampling,
        "capture_tokens": flags.capture_tokens,
        "seed": flags.run_seed,
        "concurrency": flags.concurrency,
        "max_steps": target.max_steps,
        "step_timeout": flags.step_timeout,
        "outage_timeout": flags.outage_timeout,
        "max_attempts": flags.max_attempts,
        "max_tokens_total": flags.max_tokens_total,
        "retry_failed": flags.retry_failed,
        "allow_changes": flags.allow_changes,
        "allow_mismatch": flags.allow_mismatch,
    }


def _processes(flags: RunFlags, policy: Engine | None) -> dict[str, object]:
    """`workers` and `executor`, as `Rollouts` takes them."""
    settings: dict[str, object] = {"workers": flags.workers}
    if flags.isolate:
        settings["executor"] = ProcessExecutor(memory_mib=flags.isolate_memory)
    if flags.workers and flags.executor == "ray":
        from gym_adapters.integrations.ray import RayExecutor

        # A model in this process stays here with the agents' loops, and only the sessions go to the cluster.
        keeps_loops = getattr(policy, "holds_its_model", False) and not flags.isolate
        settings |= {"workers": None, "executor" if keeps_loops else "workers": RayExecutor(flags.workers)}
    return settings


def _outputs(flags: RunFlags, parsed: ParsedFlags, target: Target) -> Outputs:
    outputs = Outputs(flags.results, target.name, capture_tokens=flags.capture_tokens, seed=flags.run_seed)
    outputs.mismatches += target.mismatches
    pass_rule = target.pass_rule.with_threshold(flags.pass_threshold)
    outputs.tally = Tally(pass_rule=pass_rule, prices=parsed.prices, by=flags.by or ())
    return outputs
