"""What a workload lacks before it can run, as far as its config and the text of its servers show.

Nothing is imported or asked, so the rules lean to one side: a need that a server may have counts as one that it has.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from gym_core.manifest.composition import Composition
from gym_core.manifest.config import Config, Instance
from gym_core.manifest.documents import child_of, dotted, place_of
from gym_core.manifest.faults import Fault
from gym_core.manifest.inheritance import MISSING, leaves
from gym_core.manifest.launching import all_called_by, engine_setting, is_stand_in, reads_policy_url
from gym_core.manifest.terms import GYMNASIUM_AGENT, MODELS, SERVE_WEIGHTS, STOCK_AGENT

Kind = Literal[
    "data", "packages", "judge", "key", "setting", "sandbox", "service", "ray", "gpu", "program", "downloads", "repair"
]
KINDS: tuple[Kind, ...] = get_args(Kind)

_USERS_OWN = "env.yaml"
_PLACEHOLDER = re.compile(r"|none|null|unset|missing|empty|dummy|local|unused|\?+|your_.*|<.*>|\$\{.*", re.IGNORECASE)
_KEY = re.compile(r"api_?key$|(^|_)token$", re.IGNORECASE)
_OF_THE_POLICY = re.compile(r"^(openai|anthropic|model|policy|vllm)_|^api_?key$", re.IGNORECASE)
_LOCAL_ADDRESS = re.compile(r"(https?://)?(127\.0\.0\.1|localhost)\b")
_NAMES_A_FILE = re.compile(r"(?!.*(log|out|cache|result|save)).*_(file|f?path)")
_RELATIVE_FILE = re.compile(r"\w[\w./-]*\.\w+")
_REQUIRED_KEY = re.compile(r"\n    (\w*api_key): str\n")
_USES_RAY = re.compile(r"ray_enabled\b[^=\n]*= *(True|False)")
_PROGRAM = re.compile(r"""shutil\.which\(["']([\w.-]+)["']\)""")
_IMPORTED_SERVER = re.compile(r"from (resources_servers|responses_api_agents)\.(\w+)\.app import")
_CONTAINERS = ('"docker"', '"apptainer"', '"singularity"', "apptainer exec")
_DOWNLOADS = (
    *("load_dataset(", "from_pretrained(", "snapshot_download(", "hf_hub_download(", "nltk.download("),
    *("urlretrieve(", "urlopen(", '"clone"', "git clone", '"npm"', "npm install", "get_encoding(", '"pip"', "curl "),
)


class Lack(NamedTuple):
    kind: Kind
    detail: str
    """What it is, and how to give it."""


def kinds_in(lacks: Iterable[Lack]) -> list[Kind]:
    found = {lack.kind for lack in lacks}
    return [kind for kind in KINDS if kind in found]


def needs_only_data(lacks: Iterable[Lack]) -> bool:
    """Packages do not count, since a run installs them."""
    return set(kinds_in(lacks)) <= {"data", "packages"}


def in_faults(faults: Iterable[Fault], config: Config | None = None) -> Iterator[Lack]:
    for fault in (each for each in faults if not each.is_warning):
        path = fault.left_open.split(".")
        if not fault.left_open:
            yield Lack("repair", str(fault))
        elif path[1:2] == [MODELS] and not (config and _is_policy_named(config, path[0])):
            yield _judge(path[0])
        else:
            yield Lack("key" if _KEY.search(path[-1]) else "setting", f"{fault.left_open}: {fault.message}")


def servers_of(parts: Composition) -> list[Instance]:
    """Those whose own code a run starts."""
    is_stock = parts.agent.implementation in (STOCK_AGENT, GYMNASIUM_AGENT)
    starts = [each for each in (None if is_stock else parts.agent, parts.resources) if each]
    found = {each.name: each for start in starts for each in (start, *all_called_by(parts.config, start))}
    return [each for each in found.values() if each != parts.model and not is_stand_in(each)]


def in_settings(config: Config, server: Instance) -> Iterator[Lack]:
    if server.type == MODELS:
        if not _has_an_engine(config, server):
            yield _judge(server.name)
        return
    for path, value in leaves(server.settings):
        name, where = str(path[-1]), dotted((server.name, *path))
        if path[0] in ("datasets", "host") or _is_users_own(server.settings, path):
            continue
        written = str(child_of(config.as_written, *server.path, *path))
        if "sandbox_provider" in path:
            if value and not (isinstance(value, str) and _is_users_own(config.tree, [value])):
                yield Lack("sandbox", f"{server.name} needs a sandbox service. Set its sandbox_provider in env.yaml.")
        elif "${policy_" in written:
            continue
        elif _KEY.search(name) and _is_placeholder(value) and _is_wanted(name, written, path):
            yield Lack("key", f"{where} has no key. Set it in env.yaml{_or_variable(written)}.")
        elif name.endswith(("_url", "_host")) and _LOCAL_ADDRESS.match(str(value)) and str(value) in written:
            yield Lack("service", f"{where} names a service at {value}. Start it, and set that in env.yaml.")


def files_read_by(server: Instance) -> dict[str, str]:
    """By the setting that names each. Those at an absolute path may be in a sandbox, so they are left out."""
    return {
        name: value
        for name, value in server.settings.items()
        if _NAMES_A_FILE.fullmatch(str(name)) and isinstance(value, str) and _RELATIVE_FILE.fullmatch(value)
    }


def keys_left_out(server: Instance, code: str) -> Iterator[Lack]:
    """Those that its class of settings requires, and that its config does not even name."""
    for name in _REQUIRED_KEY.findall(code) if "api_key: str\n" in code else ():
        if name not in server.settings:
            yield Lack("key", f"{server.name}.{name} has no key. Set it in env.yaml.")


def servers_imported_by(code: str) -> list[str]:
    """Their folders, from a search root."""
    return [f"{server_type}/{name}" for server_type, name in _IMPORTED_SERVER.findall(code)]


def in_code(name: str, texts: Sequence[str], has_ray: bool, has_program: Callable[[str], object]) -> Iterator[Lack]:
    """`texts` are those of one of NeMo Gym's servers, and then of those that it extends."""
    code = "\n".join(texts)
    if "run_webserver" not in texts[0] and "__main__" not in texts[0]:
        yield Lack("repair", f"The entrypoint of {name} starts no server. It may be only a base for others.")
    declared = _USES_RAY.search(code)
    if not has_ray and (declared[1] == "True" if declared else "\nimport ray" in code):
        yield Lack("ray", f"{name} needs Ray. Start a cluster of its Ray version, and set $RAY_ADDRESS.")
    if "num_gpus" in code or "torch.cuda" in code:
        yield Lack("gpu", f"{name} asks for a GPU. Run it where there is one.")
    if any(word in code for word in _CONTAINERS) and not (has_program("docker") or has_program("apptainer")):
        yield Lack("sandbox", f"{name} starts containers. Install the Docker or Apptainer that its README names.")
    for program in dict.fromkeys(_PROGRAM.findall(code)):
        if not has_program(program):
            yield Lack("program", f"{name} looks for {program}, which is not on the PATH. Install it.")
    if any(word in code for word in _DOWNLOADS):
        yield Lack("downloads", f"{name} may download models, data or tools as it runs. Give it the network.")


def _judge(name: str) -> Lack:
    return Lack("judge", f"The model {name} is not set up. Give the run --judge {name}=URL, or set it in env.yaml.")


def _is_policy_named(config: Config, name: str) -> bool:
    return any(each.referent("model_server") == name for each in config.instances.values() if each.datasets)


def _has_an_engine(config: Config, model: Instance) -> bool:
    """A shipped address proves nothing. A key does, and so does an address that the user has given."""
    if model.implementation.startswith(SERVE_WEIGHTS):
        return False
    url = engine_setting(model.settings, "base_url")
    if not url:
        return reads_policy_url(config, model)
    if not str(url).startswith(("http", "[")):
        return False
    holders = (path for path, value in leaves(config.as_written) if str(url) in str(value))
    is_shipped = not all(_is_users_own(config.as_written, path) for path in holders)
    return not (is_shipped and _is_placeholder(engine_setting(model.settings, "api_key")))


def _is_users_own(tree: Any, path: Sequence[Any]) -> bool:
    return child_of(tree, *path) is not None and place_of(tree, path).file.endswith(_USERS_OWN)


def _is_placeholder(value: object) -> bool:
    return value == MISSING or bool(_PLACEHOLDER.fullmatch(str(value)))


def _is_wanted(name: str, written: str, path: Sequence[Any]) -> bool:
    """An agent's key for its model is a formality here. Deeper values are not filled in, so they cannot be judged."""
    return len(path) == 1 and ("${" in written or not _OF_THE_POLICY.search(name))


def _or_variable(written: str) -> str:
    return f", or in ${named[1]}" if (named := re.search(r"oc\.env:(\w+)", written)) else ""
