"""`gym serve`."""

import logging
import signal
from pathlib import Path
from types import FrameType
from typing import Annotated

import typer
from typer import Option

from gym_cli import options, output
from gym_cli.process import allow_many_connections

app = typer.Typer(help="Run a component as a server.", rich_markup_mode=None)


@app.command()
def model(
    port: Annotated[int, Option(min=0, max=65535, metavar="P", help="0 takes any free port.")],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Model calls need no key, so open it with care.")
    ] = "127.0.0.1",
    store: Annotated[Path | None, Option(metavar="FILE", help="Keeps replies and tokens across restarts.")] = None,
    reuse_replies: Annotated[bool, Option("--reuse-replies", help="Answer a new attempt from saved replies.")] = False,
    run_id: Annotated[str, Option(metavar="NAME", help="The run that the store belongs to.")] = "",
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    max_output_tokens: options.MaxOutputTokens = None,
    step_timeout: options.StepTimeout = 600,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
) -> int:
    """Serve a model to agents, capturing calls under /ng-rollout/KEY/. The control token is $GYM_CONTROL_TOKEN."""
    import anyio

    from gym_adapters.asgi import model_app
    from gym_adapters.asgi.serve import AppServer
    from gym_adapters.engines.choose import choose_engine
    from gym_core import RunChangedError, SetupError

    output.set_verbose(verbose)
    logging.getLogger("uvicorn").setLevel(logging.DEBUG if verbose else logging.CRITICAL)
    server = AppServer(
        model_app(
            choose_engine(engine, model, model_url or [], api_key=model_api_key, tokenizer=tokenizer, needs_ids=False),
            store=store,
            reuse_replies=reuse_replies,
            run_id=run_id,
            sampling=options.sampling_of(temperature, top_p, max_output_tokens),
            seed=seed,
            step_timeout=step_timeout,
        )
    )
    status = 0

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal status
        if status:
            output.leave(status)
        status, server.should_exit = 128 + number, True

    def on_ready(bound_port: int) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        output.note(f"Ready. An agent's base URL is http://{host}:{bound_port}/ng-rollout/KEY/v1")

    allow_many_connections()
    try:
        anyio.run(server.listen, host, port, on_ready)
    except RunChangedError as error:
        raise SetupError(f"{store} belongs to another run. {error} Put that back, or name another --store.") from None
    return status
