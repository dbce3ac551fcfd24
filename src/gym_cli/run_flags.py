"""The options of `gym eval run`, and what follows from them alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer
from typer import Option

from gym_cli import fork, options, seeing

if TYPE_CHECKING:
    from gym_adapters.engines.choose import Judges
    from gym_core.rollout.figures import Prices


class ParsedFlags(NamedTuple):
    """The options that have a syntax of their own, or name a file to read."""

    judges: "Judges"
    prices: "Prices | None"
    sampling: dict[str, Any]
    template: str | None


@dataclass(repr=False)  # It holds a key.
class RunFlags:
    context: typer.Context
    results: Annotated[Path, Option("--output", "-o", metavar="OUT.jsonl", help="Results. The journal goes beside it.")]
    environment: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE.py:Class",
            help="An environment that `gym list` shows, a class, gymnasium:ID, textarena:ID or openenv:URL.",
        ),
    ] = None
    benchmark: Annotated[str | None, Option(metavar="NAME", help="A benchmark that `gym list` shows.")] = None
    mcp: options.Mcp = None
    tasks: options.Tasks = None
    images: options.Images = None
    resources_url: options.ResourcesUrl = None
    agent_url: Annotated[str | None, Option(metavar="URL", help="An agent server, which runs the rollouts.")] = None
    environment_url: Annotated[
        str | None, Option(metavar="URL", help="An environment server, which runs the rollouts.")
    ] = None
    rows: Annotated[
        Path | None,
        Option(
            "--input",
            "-i",
            metavar="FILE|DIR|hf:NAME",
            help="Tasks, if not the workload's own: JSON Lines, Parquet, CSV, TSV or a Hugging Face dataset.",
        ),
    ] = None
    input_config: Annotated[str | None, Option(metavar="NAME", help="Of a Hugging Face dataset.")] = None
    input_split: Annotated[str | None, Option(metavar="NAME", help="Of a Hugging Face dataset.")] = None
    prompt_field: Annotated[
        str | None, Option(metavar="NAME", help="The field that holds the prompt, if not `prompt` or `messages`.")
    ] = None
    dataset: options.Dataset = None
    search_dir: options.SearchDirs = None
    agent: Annotated[str | None, Option(metavar="FILE.py:Class", help="Your agent, in place of the stock loop.")] = None
    harness: Annotated[
        str | None,
        Option(metavar="NAME|COMMAND", help="For a sandbox: mini-swe-agent, codex, or a command to run there."),
    ] = None
    model: options.Model = None
    model_url: options.ModelUrls = None
    model_api_key: options.ApiKey = None
    engine: options.EngineName = "auto"
    tokenizer: options.Tokenizer = None
    chat_template: options.ChatTemplate = None
    capture_tokens: Annotated[bool, Option("--capture-tokens", help="Write training rows beside the results.")] = False
    judge: options.Judges = None
    temperature: options.Temperature = None
    top_p: options.TopP = None
    max_output_tokens: options.MaxOutputTokens = None
    top_k: options.TopK = None
    min_p: options.MinP = None
    stop: options.Stop = None
    stop_token_id: options.StopTokenIds = None
    reasoning_effort: options.ReasoningEffort = None
    keep_reasoning: options.KeepReasoning = False
    chat_template_kwargs: options.ChatTemplateKwargs = None
    extra_body: options.ExtraBody = None
    num_repeats: Annotated[int | None, Option(min=1, metavar="N", help="Rollouts per row: the dataset's, or 1.")] = None
    shuffle: Annotated[bool, Option("--shuffle", help="Order the rows by --seed, before --limit.")] = False
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Run only the first N rows.")] = None
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Rollouts in flight.")] = 64
    executor: Annotated[Literal["local", "ray"], Option(help="Where the workers run: on this machine, or on Ray.")] = (
        "local"
    )
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes that run whole rollouts.")] = None
    isolate: Annotated[bool, Option("--isolate", help="Run each session in a process of its own.")] = False
    isolate_memory: Annotated[int | None, Option(min=1, metavar="MIB", help="The most that each may use.")] = None
    max_steps: options.MaxSteps = None
    step_timeout: options.StepTimeout = 600
    outage_timeout: options.OutageTimeout = 1800
    show_tool_errors: options.ShowToolErrors = False
    max_attempts: options.MaxAttempts = 3
    retry_failed: Annotated[
        Literal["resume", "resample"] | None,
        Option(help="Also retry terminal failures: from their last step, or with new samples."),
    ] = None
    seed: options.Seed = 0
    pass_threshold: seeing.PassThreshold = None
    by: seeing.By = None
    prices: seeing.TokenPrices = None
    max_tokens_total: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop, resumably, once the model has read and written so many.")
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run and start again.")] = False
    allow_changes: Annotated[bool, Option("--allow-changes", help="Continue under changed settings.")] = False
    allow_mismatch: options.AllowMismatch = False
    resume: Annotated[bool, Option("--resume", help="Continue the earlier run. This is the default.")] = False
    checkpoint_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Checkpoints, also at s3://, gs:// or az://. SIGUSR1 and SIGTERM save one."),
    ] = None
    checkpoint_every: Annotated[float | None, Option(min=0.001, metavar="SECONDS", help="Also save this often.")] = None
    checkpoint_timeout: Annotated[
        float, Option(min=0.001, max=86400, metavar="SECONDS", help="For one save or restore.")
    ] = 60
    participant: Annotated[
        list[str] | None, Option(metavar="URL", help="A further server to checkpoint. The token is $GYM_CONTROL_TOKEN.")
    ] = None
    verbose: options.Verbose = False
    json: options.Json = False

    @property
    def forked(self) -> fork.ForkedRun | None:
        """Under `gym eval fork`."""
        forked: fork.ForkedRun | None = self.context.obj
        return forked

    @property
    def run_seed(self) -> int:
        return self.forked.seed if self.forked else self.seed

    @property
    def run_url(self) -> str | None:
        """The server that runs the rollouts."""
        return self.agent_url if self.environment_url is None else self.environment_url

    @property
    def code(self) -> str | None:
        """`--environment`, unless that names a workload."""
        from gym_adapters.user_code import is_code

        return self.environment if self.environment is not None and is_code(self.environment) else None

    @property
    def workload(self) -> str | None:
        return self.benchmark if self.environment is None or self.code else self.environment

    @property
    def verifiers_config(self) -> str | None:
        code = self.code
        return code.removeprefix("verifiers:") if code and code.startswith("verifiers:") else None

    def parsed(self) -> ParsedFlags:
        return ParsedFlags(
            judges=options.parsed_judges(self.judge),
            prices=seeing.parsed_prices(self.prices),
            sampling=self._sampling(),
            template=options.template_in(self.chat_template),
        )

    def _sampling(self) -> dict[str, Any]:
        return options.sampling_of(
            temperature=self.temperature,
            top_p=self.top_p,
            max_output_tokens=self.max_output_tokens,
            top_k=self.top_k,
            min_p=self.min_p,
            stop=self.stop,
            stop_token_ids=self.stop_token_id,
            reasoning_effort=self.reasoning_effort,
            keep_reasoning=self.keep_reasoning,
            chat_template_kwargs=self.chat_template_kwargs,
            extra_body=self.extra_body,
        )
