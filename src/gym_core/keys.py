"""Which API key may go to which server."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gym_core.errors import InputError

MODEL_KEY, JUDGE_KEY = "GYM_MODEL_API_KEY", "GYM_JUDGE_API_KEY"
RUN_SERVERS = "GYM_RUN_SERVERS"
"""The URLs of the servers that NeMo Gym's launcher has started together, for a server's workers to inherit."""

_RUN_TOKEN = "NEMO_GYM_RUN_TOKEN"
_OPENAI_KEY, _OPENAI_BASE = "OPENAI_API_KEY", "OPENAI_BASE_URL"
# The others keep data in one region.
_OPENAI_HOSTS = frozenset(
    ["api.openai.com"]
    + [f"{region}.api.openai.com" for region in ("us", "eu", "gb", "ae", "au", "ca", "in", "jp", "kr", "sg")]
)
_PORTS = {"http": 80, "https": 443}
# It matches no URL that two parsers might read differently, such as one with `@` or `\` before its path.
_ORIGIN = re.compile(r"(https?)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?(?:[/?#].*)?", re.I | re.A)
_AZURE_PATH = re.compile(r"[^?]*/openai/(deployments/|v1\b)|.*[?&]api-version=")
_SIGNED_TOKEN = re.compile(r"eyJ[\w-]*\.[\w-]+\.[\w-]+")


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int


def key_for(url: str, given: str | None, variables: Mapping[str, str]) -> str | None:
    """The key that was given for this server, or else $OPENAI_API_KEY where that belongs."""
    if given:
        return given
    origin = _origin_of(url)
    if origin and (is_openai(url) or origin == _origin_of(variables.get(_OPENAI_BASE, ""))):
        return variables.get(_OPENAI_KEY) or None
    return None


def is_openai(url: str) -> bool:
    origin = _origin_of(url)
    return origin is not None and origin.scheme == "https" and origin.host in _OPENAI_HOSTS


def key_headers(url: str, key: str) -> dict[str, str]:
    """The headers that carry a key to this server."""
    headers = {"authorization": f"Bearer {key}"}
    origin = _origin_of(url)
    if origin and origin.host == "api.anthropic.com":  # Its list of models belongs to its own API.
        return headers | {"x-api-key": key, "anthropic-version": "2023-06-01"}
    # Azure is known by the path, which gateways keep. It takes a Microsoft Entra token only as a bearer's.
    if _AZURE_PATH.match(url) and not _SIGNED_TOKEN.fullmatch(key):
        return headers | {"api-key": key}
    return headers


def run_token_headers(url: str, variables: Mapping[str, str]) -> dict[str, str]:
    """NeMo Gym's token goes only to the servers of its config: a URL in a request may be anyone's."""
    token, origin = variables.get(_RUN_TOKEN, "").strip(), _origin_of(url)
    if token and origin and origin in map(_origin_of, variables.get(RUN_SERVERS, "").split()):
        return {"x-nemo-gym-run-token": token}
    return {}


def judge_variable(name: str) -> str:
    """The variable for one judge's own key."""
    return f"{JUDGE_KEY}_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def is_key_variable(name: str) -> bool:
    """Whether it is one of gym-core's own."""
    return name == MODEL_KEY or name.startswith(JUDGE_KEY)


def judge_keys(urls: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str | None]:
    """The key that is given for each judge. The shared one is one provider's, so it goes to one host."""
    keys = {name: variables.get(judge_variable(name)) or None for name in urls}
    shared = variables.get(JUDGE_KEY)
    if not shared:
        return keys
    sharing = {name: url for name, url in urls.items() if judge_variable(name) not in variables}
    if len(_hosts_of(sharing)) > 1:
        sharing = {name: url for name, url in sharing.items() if not key_for(url, None, variables)}
    if len(_hosts_of(sharing)) > 1:
        raise InputError(
            f"The judges {', '.join(sharing)} are on different hosts, so ${JUDGE_KEY} could reach a provider that it "
            f"is not for. Give each its own: {', '.join('$' + judge_variable(name) for name in sharing)}. "
            "An empty one sends no key."
        )
    return keys | dict.fromkeys(sharing, shared)


def _hosts_of(urls: Mapping[str, str]) -> set[str]:
    return {origin.host if (origin := _origin_of(url)) else url for url in urls.values()}


def _origin_of(url: str) -> _Origin | None:
    parts = _ORIGIN.fullmatch(url.strip())
    if parts is None:
        return None
    scheme = parts[1].lower()
    return _Origin(scheme, parts[2].lower(), int(parts[3] or _PORTS[scheme]))
