"""Options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from gym_core.errors import InputError

if TYPE_CHECKING:
    from gym_adapters.workspace.roots import Workspace

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, errors included.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show the tracebacks of failing code.")]
Model = Annotated[str | None, Option(metavar="M", help="A model's name or folder; for scripted, FILE.py:function.")]
ModelUrls = Annotated[
    list[str] | None, Option(metavar="URL", help="An OpenAI-style base, ending in /v1. Repeat it to spread the load.")
]
ApiKey = Annotated[
    str | None,
    Option(
        envvar="GYM_MODEL_API_KEY",
        metavar="KEY",
        help="Never stored. Without it, $OPENAI_API_KEY goes to OpenAI and to $OPENAI_BASE_URL only.",
    ),
]
EngineName = Annotated[
    Literal["auto", "transformers", "openai", "vllm", "sglang", "llamacpp", "scripted"],
    Option(help="auto asks the server at --model-url what it is, and is otherwise transformers."),
]
Tokenizer = Annotated[
    str | None, Option(metavar="NAME", help="For an engine server, if its own name for it is not yours.")
]
Temperature = Annotated[float | None, Option(min=0, metavar="T", help="Replaces the requests' own.")]
TopP = Annotated[float | None, Option(min=0, max=1, metavar="P", help="Replaces the requests' own.")]
MaxOutputTokens = Annotated[int | None, Option(min=1, metavar="N", help="Per model call; replaces the requests' own.")]
TopK = Annotated[int | None, Option(min=-1, metavar="K", help="Sample from the K likeliest tokens. 0 is no limit.")]
MinP = Annotated[
    float | None, Option(min=0, max=1, metavar="P", help="Leave out tokens below this share of the likeliest.")
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply at this text. Repeat it for several.")]
StopTokenIds = Annotated[
    list[int] | None, Option(min=0, metavar="ID", help="Also end a reply at this token. Repeat it for several.")
]
ReasoningEffort = Annotated[str | None, Option(metavar="LEVEL", help="Such as low or high, for models that have it.")]
KeepReasoning = Annotated[
    bool, Option("--keep-reasoning", help="Keep earlier turns' reasoning in the prompt: one training row per rollout.")
]
ChatTemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help="The template's variables, such as '{\"enable_thinking\": false}'.")
]
ExtraBody = Annotated[str | None, Option(metavar="JSON", help="Further fields of each request to the engine.")]
ChatTemplate = Annotated[Path | None, Option(metavar="FILE", help="A Jinja template, in place of the tokenizer's.")]
StepTimeout = Annotated[float, Option(min=0.001, metavar="SECONDS", help="For each call, or between two tokens.")]
OutageTimeout = Annotated[
    float, Option(min=0.001, metavar="SECONDS", help="How long to wait for a model, judge or server that is away.")
]
ShowToolErrors = Annotated[
    bool, Option("--show-tool-errors", help="Give a remote tool's 500 to the model, and do not fail the rollout.")
]
MaxSteps = Annotated[int | None, Option(min=1, metavar="N", help="Model calls per rollout.")]
MaxAttempts = Annotated[int, Option(min=1, metavar="N", help="Tries per rollout in one run.")]
Judges = Annotated[
    list[str] | None,
    Option(metavar="NAME=[MODEL@]URL", help="A judge model. Its key is $GYM_JUDGE_API_KEY_NAME or $GYM_JUDGE_API_KEY."),
]
CheckpointRoot = Annotated[
    Path | None, Option(metavar="DIR", help="Checkpoints may be only under it. The default is the working directory.")
]
SearchDirs = Annotated[
    list[Path] | None, Option(metavar="DIR", help="A root that holds workloads. Repeat it for several.")
]
Kind = Annotated[
    Literal["environment", "benchmark"] | None, Option(help="Whether the workload is an environment or a benchmark.")
]
ProfileName = Literal["custom-gym-verifier", "custom-gym-agent-loop", "external-agent-loop", "external-rollout-driver"]
PROFILES = """\b
Profiles:
  custom-gym-verifier (default)
    You write the tools and the scoring, and the stock agent plays.
  custom-gym-agent-loop
    You also write the loop that calls the model and the tools.
  external-agent-loop
    Your agent hands each episode to an outside harness.
  external-rollout-driver
    Your function decides which rollouts run, and when."""
AllowMismatch = Annotated[
    bool, Option("--allow-mismatch", help="Go on despite an unmet need, or a difference from the lock.")
]
OptionalWorkload = Annotated[str | None, Argument(help="A name that `gym list` shows.")]
Workload = Annotated[str, Argument(help="A name that `gym list` shows.")]
Dataset = Annotated[str | None, Option(metavar="NAME", help="One of the workload's datasets, by name or type.")]
ResourcesUrl = Annotated[str | None, Option(metavar="URL", help="A resources server, ours or NeMo Gym's.")]
Timeout = Annotated[float, Option(min=0.001, metavar="SECONDS", help="For each case or step.")]
RecordedSeed = Annotated[int, Option(metavar="N", help="Of the recording run, if its results lack it.")]
RecordedTasks = Annotated[
    Path | None, Option("--input", "-i", metavar="ROWS.jsonl", help="The tasks that the rollouts ran.")
]
Seed = Annotated[int, Option(metavar="N", help="Seeds all that is random.")]


def workspace_of(search_dirs: list[Path] | None) -> "Workspace":
    from gym_adapters.workspace.roots import Workspace

    return Workspace(search_dirs or ())


def sampling_of(**values: Any) -> dict[str, Any]:
    """The settings whose flags were given. They are checked now, before a model is loaded or a server started."""
    from gym_core.rollout.task import checked_settings

    given = {name: value for name, value in values.items() if value is not None and value is not False and value != []}
    for name, value in given.items():
        try:
            checked_settings({name: value})
        except InputError as error:
            raise BadParameter(str(error), param_hint=_flag_of(name)) from None
    return given


def sampling_flags(sampling: dict[str, Any]) -> dict[str, Any]:
    return {_flag_of(name): value for name, value in sampling.items()}


def _flag_of(setting: str) -> str:
    return "--stop-token-id" if setting == "stop_token_ids" else f"--{setting.replace('_', '-')}"


def template_in(file: Path | None) -> str | None:
    if file is None:
        return None
    try:
        template = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadParameter(f"cannot read {file}: {error.strerror}", param_hint="--chat-template") from None
    except UnicodeDecodeError:
        raise BadParameter(f"{file} is not UTF-8 text; save it as that", param_hint="--chat-template") from None
    if not template.strip():
        raise BadParameter(f"{file} is empty", param_hint="--chat-template")
    return template


def engine_flags(
    engine: str, model: str | None, urls: list[str] | None, tokenizer: str | None, chat_template: Path | None = None
) -> dict[str, Any]:
    flags = {"--engine": engine, "--model": model, "--model-url": urls, "--tokenizer": tokenizer}
    return flags | {"--chat-template": chat_template}


def parsed_judges(texts: list[str] | None) -> dict[str, tuple[str | None, str]]:
    judges = {}
    for text in texts or []:
        if (parts := re.fullmatch(r"([^=]+)=(?:(.+?)@)??(https?://.+)", text)) is None:
            raise BadParameter("--judge must look like NAME=URL or NAME=MODEL@URL")
        judges[parts[1]] = parts[2], parts[3]
    return judges


def as_flags(values: dict[str, Any]) -> list[object]:
    """The words of a command line. A list repeats its flag, True gives it alone, and None leaves it out."""
    words: list[object] = []
    for flag, given in values.items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None:
                words += [flag] if value is True else [flag, value]
    return words


Tasks = Annotated[
    Path | None, Option("--tasks", metavar="DIR", help="A folder of tasks in Harbor's format, or one task.")
]
Mcp = Annotated[Path | None, Option(metavar="FILE.json", help="MCP servers whose tools are offered too.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="Unpacked images for --tasks. By default $GYM_IMAGES.")]
