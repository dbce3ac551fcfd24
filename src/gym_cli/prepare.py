"""`gym eval prepare`."""

from typing import Annotated

import typer
from typer import Option

from gym_cli import options, output


def prepare(
    benchmark: Annotated[str | None, Option(metavar="NAME", help="A benchmark that `gym list` shows.")] = None,
    environment: Annotated[str | None, Option(metavar="NAME", help="Or an environment with a prepare script.")] = None,
    dataset: options.Dataset = None,
    source: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]PATH|URL", help="A copy of the source data. NAME says which download it stands for."),
    ] = None,
    arg: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An argument of the script, above the config's.")
    ] = None,
    packages: Annotated[
        list[str] | None, Option("--with", metavar="PACKAGE", help="A further package that the script needs.")
    ] = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Run a dataset's prepare script, which fetches its data and writes its rows."""
    if (benchmark is None) == (environment is None):
        raise typer.BadParameter("give either --benchmark or --environment")
    output.reserve_stdout()

    from gym_adapters.workspace.preparing import Preparation
    from gym_adapters.workspace.workloads import Workload

    name, kind = (benchmark, "benchmark") if benchmark is not None else (environment or "", "environment")
    workload = Workload.named(options.workspace_of(search_dir), name, kind, will_run=False)
    path, count = Preparation(workload, dataset).run(source or (), arg or (), packages or ())
    output.result(f"Wrote {output.counted(count, 'row')} to {path}.", {"path": str(path), "rows": count})
