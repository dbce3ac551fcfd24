"""`gym env init`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gym_cli import options, output


def init(
    environment: Annotated[str | None, Option(metavar="NAME", help="A new environment, to train on.")] = None,
    benchmark: Annotated[
        str | None, Option(metavar="NAME", help="A new benchmark, with a fixed split and prompt.")
    ] = None,
    resources_server: Annotated[
        str | None, Option(metavar="NAME", help="A new server alone, with no manifest.")
    ] = None,
    sandbox: Annotated[
        str | None, Option(metavar="NAME", help="A new coding task in Harbor's format, as tasks/NAME.")
    ] = None,
    profile: Annotated[options.ProfileName | None, Option(metavar="P", help="What you supply; see below.")] = None,
    stateful: Annotated[bool, Option("--stateful", help="With tools and a saved state.")] = False,
    reuse_verifier: Annotated[str | None, Option(metavar="SERVER", help="Score with this resources server.")] = None,
    reward_range: Annotated[tuple[float, float] | None, Option(metavar="LO HI", help="Of the reused verifier.")] = None,
    higher_is_better: Annotated[
        bool | None, Option("--higher-is-better/--lower-is-better", help="Of the reused verifier.")
    ] = None,
    author: Annotated[list[str] | None, Option(metavar="NAME", help="Repeat it for several.")] = None,
    licensing: Annotated[str | None, Option("--license", metavar="SPDX", help="Or internal, or proprietary.")] = None,
    domain: Annotated[str | None, Option(metavar="D", help="Such as math, coding, agent or games.")] = None,
    description: Annotated[str | None, Option(metavar="TEXT", help="What it tests.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and write none.")] = False,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Write a workload that runs as it is, under the working directory. No existing file is ever changed."""
    named = {"environment": environment, "benchmark": benchmark, "resources_server": resources_server, "task": sandbox}
    chosen = [(kind, name) for kind, name in named.items() if name is not None]
    if len(chosen) != 1:
        raise typer.BadParameter("give exactly one of --environment, --benchmark, --resources-server and --sandbox")

    from gym_adapters.workspace import scaffolds
    from gym_core.errors import InputError
    from gym_core.manifest.scaffold import Scaffold
    from gym_core.manifest.terms import VERIFIER
    from gym_core.sandbox import harbor

    [(kind, name)] = chosen
    reused = None
    if sandbox is not None and any((profile, stateful, reuse_verifier, author, licensing, domain, description)):
        raise InputError("A task has no manifest. Give --sandbox NAME alone.")
    if resources_server is not None and (profile or reuse_verifier or author or licensing):
        raise InputError(
            "A server alone has no manifest. Leave out --profile, --reuse-verifier, --author and --license."
        )
    if len({each is None for each in (reuse_verifier, reward_range, higher_is_better)}) > 1:
        raise InputError(
            "--reuse-verifier, --reward-range and --higher-is-better (or --lower-is-better) need each other."
        )
    if reuse_verifier is not None and reward_range:
        if stateful:
            raise InputError("--stateful writes a new verifier, and --reuse-verifier takes an old one. Choose one.")
        reused = scaffolds.reused(
            options.workspace_of(search_dir), reuse_verifier, reward_range, bool(higher_is_better)
        )
    if sandbox is not None:
        files, following = harbor.scaffold_of(name), f"gym env test --tasks tasks/{name}"
    else:
        files = Scaffold(
            kind, name, profile or VERIFIER, stateful, reused, author or (), licensing, domain, description
        ).files()
        following = f"gym env test --resources-server {name}" if resources_server else f"gym env validate {name}"
    new, unchanged = scaffolds.write_all(Path.cwd(), files, dry_run=dry_run)
    lines = [f"{'Would write' if dry_run else 'Wrote'} {path}" for path in new] or ["All its files are already there."]
    document = {"name": name, "kind": kind, "created": new, "unchanged": unchanged, "dry_run": dry_run}
    if not dry_run:
        lines.append(f"Next: {following}")
    output.result("\n".join(lines), document)
