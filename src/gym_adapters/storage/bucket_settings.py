"""The variables from which obstore takes a store's settings. No error shows a value, since any may be a secret.

obstore checks few of them. One that cannot go into a URL or a header makes it panic, and print that, at a request.
"""

import base64
import ipaddress
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

USUAL = {
    "s3": "$AWS_ACCESS_KEY_ID, $AWS_SECRET_ACCESS_KEY, $AWS_REGION and $AWS_ENDPOINT_URL",
    "gs": "$GOOGLE_APPLICATION_CREDENTIALS",
    "az": "$AZURE_STORAGE_ACCOUNT_NAME and $AZURE_STORAGE_ACCOUNT_KEY",
}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_S3_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_S3_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_URL = re.compile(r"(?i:https?)://[\w.:\[\]-]+(/[\w.~%/:@!$&'()*+,;=-]*)?", re.ASCII)
_HOST_PART = re.compile(r"[\w-]+", re.ASCII)
_NUMBER = re.compile(r"\d+|0x[\da-f]*")


def _fault_in_text(value: str) -> str | None:
    return None if value.isprintable() else "holds a line break or another character that does not print"


def _fault_in_host_part(value: str) -> str | None:
    return None if _HOST_PART.fullmatch(value) else "must be a name of letters, digits and hyphens"


def _fault_in_base64(value: str) -> str | None:
    try:
        base64.b64decode(value, validate=True)
    except ValueError:
        return "must be the key in base64, as the store gives it"
    return None


def _fault_in_url(value: str) -> str | None:
    if _URL.fullmatch(value) and _has_host_and_port(value):
        return None
    return "must be a URL such as https://HOST or http://HOST:PORT, with no space, quote, password or query"


def _has_host_and_port(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname or "", parts.port  # Reading the port checks it.
        if "[" in parts.netloc:
            return re.fullmatch(r"\[[^]]+](:\d*)?", parts.netloc) is not None and bool(ipaddress.IPv6Address(host))
        if _NUMBER.fullmatch(host.removesuffix(".").rpartition(".")[2]):  # Then the host is read as an address.
            ipaddress.IPv4Address(host)
        return bool(host.encode("idna").decode("idna"))
    except ValueError:
        return False


_Rule = Callable[[str], str | None]
_RULES: dict[_Rule, tuple[str, ...]] = {
    _fault_in_url: (
        *_S3_ENDPOINTS,
        "AWS_ENDPOINT_URL_STS",
        "AWS_METADATA_ENDPOINT",
        "AZURE_ENDPOINT",
        "AZURE_STORAGE_ENDPOINT",
        "GOOGLE_BASE_URL",
    ),
    _fault_in_text: (
        *_S3_KEYS,
        *_S3_REGIONS,
        "AWS_SESSION_TOKEN",
        "AWS_TOKEN",
        "AWS_SSE_KMS_KEY_ID",
        "AZURE_STORAGE_TOKEN",
        "GOOGLE_BEARER_TOKEN",
    ),
    _fault_in_host_part: ("AZURE_STORAGE_ACCOUNT_NAME",),
    _fault_in_base64: ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"),
}


def faults_in(variables: Mapping[str, str], scheme: str) -> Iterator[str]:
    """Each names its variable, and says what is wrong with it."""
    own = _of_scheme(variables, scheme)
    checks = [(name, rule) for rule, names in _RULES.items() for name in names]
    if own.keys().isdisjoint(_S3_ENDPOINTS):  # Then the region is a part of the host's name.
        checks += [(name, _fault_in_host_part) for name in _S3_REGIONS]
    for name, rule in checks:
        if name in own and (fault := rule(own[name])):
            yield f"${name} {fault}" if own[name] else f"${name} is set but empty"
    for name, other in (_S3_KEYS, _S3_KEYS[::-1]):
        if name in own and other not in own:
            yield f"${name} is set without ${other}"


def suspects(variables: Mapping[str, str], scheme: str, said: str) -> str:
    """The variables whose values obstore has quoted in refusing its settings, or else the usual ones."""
    quoted = [
        f"${name}"
        for name, value in sorted(_of_scheme(variables, scheme).items())
        if value and re.search(rf"(?<![\w/.-]){re.escape(value)}(?![\w/-])", said)
    ]
    return " and ".join(quoted) or USUAL[scheme]


def _of_scheme(variables: Mapping[str, str], scheme: str) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith(_PREFIXES[scheme])}
